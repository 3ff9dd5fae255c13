// Handing 16-bit values from one launch of a split MLP to a later one, through device memory.
#pragma once

#include "backends/cuda/mlp/rows.cuh"

namespace smalt::cuda {

// 64 rows of N columns in device memory. The reader wants the same fragments that the writer had,
// so they are stored in the threads' order: 16 bytes from each thread for every 16 columns, which
// makes every access coalesced.
template <int N>
class RelayTile {
 public:
  SMALT_INLINE RelayTile(void* tiles, int first_row)
      : first_(static_cast<uint4*>(tiles) + first_row * i64{N / 8}) {}

  // Columns `first` to `first + K - 1`. Those past the end read as zero. Unless they are Shared
  // with other blocks, the loads are streaming ones, whose lines the cache evicts first.
  template <bool Shared = false, int K = N>
  SMALT_INLINE Fragment<K> load(int first = 0) const {
    uint4 words[K / 16];
    SMALT_UNROLL
    for (int i = 0; i < K / 16; ++i) {
      const uint4* from = own(first / 16 + i);
      words[i] = N % K != 0 && first + 16 * i >= N ? uint4{} : Shared ? __ldcg(from) : __ldcs(from);
    }
    return bit_cast<Fragment<K>>(words);
  }

  SMALT_INLINE void store(const Fragment<N>& values) const {
    SMALT_UNROLL
    for (int i = 0; i < N / 4; i += 4) {
      __stcg(own(i / 4),
             uint4{values.pair[i], values.pair[i + 1], values.pair[i + 2], values.pair[i + 3]});
    }
  }

  SMALT_INLINE void prefetch() const { prefetch_tile<MlpPlan::tile_bytes(N)>(first_); }

 private:
  SMALT_INLINE uint4* own(int step) const {
    return first_ + step * kWarpgroupSize + thread_in_warpgroup();
  }

  uint4* first_;
};

}  // namespace smalt::cuda
