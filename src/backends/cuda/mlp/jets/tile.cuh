// A tile of jets in shared memory and in registers, and the products of such tiles.
//
// Results are transposed: a product's 16 rows are units, and its 8 columns are one component of 8
// of the batch's rows. So the weights are left operands, and one thread gets every component of the
// same elements, however many components there are.
#pragma once

#include "backends/cuda/mlp/jets/arguments.cuh"
#include "backends/cuda/ptx/tf32.cuh"
#include "backends/cuda/ptx/warpgroup.cuh"

namespace smalt::cuda {

// With two steps of a split product in flight, older assemblers run out of registers.
inline constexpr int kSplitStepsUnrolled = __CUDACC_VER_MAJOR__ >= 13 ? 2 : 1;

// The shuffle tells the compiler that the warp agrees, so addresses stay in uniform registers.
SMALT_INLINE int warp_index() { return __shfl_sync(~0U, threadIdx.x / 32, 0); }

// One thread's part of 16 units of 8 lines.
struct Patch {
  float value[4];

  static SMALT_INLINE int unit(int i) { return lane() / 4 * 2 + i / 2; }
  static SMALT_INLINE int line(int i) { return lane() % 4 * 2 + i % 2; }
};

// A tile in shared memory, line by line. A slab is 8 lines: one component of one group of rows.
template <int Columns>
struct Lines {
  static constexpr int kPitch = Columns + JetPlan::kSkew;

  int start;  // In floats.

  SMALT_INLINE void store(int band, int slab, const Patch& patch) const {
    float2* own = pairs(band, slab);
    own[0] = {patch.value[0], patch.value[2]};
    own[kPitch / 2] = {patch.value[1], patch.value[3]};
  }
  SMALT_INLINE Patch load(int band, int slab) const {
    const float2* own = pairs(band, slab);
    const float2 upper = own[0];
    const float2 lower = own[kPitch / 2];
    return {upper.x, lower.x, upper.y, lower.y};
  }

  // For a product that sums over the band's units.
  SMALT_INLINE Tf32Right right_operand(int band, int slab) const {
    u32 words[4];
    const int own = lane() % 8 * kPitch + lane() / 8 * 4;
    ldmatrix_x4<false>(words, shared_address(corner(band, slab) + own));
    return bit_cast<Tf32Right>(words);
  }

 private:
  SMALT_INLINE float* corner(int band, int slab) const {
    return reinterpret_cast<float*>(target::shared_memory) + start + slab * 8 * kPitch + band * 16;
  }
  SMALT_INLINE float2* pairs(int band, int slab) const {
    return reinterpret_cast<float2*>(corner(band, slab) + Patch::line(0) * kPitch + Patch::unit(0));
  }
};

// One warp's part of a tile of `Units` columns, in registers.
template <JetPlan P, int Units>
class Tile {
  static constexpr int kComponents = P.form.components();
  static constexpr int kAcross = P.tiling(Units).across;
  static constexpr int kWarps = kAcross * P.tiling(Units).down;
  static constexpr int kBands = P.tiling(Units).bands;
  static constexpr int kGroups = P.tiling(Units).groups;
  static constexpr int kSlabs = kGroups * kComponents;

 public:
  // The components of one element.
  struct Element {
    Patch* patches;
    int i;

    SMALT_INLINE float& operator[](int component) const { return patches[component].value[i]; }
  };
  // Where an element is in the tile, and among the thread's own.
  struct Place {
    int row;
    int unit;
    int band;
    int group;
    int i;
  };

  // Starts as zeros. A warp that has no part stands in the first's place.
  SMALT_INLINE explicit Tile(int warp)
      : active_(kWarps == P.warps || warp < kWarps),
        band_(active_ ? warp % kAcross * kBands : 0),
        group_(active_ ? warp / kAcross * kGroups : 0) {}

  SMALT_INLINE Element operator[](const Place& place) {
    return {&patches_[place.band][place.group * kComponents], place.i};
  }

  // Calls visit(element, place).
  template <class Visit>
  SMALT_INLINE void for_each(const Visit& visit) {
    if (!active_) return;
    SMALT_UNROLL
    for (int item = 0; item < kBands * kGroups * 4; ++item) {
      const int band = item / 4 / kGroups;
      const int group = item / 4 % kGroups;
      const Place place{(group_ + group) * 8 + Patch::line(item % 4),
                        (band_ + band) * 16 + Patch::unit(item % 4), band, group, item % 4};
      visit((*this)[place], place);
    }
  }

