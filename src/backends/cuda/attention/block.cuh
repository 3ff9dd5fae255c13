// What the three phases of attention share: a block's place, its pipeline, and a tile's scores.
#pragma once

#include "backends/cuda/attention/plan.cuh"
#include "backends/cuda/attention/tile.cuh"

namespace smalt::cuda {

inline constexpr float kLog2OfE = 1.44269504F;

SMALT_INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// T is the type of the plan's dtype.
template <class T, FlashPlan P>
class FlashBlock {
 protected:
  static constexpr int kSide = FlashPlan::kSide;
  static constexpr int kFeatures = P.features;
  static constexpr int kValueFeatures = P.value_features;
  static constexpr bool kKeepsKeys = P.keeps_keys();
  static constexpr int kThreads = P.warpgroups * kWarpgroupSize;
  static constexpr int kRows = P.rows();
  static constexpr int kStationaryBytes = P.stationary_bytes();
  static constexpr int kStageBytes = P.stage_bytes();
  static constexpr int kPairBytes = P.pair_bytes();
  static constexpr int kFactsOffset = P.facts_offset();

  using Scores = Accumulator<kSide>;  // Stationary rows by streamed rows.
  template <int Columns>
  using Tile = SwizzledTile<Columns>;

  // Q and dO, or K and V.
  struct Pair {
    u32 address;

    SMALT_INLINE Tile<kFeatures> first() const { return {address}; }
    SMALT_INLINE Tile<kValueFeatures> second() const {
      return {address + FlashPlan::tile_bytes(kFeatures)};
    }
  };

  // A few heads at a time, so that what they stream stays in the L2 cache. Among those, the tiles
  // that a causal mask leaves most work go first.
  SMALT_INLINE explicit FlashBlock(const FlashArguments& arguments)
      : pass_(arguments.pass), facts_(arguments.facts) {
    constexpr u32 kTogether = 32;
    const u32 heads = kKeepsKeys ? pass_.key_heads : pass_.heads;
    const u32 tiles = ceil_div(kKeepsKeys ? pass_.keys() : pass_.queries(), kRows);
    const u32 first_head = blockIdx.x / (kTogether * tiles) * kTogether;
    const u32 together = min(kTogether, pass_.batch * heads - first_head);
    const u32 turn = blockIdx.x - first_head * tiles;
    sample_ = (first_head + turn % together) / heads;
    head_ = (first_head + turn % together) % heads;
    block_top_ = (kKeepsKeys ? turn / together : tiles - 1 - turn / together) * kRows;
    top_ = block_top_ + index_ * kSide;
  }

  SMALT_INLINE Pair stationary(int warpgroup) const {
    return {base_ + warpgroup * kStationaryBytes};
  }
  SMALT_INLINE Pair streamed(int turn) const {
    return {base_ + P.warpgroups * kStationaryBytes + turn % 2 * kStageBytes};
  }

  // A forward pass gives no second matrix.
  SMALT_INLINE void load_stationary(const Matrix& first, const Matrix* second = nullptr) const {
    SMALT_UNROLL
    for (int group = 0; group < P.warpgroups; ++group) {
      const int top = block_top_ + group * kSide;
      stationary(group).first().template load<kThreads>(first, top);
      if (second != nullptr) stationary(group).second().template load<kThreads>(*second, top);
    }
  }

  // Fills a stage with the streamed rows from `top` on, and the bias of `head` for them.
  SMALT_INLINE void load_streamed(Pair stage, const Matrix& first, const Matrix& second, int head,
                                  int top) const {
    stage.first().template load<kThreads>(first, top);
    stage.second().template load<kThreads>(second, top);
    if constexpr (P.biased) {
      const Matrix bias = matrix_of(pass_.bias, head);
      const bool is_aligned =
          bias.column_stride == 1 &&
          (reinterpret_cast<u64>(bias.data) | (bias.rows > 1 ? 2 * bias.row_stride : 0)) % 16 == 0;
      SMALT_UNROLL
      for (int group = 0; group < P.warpgroups; ++group) {
        const int own = block_top_ + group * kSide;
        const int query = kKeepsKeys ? top : own;
        const int key = kKeepsKeys ? own : top;
        is_aligned ? bias_tile(stage, group).template load<kThreads>(bias, query, key)
                   : bias_tile(stage, group).template load_unaligned<kThreads>(bias, query, key);
      }
    }
  }

