// What a warpgroup does with the sums of one step of a chain; see Epilogue.
#pragma once

#include "backends/cuda/mlp/activation.cuh"
#include "backends/cuda/mlp/signs.cuh"
#include "backends/cuda/mlp/wide/operands.cuh"

namespace smalt::cuda {

// The next GEMM's left operand.
template <DType Precision, int Columns>
struct LimbFragments {
  Fragment<Columns> limb[limbs_of(Precision)];

  SMALT_INLINE void set(int i, float first, float second, u32 mask = ~0U) {
    const Limbs<Precision> limbs(first, second);
    SMALT_UNROLL
    for (int l = 0; l < limbs_of(Precision); ++l) limb[l].pair[i] = limbs.pair[l] & mask;
  }

  // Each of a warp's stores is one whole core matrix.
  SMALT_INLINE void write(u8* tile) const {
    constexpr int kLimbs = limbs_of(Precision);
    u32* own = reinterpret_cast<u32*>(tile) + warp_in_warpgroup() * 64 + lane();
    SMALT_UNROLL
    for (int i = 0; i < Columns / 4; ++i) {
      SMALT_UNROLL
      for (int l = 0; l < kLimbs; ++l) {
        __stcg(own + (i / 2 * kLimbs + l) * 256 + i % 2 * 32, limb[l].pair[i]);
      }
    }
  }
};

template <DType Precision, ChainRun R>
class ChainEpilogue {
  using Sums = Accumulator<R.columns>;
  using Result = LimbFragments<Precision, R.columns>;
  using Kept = KeptValues<Precision>;
  static constexpr bool kScaled = Precision == DType::float16;
  static constexpr bool kRelu = R.activation == nn::Activation::relu;
  static constexpr int kParts = R.columns / 16;
  static constexpr int kTileBytes = kRelu ? sizeof(Signs) * kWarpgroupSize : kParts * Kept::kBytes;

 public:
  // It is made before the GEMM. Signs come now. Other values would not fit beside the GEMM, so
  // they come as far as the cache.
  SMALT_INLINE ChainEpilogue(const ChainArguments& arguments, const ChainStep& step, int row_tile,
                             int column_tile)
      : arguments_(arguments), step_(step), row_tile_(row_tile), column_tile_(column_tile) {
    if constexpr (R.epilogue == Epilogue::apply_slopes && kRelu) {
      signs_ = bit_cast<Signs>(__ldcs(own_signs()));
    } else if constexpr (R.epilogue == Epilogue::apply_slopes || R.epilogue == Epilogue::mix) {
      prefetch_tile<kTileBytes>(arguments.derivatives[0] + kept());
      if constexpr (R.epilogue == Epilogue::mix) prefetch_term(0);
    }
  }

  SMALT_INLINE Result activate(const Sums& sums, bool& strayed) const {
    Result result;
    SMALT_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const float* own = sums.value + Kept::kCount * part;
      float of_order[R.derivatives + 1][Kept::kCount];
      SMALT_UNROLL
      for (int i = 0; i < Kept::kCount; ++i) {
        const auto f = differentiate_hidden<Precision, R.derivatives>(R.activation, own[i]);
        SMALT_UNROLL
        for (int k = 0; k <= R.derivatives; ++k) of_order[k][i] = f.of_order[k];
      }
      SMALT_UNROLL
      for (int k = 1; k <= R.derivatives; ++k) {
        Kept::store(arguments_.derivatives[k - 1] + kept(), part, of_order[k]);
      }
      SMALT_UNROLL
      for (int i = 0; i < Kept::kCount; i += 2) {
        if constexpr (kRelu && Precision != DType::float32) {
          result.limb[0].pair[4 * part + i / 2] = pack<Limb<Precision>, true>(own[i], own[i + 1]);
        } else {
          result.set(4 * part + i / 2, of_order[0][i], of_order[0][i + 1]);
        }
      }
    }
    // An infinite input spoils all of its row's sums. The activation might hide that, but not NaN.
    if (!is_finite(sums.value[0])) result.limb[0].pair[0] = kTwoNans;
    if (!is_finite(sums.value[2])) result.limb[0].pair[1] = kTwoNans;
    strayed |= !is_finite(sums.value[0]) || !is_finite(sums.value[2]);
    if (kRelu && arguments_.derivatives[0] != nullptr) {
      __stcg(own_signs(), bit_cast<uint4>(signs_of(result.limb[0])));
    }
    return result;
  }

  SMALT_INLINE Result apply_slopes(Sums& sums) const {
    if constexpr (R.epilogue == Epilogue::mix) {
      if (arguments_.sums != nullptr) keep(sums);
    }
    if constexpr (!kRelu) {
      const u8* slopes[] = {arguments_.derivatives[0] + kept()};
      for_each_product_of(slopes, [&](int i, float slope) { sums.value[i] *= slope; });
    }
    if constexpr (R.epilogue == Epilogue::mix) {
#pragma unroll 1
      for (int index = 0; index < arguments_.cross.count; ++index) {
        prefetch_term(index + 1);
        const CrossTerms::Term& term = arguments_.cross.terms[index];
        term.order == 2 ? add_term<2>(sums, term) : add_term<3>(sums, term);
      }
    }
    Result result;
    SMALT_UNROLL
    for (int i = 0; i < R.columns / 4; ++i) {
      result.set(i, sums.value[2 * i], sums.value[2 * i + 1], kRelu ? positive(signs_, i) : ~0U);
    }
    return result;
  }

