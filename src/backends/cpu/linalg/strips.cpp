#include "backends/cpu/linalg/strips.hpp"

#include <algorithm>

#include "backends/cpu/simd/transpose.hpp"

namespace smalt::cpu {
namespace {

constexpr int kStagedRows = 64;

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
    for (i64 row = 0; row < matrix.rows; ++row) {
      T* const line = static_cast<T*>(matrix.data) + row * matrix.row_stride;
      for (i64 strip = 0; strip < whole && step == 1; ++strip) {
        run(line + strip * kStripWidth, block.at(row, strip), kStripWidth, 1);
      }
      for (i64 strip = done; strip * kStripWidth < matrix.columns; ++strip) {
        run(line + strip * kStripWidth * step, block.at(row, strip),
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

// Calls visit(part, place) for a column-major matrix's parts of one strip and up to kStagedRows.
// Each part is given transposed, so its rows are contiguous.
template <class Visit>
void for_each_part(const Matrix& matrix, Strips block, const Visit& visit) {
  for (i64 left = 0; left < matrix.columns; left += kStripWidth) {
    const Matrix strip = matrix.column_range(left, min(matrix.columns - left, i64{kStripWidth}));
    for (i64 top = 0; top < matrix.rows; top += kStagedRows) {
      visit(strip.row_range(top, min(matrix.rows - top, i64{kStagedRows})).transposed(),
            block.from(top, left / kStripWidth));
    }
  }
}

bool is_column_major(const Matrix& matrix) {
  return matrix.row_stride == 1 && matrix.column_stride != 1 && matrix.rows > 4;
}

bool needs_no_staging(const Matrix& part) {
  return part.dtype == DType::float32 && part.rows == kStripWidth &&
         part.columns % kStripWidth == 0;
}

}  // namespace

void load_strips(const Matrix& from, Strips to, i64 height) {
  if (!is_column_major(from)) return load_rows(from, to, height);
  for_each_part(from, to, [](const Matrix& part, Strips place) {
    alignas(kVectorBytes) float staged[kStripWidth * kStagedRows];
    const bool direct = needs_no_staging(part);
    if (!direct) load_rows(part, Strips::row_major(staged, kStagedRows), kStripWidth);
    transpose(direct ? static_cast<const float*>(part.data) : staged,
              direct ? part.row_stride : kStagedRows, kStripWidth,
              static_cast<int>(round_up(part.columns, kStripColumns<float>)), place.words,
              place.pitch);
  });
  load_rows(from.row_range(0, 0), to.from(from.rows, 0), height - from.rows);
}

void store_strips(Strips from, const Matrix& to) {
  if (!is_column_major(to)) return store_rows(from, to);
  for_each_part(to, from, [](const Matrix& part, Strips place) {
    alignas(kVectorBytes) float staged[kStripWidth * kStagedRows];
    const bool direct = needs_no_staging(part);
    transpose(place.words, place.pitch, strips_for(part.columns) * kStripWidth, kStripWidth,
              direct ? static_cast<float*>(part.data) : staged,
              direct ? part.row_stride : kStagedRows);
    if (!direct) store_rows(Strips::row_major(staged, kStagedRows), part);
  });
}

void transpose_strips(Strips from, int rows, int strips, Strips to) {
  for (int strip = 0; strip < strips; ++strip) {
    for (int top = 0; top < rows; top += kStripWidth) {
      transpose(from.at(top, strip), from.pitch, kStripWidth, kStripWidth,
                to.at(strip * kStripWidth, top / kStripWidth), to.pitch);
    }
  }
}

}  // namespace smalt::cpu