  // Calls work(stage, first key) for each tile of keys that this warpgroup's queries can see, while
  // the next is being copied.
  template <class Work>
  SMALT_INLINE void stream_keys(const Work& work) const {
    const Matrix keys = matrix_of(pass_.key, head_ / pass_.sharing());
    const Matrix values = matrix_of(pass_.value, head_ / pass_.sharing());
    const int end = pass_.keys_seen(min(block_top_ + kRows, pass_.queries()));
    const int own_end = top_ < pass_.queries() ? pass_.keys_seen(top_ + kSide) : 0;
    load_streamed(streamed(0), keys, values, head_, 0);
#pragma unroll 1
    for (u32 turn = 0; turn * kSide < end; ++turn) {
      const int left = turn * kSide;
      await_copies();
      if (left + kSide < end) load_streamed(streamed(turn + 1), keys, values, head_, left + kSide);
      if (left < own_end) work(streamed(turn), left);
    }
  }

  // Issues sums = left * right^T.
  template <int Columns>
  static SMALT_INLINE void multiply_rows(Scores& sums, Tile<Columns> left, Tile<Columns> right) {
    wgmma_fence();
    gemm_of_rows<T>(sums, left, right);
    wgmma_commit();
  }

  // Issues sums += left * right.
  template <int Columns>
  static SMALT_INLINE void add_product(Accumulator<Columns>& sums, Fragment<kSide>& left,
                                       Tile<Columns> right) {
    fence_registers(sums);
    fence_registers(left);
    wgmma_fence();
    add_gemm<T>(sums, left, right);
    wgmma_commit();
  }

  // Waits for all but the latest `Pending` products, among them that of `sums`.
  template <int Pending = 0, int N>
  static SMALT_INLINE void await(Accumulator<N>& sums) {
    wgmma_wait<Pending>();
    fence_registers(sums);
  }

  // From the products of queries and keys to S, in units of score_unit(). The streamed rows start
  // at `first`. Queries past the end are zeros, and add nothing to a key's gradients.
  SMALT_INLINE void finish_scores(Scores& scores, Pair stage, int first) const {
    if constexpr (P.biased) {
      const Tile<kSide> tile = bias_tile(stage, index_);
      SMALT_UNROLL
      for (int column = 0; column < kSide; column += 16) {
        const int own = 16 * warp_in_warpgroup();
        const Fragment<16> bias = kKeepsKeys ? tile.template square<true>(column, own)
                                             : tile.template square<false>(own, column);
        SMALT_UNROLL
        for (int i = 0; i < 8; ++i) {
          float& score = scores.value[column / 2 + i];
          score = fma(score, pass_.scale,
                      unpack<T>(bias.pair[kKeepsKeys ? i / 2 % 2 * 2 + i / 4 : i / 2], i % 2));
        }
      }
    }
    if (kKeepsKeys ? !pass_.causal || first >= top_ + kSide
                   : first + kSide <= pass_.keys_seen(top_ + 1)) {
      return;
    }
    SMALT_UNROLL
    for (int i = 0; i < kSide / 2; ++i) {
      const int own = top_ + accumulator_row(i);
      const int other = first + accumulator_column(i);
      const bool sees = kKeepsKeys ? own <= other : other < pass_.keys_seen(own + 1);
      scores.value[i] = sees ? scores.value[i] : -infinity<float>();
    }
  }

  // Without a bias, the scale is left to the exponential's own multiplication.
  SMALT_INLINE float score_unit() const { return P.biased ? 1 : pass_.scale; }

  // exp(S - shift). A bias may be so low that it must be subtracted before anything multiplies it.
  SMALT_INLINE float weight_of(float score, float shift) const {
    return quick_exp2(P.biased ? (score - shift) * kLog2OfE
                               : fma(score, pass_.scale * kLog2OfE, shift * -kLog2OfE));
  }

  SMALT_INLINE bool keeps(tensor::Dropout::Salt salt, int key) const {
    return !P.drops || pass_.dropout.keeps(salt, key);
  }

  // One element of dS, from those of P and of dO V^T.
  SMALT_INLINE float slope_of(float weight, float product, bool is_kept, float dot) const {
    return weight *
           (P.drops ? fma(product, is_kept ? pass_.dropout.boost : 0.F, -dot) : product - dot);
  }

  SMALT_INLINE Matrix matrix_of(tensor::Heads heads, int head) const {
    heads.first.dtype = P.dtype;
    return heads.of(sample_, head);
  }

  const tensor::AttentionPass& pass_;
  View<tensor::QueryFacts> facts_;
  u32 base_ = shared_address(target::shared_memory);
  int index_ = P.warpgroups == 1 ? 0 : warpgroup_index();
  int sample_;
  int head_;
  int block_top_;  // The block's first stationary row.
  int top_;        // This warpgroup's.

 private:
  // Its rows are queries.
  static SMALT_INLINE Tile<kSide> bias_tile(Pair stage, int warpgroup) {
    return {stage.address + kPairBytes + warpgroup * FlashPlan::tile_bytes(kSide)};
  }
};

}  // namespace smalt::cuda
