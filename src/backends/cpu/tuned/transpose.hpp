// Turning rows into the lanes of vectors.
#pragma once

#include <utility>

#include "backends/cpu/tuned/vector.hpp"

namespace smalt::cpu {

// Shuffles are cheapest within 16 bytes, so a strip has as many columns as those hold.
template <class T>
inline constexpr int kStripColumns = 16 / sizeof(T);

template <class T>
using Strip = Vector<T>[kStripColumns<T>];

namespace detail {

template <class V, int... Lane>
SMALT_INLINE auto join(V low, V high, std::integer_sequence<int, Lane...> /*all*/) {
  return __builtin_shufflevector(low, high, Lane...);
}

// 16 bytes from each of `Pieces` rows: `first`, and those a strip's width after it.
template <class T, int Pieces, class RowStart>
SMALT_INLINE auto load_pieces(const RowStart& start, int first) {
  if constexpr (Pieces == 1) {
    using Piece __attribute__((vector_size(16))) = T;
    Piece piece;
    std::memcpy(&piece, start(first), sizeof piece);
    return piece;
  } else {
    return join(load_pieces<T, Pieces / 2>(start, first),
                load_pieces<T, Pieces / 2>(start, first + Pieces / 2 * kStripColumns<T>),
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

// Sets strip[column][lane] to start(lane)[column].
template <class T, class RowStart>
SMALT_INLINE void load_strip(const RowStart& start, Strip<T>& strip) {
  constexpr int kColumns = kStripColumns<T>;
  constexpr auto kAll = std::make_integer_sequence<int, kLanes<T>>{};
  SMALT_UNROLL
  for (int i = 0; i < kColumns; ++i) strip[i] = detail::load_pieces<T, kVectorBytes / 16>(start, i);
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
