// The gradient of a wide MLP's weights: for each layer deltas^T * inputs, a GEMM whose K is the
// batch's rows in every component.
//
// A block takes 128 units and `Columns` inputs of one layer, over one partial sum's share of the
// rows. In float16 each row has a scale of its own. So the deltas pass through registers, where
// they are brought to the batch's largest scale.
#pragma once

#include "backends/cuda/mlp/wide/operands.cuh"
#include "backends/cuda/mlp/wide/stream.cuh"

namespace smalt::cuda {

// A block's work. Blocks that read the same rows are neighbours, and so share them through the L2
// cache.
struct GradientTask {
  int part = 0;
  int first_unit;
  int first_column;
  int partial;
  int first_tile;  // Of rows.
  int end_tile;

  SMALT_INLINE GradientTask(const WeightGradientArguments& arguments, int columns) {
    int tile = blockIdx.x % arguments.tiles;
    while (tile >= arguments.parts[part].tiles) tile -= arguments.parts[part++].tiles;
    const int across = ceil_div(arguments.parts[part].inputs, columns);
    first_unit = tile / across * kWideRows;
    first_column = tile % across * columns;
    partial = blockIdx.x / arguments.tiles;
    first_tile = static_cast<int>(i64{arguments.row_tiles} * partial / arguments.partials);
    end_tile = static_cast<int>(i64{arguments.row_tiles} * (partial + 1) / arguments.partials);
  }
};

// Walks through a task's components, their tiles and those tiles' stages, ahead of the GEMMs.
template <DType Precision, int Columns>
class GradientOperands {
  static constexpr int kColumnBytes = kTileRows * operand_bytes(Precision);

 public:
  static constexpr int kDeltaStages = Precision == DType::float32 ? kWideRows / Columns : 0;
  static constexpr int kDeltaBytes = kTileRows * kColumnBytes;  // For each warpgroup.
  static constexpr int kFirstInput = kDeltaStages > 0 ? 0 : 2 * kDeltaBytes;

  SMALT_INLINE GradientOperands(const WeightGradientArguments& arguments, const GradientTask& task)
      : arguments_(arguments), task_(task) {}

  SMALT_INLINE bool done() const { return component_ >= arguments_.components; }

  // What lies past an operand's last column is left as it was. Its results are not stored.
  template <class Copy>
  SMALT_INLINE void next(const Copy& copy) {
    const GradientPart& part = arguments_.parts[task_.part];
    const auto copy_columns = [&](int to, u8* sweep, int start, int width, int first, int most) {
      const TiledArray array{sweep + i64{start} * arguments_.row_tiles * kColumnBytes, width};
      if (first >= width) return;
      copy(to, array.at<Precision>(tile_, first), min(width - first, most) * kColumnBytes);
    };
    if (kDeltaStages == 0 || stage_ < kDeltaStages) {
      copy_columns(0, arguments_.deltas[component_], part.first_delta, part.deltas,
                   task_.first_unit + stage_ * Columns, kDeltaStages == 0 ? kWideRows : Columns);
    }
    if (stage_++ < kDeltaStages) return;
    copy_columns(kFirstInput, arguments_.inputs[component_], part.first_input, part.inputs,
                 task_.first_column, Columns);
    stage_ = 0;
    if (++tile_ < task_.end_tile) return;
    tile_ = task_.first_tile;
    ++component_;
  }

 private:
  const WeightGradientArguments& arguments_;
  GradientTask task_;
  int component_ = 0;
  int tile_ = task_.first_tile;
  int stage_ = 0;
};

template <DType Precision, int Stages, int Columns>
struct WideGradient : WeightGradientArguments {
  using T = Limb<Precision>;
  using Operands = GradientOperands<Precision, Columns>;
  static constexpr int kLimbs = limbs_of(Precision);
  static constexpr bool kScaled = Precision == DType::float16;

