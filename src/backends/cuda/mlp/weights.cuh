// A block's 16-bit copy of the weights in shared memory, and a warpgroup's accumulators for their
// gradients.
#pragma once

#include "backends/cuda/mlp/rows.cuh"

namespace smalt::cuda {

template <class T>
SMALT_INLINE T* shared_at(int offset) {
  return reinterpret_cast<T*>(target::shared_memory + offset);
}

// Words 0 to 31 hold each warp's largest delta, 32 to 63 its loss, and word 64 is for
// force_evaluation(). This is static shared memory, so it is no part of MlpPlan's layout.
SMALT_INLINE u32* spare_shared_memory() {
  __shared__ u32 words[65];
  return words;
}

// Makes ptxas compute `word` here. Left alone, it puts off work that nothing waits for, and spills
// that work's inputs meanwhile. It cannot move this store, whose predicate depends on `word` but is
// almost never true, and whose address nobody reads.
SMALT_INLINE void force_evaluation(u32 word) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 0xffb5a3c7; @p st.shared.u32 [%0], %1;}" ::"r"(
                   shared_address(spare_shared_memory() + 64)),
               "r"(word)
               : "memory");
}

// Which rows and units this block takes. In a divided launch, kParts adjacent blocks take the same
// rows, which they share through the L2 cache, and 64 units each. Otherwise kParts is 1.
template <MlpPlan P>
struct Block {
  static constexpr int kParts = P.parts();

  static SMALT_INLINE int index() { return blockIdx.x / kParts; }
  static SMALT_INLINE int count() { return gridDim.x / kParts; }
  static SMALT_INLINE int first_unit() { return blockIdx.x % kParts * kTileRows; }
};

// One layer's (outputs x inputs) matrix in shared memory, as rows of core matrices.
template <MlpPlan P, int Layer>
struct Weights {
  using T = typename Storage<P.shape.precision>::type;
  static constexpr int kIn = P.in(Layer);
  static constexpr int kOut = P.out(Layer);
  static constexpr int kRows = P.stored_rows(Layer);
  static constexpr int kOffset = P.weights(Layer);
  static constexpr int kRowStride = kRows == 8 ? 0 : kIn / 8 * kCoreMatrixBytes;

  // The right operands of input * W^T and of delta * W. Both describe the same bytes.
  static SMALT_INLINE SmemDescriptor<kRowStride, kCoreMatrixBytes, false> forward() {
    return {shared_address(target::shared_memory) + kOffset};
  }
  static SMALT_INLINE SmemDescriptor<kCoreMatrixBytes, kRowStride, true> backward() {
    return {shared_address(target::shared_memory) + kOffset};
  }

  // The whole block rounds this layer and the later ones from the float32 parameters. Weights that
  // float16 cannot hold become NaN. Returns NaN if the top layer has one, and otherwise zero.
  static SMALT_INLINE float load_all(const float* parameters) {
    u32 zeros = 0;
    if constexpr (P.has_weights(Layer)) zeros = load(parameters);
    if constexpr (Layer < P.top) return Weights<P, Layer + 1>::load_all(parameters);
    return unpack<Half>(zeros, 0) + unpack<Half>(zeros, 1);
  }

  static SMALT_INLINE u32 load(const float* parameters) {
    constexpr int kThreads = P.warpgroups * kWarpgroupSize;
    constexpr int kPieces = kRows * kIn / 8;
    constexpr int kFanIn = P.shape.fan_in(Layer);
    constexpr int kFanOut = P.shape.fan_out(Layer);
    constexpr int kInRun = P.in_run(Layer);
    constexpr int kOutRun = P.out_run(Layer);
    constexpr i64 kFirst = P.shape.weight_offset(Layer);
    u32 zeros = 0;
#pragma unroll 4
    for (int first = 0; first < kPieces; first += kThreads) {
      const u32 piece = first + threadIdx.x;  // One 16-byte row of one core matrix.
      if (kPieces % kThreads != 0 && piece >= kPieces) break;
      const int row = memory_column(piece / kIn * 8 + piece % 8, kOutRun);
      u32 pairs[4];
      SMALT_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const int column =
            memory_column(piece % kIn / 8 * 8, kInRun) + memory_column(2 * pair, kInRun);
        const float* source = parameters + kFirst + row * kFanIn + column;
        const bool row_exists = kFanOut == kOut || row < kFanOut;
        float2 values{};
        if constexpr (kFanIn % 2 == 0 && kFirst % 2 == 0) {
          if (row_exists && (kFanIn == kIn || column < kFanIn)) {
            values = __ldca(reinterpret_cast<const float2*>(source));
          }
        } else {
          if (row_exists && column < kFanIn) values.x = __ldca(source);
          if (row_exists && column + 1 < kFanIn) values.y = __ldca(source + 1);
        }
        pairs[pair] = pack<T>(values.x, values.y);
        if constexpr (is_same<T, Half>) {
          zeros = propagate_nan(zeros, pairs[pair]);
          pairs[pair] = propagate_nan(pairs[pair], pairs[pair]);
        }
      }
      shared_at<uint4>(kOffset)[piece] = bit_cast<uint4>(pairs);
    }
    if constexpr (P.shape.biases) {
      constexpr i64 kFirstBias = P.shape.bias_offset(Layer);
      for (int column = threadIdx.x; column < kOut; column += kThreads) {
        const int unit = memory_column(column, kOutRun);
        biases()[column] = unit < kFanOut ? parameters[kFirstBias + unit] : 0;
      }
    }
    return zeros;
  }

  static SMALT_INLINE float* biases() {
    constexpr int kAt = P.biases(Layer);
    return shared_at<float>(kAt);
  }
};

