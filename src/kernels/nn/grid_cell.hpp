// Where a point lies in one level of a grid encoding: its corners' entries, and their weights.
#pragma once

#include "kernels/nn/pcg32.hpp"
#include "kernels/nn/planes.hpp"
#include "kernels/nn/step.hpp"

namespace smalt::nn {

inline constexpr int kMaxGridDims = 7;
inline constexpr int kMaxGridFeatures = 8;
inline constexpr u64 kGridSeed = 1337;

enum class Interpolation : u8 { nearest, linear, smoothstep };

struct GridLevel {
  // How a corner's coordinates, each times its factor, combine into an entry.
  enum class Mixing : u8 { sum, exclusive_or, random };

  i64 first_entry;
  u32 entries;
  Mixing mixing;
  float scale[kMaxGridDims];  // Cells for each unit of an input.
  u32 factor[kMaxGridDims];
};

// The lower bound of each input.
struct GridOrigin {
  float at[kMaxGridDims] = {};
};

// What every grid kernel is given.
struct GridPass {
  RowSlices work;  // A slice is a level.
  View<const GridLevel> levels;
  int dims;
  int features;
  Interpolation interpolation;
  GridOrigin origin;
  Planes input;
  ParameterPlanes table;
  Planes output;    // Its gradient, in a backward pass.
  Matrix overflow;  // Optional; see Inputs::overflow.

  Matrix input_gradient;
  View<float> table_gradient;
  // With stochastic interpolation: where these rows lie in the whole batch.
  bool stochastic = false;
  i64 first_row = 0;
  i64 batch = 0;
  View<i64> status;

  // Gathers show each feature here, as they store it.
  SMALT_INLINE void keep_overflow(int row, int column, float feature) const {
    constexpr float kLargestHalf = 65504;
    if (abs(feature) > kLargestHalf && overflow.data != nullptr) {
      overflow.values<float>()[overflow.offset(row, column)] = feature;
    }
  }

  // Scatters show each feature's gradient here, which saves a pass over the table's: a row's
  // weights add up to 1, so smaller terms cannot overflow. Weights that are NaN spoil the MLP's
  // gradient too.
  SMALT_INLINE void screen(const Group& group, float gradient) const {
    constexpr float kLimit = 0x1p80F;
    if (!(abs(gradient) < kLimit)) reject_step(group, status);
  }
};

// Dims and Features fix the grid's at compile time, unless they are zero.
template <int Order, int Dims, int Features>
class GridCell {
 public:
  using Real = Jet<Order>;
  static constexpr int kDims = Dims > 0 ? Dims : kMaxGridDims;
  static constexpr int kFeatures = Features > 0 ? Features : kMaxGridFeatures;

  SMALT_INLINE GridCell(const GridPass& pass, const GridLevel& level, int row)
      : pass_(pass), level_(level) {
    for (int d = 0; d < dims(); ++d) {
      const Real x = pass.input.load<Order>(row, d);
      // Checkpoints depend on this position being rounded to float32, and rounded once.
      const float position = fma(level.scale[d], primal(x) - pass.origin.at[d], 0.5F);
      const float floored = floor(position);
      lower_[d] = saturate(floored);
      // The position may overflow, but only an input that is not finite may give NaN.
      const float fraction = abs(floored) < 0x1p31F ? position - floored : 0 * abs(primal(x));
      Dual<Real> t{Real(fraction), Real(level.scale[d])};
      if constexpr (Order > 0) t.value = t.value + (x - primal(x)) * level.scale[d];
      if (pass.interpolation == Interpolation::smoothstep) t = t * t * (t * -2.F + 3.F);
      upper_weight_[d] =
          pass.interpolation == Interpolation::nearest ? Dual<Real>(0 * fraction) : t;
    }
  }

  SMALT_INLINE int dims() const { return Dims > 0 ? Dims : pass_.dims; }
  SMALT_INLINE int features() const { return Features > 0 ? Features : pass_.features; }
  SMALT_INLINE u32 lower(int d) const { return lower_[d]; }

  // Bit d of a corner is set if it is the upper one in dimension d.
  template <class Visit>
  SMALT_INLINE void for_each_corner(const Visit& visit) const {
    if (pass_.interpolation == Interpolation::nearest) return visit(0);
    if constexpr (Dims > 0) {
      SMALT_UNROLL
      for (int corner = 0; corner < 1 << Dims; ++corner) visit(corner);
    } else {
      for (int corner = 0; corner < 1 << dims(); ++corner) visit(corner);
    }
  }