  SMALT_INLINE void operator()(Group& group) const {
    if (Precision == DType::float32 && redo.is_needless()) return;
    const GradientTask task(*this, Columns);
    const GradientPart& part = parts[task.part];
    OperandStream<Stages, gradient_stage_bytes(Precision, Columns), Operands> stream(group,
                                                                                     {*this, task});
    const int index = warpgroup_index();
    const float common = kScaled ? bit_cast<float>(report->largest_scale) : 1;
    const bool sums_biases = part.biases >= 0 && task.first_column == 0;

    Accumulator<Columns> sums{};
    Accumulator<Columns> of_stage;
    float of_biases[2] = {};
#pragma unroll 1
    for (int component = 0; component < components; ++component) {
      Scales upcoming = scales_of(component, task.first_tile);
#pragma unroll 1
      for (int tile = task.first_tile; tile < task.end_tile; ++tile) {
        Fragment<kTileRows> left[kLimbs];
        const auto take_deltas = [&](u32 address) __attribute__((always_inline)) {
          SMALT_UNROLL
          for (int limb = 0; limb < kLimbs; ++limb) {
            left[limb] = load_deltas({address}, limb, upcoming, reciprocal(common));
          }
          upcoming = scales_of(component, tile + 1);
          if (sums_biases && component == 0) add_columns(of_biases, left);
        };
        SMALT_UNROLL
        for (int half = 0; half < Operands::kDeltaStages; ++half) {
          stream.multiply([&](u32 stage) __attribute__((always_inline)) {
            if (Operands::kDeltaStages == 1) take_deltas(stage + index * Operands::kDeltaBytes);
            if (Operands::kDeltaStages == 2 && half == index) take_deltas(stage);
            wgmma_fence();  // The stream commits a group, even an empty one.
          });
        }
        stream.multiply([&](u32 stage) __attribute__((always_inline)) {
          if (Operands::kDeltaStages == 0) take_deltas(stage + index * Operands::kDeltaBytes);
          multiply(kLimbs == 1 ? sums : of_stage, left, {stage + Operands::kFirstInput});
        });
        stream.finish();  // The other warpgroup keeps the tensor cores busy meanwhile.
        SMALT_UNROLL
        for (Fragment<kTileRows>& limb : left) fence_registers(limb);
        kLimbs == 1 ? fence_registers(sums) : add_stage(sums, of_stage);
      }
    }

    float* const partial = partial_sums + task.partial * partial_stride;
    const int upper = task.first_unit + index * kTileRows + warp_in_warpgroup() * 16 + lane() / 4;
    store(sums, common, part, partial, upper, task.first_column + lane() % 4 * 2);
    if (sums_biases && lane() % 4 == 0) {
      if (upper < part.units) partial[part.biases + upper] = of_biases[0] * common;
      if (upper + 8 < part.units) partial[part.biases + upper + 8] = of_biases[1] * common;
    }
    if (loss >= 0 && blockIdx.x % tiles == 0) {
      float total = 0;
      for (const i64 i : group.each(ceil_div(losses.size() - task.partial, partials))) {
        total += losses[task.partial + i * partials];
      }
      total = group.sum(total);
      if (threadIdx.x == 0) partial[loss] = total;
    }
  }

 private:
  // Those of the rows that this thread has in a tile's fragment: two in every eight.
  struct Scales {
    float2 pair[kTileRows / 8];
  };

  SMALT_INLINE Scales scales_of(int component, int tile) const {
    Scales scales{};
    const auto* own = reinterpret_cast<const float2*>(row_scales) + lane() % 4 +
                      (component * row_tiles + min(tile, row_tiles - 1)) * (kTileRows / 2);
    SMALT_UNROLL
    for (int i = 0; i < kTileRows / 8 && kScaled; ++i) scales.pair[i] = __ldca(own + 4 * i);
    return scales;
  }

  // Transposed: the fragment's rows are units, and its columns the batch's rows.
  static SMALT_INLINE Fragment<kTileRows> load_deltas(StagedTile<Precision> tile, int limb,
                                                      const Scales& scales, float factor) {
    const int core = lane() / 8;
    const auto own =
        tile.mn_major(limb).advanced(16 * warp_in_warpgroup() + core % 2 * 8, core / 2 * 8);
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

  // Adds to the sums, or with limbs replaces them.
  static SMALT_INLINE void multiply(Accumulator<Columns>& sums,
                                    Fragment<kTileRows> (&deltas)[kLimbs],
                                    StagedTile<Precision> inputs) {
    SMALT_UNROLL
    for (Fragment<kTileRows>& limb : deltas) fence_registers(limb);
    if constexpr (kLimbs == 1) fence_registers(sums);
    wgmma_fence();
    for_each_product<Precision>([&](int left, int right, bool first) {
      SMALT_UNROLL
      for (int k = 0; k < kTileRows; k += 16) {
        mma_k16<T, Columns>(sums.value, &deltas[left].pair[k / 4],
                            inputs.mn_major(right).advanced(0, k), kLimbs == 1 || !first || k > 0);
      }
    });
  }

  // A product with ones.
  static SMALT_INLINE void add_columns(float (&totals)[2],
                                       const Fragment<kTileRows> (&deltas)[kLimbs]) {
    const u32 ones[2] = {pack<T>(1, 1), pack<T>(1, 1)};
    float of_tile[4] = {};
    SMALT_UNROLL
    for (int step = 4 * kLimbs - 1; step >= 0; --step) {
      mma_m16n8k16<T>(of_tile, &deltas[step / 4].pair[step % 4 * 4], ones);
    }
    totals[0] += of_tile[0];
    totals[1] += of_tile[2];
  }

  SMALT_INLINE void store(const Accumulator<Columns>& sums, float scale, const GradientPart& part,
                          float* partial, int upper, int first_column) const {
    const bool paired = (part.weights | part.pitch) % 2 == 0;
    const int columns = part.columns - first_column;
    float zero = 0;
    SMALT_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (upper + 8 * half >= part.units) continue;
      float* own = partial + part.weights + i64{upper + 8 * half} * part.pitch + first_column;
      SMALT_UNROLL
      for (int column = 0; column < Columns; column += 8) {
        const float first = sums.value[column / 2 + 2 * half];
        const float second = sums.value[column / 2 + 2 * half + 1];
        if (column < columns) zero = fma(first, 0.F, fma(second, 0.F, zero));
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
