#include "backends/cpu/linalg/strips.hpp"

#include <algorithm>

#include "backends/cpu/simd/transpose.hpp"

namespace smalt::cpu {
namespace {

constexpr int kSquare = kStripWidth * kStripWidth;

// A dense column-major matrix of 2 to 4 rows of floats, such as points, is shuffled in vectors.
// Calls visit() as below, and returns how many strips that covered.
template <class Visit>
i64 for_each_interleaved(const Matrix& matrix, const Strips block, const Visit visit) {
  if (matrix.dtype != DType::float32 || matrix.row_stride != 1 ||
      matrix.column_stride != matrix.rows || block.pitch != kStripWidth) {
    return 0;
  }
  const auto run = [&]<int Rows> {
    const i64 strips = matrix.columns / kStripWidth;
    for (i64 strip = 0; strip < strips; ++strip) {
      float* __restrict const outside =
          static_cast<float*>(matrix.data) + strip * kStripWidth * Rows;
      float* __restrict const inside = block.at(0, strip);
      SMALT_VECTOR_LOOP
      for (int lane = 0; lane < kStripWidth; ++lane) {
        SMALT_UNROLL
        for (int row = 0; row < Rows; ++row)
          visit(outside[lane * Rows + row], inside[row * kStripWidth + lane]);
      }
    }
    return strips;
  };
  switch (matrix.rows) {
    case 2: return run.template operator()<2>();
    case 3: return run.template operator()<3>();
    case 4: return run.template operator()<4>();
    default: return 0;
  }
}

// Calls visit(element of the matrix, word of the block).
template <class Visit>
void for_each_word(const Matrix matrix, const Strips block, const Visit visit) {
  const i64 whole = matrix.columns / kStripWidth;
  const i64 step = matrix.column_stride;
  const i64 done = step == 1 ? whole : for_each_interleaved(matrix, block, visit);
  with_float_type(matrix.dtype, [&]<class T>(T) {
    const auto run = [&](T* __restrict outside, float* __restrict inside, i64 count, i64 stride)
                         __attribute__((always_inline)) {
                           SMALT_VECTOR_LOOP
                           for (i64 i = 0; i < count; ++i) visit(outside[i * stride], inside[i]);
                         };
    const auto line = [&](i64 row) {
      return static_cast<T*>(matrix.data) + row * matrix.row_stride;
    };
    if (step == 1 && matrix.columns == kStripWidth) {  // As a staged square is.
      for (i64 row = 0; row < matrix.rows; ++row) run(line(row), block.at(row, 0), kStripWidth, 1);
      return;
    }
    for (i64 row = 0; row < matrix.rows; ++row) {
      for (i64 strip = 0; strip < whole && step == 1; ++strip) {
        run(line(row) + strip * kStripWidth, block.at(row, strip), kStripWidth, 1);
      }
      for (i64 strip = done; strip * kStripWidth < matrix.columns; ++strip) {
        run(line(row) + strip * kStripWidth * step, block.at(row, strip),
            min(matrix.columns - strip * kStripWidth, i64{kStripWidth}), step);
      }
    }
  });
}

void load_rows(const Matrix& from, Strips to, i64 height) {
  const int strips = strips_for(from.columns);
  const bool ragged = from.columns % kStripWidth != 0;
  for (i64 row = ragged ? 0 : from.rows; row < height; ++row) {
    for (int strip = row < from.rows ? strips - 1 : 0; strip < strips; ++strip) {
      std::fill_n(to.at(row, strip), kStripWidth, 0.F);
    }
  }
  for_each_word(from, to, [](auto element, float& word) { word = element; });
}

void store_rows(Strips from, const Matrix& to) {
  for_each_word(to, from, []<class T>(T& element, float word) { element = T(word); });
}

// GCC converts so short a row of bfloat16 in half-empty vectors, so what follows spells it out.
using HalfVector __attribute__((vector_size(kVectorBytes / 2))) = u16;

SMALT_INLINE Vector<u32> widened(HalfVector halves) {
#ifdef __AVX512F__
  return bit_cast<Vector<u32>>(_mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(halves)));
#else
  return __builtin_convertvector(halves, Vector<u32>);
#endif
}

bool is_whole_bfloat16(const Matrix& square) {
  return square.dtype == DType::bfloat16 && square.rows * square.columns == kSquare;
}

// Calls visit(part of a row of the square, its place among the staged floats).
template <class Visit>
SMALT_INLINE void for_each_vector(const Matrix square, float* staged, const Visit& visit) {
  SMALT_UNROLL
  for (int at = 0; at < kSquare; at += kLanes<float>) {
    u16* const part =
        static_cast<u16*>(square.data) + at / kStripWidth * square.row_stride + at % kStripWidth;
    visit(part, staged + at);
  }
}

void load_square(const Matrix& from, float* staged) {
  if (!is_whole_bfloat16(from))
    return load_rows(from, Strips::dense(staged, kStripWidth), kStripWidth);
  for_each_vector(from, staged, [](const u16* part, float* to) {
    HalfVector halves;
    std::memcpy(&halves, part, sizeof halves);
    store<float>(to, bit_cast<Vector<float>>(widened(halves) << 16));
  });
}

void store_square(float* staged, const Matrix& to) {
  if (!is_whole_bfloat16(to)) return store_rows(Strips::dense(staged, kStripWidth), to);
  for_each_vector(to, staged, [](u16* part, const float* from) {
    const Vector<float> values = load(from);
    const auto words = bit_cast<Vector<u32>>(values);
    const Vector<u32> rounded = (words + 0x7fff + (words >> 16 & 1)) >> 16;
    // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself.
    const Vector<u32> kept = values == values ? rounded : broadcast(0x7fc0U);
    const HalfVector halves = __builtin_convertvector(kept, HalfVector);
    std::memcpy(part, &halves, sizeof halves);
  });
}

// Unrolled whole, so that a constant pitch costs no arithmetic.
SMALT_INLINE void transpose_square(const float* from, i64 from_pitch, float* to, i64 to_pitch) {
  SMALT_UNROLL
  for (int row = 0; row < kStripWidth; row += kLanes<float>) {
    SMALT_UNROLL
    for (int column = 0; column < kStripWidth; column += kStripColumns<float>) {
      Strip<float> piece;
      load_strip<float>([&](int lane) { return from + (row + lane) * from_pitch + column; }, piece);
      SMALT_UNROLL
      for (int i = 0; i < kStripColumns<float>; ++i)
        store<float>(to + (column + i) * to_pitch + row, piece[i]);
    }
  }
}

// Inlined into a loop, its 64 addresses would be worked out beforehand and kept on the stack.
__attribute__((noinline)) void transpose_with_pitches(const float* from, i64 from_pitch, float* to,
                                                      i64 to_pitch) {
  if (to_pitch == kStripWidth) return transpose_square(from, from_pitch, to, kStripWidth);
  if (from_pitch == kStripWidth) return transpose_square(from, kStripWidth, to, to_pitch);
  transpose_square(from, from_pitch, to, to_pitch);
}

// Calls visit(square, place, staged) for each 16 x 16 of a column-major matrix. The square is given
// transposed, so its rows are contiguous. `staged` has room for it, unless it is whole and of
// floats.
template <class Visit>
SMALT_INLINE void for_each_square(const Matrix matrix, const Strips block, const Visit& visit) {
  alignas(kVectorBytes) float staged[kSquare];
  for (i64 left = 0; left < matrix.columns; left += kStripWidth) {
    const Matrix strip = matrix.column_range(left, min(matrix.columns - left, i64{kStripWidth}));
    for (i64 top = 0; top < matrix.rows; top += kStripWidth) {
      const Matrix square =
          strip.row_range(top, min(matrix.rows - top, i64{kStripWidth})).transposed();
      const bool is_direct =
          square.dtype == DType::float32 && square.rows * square.columns == kSquare;
      visit(square, block.at(top, left / kStripWidth), is_direct ? nullptr : staged);
    }
  }
}

// The processor's own prefetcher cannot follow the order in which squares are read. This asks for
// the same square of the next strip.
SMALT_INLINE void prefetch_ahead(const Matrix& square) {
  const i64 pitch = square.row_stride * size_of(square.dtype);
  const u8* line = static_cast<const u8*>(square.data) + kStripWidth * pitch;
  for (int row = 0; row < kStripWidth; ++row, line += pitch) __builtin_prefetch(line, 0, 2);
}

bool is_column_major(const Matrix& matrix) {
  return matrix.row_stride == 1 && matrix.column_stride != 1 && matrix.rows > 4;
}

}  // namespace