// A warpgroup's float32 gradients of the weights and biases of `Layer`, and in `later` of the
// layers above it. They stay in registers for the whole launch. This primary template ends the
// list.
template <MlpPlan P, int Layer, bool Present = P.sums_gradient(Layer)>
struct GradientAccumulators {
  template <class Visit>
  SMALT_INLINE void for_each_pair(const Visit& /*visit*/) {}
  SMALT_INLINE void fence_all() {}
};

template <MlpPlan P, int Layer>
struct GradientAccumulators<P, Layer, true> {
  using T = typename Storage<P.shape.precision>::type;
  static constexpr int kBlocks = P.accumulator_blocks(Layer);
  static constexpr int kColumns = P.accumulator_columns(Layer);
  static constexpr int kBiasBlocks = P.bias_blocks(Layer);
  static constexpr bool kTransposed = P.gradient_transposed(Layer);

  Accumulator<kColumns> weights[kBlocks];
  Accumulator<16> biases[max(kBiasBlocks, 1)];
  GradientAccumulators<P, Layer + 1> later;

  // Issues gradient += deltas^T * inputs for layer `Which`, and does not wait for it. K is the
  // tile's 64 rows, so both operands are MN-major.
  template <int Which>
  SMALT_INLINE void add(RowTile inputs, RowTile deltas) {
    if constexpr (Which > Layer) {
      later.template add<Which>(inputs, deltas);
    } else {
      const auto left = (kTransposed ? inputs : deltas).mn_major();
      const auto right = (kTransposed ? deltas : inputs).mn_major();
      constexpr int kOnes = P.ones();
      const SmemDescriptor<0, 0, false> ones{shared_address(target::shared_memory) + kOnes};
      wgmma_fence();
      SMALT_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        warpgroup_gemm<T, kTileRows, true>(weights[block], left.advanced(kTileRows * block, 0),
                                           right);
      }
      SMALT_UNROLL
      for (int block = 0; block < kBiasBlocks; ++block) {
        warpgroup_gemm<T, kTileRows, true>(biases[block],
                                           deltas.mn_major().advanced(kTileRows * block, 0), ones);
      }
      wgmma_commit();
    }
  }

  SMALT_INLINE void fence_all() {
    SMALT_UNROLL
    for (int block = 0; block < kBlocks; ++block) fence_registers(weights[block]);
    SMALT_UNROLL
    for (int block = 0; block < kBiasBlocks; ++block) fence_registers(biases[block]);
    later.fence_all();
  }

  // Which parameters a pair of accumulator values belongs to: `count` of them (fewer than 2 in the
  // padding), `stride` apart, from index own + offset. `own` depends on the thread and `offset` is
  // a constant, so that all of a layer's addresses share one register.
  struct Place {
    int own;
    int offset;
    int stride;
    int count;
  };

  // Calls visit(first, second, place) for each of this thread's pairs.
  template <class Visit>
  SMALT_INLINE void for_each_pair(const Visit& visit) {
    constexpr int kFanIn = P.shape.fan_in(Layer);
    constexpr int kFanOut = P.shape.fan_out(Layer);
    constexpr int kRowLimit = kTransposed ? kFanIn : kFanOut;
    constexpr int kColumnLimit = kTransposed ? kFanOut : kFanIn;
    constexpr int kOutRun = P.out_run(Layer);
    constexpr int kRowRun = kTransposed ? P.in_run(Layer) : kOutRun;
    constexpr int kColumnRun = kTransposed ? kOutRun : P.in_run(Layer);
    constexpr int kFirst = P.shape.weight_offset(Layer);
    constexpr int kFirstBias = P.shape.bias_offset(Layer);
    constexpr int kRowStride = kTransposed ? 1 : kFanIn;
    constexpr int kColumnStride = kTransposed ? kFanIn : 1;
    const int upper_row = Block<P>::first_unit() + 16 * warp_in_warpgroup() + lane() / 4;
    // memory_column permutes bits, so it can map the thread's and the pair's parts of an index
    // separately.
    const int own_row = memory_column(upper_row, kRowRun);
    const int own_column = lane() % 4 * kColumnRun;
    const int own = own_row * kRowStride + own_column * kColumnStride;
    SMALT_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      SMALT_UNROLL
      for (int i = 0; i < kColumns / 2; i += 2) {
        const int row = memory_column(kTileRows * block + i % 4 * 4, kRowRun);
        const int column = memory_column(i / 4 * 8, kColumnRun);
        const int count = kRowLimit % kTileRows != 0 && own_row + row >= kRowLimit ? 0
                          : kColumnLimit == kColumns
                              ? 2
                              : clamp(kColumnLimit - own_column - column, 0, 2);
        const int offset = kFirst + row * kRowStride + column * kColumnStride;
        visit(weights[block].value[i], weights[block].value[i + 1],
              Place{own, offset, kColumnStride, count});
      }
    }
    SMALT_UNROLL
    for (int block = 0; block < kBiasBlocks; ++block) {
      SMALT_UNROLL
      for (int i = 0; i < 8; i += 2) {  // All 16 columns are equal; only the first counts.
        const int unit = memory_column(kTileRows * block + upper_row + i % 4 * 4, kOutRun);
        visit(biases[block].value[i], biases[block].value[i + 1],
              Place{unit, kFirstBias, 1, i < 4 && lane() % 4 == 0 && unit < kFanOut});
      }
    }
    later.for_each_pair(visit);
  }
};

}  // namespace smalt::cuda