  SMALT_INLINE void store(const Sums& sums, bool& strayed) const {
    Matrix output = arguments_.output;
    output.dtype = R.stored;
    const int first_column = column_tile_ * R.columns + lane() % 4 * 2;
    const int columns = static_cast<int>(output.columns) - first_column;
    SMALT_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (row(half) >= output.rows) continue;
      const float scale = arguments_.row_scales != nullptr ? arguments_.row_scales[row(half)] : 1;
      SMALT_UNROLL
      for (int i = 0; i < R.columns / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column >= columns) continue;
        const float sum = nn::finite_or_nan(sums.value[i / 2 * 4 + 2 * half + i % 2]);
        strayed |= is_nan(sum);
        float value = nn::activate(R.activation, sum) * scale * arguments_.factor;
        if (arguments_.accumulate) value += output.load(row(half), first_column + column);
        output.store(row(half), first_column + column, value);
      }
    }
  }

 private:
  // The thread's upper (0) or lower (1) row.
  SMALT_INLINE int row(int half) const {
    return row_tile_ * kTileRows + warp_in_warpgroup() * 16 + half * 8 + lane() / 4;
  }
  // Where this tile is in every array of kept values.
  SMALT_INLINE i64 kept() const {
    return step_.kept + (i64{row_tile_} * arguments_.column_tiles + column_tile_) * kTileBytes;
  }
  SMALT_INLINE uint4* own_signs() const {
    return reinterpret_cast<uint4*>(arguments_.derivatives[0] + kept()) +
           threadIdx.x % kWarpgroupSize;
  }

  SMALT_INLINE void keep(const Sums& sums) const {
    float largest = 0;
    SMALT_UNROLL
    for (int i = 0; i < R.columns / 2; ++i) {
      if (i % Kept::kCount == 0)
        Kept::store(arguments_.sums + kept(), i / Kept::kCount, sums.value + i);
      largest = fmaxf(largest, abs(sums.value[i]));
    }
    if (kScaled) raise_to_largest(&arguments_.report->largest_sums[arguments_.sweep], largest);
  }

  SMALT_INLINE void prefetch_term(int index) const {
    if (index >= arguments_.cross.count) return;
    const CrossTerms::Term& term = arguments_.cross.terms[index];
    prefetch_tile<kTileBytes>(arguments_.derivatives[term.order - 1] + kept());
#pragma unroll 1
    for (int i = 0; i < term.order; ++i) {
      prefetch_tile<kTileBytes>(arguments_.cross.sums[term.sweeps[i]] + kept());
    }
  }

  // Calls visit(i, the product of every tile's value i). As many loads are in flight as fit.
  template <int Count, class Visit>
  static SMALT_INLINE void for_each_product_of(const u8* (&tiles)[Count], const Visit& visit) {
    constexpr int kBurst = 160 / (Count * sizeof(Kept));
    SMALT_UNROLL
    for (int first = 0; first < kParts; first += kBurst) {
      Kept factors[kBurst][Count];
      SMALT_UNROLL
      for (int i = 0; i < min(kBurst, kParts - first) * Count; ++i) {
        factors[i / Count][i % Count].load(tiles[i % Count], first + i / Count);
      }
      SMALT_UNROLL
      for (int i = 0; i < min(kBurst, kParts - first) * Kept::kCount; ++i) {
        float product = 1;
        SMALT_UNROLL
        for (const Kept& factor : factors[i / Kept::kCount]) product *= factor[i % Kept::kCount];
        visit(first * Kept::kCount + i, product);
      }
    }
  }

  template <int Order>
  SMALT_INLINE void add_term(Sums& sums, const CrossTerms::Term& term) const {
    const u8* tiles[Order + 1] = {arguments_.derivatives[Order - 1] + kept()};
    float weights[2] = {static_cast<float>(term.times), static_cast<float>(term.times)};
    SMALT_UNROLL
    for (int i = 0; i < Order; ++i) {
      tiles[i + 1] = arguments_.cross.sums[term.sweeps[i]] + kept();
      SMALT_UNROLL
      for (int half = 0; half < 2 && kScaled; ++half) {
        weights[half] *= arguments_.cross.row_scales[term.sweeps[i]][row(half)];
        if (i == Order - 1) weights[half] *= reciprocal(arguments_.row_scales[row(half)]);
      }
    }
    for_each_product_of(tiles, [&](int i, float product) {
      sums.value[i] = fma(product, weights[i / 2 % 2], sums.value[i]);
    });
  }

  const ChainArguments& arguments_;
  const ChainStep& step_;
  int row_tile_;  // Of 64 rows.
  int column_tile_;
  Signs signs_{};
};

}  // namespace smalt::cuda
