// The MLP in float32, for the rows that strayed from a fused float16 kernel's range; see range.hpp.
// It is rarely needed and is part of many kernels, so its code is small and takes few registers.
// The shape has no skip connections.
#pragma once

#include "kernels/nn/mlp.hpp"

namespace smalt::nn {

// A group takes every group.count()-th tile of rows, as many at a time as its scratchpad holds.
// There, each unit has a column of values. Every step ends in a barrier.
class Float32Mlp {
 public:
  static constexpr int kTileRows = 64;

  // The scratchpad that each row needs: a note, a layer's inputs, and sums.
  static constexpr int row_bytes(const MlpShape& shape, bool backward) {
    const int sums = backward ? shape.hidden_layers * shape.width + shape.outputs : widest(shape);
    return (1 + widest(shape) + sums) * int{sizeof(float)};
  }

  SMALT_INLINE Float32Mlp(const MlpShape& shape, const MlpPass& pass, bool backward, Group& group)
      : shape_(shape),
        pass_(pass),
        group_(group),
        backward_(backward),
        values_(group.scratch<float>(group.scratch_capacity<float>())) {
    const int room = static_cast<int>(values_.as<u8>().size()) / row_bytes(shape, backward);
    pitch_ = (min(room, kTileRows + 1) - 1) | 1;  // Being odd, it spreads a row over the banks.
  }

  // Forward, it replaces the rows of the output that hold a NaN. Backward, it replaces all of its
  // rows' input gradients, and its group's partial sum.
  SMALT_INLINE void run(bool last_tile_first = false) {
    const int rows = static_cast<int>(pass_.input.rows);
    const int tiles = ceil_div(rows, kTileRows);
    if (sums_gradients()) {
      for (const int i : group_.each(static_cast<int>(shape_.partial_stride()))) partial()[i] = 0;
    }
    for (const i64 task : group_.tasks(tiles)) {
      const int top = static_cast<int>(last_tile_first ? tiles - 1 - task : task) * kTileRows;
      const int end = min(top + kTileRows, rows);
      for (first_ = top; first_ < end; first_ += pitch_) {
        count_ = min(end - first_, pitch_);
        if (!backward_ && !note_strays()) continue;
        forward();
        backward_ ? backward() : store_strays();
      }
    }
  }

 private:
  static constexpr int kNote = 0;
  static constexpr int kInputs = 1;

  static constexpr int widest(const MlpShape& shape) {
    return max(max(shape.inputs, shape.width), shape.outputs);
  }

  SMALT_INLINE int last() const { return shape_.hidden_layers; }
  SMALT_INLINE int units(int layer) const { return shape_.units(layer); }
  // The first column of a layer's sums, which become its deltas on the way back.
  SMALT_INLINE int sums(int layer) const {
    return kInputs + widest(shape_) + (backward_ ? layer * shape_.width : 0);
  }
  SMALT_INLINE decltype(auto) at(int row, int column) const {
    return values_[column * pitch_ + row];
  }

  SMALT_INLINE bool sums_gradients() const { return backward_ && !pass_.partials.empty(); }
  SMALT_INLINE View<float> partial() const {
    return pass_.partials.slice(group_.index() * shape_.partial_stride(), shape_.partial_stride());
  }
  SMALT_INLINE int weights(int layer) const {
    return static_cast<int>(shape_.weight_offset(layer));
  }
  SMALT_INLINE int biases(int layer) const { return static_cast<int>(shape_.bias_offset(layer)); }

  // Calls visit(row, column).
  template <class Visit>
  SMALT_INLINE void for_cells(int rows, int columns, const Visit& visit) const {
    SMALT_ROLLED
    for (const int cell : group_.each(rows * columns)) visit(cell / columns, cell % columns);
    group_.barrier();
  }

  // Calls put(i, j, the sum over k of left(i, k) * right(j, k)). Neighbours take neighbouring i.
  template <class Left, class Right, class Put>
  SMALT_INLINE void multiply(int height, int width, int depth, const Left& left, const Right& right,
                             const Put& put) const {
    constexpr int kHigh = 2;
    constexpr int kWide = 4;
    const int down = ceil_div(height, kHigh);
    for_cells(ceil_div(width, kWide), down, [&](int across, int top) {
      float totals[kHigh * kWide] = {};
      const auto i = [&](int place) { return top + place / kWide * down; };
      const auto j = [&](int place) { return across * kWide + place % kWide; };
      SMALT_ROLLED
      for (int k = 0; k < depth; ++k) {
        SMALT_UNROLL
        for (int place = 0; place < kHigh * kWide; ++place) {
          totals[place] = multiply_add(left(min(i(place), height - 1), k),
                                       right(min(j(place), width - 1), k), totals[place]);
        }
      }
      SMALT_UNROLL
      for (int place = 0; place < kHigh * kWide; ++place) {
        if (i(place) < height && j(place) < width) put(i(place), j(place), totals[place]);
      }
    });
  }

  SMALT_INLINE float column_sum(int column) const {
    float total = 0;
    SMALT_ROLLED
    for (int row = 0; row < count_; ++row) total += at(row, column);
    return total;
  }

  SMALT_INLINE bool note_strays() const {
    for_cells(count_, 1, [&](int row, int /*column*/) {
      bool strayed = false;
      SMALT_ROLLED
      for (int c = 0; c < shape_.outputs; ++c)
        strayed |= is_nan(pass_.output.load(first_ + row, c));
      at(row, kNote) = strayed ? 1.F : 0.F;
    });
    const bool any = column_sum(kNote) > 0;
    group_.barrier();
    return any;
  }

