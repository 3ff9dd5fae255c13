// Turning rows into the lanes of vectors.
#pragma once

#include <utility>

#include "backends/cpu/simd/vector.hpp"

namespace smalt::cpu {

// Shuffles are cheapest within 16 bytes, so a strip has as many columns as those hold.
template <class T>
inline constexpr int kStripColumns = 16 / sizeof(T);

template <class T>
using Strip = Vector<T>[kStripColumns<T>];

// `Count` values, and zeros up to 16 bytes.
template <class T, int Count>
SMALT_INLINE auto load_piece(const T* from) {
  using Piece __attribute__((vector_size(16))) = T;
  if constexpr (Count == 1) {
    return Piece{*from};
  } else if constexpr (Count < kStripColumns<T>) {
    static_assert(Count * sizeof(T) == sizeof(u64));
    using Words __attribute__((vector_size(16))) = u64;
    u64 both = 0;
    std::memcpy(&both, from, sizeof both);
    return bit_cast<Piece>(Words{both});
  } else {
    Piece piece;
    std::memcpy(&piece, from, sizeof piece);
    return piece;
  }
}

namespace detail {

template <class V, int... Lane>
SMALT_INLINE auto join(V low, V high, std::integer_sequence<int, Lane...> /*all*/) {
  return __builtin_shufflevector(low, high, Lane...);
}

// A piece from each of `Pieces` rows: `first`, and those a strip's width after it.
template <class T, int Count, int Pieces, class RowStart>
SMALT_INLINE auto load_pieces(const RowStart& start, int first) {
  if constexpr (Pieces == 1) {
    return load_piece<T, Count>(start(first));
  } else {
    return join(load_pieces<T, Count, Pieces / 2>(start, first),
                load_pieces<T, Count, Pieces / 2>(start, first + Pieces / 2 * kStripColumns<T>),
                std::make_integer_sequence<int, Pieces * kStripColumns<T>>{});
  }
}

// Within each 16 bytes, alternates the lanes of a and b from lane First on.
template <class T, int First, int... Lane>
SMALT_INLINE Vector<T> zip(Vector<T> a, Vector<T> b, std::integer_sequence<int, Lane...> /*all*/) {
  constexpr int kPiece = kStripColumns<T>;
  return __builtin_shufflevector(
      a, b, (Lane / kPiece * kPiece + First + Lane % kPiece / 2 + Lane % 2 * kLanes<T>)...);
}

}  // namespace detail

// Sets strip[column][lane] to start(lane)[column], or from column `Count` on to zero.
template <class T, int Count = kStripColumns<T>, class RowStart>
SMALT_INLINE void load_strip(const RowStart& start, Strip<T>& strip) {
  constexpr int kColumns = kStripColumns<T>;
  constexpr auto kAll = std::make_integer_sequence<int, kLanes<T>>{};
  SMALT_UNROLL
  for (int i = 0; i < kColumns; ++i)
    strip[i] = detail::load_pieces<T, Count, kVectorBytes / 16>(start, i);
  SMALT_UNROLL
  for (int round = 1; round < kColumns; round *= 2) {
    Strip<T> zipped;
    SMALT_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) {
      zipped[2 * i] = detail::zip<T, 0>(strip[i], strip[i + kColumns / 2], kAll);
      zipped[2 * i + 1] = detail::zip<T, kColumns / 2>(strip[i], strip[i + kColumns / 2], kAll);
    }
    SMALT_UNROLL
    for (int i = 0; i < kColumns; ++i) strip[i] = zipped[i];
  }
}

// Sets to[column][row] to from[row][column]. The rows fill whole vectors, and the columns strips.
inline void transpose(const float* from, i64 from_pitch, int rows, int columns, float* to,
                      i64 to_pitch) {
  for (i64 row = 0; row < rows; row += kLanes<float>) {
    for (i64 column = 0; column < columns; column += kStripColumns<float>) {
      Strip<float> strip;
      load_strip<float>([&](int lane) { return from + (row + lane) * from_pitch + column; }, strip);
      SMALT_UNROLL
      for (int i = 0; i < kStripColumns<float>; ++i) {
        store<float>(to + (column + i) * to_pitch + row, strip[i]);
      }
    }
  }
}

}  // namespace smalt::cpu
