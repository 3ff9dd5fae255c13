// Rounding a wide MLP's weights, and what each sweep starts from, into the layouts that its GEMMs
// read. Whatever float16 cannot hold becomes NaN.
#pragma once

#include "backends/cuda/mlp/wide/operands.cuh"

namespace smalt::cuda {

// A matrix becomes: for each tile of units, for each block of 8 columns, for each limb, each unit's
// 16 bytes.
template <DType Precision>
struct PackWideWeights : PackWeightsArguments {
  static constexpr int kLimbs = limbs_of(Precision);

  SMALT_INLINE void operator()(Group& /*group*/) const {
    if (redo.is_needless()) return;
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      *report = earlier != nullptr ? *earlier : RangeReport{};
      report->largest_scale = 0;
    }
    if (count == 0) return;
    const WeightsToPack& own = matrices[blockIdx.x % count];
    const int first = blockIdx.x / count * blockDim.x + threadIdx.x;
    const int step = gridDim.x / count * blockDim.x;
    // In every 16 biases, each lane of a quad finds its own four together.
    for (int i = first; i < own.padded_units && own.biases >= 0; i += step) {
      const int unit = i / 16 * 16 + i / 4 % 4 * 2 + i / 2 % 2 * 8 + i % 2;
      reinterpret_cast<float*>(packed + own.packed)[i] =
          unit < own.units ? parameters[own.biases + unit] : 0;
    }
    const int blocks = own.depth() / 8;
    for (int word = first; word < own.padded_units * blocks; word += step) {
      const int block = word / own.tile;
      const int within = word % own.tile;
      const Eight eight = read(own, block / blocks * own.tile + within, block % blocks * 8);
      Fragment<16> words[kLimbs];
      SMALT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Limbs<Precision> limbs(eight.value[2 * i], eight.value[2 * i + 1]);
        SMALT_UNROLL
        for (int limb = 0; limb < kLimbs; ++limb) {
          const u32 pair = limbs.pair[limb];
          words[limb].pair[i] = Precision == DType::float16 ? propagate_nan(pair, pair) : pair;
        }
      }
      uint4* const matrix = reinterpret_cast<uint4*>(packed + own.packed_matrix());
      SMALT_UNROLL
      for (int limb = 0; limb < kLimbs; ++limb) {
        matrix[i64{block * kLimbs + limb} * own.tile + within] = bit_cast<uint4>(words[limb]);
      }
    }
  }

 private:
  struct alignas(16) Eight {
    float value[8];
  };

  // `column` counts the padding between the two parts.
  SMALT_INLINE Eight read(const WeightsToPack& own, int unit, int column) const {
    int end = own.columns[0];
    if (column >= own.padded_columns[0]) {
      column += own.columns[0] - own.padded_columns[0];
      end += own.columns[1];
    }
    const int present = unit < own.units ? end - column : 0;
    const float* source =
        parameters + own.source + i64{unit} * own.unit_stride + i64{column} * own.column_stride;
    if (present >= 8 && own.column_stride == 1 && reinterpret_cast<u64>(source) % 16 == 0) {
      return *reinterpret_cast<const Eight*>(source);
    }
    Eight eight;
    SMALT_UNROLL
    for (int i = 0; i < 8; ++i) eight.value[i] = i < present ? source[i * own.column_stride] : 0;
    return eight;
  }
};

// In the two kernels below, a block takes a tile of 64 rows, and a quad of lanes one of those.
template <DType Precision>
struct QuadRow {
  static SMALT_INLINE i64 index() { return i64{blockIdx.x} * kTileRows + threadIdx.x / 4; }
  // Its pair of columns in the block of 8 that starts at `first`.
  static SMALT_INLINE int column(int first) { return first + lane() % 4 * 2; }
  static SMALT_INLINE void store(const TiledArray& array, int first,
                                 const Limbs<Precision>& limbs) {
    u32* own = reinterpret_cast<u32*>(array.at<Precision>(blockIdx.x, first)) + threadIdx.x;
    SMALT_UNROLL
    for (int limb = 0; limb < limbs_of(Precision); ++limb) {
      own[limb * kWideThreads] = limbs.pair[limb];
    }
  }
};

// Rows past the end repeat the last, so that they are finite if it is.
template <DType Precision>
struct PackWideInputs : PackInputsArguments {
  using Row = QuadRow<Precision>;

