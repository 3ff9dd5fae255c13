// The layout of the blocks that GEMMs read and write, and their moves from and to callers' arrays.
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::cpu {

// 16 words are a cache line, the widest vector, and a row of an AMX tile.
inline constexpr int kStripWidth = 16;

constexpr int strips_for(i64 columns) { return static_cast<int>(ceil_div(columns, kStripWidth)); }

// A matrix of 32-bit words, cut into strips of 16 columns.
struct Strips {
  float* words = nullptr;
  i64 pitch = 0;   // From a row to the next.
  i64 stride = 0;  // From a strip to the next.

  // Each strip is contiguous, and so is the whole.
  static Strips dense(float* words, i64 rows) { return {words, kStripWidth, rows * kStripWidth}; }
  static Strips row_major(float* words, i64 pitch) { return {words, pitch, kStripWidth}; }

  float* at(i64 row, i64 strip) const { return words + row * pitch + strip * stride; }
  Strips from(i64 row, i64 strip) const { return {at(row, strip), pitch, stride}; }
};

// A pitch for rows of that many words, which keeps long ones out of each other's cache sets.
constexpr i64 skewed_pitch(i64 words) {
  const i64 whole = round_up(words, kStripWidth);
  return whole % 128 == 0 ? whole + kStripWidth : whole;
}

// Converts to floats, with zeros up to `height` rows and to the end of the last strip. Here and
// below, a block of more than 4 rows must have room for a multiple of 16.
void load_strips(const Matrix& from, Strips to, i64 height);
void store_strips(Strips from, const Matrix& to);

// Both are dense, and `rows` is a multiple of 16.
void transpose_strips(Strips from, int rows, int strips, Strips to);

}  // namespace smalt::cpu
