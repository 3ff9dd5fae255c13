// Consecutive GEMMs of a wide MLP, forward or backward, with their activations or slopes fused in.
//
// A block takes 128 rows through every step, while the weights stream past from the L2 cache. A
// result of up to 256 columns stays in registers as the next step's left operand. A wider one takes
// a launch of its own, in which blocks share out its tiles of columns.
#pragma once

#include "backends/cuda/mlp/signs.cuh"
#include "backends/cuda/mlp/wide/stream.cuh"

namespace smalt::cuda {

// Walks through a block's tasks, their steps and those steps' chunks, ahead of the GEMMs.
class ChainOperands {
 public:
  SMALT_INLINE explicit ChainOperands(const ChainArguments& arguments) : arguments_(arguments) {}

  SMALT_INLINE bool done() const { return task_ >= arguments_.tasks; }

  template <class Copy>
  SMALT_INLINE void next(const Copy& copy) {
    const ChainStep& step = arguments_.steps[step_];
    const int bytes = step.columns * kChunk * 2;
    copy(2 * kChunkBytes, step.weights + i64{column_tile_ * step.chunks() + chunk_} * bytes, bytes);
    if (const int column = chunk_ * kChunk - step.held; column >= 0) {
      const bool second = column >= step.streamed[0].columns;
      const TiledArray& array = step.streamed[second];
      const int own = second ? column - step.streamed[0].columns : column;
      copy(0, array.at(2 * row_tile_, own), kChunkBytes);
      copy(kChunkBytes, array.at(2 * row_tile_ + 1, own), kChunkBytes);
    }
    if (++chunk_ < step.chunks()) return;
    chunk_ = 0;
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
  int chunk_ = 0;
};

template <class T, int Stages, int Widest>
class ChainWarpgroup {
 public:
  SMALT_INLINE ChainWarpgroup(Group& group, const ChainArguments& arguments)
      : arguments_(arguments), stream_(group, ChainOperands(arguments)) {}

  template <ChainRun... Runs>
  SMALT_INLINE void run() {
    for (int task = blockIdx.x; task < arguments_.tasks; task += gridDim.x) {
      row_tile_ = task / arguments_.column_tiles * 2 + index_;
      column_tile_ = task % arguments_.column_tiles;
      int step = 0;
      (repeat<Runs>(step), ...);
    }
    if (is_same<T, Half> && strayed_) arguments_.report->strayed = 1;
  }

 private:
  // The loop also keeps the assembler from overlapping two steps, for which registers are too few.
  template <ChainRun R>
  SMALT_INLINE void repeat(int& next) {
#pragma unroll 1
    for (bool ended = false; !ended;) {
      const ChainStep& step = arguments_.steps[next++];
      ended = R.epilogue == Epilogue::store || step.ends_run;
      Signs signs{};
      if constexpr (R.epilogue == Epilogue::apply_slopes) signs = fetch_slopes<R>(step);
      Accumulator<R.columns> sums = multiply<R>(step);
      if constexpr (R.epilogue == Epilogue::activate) activate<R>(step, sums);
      if constexpr (R.epilogue == Epilogue::apply_slopes) apply_slopes<R>(step, sums, signs);
      if constexpr (R.epilogue == Epilogue::store) store<R>(sums);
      if constexpr (R.epilogue != Epilogue::store) write_result<R>(step.result);
    }
  }