__attribute__((noinline)) void load_strips(const Matrix& from, Strips to, i64 height) {
  if (!is_column_major(from)) return load_rows(from, to, height);
  for_each_square(from, to, [&](const Matrix& square, float* place, float* staged) {
    prefetch_ahead(square);
    if (staged != nullptr) load_square(square, staged);
    transpose_with_pitches(staged != nullptr ? staged : static_cast<const float*>(square.data),
                           staged != nullptr ? kStripWidth : square.row_stride, place, to.pitch);
  });
  const i64 done = round_up(from.rows, kStripWidth);
  if (done < height) load_rows(from.row_range(0, 0), to.from(done, 0), height - done);
}

__attribute__((noinline)) void store_strips(Strips from, const Matrix& to) {
  if (!is_column_major(to)) return store_rows(from, to);
  for_each_square(to, from, [&](const Matrix& square, float* place, float* staged) {
    transpose_with_pitches(place, from.pitch,
                           staged != nullptr ? staged : static_cast<float*>(square.data),
                           staged != nullptr ? kStripWidth : square.row_stride);
    if (staged != nullptr) store_square(staged, square);
  });
}

void transpose_strips(Strips from, int rows, int strips, Strips to) {
  for (int strip = 0; strip < strips; ++strip) {
    for (int top = 0; top < rows; top += kStripWidth) {
      transpose_square(from.at(top, strip), kStripWidth,
                       to.at(strip * kStripWidth, top / kStripWidth), kStripWidth);
    }
  }
}

}  // namespace smalt::cpu
