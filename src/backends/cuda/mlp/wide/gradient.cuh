// The gradient of a wide layer's weights: deltas^T * inputs, a GEMM whose K is the batch's rows.
//
// A block takes 128 units and `Columns` inputs, over one partial sum's share of the rows. In
// float16 each row's deltas have a scale of their own. So they pass through registers, where they
// are brought to the batch's largest scale.
#pragma once

#include "backends/cuda/mlp/rows.cuh"
#include "backends/cuda/mlp/wide/stream.cuh"

namespace smalt::cuda {

template <int Columns>
struct GradientOperands {
  const WeightGradientArguments& arguments;
  int first_unit;
  int first_column;
  int tile;
  int end;

  SMALT_INLINE bool done() const { return tile >= end; }

  template <class Copy>
  SMALT_INLINE void next(const Copy& copy) {
    const int units = min(arguments.deltas.columns - first_unit, kWideRows);
    copy(0, arguments.deltas.at(tile, first_unit), units * kTileRows * 2);
    copy(2 * kChunkBytes, arguments.inputs.at(tile, first_column), Columns * kTileRows * 2);
    ++tile;
  }
};

template <DType Precision, int Stages, int Columns>
struct WideGradient : WeightGradientArguments {
  using T = typename Storage<Precision>::type;
  static constexpr bool kScaled = Precision == DType::float16;

  SMALT_INLINE void operator()(Group& group) const {
    // Blocks that read the same rows are neighbours, and so share them through the L2 cache.
    const int across = inputs.columns / Columns;
    const int down = ceil_div(deltas.columns, kWideRows);
    const int partial = blockIdx.x / across / down;
    const GradientOperands<Columns> own{
        *this, static_cast<int>(blockIdx.x / across % down) * kWideRows,
        static_cast<int>(blockIdx.x % across) * Columns,
        static_cast<int>(i64{row_tiles} * partial / partials),
        static_cast<int>(i64{row_tiles} * (partial + 1) / partials)};
    OperandStream<Stages, wide_stage_bytes(Columns), GradientOperands<Columns>> stream(group, own);
    const int index = warpgroup_index();
    const float common = kScaled ? bit_cast<float>(report->largest_scale) : 1;
    const bool sums_biases = biases != nullptr && own.first_column == 0;

    Accumulator<Columns> sums{};
    float of_biases[4] = {};
    Scales upcoming = scales_of(own.tile);
#pragma unroll 1
    for (int tile = own.tile; tile < own.end; ++tile) {
      Fragment<kTileRows> left;
      stream.multiply([&](u32 stage) __attribute__((always_inline)) {
        left = load_deltas(RowTile{stage + index * kChunkBytes}, upcoming, reciprocal(common));
        upcoming = scales_of(tile + 1);
        if (sums_biases) add_columns(of_biases, left);
        fence_registers(left);
        fence_registers(sums);
        wgmma_fence();
        warpgroup_gemm<T, kTileRows, true>(sums, left, RowTile{stage + 2 * kChunkBytes}.mn_major());
      });
      stream.finish();  // The other warpgroup keeps the tensor cores busy meanwhile.
      fence_registers(left);
      fence_registers(sums);
    }

    const i64 offset = partial * partial_stride;
    const int upper = own.first_unit + index * kTileRows + warp_in_warpgroup() * 16 + lane() / 4;
    store(sums, common, offset, upper, own.first_column + lane() % 4 * 2);
    if (sums_biases && lane() % 4 == 0) {
      if (upper < gradient.rows) biases[offset + upper] = of_biases[0] * common;
      if (upper + 8 < gradient.rows) biases[offset + upper + 8] = of_biases[2] * common;
    }
    if (loss != nullptr && blockIdx.x % (across * down) == 0) {
      float total = 0;
      for (const i64 i : group.each(ceil_div(losses.size() - partial, partials))) {
        total += losses[partial + i * partials];
      }
      total = group.sum(total);
      if (threadIdx.x == 0) loss[offset] = total;
    }
  }

 private:
  // Those of the rows that this thread has in a tile's fragment: two in every eight.
  struct Scales {
    float2 pair[kTileRows / 8];
  };

  SMALT_INLINE Scales scales_of(int tile) const {
    Scales scales{};
    const auto* own = reinterpret_cast<const float2*>(row_scales) + lane() % 4;
    SMALT_UNROLL
    for (int i = 0; i < kTileRows / 8 && kScaled; ++i) {
      scales.pair[i] = __ldca(own + min(tile, row_tiles - 1) * (kTileRows / 2) + 4 * i);
    }
    return scales;
  }

  // Transposed: the fragment's rows are units, and its columns the batch's rows.
  static SMALT_INLINE Fragment<kTileRows> load_deltas(RowTile tile, const Scales& scales,
                                                      float factor) {
    const int core = lane() / 8;
    const auto own =
        tile.mn_major().advanced(16 * warp_in_warpgroup() + core % 2 * 8, core / 2 * 8);
    Fragment<kTileRows> deltas;
    SMALT_UNROLL
    for (int k = 0; k < kTileRows; k += 16) {
      ldmatrix_x4<true>(&deltas.pair[k / 4], own.advanced(0, k).address + lane() % 8 * 16);
    }
    SMALT_UNROLL
    for (int i = 0; i < kTileRows / 4 && kScaled; ++i) {
      const float2 pair = scales.pair[i / 2];
      deltas.pair[i] = multiply_pairs(deltas.pair[i], pack<Half>(pair.x * factor, pair.y * factor));
    }
    return deltas;
  }

  // A product with ones.
  static SMALT_INLINE void add_columns(float (&totals)[4], const Fragment<kTileRows>& deltas) {
    const u32 ones[2] = {pack<T>(1, 1), pack<T>(1, 1)};
    SMALT_UNROLL
    for (int k = 0; k < kTileRows; k += 16) mma_m16n8k16<T>(totals, &deltas.pair[k / 4], ones);
  }

  SMALT_INLINE void store(const Accumulator<Columns>& sums, float scale, i64 offset, int upper,
                          int first_column) const {
    float* const corner = static_cast<float*>(gradient.data) + offset;
    const bool paired = (reinterpret_cast<u64>(corner) / 4 | gradient.row_stride) % 2 == 0;
    const int columns = static_cast<int>(gradient.columns) - first_column;
    float zero = 0;
    SMALT_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (upper + 8 * half >= gradient.rows) continue;
      float* own = corner + gradient.offset(upper + 8 * half, first_column);
      SMALT_UNROLL
      for (int column = 0; column < Columns; column += 8) {
        const float first = sums.value[column / 2 + 2 * half];
        const float second = sums.value[column / 2 + 2 * half + 1];
        zero = fma(first, 0.F, fma(second, 0.F, zero));
        const float2 pair{first * scale, second * scale};
        const bool whole = paired && column + 1 < columns;
        if (whole) __stcg(reinterpret_cast<float2*>(own + column), pair);
        if (!whole && column < columns) __stcg(own + column, pair.x);
        if (!whole && column + 1 < columns) __stcg(own + column + 1, pair.y);
      }
    }
    if (kScaled && (is_nan(zero) || nn::is_tiny(bit_cast<float>(report->largest_input)))) {
      report->strayed = 1;
    }
  }
};

}  // namespace smalt::cuda