  template <ChainRun R>
  SMALT_INLINE Accumulator<R.columns> multiply(const ChainStep& step) {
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
    const auto weights = [](u32 stage) {
      return SmemDescriptor<kCoreMatrixBytes, R.columns * 16, false>{stage + 2 * kChunkBytes};
    };
    fence_held<R.held>();
    SMALT_UNROLL
    for (int first = 0; first < R.held; first += kChunk) {
      stream_.multiply([&](u32 stage) {
        wgmma_fence();
        SMALT_UNROLL
        for (int k = 0; k < kChunk; k += 16) {
          mma_k16<T, R.columns>(sums.value, &held_.pair[(first + k) / 4],
                                weights(stage).advanced(0, k), true);
        }
      });
    }
#pragma unroll 1
    for (int chunk = step.streamed_chunks(); chunk > 0; --chunk) {
      stream_.multiply([&](u32 stage) {
        wgmma_fence();
        warpgroup_gemm<T, kChunk, true>(sums, RowTile{stage + index_ * kChunkBytes}.k_major(),
                                        weights(stage));
      });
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

  // This thread's first word of 16 bytes. Its others follow every kWarpgroupSize words.
  template <ChainRun R>
  SMALT_INLINE uint4* slopes_of(const ChainStep& step) const {
    constexpr int kWords = R.activation == nn::Activation::relu ? 1 : R.columns / 16;
    const i64 tile = i64{row_tile_} * arguments_.column_tiles + column_tile_;
    return reinterpret_cast<uint4*>(step.slopes) + tile * kWords * kWarpgroupSize +
           threadIdx.x % kWarpgroupSize;
  }

  template <ChainRun R>
  SMALT_INLINE void activate(const ChainStep& step, const Accumulator<R.columns>& sums) {
    constexpr bool kRelu = R.activation == nn::Activation::relu;
    uint4* const kept = slopes_of<R>(step);
    Fragment<R.columns> result;
    SMALT_UNROLL
    for (int word = 0; word < R.columns / 16; ++word) {
      Fragment<16> slopes;
      SMALT_UNROLL
      for (int i = 4 * word; i < 4 * word + 4; ++i) {
        const auto first = activate_quickly(R.activation, sums.value[2 * i]);
        const auto second = activate_quickly(R.activation, sums.value[2 * i + 1]);
        result.pair[i] = kRelu ? pack<T, true>(sums.value[2 * i], sums.value[2 * i + 1])
                               : pack<T>(first.value, second.value);
        slopes.pair[i % 4] = pack<T>(first.slope, second.slope);
      }
      if (!kRelu && step.slopes != nullptr) {
        __stcg(kept + word * kWarpgroupSize, bit_cast<uint4>(slopes));
      }
    }
    // An infinite input spoils all of its row's sums. The activation might hide that, but not NaN.
    if (!is_finite(sums.value[0])) result.pair[0] = kTwoNans;
    if (!is_finite(sums.value[2])) result.pair[1] = kTwoNans;
    strayed_ |= !is_finite(sums.value[0]) || !is_finite(sums.value[2]);
    if (kRelu && step.slopes != nullptr) __stcg(kept, bit_cast<uint4>(signs_of(result)));
    SMALT_UNROLL
    for (int i = 0; i < R.columns / 4; ++i) held_.pair[i] = result.pair[i];
  }

  // Signs come now. Other slopes would not fit beside the GEMM, so they come as far as the cache.
  template <ChainRun R>
  SMALT_INLINE Signs fetch_slopes(const ChainStep& step) const {
    if constexpr (R.activation == nn::Activation::relu) {
      return bit_cast<Signs>(__ldcs(slopes_of<R>(step)));
    } else {
      prefetch_tile<R.columns * kTileRows * 2>(slopes_of<R>(step) - threadIdx.x % kWarpgroupSize);
      return {};
    }
  }

  template <ChainRun R>
  SMALT_INLINE void apply_slopes(const ChainStep& step, const Accumulator<R.columns>& gradient,
                                 const Signs& signs) {
    Fragment<16> slopes;
    SMALT_UNROLL
    for (int i = 0; i < R.columns / 4; ++i) {
      const float first = gradient.value[2 * i];
      const float second = gradient.value[2 * i + 1];
      if constexpr (R.activation == nn::Activation::relu) {
        held_.pair[i] = pack<T>(first, second) & positive(signs, i);
      } else {
        if (i % 4 == 0) {
          slopes = bit_cast<Fragment<16>>(__ldcs(slopes_of<R>(step) + i / 4 * kWarpgroupSize));
        }
        const u32 pair = slopes.pair[i % 4];
        held_.pair[i] = pack<T>(first * unpack<T>(pair, 0), second * unpack<T>(pair, 1));
      }
    }
  }

  // Each of a warp's stores is one whole core matrix.
  template <ChainRun R>
  SMALT_INLINE void write_result(const TiledArray& result) const {
    if (result.data == nullptr) return;
    u32* own = reinterpret_cast<u32*>(result.at(row_tile_, column_tile_ * R.columns)) +
               warp_in_warpgroup() * 64 + lane();
    SMALT_UNROLL
    for (int i = 0; i < R.columns / 4; ++i) __stcg(own + i / 2 * 256 + i % 2 * 32, held_.pair[i]);
  }

  template <ChainRun R>
  SMALT_INLINE void store(const Accumulator<R.columns>& sums) {
    Matrix output = arguments_.output;
    output.dtype = R.stored;
    const int first_column = column_tile_ * R.columns + lane() % 4 * 2;
    const int columns = static_cast<int>(output.columns) - first_column;
    SMALT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = row_tile_ * kTileRows + warp_in_warpgroup() * 16 + half * 8 + lane() / 4;
      if (row >= output.rows) continue;
      const float scale = arguments_.row_scales != nullptr ? arguments_.row_scales[row] : 1;
      SMALT_UNROLL
      for (int i = 0; i < R.columns / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column >= columns) continue;
        const float sum = nn::finite_or_nan(sums.value[i / 2 * 4 + 2 * half + i % 2]);
        strayed_ |= is_nan(sum);
        float value = nn::activate(R.activation, sum) * scale * arguments_.factor;
        if (arguments_.accumulate) value += output.load(row, first_column + column);
        output.store(row, first_column + column, value);
      }
    }
  }

  const ChainArguments& arguments_;
  OperandStream<Stages, wide_stage_bytes(Widest), ChainOperands> stream_;
  int index_ = warpgroup_index();
  int row_tile_ = 0;  // Of 64 rows.
  int column_tile_ = 0;
  Fragment<Widest> held_;
  bool strayed_ = false;
};

// No run has more than `Widest` columns.
template <DType Precision, int Stages, int Widest, ChainRun... Runs>
struct Chain {
  ChainArguments arguments;

  SMALT_INLINE void operator()(Group& group) const {
    using T = typename Storage<Precision>::type;
    ChainWarpgroup<T, Stages, Widest>(group, arguments).template run<Runs...>();
  }
};

}  // namespace smalt::cuda
