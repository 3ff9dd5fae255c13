// Cuts a BlockGemm so that a few strips of the right operand stay in the first cache, and some rows
// of the left in the second.
#include "backends/cpu/linalg/block_gemm.hpp"

#include "backends/cpu/linalg/microkernel.hpp"

namespace smalt::cpu {
namespace {

constexpr int kRowsAtOnce = 96;

// Three quarters of the registers hold sums, in six rows where they are enough for that.
constexpr int kWidestTile = max(kVectorRegisters / 8 / kStripVectors, 1);
constexpr int kTallestTile = kVectorRegisters * 3 / 4 / (kWidestTile * kStripVectors);

template <bool Pairs, int Width = kWidestTile>
void multiply_in_vectors(const BlockGemm& gemm, int top, int end, int strip = 0) {
  using Tall = VectorMicrokernel<Pairs, kTallestTile, Width, true>;
  using Short = VectorMicrokernel<Pairs, kTallestTile * 2 / 3, Width, false>;
  // Up to two short tiles make up the rest.
  int middle = end - (end - top) % kTallestTile;
  if (middle > top && end - middle == kTallestTile / 3) middle -= kTallestTile;
  const int last = gemm.strips / Width * Width;
  if (strip < last && top < middle) Tall::sweep(gemm, top, middle, strip, last);
  if (strip < last && middle < end) Short::sweep(gemm, middle, end, strip, last);
  if constexpr (Width > 1) multiply_in_vectors<Pairs, Width / 2>(gemm, top, end, last);
}

// One or two rows would leave most of a tile idle. They go singly, across enough strips to hide the
// latency of a multiply-add.
void multiply_few_rows(const BlockGemm& gemm, int top, int end) {
  constexpr int kWidth = 8 / kStripVectors;
  const int last = gemm.strips / kWidth * kWidth;
  if (last > 0) VectorMicrokernel<false, 1, kWidth, true>::sweep(gemm, top, end, 0, last);
  multiply_in_vectors<false>(gemm, top, end, last);
}

// Vectors cannot read a tile register, so the epilogue works on the stored sums.
__attribute__((flatten)) void finish_in_memory(const BlockGemm& gemm, int top, int end) {
  const Strips result = gemm.result;
  const int strips = gemm.strips;
  run_epilogue(gemm.epilogue, [&](const auto& visit) {
    for (int strip = 0; strip < strips; ++strip) {
      for (int row = top; row < end; ++row) {
        for (int lane = 0; lane < kStripWidth; lane += kLanes<float>) {
          float* const place = result.at(0, strip) + row * kStripWidth + lane;
          Vector<float> sum = load(place);
          visit(sum, row, strip, place - result.words);
          store<float>(place, sum);
        }
      }
    }
  });
}

template <int Across = 2>
void multiply_on_tiles(const BlockGemm& gemm, int top, int end, int strip = 0) {
  const int middle = end - (end - top) % (2 * kTileSide);
  for (; strip + Across <= gemm.strips; strip += Across) {
    TileMicrokernel<2, Across>::sweep(gemm, top, middle, strip);
    TileMicrokernel<1, Across>::sweep(gemm, middle, end, strip);
  }
  if constexpr (Across > 1) multiply_on_tiles<1>(gemm, top, end, strip);
}

void multiply_rows(const BlockGemm& gemm, int top, int end) {
  if (gemm.format.unit == MatrixUnit::tiles) {
    multiply_on_tiles(gemm, top, end);
    return finish_in_memory(gemm, top, end);
  }
#ifdef __AVX512BF16__
  if (gemm.format.has_pairs()) return multiply_in_vectors<true>(gemm, top, end);
#endif
  end - top <= 2 ? multiply_few_rows(gemm, top, end) : multiply_in_vectors<false>(gemm, top, end);
}

int words_at_once(GemmFormat format) {
  if (format.unit == MatrixUnit::tiles) return format.is_split() ? 64 : 256;
  return kWidestTile > 1 ? 128 : 256;
}

}  // namespace

void multiply(const BlockGemm& gemm) {
  const int words = gemm.format.words(gemm.depth);
  const int step = words_at_once(gemm.format);
  BlockGemm part = gemm;
  for (int first = 0; first < words; first += step) {
    part.left = gemm.left.from(0, first / kStripWidth);
    part.right = gemm.right.from(first, 0);
    part.depth = min(words - first, step);
    part.accumulate |= first > 0;
    part.epilogue = first + step < words ? Epilogue{} : gemm.epilogue;
    for (int top = 0; top < gemm.rows; top += kRowsAtOnce) {
      multiply_rows(part, top, min(top + kRowsAtOnce, gemm.rows));
    }
  }
}

}  // namespace smalt::cpu
