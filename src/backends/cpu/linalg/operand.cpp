#include "backends/cpu/linalg/operand.hpp"

#include "backends/cpu/simd/vector.hpp"

namespace smalt::cpu {
namespace {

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

// Each plane takes the leading 8 bits of what the planes before it have left. Cutting them off,
// unlike rounding, cannot overflow.
template <Pairing How>
SMALT_INLINE void store_planes(const float* first, const float* second, int planes, float* to,
                               i64 plane_stride) {
  constexpr int kVectors = kStripWidth / kLanes<float>;
  Vector<float> rest[2][kVectors];
  SMALT_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    rest[0][v] = load(first + v * kLanes<float>);
    rest[1][v] = load(second + v * kLanes<float>);
  }
  const auto put = [&](const Vector<float>(&rows)[2][kVectors]) __attribute__((always_inline)) {
    store_pairs<How>(reinterpret_cast<const float*>(rows[0]),
                     reinterpret_cast<const float*>(rows[1]), to);
  };
  for (; planes > 1; --planes, to += plane_stride) {
    Vector<float> leading[2][kVectors];
    SMALT_UNROLL
    for (int i = 0; i < 2 * kVectors; ++i) {
      Vector<float>& value = rest[i % 2][i / 2];
      leading[i % 2][i / 2] = bit_cast<Vector<float>>(bit_cast<Vector<u32>>(value) & 0xffff0000U);
      value -= leading[i % 2][i / 2];
    }
    put(leading);
  }
  put(rest);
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
                                         format.planes, first.at(row, strip / 2), plane_stride);
    }
  }
}

void pack_right(const Strips from, int depth, int strips, GemmFormat format,
                const GemmOperand& to) {
  const auto [first, plane_stride] = to;
  const int words = format.words(depth);
  for (int strip = 0; strip < strips; ++strip) {
    const auto row = [&](int k) { return k < depth ? from.at(k, strip) : kZeroRow; };
    for (int word = 0; word < words; ++word) {
      store_planes<Pairing::across_rows>(row(2 * word), row(2 * word + 1), format.planes,
                                         first.at(word, strip), plane_stride);
    }
  }
}

}  // namespace smalt::cpu