  // Writes round(value, component).
  template <int Columns, class Round>
  SMALT_INLINE void store(Lines<Columns> lines, const Round& round) {
    for_each_patch([&](Patch patch, int band, int slab) {
      SMALT_UNROLL
      for (float& value : patch.value) value = round(value, slab % kComponents);
      lines.store(band_ + band, group_ * kComponents + slab, patch);
    });
  }

  // To and from shared or device memory, in an order that only this thread reads. They pass by the
  // L1 cache, which is left to the weights.
  template <bool OnChip>
  SMALT_INLINE void keep(float* memory) {
    for_each_patch([&](const Patch& patch, int band, int slab) {
      if constexpr (OnChip) *kept(memory, band, slab) = bit_cast<float4>(patch);
      if constexpr (!OnChip) __stcg(kept(memory, band, slab), bit_cast<float4>(patch));
    });
  }
  template <bool OnChip>
  SMALT_INLINE void recall(float* memory) {
    for_each_patch([&](Patch& patch, int band, int slab) {
      patch =
          bit_cast<Patch>(OnChip ? *kept(memory, band, slab) : __ldcg(kept(memory, band, slab)));
    });
  }
  // Once what was recalled from device memory has been used, the L2 cache may drop it unwritten.
  SMALT_INLINE void discard(float* memory) const {
    if (!active_) return;
    __syncwarp();
    SMALT_UNROLL
    for (int first = 0; first < kBands * kSlabs; first += 8) {
      const int patch = first + lane() % 8;
      if (patch >= kBands * kSlabs) continue;
      const float4* line = kept(memory, 0, patch) - lane() % 8;
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(__cvta_generic_to_global(line)) : "memory");
    }
  }

  // Adds the product of packed weights and the first `Depth` columns of `lines`. If `Wait`, the
  // block first meets at a barrier, while the first weights are on their way.
  template <int Depth, bool Wait, int Columns>
  SMALT_INLINE void add_product(const float* packed, Lines<Columns> lines) {
    constexpr int kSteps = Depth / 16;
    constexpr bool kSplit = P.splits_products();
    constexpr int kUnrolled = kSplit ? kSplitStepsUnrolled : 4;
    const float4* weights = reinterpret_cast<const float4*>(packed) + band_ * kSteps * 64 + lane();
    Tf32Left next[kBands];
    const auto fetch = [&](int step) {
      SMALT_UNROLL
      for (int band = 0; band < kBands; ++band) {
        const float4* own = weights + (band * kSteps + step) * 64;
        const float4 halves[2] = {__ldca(own), __ldca(own + 32)};
        next[band] = bit_cast<Tf32Left>(halves);
      }
    };
    fetch(0);
    if constexpr (Wait) __syncthreads();
    if (!active_) return;
    const auto multiply = [&]<bool Apart>(int step) __attribute__((always_inline)) {
      Tf32Left left[kBands];
      SMALT_UNROLL
      for (int band = 0; band < kBands; ++band) left[band] = next[band];
      if (kUnrolled > 1 && step + 1 < kSteps) fetch(step + 1);
      SMALT_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        const Tf32Right right = lines.right_operand(step, group_ * kComponents + slab);
        SMALT_UNROLL
        for (int band = 0; band < kBands; ++band) {
          cuda::add_product<kSplit, Apart>(patches_[band][slab].value, left[band], right);
        }
      }
      if (kUnrolled == 1 && step + 1 < kSteps) fetch(step + 1);
    };
    // So short a sum loses less than float32's own rounding does.
    constexpr int kFirstApart = kSplit ? min(kSteps, 2) : 0;
#pragma unroll kUnrolled
    for (int step = 0; step < kFirstApart; ++step) multiply.template operator()<false>(step);
#pragma unroll kUnrolled
    for (int step = kFirstApart; step < kSteps; ++step) multiply.template operator()<kSplit>(step);
  }

 private:
  template <class Visit>
  SMALT_INLINE void for_each_patch(const Visit& visit) {
    if (!active_) return;
    SMALT_UNROLL
    for (int item = 0; item < kBands * kSlabs; ++item) {
      visit(patches_[item / kSlabs][item % kSlabs], item / kSlabs, item % kSlabs);
    }
  }

  static SMALT_INLINE float4* kept(float* memory, int band, int slab) {
    return reinterpret_cast<float4*>(memory) + (band * kSlabs + slab) * kWarps * 32 + threadIdx.x;
  }

  bool active_;
  int band_;
  int group_;
  Patch patches_[kBands][kSlabs] = {};
};

}  // namespace smalt::cuda
