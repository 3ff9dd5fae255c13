// Turning blocks of floats into the operands of a GEMM on bfloat16 pairs.
#pragma once

#include "backends/cpu/linalg/matrix_unit.hpp"
#include "backends/cpu/linalg/strips.hpp"

namespace smalt::cpu {

// A left operand is rows x K, and a right one K x columns. See GemmFormat.
struct GemmOperand {
  Strips first;
  i64 plane_stride = 0;

  Strips plane(int index) const {
    return {first.words + index * plane_stride, first.pitch, first.stride};
  }
  GemmOperand from(i64 row, i64 strip) const { return {first.from(row, strip), plane_stride}; }
};

inline GemmOperand dense_operand(float* words, i64 rows, i64 strips) {
  return {Strips::dense(words, rows), rows * strips * kStripWidth};
}

// Rounds to the digits of `precision`, but keeps float32's range.
void round_all_digits(DType precision, float* values, i64 count);

// Both pad K with zeros, though the rest of a left operand's last strip must hold them already.
// One plane is rounded to nearest. Several are split exactly, but an infinity becomes NaN.
void pack_left(Strips from, int rows, int depth, GemmFormat format, const GemmOperand& to);
void pack_right(Strips from, int depth, int strips, GemmFormat format, const GemmOperand& to,
                bool relu = false);

}  // namespace smalt::cpu
