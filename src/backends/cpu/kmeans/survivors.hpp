// The centres that a row's minima do not rule out.
#pragma once

#include <bit>

#include "backends/cpu/kmeans/scorers.hpp"

namespace smalt::cpu {

// The crossings of the slots and the runs whose minima are within the row's limit.
template <class S>
struct Survivors {
  using Mask = typename kmeans::Real<S>::Bits;

  static constexpr int kRows = ScorerShape<S>::kRows;
  static constexpr int kCentres = ScorerShape<S>::kCentres;
  static constexpr int kMaskBits = 8 * sizeof(Mask);

  const Mask* masks;  // This row's, kRows apart: one of the slots, then those of the runs.
  int runs;

  static constexpr i64 masks_size(i64 centres) {
    return (1 + ceil_div(centres, kCentres * kMaskBits)) * kRows;
  }

  // For all the rows of a panel.
  SMALT_OUTLINED static void find_masks(const S* minima, int runs, const S* limits, Mask* masks) {
    for (int first = -kCentres, count = kCentres; first < runs;) {
      Vector<Mask> found[ScorerShape<S>::kVectors] = {};
      Vector<Mask> bit = broadcast(Mask{1});
      for (int line = 0; line < count; ++line, bit += bit) {
        SMALT_UNROLL
        for (int v = 0; v < ScorerShape<S>::kVectors; ++v, minima += kLanes<S>)
          found[v] |= load(minima) > load(limits + v * kLanes<S>) ? Vector<Mask>{} : bit;
      }
      std::memcpy(masks, found, sizeof found);
      masks += kRows;
      first += count;
      count = min(kMaskBits, runs - first);
    }
  }

  // In ascending order.
  template <class Visit>
  SMALT_INLINE void for_each(int count, const Visit& visit) const {
    for (int first = 0; first < runs; first += kMaskBits) {
      for (Mask left = run_mask(first); left != 0; left &= left - 1) {
        const int start = (first + std::countr_zero(left)) * kCentres;
        for (Mask slots = masks[0]; slots != 0; slots &= slots - 1) {
          if (const int centre = start + std::countr_zero(slots); centre < count) visit(centre);
        }
      }
    }
  }

  // The first candidate in the first surviving run that `accepts` holds for, or -1.
  template <class Accepts>
  SMALT_INLINE int find_in_first_run(int count, const Accepts& accepts) const {
    int first = 0;
    while (run_mask(first) == 0) first += kMaskBits;  // The best score's run always survives.
    const int start = (first + std::countr_zero(run_mask(first))) * kCentres;
    for (Mask slots = masks[0]; slots != 0; slots &= slots - 1) {
      const int centre = start + std::countr_zero(slots);
      if (centre < count && accepts(centre)) return centre;
    }
    return -1;
  }

  // Counts padding too.
  SMALT_INLINE i64 size() const {
    i64 found = 0;
    for (int first = 0; first < runs; first += kMaskBits) found += std::popcount(run_mask(first));
    return found * std::popcount(masks[0]);
  }

 private:
  SMALT_INLINE Mask run_mask(int first) const { return masks[i64{1 + first / kMaskBits} * kRows]; }
};

}  // namespace smalt::cpu
