// Rounding a wide MLP's weights, inputs and last deltas into the layouts that its GEMMs read.
// Whatever float16 cannot hold becomes NaN.
#pragma once

#include "backends/cuda/mlp/rows.cuh"
#include "backends/cuda/mlp/wide/arguments.cuh"

namespace smalt::cuda {

// A matrix becomes: for each tile of units, for each block of 8 columns, each unit's 16 bytes.
template <DType Precision>
struct PackWideWeights : PackWeightsArguments {
  using T = typename Storage<Precision>::type;

  SMALT_INLINE void operator()(Group& /*group*/) const {
    const WeightsToPack& own = matrices[blockIdx.x % count];
    const int first = blockIdx.x / count * blockDim.x + threadIdx.x;
    const int step = gridDim.x / count * blockDim.x;
    if (blockIdx.x == 0 && threadIdx.x == 0) *report = {};
    // In every 16 biases, each lane of a quad finds its own four together.
    for (int i = first; i < own.padded_units && own.biases != nullptr; i += step) {
      const int unit = i / 16 * 16 + i / 4 % 4 * 2 + i / 2 % 2 * 8 + i % 2;
      reinterpret_cast<float*>(own.packed)[i] = unit < own.units ? own.biases[unit] : 0;
    }
    const int blocks = (own.padded_columns[0] + own.padded_columns[1]) / 8;
    for (int word = first; word < own.padded_units * blocks; word += step) {
      const int unit = word / own.tile / blocks * own.tile + word % own.tile;
      int column = word / own.tile % blocks * 8;
      int end = own.columns[0];
      if (column >= own.padded_columns[0]) {
        column += own.columns[0] - own.padded_columns[0];
        end += own.columns[1];
      }
      const auto value = [&](int at) {
        if (unit >= own.units || at >= end) return 0.F;
        return own.source[i64{unit} * own.unit_stride + i64{at} * own.column_stride];
      };
      u32 pairs[4];
      SMALT_UNROLL
      for (int i = 0; i < 4; ++i) {
        pairs[i] = pack<T>(value(column + 2 * i), value(column + 2 * i + 1));
        if constexpr (is_same<T, Half>) pairs[i] = propagate_nan(pairs[i], pairs[i]);
      }
      reinterpret_cast<uint4*>(own.packed + own.bias_bytes())[word] = bit_cast<uint4>(pairs);
    }
  }
};

// In the two kernels below, a block takes a tile of 64 rows, and a quad of lanes one of those.
struct QuadRow {
  static SMALT_INLINE i64 index() { return i64{blockIdx.x} * kTileRows + threadIdx.x / 4; }
  // Its pair of columns in the block of 8 that starts at `first`.
  static SMALT_INLINE int column(int first) { return first + lane() % 4 * 2; }
  static SMALT_INLINE u32& pair(const TiledArray& array, int first) {
    return reinterpret_cast<u32*>(array.at(blockIdx.x, first))[threadIdx.x];
  }
};

SMALT_INLINE void raise_to_largest(u32* largest, float own) {
  const u32 of_warp = __reduce_max_sync(~0U, bit_cast<u32>(own));
  if (lane() == 0 && of_warp > __ldcg(largest)) atomicMax(largest, of_warp);
}

// Rows past the end repeat the last, so that they are finite if it is.
template <DType Precision>
struct PackWideInputs : PackInputsArguments {
  using T = typename Storage<Precision>::type;

  SMALT_INLINE void operator()(Group& /*group*/) const {
    const int columns = static_cast<int>(input.columns);
    float largest = 0;
    with_float_type(input.dtype, [&]<class Source>(Source) {
      const Source* row = static_cast<const Source*>(input.data) +
                          input.offset(min(QuadRow::index(), input.rows - 1), 0);
      for (int first = 0; first < result.columns; first += kChunk) {
        const auto column = [&](int i) { return QuadRow::column(first + i / 2 * 8) + i % 2; };
        Source raw[kChunk / 4];
        SMALT_UNROLL
        for (int i = 0; i < kChunk / 4; ++i) {
          raw[i] = row[min(column(i), columns - 1) * input.column_stride];
        }
        const auto value = [&](int i) {
          const float x = map(float{raw[i]});
          largest = fmaxf(largest, abs(x));
          return column(i) < columns ? x : column(i) < padded ? nn::InputMap::kPad : 0;
        };
        SMALT_UNROLL
        for (int i = 0; i < kChunk / 4; i += 2) {
          QuadRow::pair(result, first + 4 * i) = pack<T>(value(i), value(i + 1));
        }
      }
    });
    if (tiny == nn::TinyInputs::together) raise_to_largest(&report->largest_input, largest);
    if (tiny == nn::TinyInputs::by_row && nn::is_tiny(largest_in_quad(largest))) {
      QuadRow::pair(result, 0) = kTwoNans;
    }
  }
};

// Applies the output activation and the loss. Rows past the end get deltas of zero.
template <DType Precision>
struct PackWideDeltas : PackDeltasArguments {
  using T = typename Storage<Precision>::type;

  SMALT_INLINE void operator()(Group& group) const {
    const i64 row = QuadRow::index();
    const int columns = row < sums.rows ? static_cast<int>(sums.columns) : 0;
    const auto output = [&](int column) {
      const float sum = has_sums ? sums.values<const float>()[sums.offset(row, column)] : 0;
      return nn::activate_with_slope(activation, sum);
    };
    const float brightness = loss == nn::Loss::relative_l2_luminance && columns > 0
                                 ? nn::luminance(columns, [&](int c) { return output(c).value; })
                                 : 0;

    // The deltas replace the sums, and wait there until their row's scale is known.
    __syncwarp();
    float total = 0;
    float largest = 0;
    for (int column = lane() % 4; column < columns; column += 4) {
      const nn::Dual<float> y = output(column);
      const nn::LossTerm term = nn::loss_term(loss, y.value, target.load(row, column), brightness);
      sums.store(row, column, term.gradient * y.slope);
      total += term.value;
      largest = fmaxf(largest, abs(term.gradient * y.slope));
    }
    __syncwarp();
    float factor = 1;
    if constexpr (is_same<T, Half>) {
      const float scale = scale_of_deltas(largest_in_quad(largest));
      if (lane() % 4 == 0) row_scales[row] = scale;
      raise_to_largest(&report->largest_scale, scale);
      factor = reciprocal(scale);
    }
    const auto delta = [&](int column) {
      return column < columns ? sums.values<const float>()[sums.offset(row, column)] * factor : 0;
    };
    for (int first = 0; first < result.columns; first += 8) {
      const int column = QuadRow::column(first);
      QuadRow::pair(result, first) = pack<T>(delta(column), delta(column + 1));
    }
    total = group.sum(total);
    if (threadIdx.x == 0) losses[blockIdx.x] = total;
  }

 private:
  // The power of two that brings the largest delta to between 2^6 and 2^7, which leaves room for
  // those of the hidden layers to grow or to shrink.
  static SMALT_INLINE float scale_of_deltas(float largest) {
    return clamp(power_below(largest) * 0x1p-6F, 0x1p-126F, 0x1p126F);
  }
};

}  // namespace smalt::cuda
