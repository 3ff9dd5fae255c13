// A wide MLP's operands in each precision, and their products.
#pragma once

#include "backends/cuda/mlp/rows.cuh"
#include "backends/cuda/mlp/wide/arguments.cuh"

namespace smalt::cuda {

// The type that the tensor cores multiply.
template <DType Precision>
using Limb = typename Storage<Precision == DType::float32 ? DType::bfloat16 : Precision>::type;

// Two adjacent values, rounded to 16 bits or split into limbs. Three limbs hold a float exactly.
template <DType Precision>
struct Limbs {
  static constexpr int kCount = limbs_of(Precision);

  u32 pair[kCount];

  SMALT_INLINE Limbs(float first, float second) {
    SMALT_UNROLL
    for (int limb = 0; limb < kCount; ++limb) {
      // A float's first limb is truncated, since rounding the largest floats would overflow.
      pair[limb] = kCount > 1 && limb == 0
                       ? __byte_perm(bit_cast<u32>(first), bit_cast<u32>(second), 0x7632)
                       : pack<Limb<Precision>>(first, second);
      first -= unpack<Limb<Precision>>(pair[limb], 0);
      second -= unpack<Limb<Precision>>(pair[limb], 1);
    }
  }
};

// Calls multiply(left limb, right limb, whether this is the first call) for each product that
// matters at the precision. Tensor cores round their sums towards zero, so the smallest come first.
template <DType Precision, class Multiply>
SMALT_INLINE void for_each_product(const Multiply& multiply) {
  constexpr int kLast = limbs_of(Precision) - 1;
  SMALT_UNROLL
  for (int both = kLast; both >= 0; --both) {
    SMALT_UNROLL
    for (int left = 0; left <= both; ++left)
      multiply(left, both - left, both == kLast && left == 0);
  }
}

// Over a long sum that rounding would still cost float32 several digits. So the tensor cores sum
// only a stage's products, and the ordinary adder takes those to the total.
template <int N>
SMALT_INLINE void add_stage(Accumulator<N>& total, Accumulator<N>& of_stage) {
  fence_registers(of_stage);
  SMALT_UNROLL
  for (int i = 0; i < N / 2; ++i) total.value[i] += of_stage.value[i];
}

// Some columns of a TiledArray's tile, in shared memory.
template <DType Precision>
struct StagedTile {
  static constexpr int kBlockBytes = limbs_of(Precision) * RowTile::kBlockBytes;

  u32 address;

  SMALT_INLINE SmemDescriptor<kCoreMatrixBytes, kBlockBytes, false> k_major(int limb) const {
    return {address + limb * RowTile::kBlockBytes};
  }
  SMALT_INLINE SmemDescriptor<kBlockBytes, kCoreMatrixBytes, true> mn_major(int limb) const {
    return {address + limb * RowTile::kBlockBytes};
  }
};

// Values that pass from one sweep's epilogue to another's, in the order of the threads that own
// them. This is a thread's part of 16 columns of an Accumulator.
template <DType Precision>
class KeptValues {
  using T = typename Storage<Precision>::type;
  static constexpr int kWords = sizeof(T) / 2;

 public:
  static constexpr int kCount = 8;
  static constexpr int kBytes = 16 * kTileRows * sizeof(T);  // For the whole warpgroup.

  // `tile` is the warpgroup's, and this is its part number `index`.
  static SMALT_INLINE void store(u8* tile, int index, const float* values) {
    u32 words[4 * kWords];
    SMALT_UNROLL
    for (int i = 0; i < 4 * kWords; ++i) {
      if constexpr (kWords == 1) words[i] = pack<T>(values[2 * i], values[2 * i + 1]);
      if constexpr (kWords == 2) words[i] = bit_cast<u32>(values[i]);
    }
    SMALT_UNROLL
    for (int i = 0; i < kWords; ++i) {
      __stcg(reinterpret_cast<uint4*>(tile) + own(index, i),
             {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]});
    }
  }

  SMALT_INLINE void load(const u8* tile, int index) {
    SMALT_UNROLL
    for (int i = 0; i < kWords; ++i) {
      words_[i] =
          bit_cast<Fragment<16>>(__ldcg(reinterpret_cast<const uint4*>(tile) + own(index, i)));
    }
  }

  SMALT_INLINE float operator[](int i) const {
    if constexpr (kWords == 1) return unpack<T>(words_[0].pair[i / 2], i % 2);
    if constexpr (kWords == 2) return bit_cast<float>(words_[i / 4].pair[i % 4]);
  }

 private:
  static SMALT_INLINE int own(int index, int word) {
    return (index * kWords + word) * kWarpgroupSize + threadIdx.x % kWarpgroupSize;
  }

  Fragment<16> words_[kWords];
};

SMALT_INLINE void raise_to_largest(u32* largest, float own) {
  const u32 of_warp = __reduce_max_sync(~0U, bit_cast<u32>(own));
  if (lane() == 0 && of_warp > __ldcg(largest)) atomicMax(largest, of_warp);
}

}  // namespace smalt::cuda
