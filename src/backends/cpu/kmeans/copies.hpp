// Finds centres that repeat an earlier one, as when there are fewer distinct rows than clusters.
// Only the first can be a label, and no filter could tell them apart.
#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "backends/cpu/kmeans/repeats.hpp"
#include "kernels/kmeans/nearest.hpp"

namespace smalt::cpu {

// Flags for each centre, or none at all if there is no copy.
struct Copies {
  std::vector<i32> is_copy;
  std::vector<u8> is_copied;

  // It reads only a few values of most centres. A copy that is missed only costs time.
  template <class T>
  static Copies among(const kmeans::Centres<T>& centres) {
    constexpr int kSampled = 16;
    constexpr int kProbes = 8;
    const i64 slots = 2 * i64{centres.count};
    std::vector<i32> table(slots + kProbes, -1);
    Copies found;
    for (int centre = 0; centre < centres.count; ++centre) {
      const T* const values = centres[centre].coordinates.data();
      Hash hash;
      for (int column = 0; column < centres.columns; column += ceil_div(centres.columns, kSampled))
        hash.add(bit_cast<typename kmeans::Real<T>::Bits>(values[column]));
      for (i32& held : std::span(table).subspan(hash.below(slots), kProbes)) {
        if (held < 0) {
          held = centre;
          break;
        }
        if (std::memcmp(values, centres[held].coordinates.data(), centres.columns * sizeof(T)) != 0)
          continue;
        found.is_copy.resize(centres.count);
        found.is_copied.resize(centres.count);
        found.is_copy[centre] = found.is_copied[held] = 1;
        break;
      }
    }
    return found;
  }
};

}  // namespace smalt::cpu
