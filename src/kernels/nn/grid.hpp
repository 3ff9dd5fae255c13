// The grid encoding and its gradients.
#pragma once

#include "kernels/nn/grid_cell.hpp"

namespace smalt::nn {

template <int Order, int Dims = 0, int Features = 0>
struct GridForward {
  static constexpr const char* kHeader = "kernels/nn/grid.hpp";
  using Cell = GridCell<Order, Dims, Features>;

  GridPass pass;

  void operator()(Group& group) const {
    pass.work.for_each(group, [&](int index) {
      return [&, index, level = GridLevel(pass.levels[index])](int row) {
        const Cell cell(pass, level, row);
        Jet<Order> sums[Cell::kFeatures] = {};
        cell.for_each_corner([&](int corner) {
          Jet<Order> values[Cell::kFeatures];
          cell.read(cell.entry(corner), values);
          const Jet<Order> weight = cell.weight(corner);
          for (int f = 0; f < cell.features(); ++f) sums[f] = sums[f] + weight * values[f];
        });
        for (int f = 0; f < cell.features(); ++f) {
          pass.output.store(row, index * cell.features() + f, sums[f]);
          pass.keep_overflow(row, index * cell.features() + f, primal(sums[f]));
        }
      };
    });
  }
};

// Adds to the input gradient. One member takes all of a row's levels, so the order is fixed.
template <int Order, int Dims = 0, int Features = 0>
struct GridInputGradient {
  static constexpr const char* kHeader = "kernels/nn/grid.hpp";
  using Cell = GridCell<Order, Dims, Features>;

  GridPass pass;

  void operator()(Group& group) const {
    const int dims = Dims > 0 ? Dims : pass.dims;
    for (const i64 item : group.items(pass.work.rows)) {
      const int row = static_cast<int>(item);
      float totals[Cell::kDims] = {};
      for (int index = 0; index < pass.work.slices; ++index) add_level(index, row, totals);
      for (int d = 0; d < dims; ++d) {
        pass.input_gradient.store(row, d, pass.input_gradient.load(row, d) + totals[d]);
      }
    }
  }

 private:
  SMALT_INLINE void add_level(int index, int row, float (&totals)[Cell::kDims]) const {
    const GridLevel level = pass.levels[index];
    const Cell cell(pass, level, row);
    Jet<Order> upstream[Cell::kFeatures];
    cell.read_gradient(index, row, upstream);
    cell.for_each_corner(
        [&](int corner) { cell.add_slopes(corner, cell.entry(corner), upstream, totals); });
  }
};

// Float sums depend on their order, and integer sums do not. So the repeatable way takes three
// launches: find the largest term, add the terms in fixed point, and convert.
struct FixedPointSums {
  View<u32> largest;  // The bits of a magnitude, which order as the magnitudes do.
  View<i64> sums;
  int headroom = 0;  // log2 of the most terms that one sum can have.

  bool finite() const { return is_finite(bit_cast<float>(u32{largest[0]})); }

  // The scale's square root, since the scale itself may be beyond a float.
  float root_scale() const {
    const int exponent = static_cast<int>(u32{largest[0]} >> 23) - 126;
    const int half = (62 - headroom - exponent + 256) / 2 - 128;
    return bit_cast<float>(static_cast<u32>(half + 127) << 23);
  }
};

enum class Scatter : u8 {
  atomic,
  exclusive,  // A group of one member has a whole level to itself.
  measure,
  fixed_point,
};

// Adds to the table's gradient.
template <int Order, int Dims = 0, int Features = 0>
struct GridScatter {
  static constexpr const char* kHeader = "kernels/nn/grid.hpp";
  using Cell = GridCell<Order, Dims, Features>;

  GridPass pass;
  Scatter mode = Scatter::atomic;
  FixedPointSums fixed;

  void operator()(Group& group) const {
    if (mode == Scatter::fixed_point && !fixed.finite()) return;
    const float root_scale = mode == Scatter::fixed_point ? fixed.root_scale() : 1;
    u32 largest = 0;
    const auto add = [&](i64 at, float term) {
      if (mode == Scatter::exclusive) {
        pass.table_gradient[at] += term;
      } else if (mode == Scatter::atomic) {
        group.atomic_add(pass.table_gradient, at, term);
      } else if (mode == Scatter::measure) {
        largest = max(largest, bit_cast<u32>(term) & 0x7fffffffU);
      } else {
        group.atomic_add(fixed.sums, at, static_cast<i64>(rint(term * root_scale * root_scale)));
      }
    };
    pass.work.for_each(group, [&](int index) {
      return [&, index, level = GridLevel(pass.levels[index])](int row) {
        const Cell cell(pass, level, row);
        Jet<Order> upstream[Cell::kFeatures];
        cell.read_gradient(index, row, upstream);
        for (int f = 0; f < cell.features(); ++f) pass.screen(group, primal(upstream[f]));
        const int drawn = pass.stochastic ? cell.drawn_corner(index, row) : -1;
        cell.for_each_corner([&](int corner) {
          if (pass.stochastic && corner != drawn) return;
          const Jet<Order> weight = pass.stochastic ? Jet<Order>(1.F) : cell.weight(corner);
          const i64 first = cell.entry(corner) * cell.features();
          for (int f = 0; f < cell.features(); ++f) add(first + f, highest(weight * upstream[f]));
        });
      };
    });
    if (mode != Scatter::measure) return;
    largest = group.max(largest);
    if (group.rank() == 0) group.atomic_max(fixed.largest, 0, largest);
  }
};

struct AddFixedPointSums {
  static constexpr const char* kHeader = "kernels/nn/grid.hpp";

  FixedPointSums fixed;
  View<float> gradient;

  void operator()(Group& group) const {
    const float root = fixed.finite() ? 1 / fixed.root_scale() : infinity<float>();
    for (const i64 i : group.items(gradient.size())) {
      gradient[i] += static_cast<float>(i64{fixed.sums[i]}) * root * root;
    }
  }
};

}  // namespace smalt::nn