  SMALT_INLINE void operator()(Group& /*group*/) const {
    if (redo.is_needless()) return;
    const int columns = static_cast<int>(input.columns);
    float largest = 0;
    with_float_type(input.dtype, [&]<class Source>(Source) {
      const Source* row = static_cast<const Source*>(input.data) +
                          input.offset(min(Row::index(), input.rows - 1), 0);
      for (int first = 0; first < result.columns; first += kWideColumns) {
        const auto column = [&](int i) { return Row::column(first + i / 2 * 8) + i % 2; };
        Source raw[kWideColumns / 4];
        SMALT_UNROLL
        for (int i = 0; i < kWideColumns / 4; ++i) {
          raw[i] = row[min(column(i), columns - 1) * input.column_stride];
        }
        const auto value = [&](int i) {
          const float x = map(float{raw[i]});
          largest = fmaxf(largest, abs(x));
          return column(i) < columns ? x : column(i) < padded ? nn::InputMap::kPad : 0;
        };
        SMALT_UNROLL
        for (int i = 0; i < kWideColumns / 4; i += 2) {
          Row::store(result, first + 4 * i, {value(i), value(i + 1)});
        }
      }
    });
    if (tiny == nn::TinyInputs::together) raise_to_largest(&report->largest_input, largest);
    if (tiny == nn::TinyInputs::by_row && nn::is_tiny(largest_in_quad(largest))) {
      Row::store(result, 0, {nn::quiet_nan(), nn::quiet_nan()});
    }
  }
};

// Applies the output activation and the loss, if any. Rows past the end get zeros.
template <DType Precision>
struct PackWideSeeds : PackSeedsArguments {
  using Row = QuadRow<Precision>;

  SMALT_INLINE void operator()(Group& group) const {
    if (redo.is_needless()) return;
    const i64 row = Row::index();
    const int columns =
        target.data != nullptr && row < target.rows ? static_cast<int>(target.columns) : 0;
    const auto output = [&](int column) {
      const float sum =
          sums.data != nullptr ? sums.values<const float>()[sums.offset(row, column)] : 0;
      return nn::activate_with_slope(activation, sum);
    };
    const float brightness = loss == nn::Loss::relative_l2_luminance && columns > 0
                                 ? nn::luminance(columns, [&](int c) { return output(c).value; })
                                 : 0;
    const auto term = [&](int column) -> nn::LossTerm {
      if (column >= columns) return {};
      const nn::Dual<float> y = output(column);
      const nn::LossTerm own = nn::loss_term(loss, y.value, target.load(row, column), brightness);
      return {own.value, own.gradient * y.slope * factor};
    };

    float inverse = 1;
    if constexpr (Precision == DType::float16) {
      float largest = 0;
#pragma unroll 1
      for (int column = lane() % 4; column < columns; column += 4) {
        largest = fmaxf(largest, abs(term(column).gradient));
      }
      const float scale = scale_for(row, largest_in_quad(largest));
      if (lane() % 4 == 0) row_scales[row] = scale;
      if (reports_scale) raise_to_largest(&report->largest_scale, scale);
      inverse = reciprocal(scale);
    }
    float total = 0;
#pragma unroll 1
    for (int first = 0; first < result.columns; first += 8) {
      const nn::LossTerm left = term(Row::column(first));
      const nn::LossTerm right = term(Row::column(first) + 1);
      total += left.value + right.value;
      Row::store(result, first, {left.gradient * inverse, right.gradient * inverse});
    }
    if (losses == nullptr) return;
    total = group.sum(total);
    if (threadIdx.x == 0) losses[blockIdx.x] = total;
  }

 private:
  // A power of two that leaves the hidden layers' values room to grow or to shrink. A cross term is
  // bounded by the largest sums of its sweeps, which have ended. It seldom comes near that bound.
  SMALT_INLINE float scale_for(i64 row, float largest) const {
    constexpr float kSizeOfBound = 0x1p8F;
    constexpr float kSmallestSum = 0x1p-14F;
    float scale = largest * reciprocal(size);
    for (int index = 0; index < cross.count; ++index) {
      float bound = 1 / kSizeOfBound;
      for (int i = 0; i < cross.terms[index].order; ++i) {
        const int sweep = cross.terms[index].sweeps[i];
        bound *= cross.row_scales[sweep][row] *
                 fmaxf(bit_cast<float>(report->largest_sums[sweep]), kSmallestSum);
      }
      scale = fmaxf(scale, bound);
    }
    return clamp(power_below(scale), 0x1p-126F, 0x1p126F);
  }
};

template <DType Precision>
struct PackWideScales : MultiplyScalesArguments {
  SMALT_INLINE void operator()(Group& group) const {
    float largest = 0x1p-126F;
    for (const i64 row : group.items(rows)) {
      for (int c = 0; c < components; ++c) {
        const float product = of_deltas[c][row] * (of_inputs[c] != nullptr ? of_inputs[c][row] : 1);
        products[c * i64{rows} + row] = product;
        largest = fmaxf(largest, product);
      }
    }
    raise_to_largest(&report->largest_scale, fminf(largest, 0x1p126F));
  }
};

}  // namespace smalt::cuda