  // Counted from the start of the table, and always within the level.
  SMALT_INLINE i64 entry(int corner) const {
    u32 index = 0;
    if (level_.mixing == GridLevel::Mixing::exclusive_or) {
      for (int d = 0; d < dims(); ++d) index ^= coordinate(corner, d) * level_.factor[d];
      index &= level_.entries - 1;  // A hashed level has a power of two.
    } else if (level_.mixing == GridLevel::Mixing::sum) {
      for (int d = 0; d < dims(); ++d) index += coordinate(corner, d) * level_.factor[d];
      if (index >= level_.entries) index = wrap(index, level_.entries);
    } else {
      u64 draws = 0;
      for (int d = 0; d < dims(); ++d) draws ^= u64{coordinate(corner, d)} << (d * (64 / dims()));
      index = random_word(draws) & (level_.entries - 1);
    }
    return level_.first_entry + index;
  }

  // The corner's weight, or its derivative with respect to input `varied`.
  SMALT_INLINE Real weight(int corner, int varied = -1) const {
    Real product(1.F);
    for (int d = 0; d < dims(); ++d) {
      const Real upper = d == varied ? upper_weight_[d].slope : upper_weight_[d].value;
      const Real lower = d == varied ? -upper : -upper + 1.F;
      const Real factor = (corner >> d & 1) != 0 ? upper : lower;
      product = d == 0 ? factor : product * factor;
    }
    return product;
  }

  // A corner drawn with probability that follows the weights.
  SMALT_INLINE int drawn_corner(int level, int row) const {
    const u32 word = random_word(pass_.first_row + row + level * pass_.batch);
    const float uniform = static_cast<float>(word >> 9) * 0x1p-23F;
    int corner = 0;
    for (int d = 0; d < dims(); ++d) corner |= int{uniform < primal(upper_weight_[d])} << d;
    return corner;
  }

  // The table's entry number `at`.
  SMALT_INLINE void read(i64 at, Real (&values)[kFeatures]) const {
    const auto part = [&](int s, int f) -> float {
      const View<const float> plane = pass_.table.plane[s];
      return plane.empty() ? 0.F : plane[at * features() + f];
    };
    if constexpr (Features > 0) {  // One wide load.
      struct alignas(min(4 * kFeatures, 16)) Entry {
        float feature[kFeatures];
      };
      const Entry loaded = pass_.table.plane[0].template as<const Entry>()[at];
      for (int f = 0; f < Features; ++f) {
        values[f] = make_jet<Order>([&](int s) { return s == 0 ? loaded.feature[f] : part(s, f); });
      }
    } else {
      for (int f = 0; f < features(); ++f) {
        values[f] = make_jet<Order>([&](int s) { return part(s, f); });
      }
    }
  }

  // Adds the share of a corner, whose entry is `at`, to the input's gradient in `totals`.
  SMALT_INLINE void add_slopes(int corner, i64 at, const Real (&upstream)[kFeatures],
                               float (&totals)[kDims]) const {
    Real values[kFeatures];
    read(at, values);
    Real dot(0.F);
    for (int f = 0; f < features(); ++f) dot = dot + upstream[f] * values[f];
    for (int d = 0; d < dims(); ++d) totals[d] += highest(dot * weight(corner, d));
  }

  SMALT_INLINE void read_gradient(int level, int row, Real (&values)[kFeatures]) const {
    for (int f = 0; f < features(); ++f) {
      values[f] = pass_.output.load<Order>(row, level * features() + f);
    }
  }

 private:
  SMALT_INLINE u32 coordinate(int corner, int d) const { return lower_[d] + (corner >> d & 1); }

  // As a GPU converts to a signed integer.
  static SMALT_INLINE u32 saturate(float whole) {
    if (abs(whole) < 0x1p31F) return static_cast<u32>(static_cast<i32>(whole));
    return whole > 0 ? 0x7fffffffU : whole < 0 ? 0x80000000U : 0;
  }

  // Rare, and kept out of the unrolled loops.
  __attribute__((noinline)) static u32 wrap(u32 index, u32 entries) { return index % entries; }
  __attribute__((noinline)) static u32 random_word(u64 draws) {
    return Pcg32(kGridSeed).skip(draws).next();
  }

  const GridPass& pass_;
  const GridLevel& level_;
  u32 lower_[kDims];
  Dual<Real> upper_weight_[kDims];
};

}  // namespace smalt::nn
