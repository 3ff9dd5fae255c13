// Consecutive GEMMs of one sweep through a wide MLP, with their epilogues fused in.
//
// A block takes 128 rows through every step, while the weights stream past from the L2 cache. A
// 16-bit result of up to 256 columns stays in registers as the next step's left operand. Any other
// takes a launch of its own, in which blocks share out its tiles of columns.
#pragma once

#include "backends/cuda/mlp/wide/epilogues.cuh"
#include "backends/cuda/mlp/wide/stream.cuh"

namespace smalt::cuda {

// Walks through a block's tasks, their steps and those steps' stages, ahead of the GEMMs. A stage
// has `Depth` of the summed dimension: each warpgroup's left operand, and then the weights.
template <DType Precision, int Depth>
class ChainOperands {
 public:
  static constexpr int kLineBytes = Depth * operand_bytes(Precision);
  static constexpr int kTileBytes = kTileRows * kLineBytes;

  SMALT_INLINE explicit ChainOperands(const ChainArguments& arguments) : arguments_(arguments) {}

  SMALT_INLINE bool done() const { return task_ >= arguments_.tasks; }

  template <class Copy>
  SMALT_INLINE void next(const Copy& copy) {
    const ChainStep& step = arguments_.steps[step_];
    const int stages = (step.held + step.streamed_columns()) / Depth;
    const int bytes = step.columns * kLineBytes;
    copy(2 * kTileBytes, step.weights + i64{column_tile_ * stages + stage_} * bytes, bytes);
    if (const int column = stage_ * Depth - step.held; column >= 0) {
      const bool second = column >= step.streamed[0].columns;
      const TiledArray& array = step.streamed[second];
      const int own = second ? column - step.streamed[0].columns : column;
      copy(0, array.at<Precision>(2 * row_tile_, own), kTileBytes);
      copy(kTileBytes, array.at<Precision>(2 * row_tile_ + 1, own), kTileBytes);
    }
    if (++stage_ < stages) return;
    stage_ = 0;
    if (++step_ < arguments_.count) return;
    step_ = 0;
    task_ += gridDim.x;
    row_tile_ = task_ / arguments_.column_tiles;
    column_tile_ = task_ - row_tile_ * arguments_.column_tiles;
  }

 private:
  const ChainArguments& arguments_;
  int task_ = blockIdx.x;
  int row_tile_ = task_ / arguments_.column_tiles;
  int column_tile_ = task_ % arguments_.column_tiles;
  int step_ = 0;
  int stage_ = 0;
};

template <DType Precision, int Stages, int Depth, int Widest>
class ChainWarpgroup {
  using T = Limb<Precision>;
  using Operands = ChainOperands<Precision, Depth>;
  static constexpr int kLimbs = limbs_of(Precision);

 public:
  SMALT_INLINE ChainWarpgroup(Group& group, const ChainArguments& arguments)
      : arguments_(arguments), stream_(group, Operands(arguments)) {}

  template <ChainRun... Runs>
  SMALT_INLINE void run() {
    for (int task = blockIdx.x; task < arguments_.tasks; task += gridDim.x) {
      row_tile_ = task / arguments_.column_tiles * 2 + index_;
      column_tile_ = task % arguments_.column_tiles;
      int step = 0;
      (repeat<Runs>(step), ...);
    }
  }

 private:
  // The loop also keeps the assembler from overlapping two steps, for which registers are too few.
  template <ChainRun R>
  SMALT_INLINE void repeat(int& next) {
#pragma unroll 1
    for (bool ended = false; !ended;) {
      const ChainStep& step = arguments_.steps[next++];
      ended = R.epilogue == Epilogue::store || step.ends_run;
      const ChainEpilogue<Precision, R> epilogue(arguments_, step, row_tile_, column_tile_);
      Accumulator<R.columns> sums = multiply<R>(step);
      bool strayed = false;
      if constexpr (R.epilogue == Epilogue::store) {
        epilogue.store(sums, strayed);
      } else if constexpr (R.epilogue == Epilogue::activate) {
        hand_on(step, epilogue.activate(sums, strayed));
      } else {
        hand_on(step, epilogue.apply_slopes(sums));
      }
      if (Precision == DType::float16 && strayed) arguments_.report->strayed = 1;
    }
  }