  SMALT_INLINE void store_strays() const {
    for_cells(count_, shape_.outputs, [&](int row, int column) {
      const float sum = at(row, sums(last()) + column);
      if (at(row, kNote) == 0) return;
      pass_.output.store(first_ + row, column, activate(shape_.output_activation, sum));
    });
  }

  SMALT_INLINE void make_inputs(int layer) const {
    for_cells(count_, shape_.fan_in(layer), [&](int row, int column) {
      float value = InputMap::kPad;
      if (layer > 0) {
        value = activate<float>(shape_.activation, at(row, sums(layer - 1) + column));
      } else if (column < pass_.input.columns) {
        value = pass_.input.load(first_ + row, column);
        if (abs(value) == infinity<float>() && pass_.overflow.data != nullptr) {
          value = pass_.overflow.load(first_ + row, column);
        }
        value = finite_or_nan(pass_.map(value));
      }
      at(row, kInputs + column) = value;
    });
  }

  SMALT_INLINE void forward() const {
    SMALT_ROLLED
    for (int layer = 0; layer <= last(); ++layer) {
      make_inputs(layer);
      const int fan_in = shape_.fan_in(layer);
      const int matrix = weights(layer);
      const int bias = biases(layer);
      multiply(
          count_, units(layer), fan_in, [&](int row, int in) { return at(row, kInputs + in); },
          [&](int out, int in) { return pass_.parameters[matrix + out * fan_in + in]; },
          [&](int row, int out, float sum) {
            if (shape_.biases) sum += pass_.parameters[bias + out];
            at(row, sums(layer) + out) = sum;
          });
    }
  }

  SMALT_INLINE void differentiate_loss() const {
    for_cells(count_, 1, [&](int row, int /*column*/) {
      const auto output = [&](int column) {
        return activate_with_slope<float>(shape_.output_activation, at(row, sums(last()) + column));
      };
      const float brightness =
          pass_.loss == Loss::relative_l2_luminance
              ? luminance(shape_.outputs, [&](int column) { return output(column).value; })
              : 0;
      float loss = 0;
      SMALT_ROLLED
      for (int column = 0; column < shape_.outputs; ++column) {
        const Dual<float> y = output(column);
        const LossTerm term =
            loss_term(pass_.loss, y.value, pass_.target.load(first_ + row, column), brightness);
        at(row, sums(last()) + column) = term.gradient * y.slope;
        loss += term.value;
      }
      at(row, kNote) = loss;
    });
    if (sums_gradients() && group_.rank() == 0) {
      partial()[shape_.parameter_count()] += column_sum(kNote);
    }
  }

  SMALT_INLINE void add_gradients(int layer) const {
    if (layer < last()) make_inputs(layer);
    const int matrix = weights(layer);
    const int bias = biases(layer);
    SMALT_ROLLED
    for (const int out : group_.each(shape_.biases ? units(layer) : 0)) {
      partial()[bias + out] += column_sum(sums(layer) + out);
    }
    const int fan_in = shape_.fan_in(layer);
    multiply(
        fan_in, units(layer), count_, [&](int in, int row) { return at(row, kInputs + in); },
        [&](int out, int row) { return at(row, sums(layer) + out); },
        [&](int in, int out, float sum) { partial()[matrix + out * fan_in + in] += sum; });
  }

  SMALT_INLINE void backward() const {
    differentiate_loss();
    SMALT_ROLLED
    for (int layer = last(); layer >= 0; --layer) {
      if (sums_gradients()) add_gradients(layer);
      if (layer == 0 && pass_.input_gradient.data == nullptr) return;
      const int fan_in = shape_.fan_in(layer);
      const int matrix = weights(layer);
      multiply(
          count_, fan_in, units(layer),
          [&](int row, int out) { return at(row, sums(layer) + out); },
          [&](int in, int out) { return pass_.parameters[matrix + out * fan_in + in]; },
          [&](int row, int in, float sum) { at(row, kInputs + in) = sum; });
      for_cells(count_, fan_in, [&](int row, int column) {
        const float gradient = at(row, kInputs + column);
        if (layer > 0) {
          const int own = sums(layer - 1) + column;
          at(row, own) =
              gradient * activate_with_slope<float>(shape_.activation, at(row, own)).slope;
        } else if (column < pass_.input_gradient.columns) {
          const float factor = pass_.input_gradient_scale * pass_.map.scale;
          pass_.input_gradient.store(first_ + row, column, gradient * factor);
        }
      });
    }
  }

  const MlpShape& shape_;
  const MlpPass& pass_;
  const Group& group_;
  bool backward_;
  View<float> values_;
  int pitch_;
  int first_ = 0;
  int count_ = 0;
};

// Follows fused launches, whose groups each say in a word of `strayed` whether they met a stray
// row. A backward pass needs a group for each partial sum.
struct RedoInFloat32 {
  static constexpr const char* kHeader = "kernels/nn/mlp_float32.hpp";

  MlpShape shape;
  MlpPass pass;
  View<const u32> strayed;

  void operator()(Group& group) const {
    u32 any = 0;
    for (const i64 i : group.each(strayed.size())) any |= strayed[i];
    if (group.max(any) != 0) Float32Mlp(shape, pass, pass.target.data != nullptr, group).run();
  }
};

}  // namespace smalt::nn
