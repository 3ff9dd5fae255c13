#include "backends/cpu/linalg/operand.hpp"

#include "backends/cpu/simd/vector.hpp"
#include "kernels/nn/range.hpp"

namespace smalt::cpu {
namespace {

constexpr u32 kUpperHalf = 0xffff0000U;
alignas(kVectorBytes) constexpr float kZeroRow[kStripWidth] = {};

// Which two of 32 floats, in two rows of a strip, make each pair.
enum class Pairing : u8 { within_rows, across_rows };

template <Pairing How>
SMALT_INLINE void store_pairs(const float* first, const float* second, float* to) {
#ifdef __AVX512BF16__
  auto halves = bit_cast<Vector<u16>>(_mm512_cvtne2ps_pbh(load(second), load(first)));
  if constexpr (How == Pairing::across_rows) {
    halves =
        __builtin_shufflevector(halves, halves, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7,
                                23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
  }
#else
  BFloat16 halves[2 * kStripWidth];
  SMALT_VECTOR_LOOP
  for (int i = 0; i < kStripWidth; ++i) {
    halves[How == Pairing::across_rows ? 2 * i : i] = BFloat16(first[i]);
    halves[How == Pairing::across_rows ? 2 * i + 1 : kStripWidth + i] = BFloat16(second[i]);
  }
#endif
  std::memcpy(to, &halves, sizeof halves);
}

// Pairs of floats that need no rounding.
SMALT_INLINE Vector<float> upper_halves(Vector<float> first, Vector<float> second) {
  return bit_cast<Vector<float>>(bit_cast<Vector<u32>>(first) >> 16 |
                                 (bit_cast<Vector<u32>>(second) & kUpperHalf));
}

// Each plane takes the leading 8 bits of what the planes before it have left. Cutting them off,
// unlike rounding, cannot overflow.
template <Pairing How>
SMALT_INLINE void store_planes(const float* first, const float* second, GemmFormat format,
                               float* to, i64 plane_stride) {
  if (!format.is_split()) return store_pairs<How>(first, second, to);
  constexpr int kVectors = kStripWidth / kLanes<float>;
  Vector<float> rest[2][kVectors];
  SMALT_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    rest[0][v] = load(first + v * kLanes<float>);
    rest[1][v] = load(second + v * kLanes<float>);
  }
  for (int i = 0; format.marks_tiny && i < 2 * kVectors; ++i) {
    Vector<float>& value = rest[i % 2][i / 2];
    const Vector<u32> magnitude = bit_cast<Vector<u32>>(value) << 1;
    value =
        magnitude - 1 < (bit_cast<u32>(kLeastSplit) << 1) - 1 ? broadcast(nn::quiet_nan()) : value;
  }
  for (int plane = 0; plane < format.planes; ++plane, to += plane_stride) {
    Vector<float> leading[2][kVectors];
    SMALT_UNROLL
    for (int i = 0; i < 2 * kVectors; ++i) {
      Vector<float>& value = rest[i % 2][i / 2];
      leading[i % 2][i / 2] = bit_cast<Vector<float>>(bit_cast<Vector<u32>>(value) & kUpperHalf);
      value -= leading[i % 2][i / 2];
    }
    if constexpr (How == Pairing::within_rows) {
      store_pairs<How>(reinterpret_cast<const float*>(leading[0]),
                       reinterpret_cast<const float*>(leading[1]), to);
    } else {
      SMALT_UNROLL
      for (int v = 0; v < kVectors; ++v)
        store<float>(to + v * kLanes<float>, upper_halves(leading[0][v], leading[1][v]));
    }
  }
}

}  // namespace

void round_all_digits(DType precision, float* values, i64 count) {
  if (precision == DType::float32) return;
  constexpr float kMayOverflow = 0x1.fep127F;
  const u32 dropped = precision == DType::float16 ? 13 : 16;
  const u32 below_half = (1U << (dropped - 1)) - 1;
  for (i64 i = 0; i < count; ++i) {
    const u32 word = bit_cast<u32>(values[i]);
    const u32 rounded = (word + below_half + (word >> dropped & 1U)) >> dropped << dropped;
    values[i] = abs(values[i]) < kMayOverflow ? bit_cast<float>(rounded) : values[i];
  }
}

void pack_left(const Strips from, int rows, int depth, GemmFormat format, const GemmOperand& to) {
  const auto [first, plane_stride] = to;
  const int strips = strips_for(depth);
  for (int strip = 0; strip < strips; strip += 2) {
    for (int row = 0; row < rows; ++row) {
      store_planes<Pairing::within_rows>(from.at(row, strip),
                                         strip + 1 < strips ? from.at(row, strip + 1) : kZeroRow,
                                         format, first.at(row, strip / 2), plane_stride);
    }
  }
}

void pack_right(const Strips from, int depth, int strips, GemmFormat format, const GemmOperand& to,
                bool relu) {
  const auto [first, plane_stride] = to;
  const int words = format.words(depth);
  for (int strip = 0; strip < strips; ++strip) {
    for (int word = 0; word < words; ++word) {
      alignas(kVectorBytes) float rows[2][kStripWidth];
      SMALT_UNROLL
      for (int i = 0; i < 2 * kStripWidth; i += kLanes<float>) {
        const int k = 2 * word + i / kStripWidth;
        const Vector<float> values =
            load((k < depth ? from.at(k, strip) : kZeroRow) + i % kStripWidth);
        store<float>(rows[i / kStripWidth] + i % kStripWidth,
                     relu ? (values < 0 ? Vector<float>{} : values) : values);
      }
      store_planes<Pairing::across_rows>(rows[0], rows[1], format, first.at(word, strip),
                                         plane_stride);
    }
  }
}

}  // namespace smalt::cpu