  template <int Columns>
  SMALT_INLINE void hand_on(const ChainStep& step,
                            const LimbFragments<Precision, Columns>& result) {
    SMALT_UNROLL
    for (int i = 0; i < Columns / 4; ++i) held_.pair[i] = result.limb[0].pair[i];
    if (step.result.data == nullptr) return;
    result.write(step.result.at<Precision>(row_tile_, column_tile_ * Columns));
  }

  template <ChainRun R>
  SMALT_INLINE Accumulator<R.columns> multiply(const ChainStep& step) {
    static_assert(R.held == 0 || kLimbs == 1);
    Accumulator<R.columns> sums{};
    if constexpr (R.biases) {
      const float4* own = reinterpret_cast<const float4*>(step.biases + column_tile_ * R.columns);
      SMALT_UNROLL
      for (int i = 0; i < R.columns / 2; i += 8) {
        const float4 four = __ldca(own + i / 2 + lane() % 4);
        const float values[8] = {four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w};
        SMALT_UNROLL
        for (int j = 0; j < 8; ++j) sums.value[i + j] = values[j];
      }
    }
    fence_registers(sums);
    const auto weights = [](u32 stage, int limb) {
      return SmemDescriptor<kCoreMatrixBytes, kLimbs * R.columns * 16, false>{
          stage + 2 * Operands::kTileBytes + limb * R.columns * 16};
    };
    fence_held<R.held>();
    SMALT_UNROLL
    for (int first = 0; first < R.held; first += Depth) {
      stream_.multiply([&](u32 stage) {
        wgmma_fence();
        SMALT_UNROLL
        for (int k = 0; k < Depth; k += 16) {
          mma_k16<T, R.columns>(sums.value, &held_.pair[(first + k) / 4],
                                weights(stage, 0).advanced(0, k), true);
        }
      });
    }
    Accumulator<R.columns> of_stage;
#pragma unroll 1
    for (int rest = step.streamed_columns(); rest > 0; rest -= Depth) {
      stream_.multiply([&](u32 stage) __attribute__((always_inline)) {
        const StagedTile<Precision> tile{stage + index_ * Operands::kTileBytes};
        wgmma_fence();
        for_each_product<Precision>([&](int left, int right, bool first) {
          SMALT_UNROLL
          for (int k = 0; k < Depth; k += 16) {
            mma_k16<T, R.columns>(
                kLimbs == 1 ? sums.value : of_stage.value, tile.k_major(left).advanced(0, k),
                weights(stage, right).advanced(0, k), kLimbs == 1 || !first || k > 0);
          }
        });
      });
      if constexpr (kLimbs > 1) {
        stream_.finish();  // The other warpgroup keeps the tensor cores busy meanwhile.
        add_stage(sums, of_stage);
      }
    }
    stream_.finish();
    fence_registers(sums);
    fence_held<R.held>();
    return sums;
  }

  template <int Columns>
  SMALT_INLINE void fence_held() {
    SMALT_UNROLL
    for (int i = 0; i < Columns / 4; ++i) asm volatile("" : "+r"(held_.pair[i])::"memory");
  }

  const ChainArguments& arguments_;
  OperandStream<Stages, (kWideRows + Widest) * Operands::kLineBytes, Operands> stream_;
  int index_ = warpgroup_index();
  int row_tile_ = 0;  // Of 64 rows.
  int column_tile_ = 0;
  Fragment<Widest> held_;
};

// No run has more than `Widest` columns.
template <DType Precision, int Stages, int Depth, int Widest, ChainRun... Runs>
struct Chain {
  ChainArguments arguments;

  SMALT_INLINE void operator()(Group& group) const {
    if (Precision == DType::float32 && arguments.redo.is_needless()) return;
    ChainWarpgroup<Precision, Stages, Depth, Widest>(group, arguments).template run<Runs...>();
  }
};

}  // namespace smalt::cuda
