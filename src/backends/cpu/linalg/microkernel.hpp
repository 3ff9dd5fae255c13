// The innermost loops of multiply(BlockGemm), which keep a tile of the result in registers for all
// of K. Here BlockGemm::depth counts words.
#pragma once

#include "backends/cpu/linalg/block_gemm.hpp"
#include "backends/cpu/linalg/tiles.hpp"
#include "backends/cpu/simd/vector.hpp"

namespace smalt::cpu {

inline constexpr int kStripVectors = kStripWidth / kLanes<float>;

// for_each(visit) calls visit(sum, row, strip, offset in the result) for each vector of a tile.
template <class ForEach>
SMALT_INLINE void run_epilogue(const Epilogue& epilogue, const ForEach& for_each) {
  using Sum = Vector<float>;
  if (const float* const biases = epilogue.biases) {
    for_each([biases, biased = epilogue.biased_strips](Sum& sum, i64 row, i64 strip, i64) {
      if (strip < biased) sum += biases[row];
    });
  }
  if (epilogue.relu) {
    for_each([](Sum& sum, i64, i64, i64) { sum = sum <= 0 ? Sum{} : sum; });
  } else if (const float* const gates = epilogue.gates) {
    for_each([&](Sum& sum, i64, i64, i64 at) { sum = load(gates + at) == 0 ? Sum{} : sum; });
  }
}

// `Rows` x `Width` strips of sums in vector registers. Unless `Whole`, the result may end within
// them.
template <bool Pairs, int Rows, int Width, bool Whole>
class VectorMicrokernel {
 public:
  // Covers rows `top` to `end` of strips `first` to `last`, whose number is a multiple of `Width`.
  __attribute__((noinline, flatten)) static void sweep(const BlockGemm& given, i64 top, i64 end,
                                                       i64 first, i64 last) {
    const BlockGemm gemm = given;  // Which no store can change.
    for (i64 strip = first; strip < last; strip += Width) sweep_down(gemm, top, end, strip);
  }

 private:
  using Sum = Vector<float>;
  static constexpr int kVectors = Width * kStripVectors;

  // Meanwhile, these strips of the right operand stay in the first cache.
  static void sweep_down(const BlockGemm& gemm, i64 top, i64 end, i64 strip) {
    const float* const right = gemm.right.first.at(0, strip);
    const float* left = gemm.left.first.at(top, 0);
    for (i64 corner = gemm.result.at(top, strip) - gemm.result.words; top < end;
         top += Rows, left += Rows * gemm.left.first.pitch, corner += Rows * kStripWidth) {
      Sum sums[Rows][kVectors] = {};
      float* const result = gemm.result.words;
      const auto for_each = [&, stride = gemm.result.stride](const auto& visit) {
        SMALT_UNROLL
        for (int row = 0; row < Rows; ++row) {
          if (!Whole && top + row >= end) break;
          SMALT_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            visit(sums[row][v], top + row, strip + v / kStripVectors,
                  corner + row * kStripWidth + offset_of(v, stride));
          }
        }
      };
      main_loop(gemm, left, right, sums);
      if (gemm.accumulate) for_each([&](Sum& sum, i64, i64, i64 at) { sum += load(result + at); });
      run_epilogue(gemm.epilogue, for_each);
      for_each([&](Sum& sum, i64, i64, i64 at) { store<float>(result + at, sum); });
    }
  }

  static i64 offset_of(int vector, i64 stride) {
    return vector / kStripVectors * stride + vector % kStripVectors * kLanes<float>;
  }

  static Sum add_product(Sum sum, Sum a, Sum b) {
#ifdef __AVX512BF16__
    if (Pairs) return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
#endif
    return multiply_add(a, b, sum);
  }

  // Each step along K adds an outer product: a row of `right`, times each broadcast word of a
  // column of `left`.
  static void main_loop(const BlockGemm& gemm, const float* left, const float* right,
                        Sum (&sums)[Rows][kVectors]) {
    const i64 pitch = gemm.left.first.pitch;
    const i64 stride = gemm.right.first.stride;
    int remaining = gemm.depth;
    do {
      if (gemm.upcoming != nullptr) gemm.upcoming->advance<2 * Width>();
      const float* column = left;
      const float* const end = left + min(remaining, kStripWidth);
      do {
        Sum across[kVectors];
        SMALT_UNROLL
        for (int v = 0; v < kVectors; ++v) across[v] = load(right + offset_of(v, stride));
        SMALT_UNROLL
        for (int row = 0; row < Rows; ++row) {
          // As an integer, so that no bit of a pair can change.
          const auto word = bit_cast<Sum>(broadcast(bit_cast<u32>(column[row * pitch])));
          SMALT_UNROLL
          for (int v = 0; v < kVectors; ++v)
            sums[row][v] = add_product(sums[row][v], word, across[v]);
        }
        right += kStripWidth;
      } while (++column != end);
      left += gemm.left.first.stride;
    } while ((remaining -= kStripWidth) > 0);
  }
};

// `Down` x `Across` tiles of sums, one or two each way. Registers 0 to 3 hold the sums, 4 and 5 the
// left operand, and 6 and 7 the right.
template <int Down, int Across>
class TileMicrokernel {
 public:
  __attribute__((noinline)) static void sweep(const BlockGemm& gemm, i64 top, i64 end, i64 strip) {
    Tiles tiles;
    const Strips result = gemm.result;
    for (; top < end; top += Down * kTileSide) {
      const auto place = [&](int tile) {
        return result.at(top + tile / 2 * kTileSide, strip + tile % 2);
      };
      for_each_tile([&]<int Tile> {
        gemm.accumulate ? tiles.load<Tile>(place(Tile), result.pitch) : tiles.clear<Tile>();
      });
      main_loop(tiles, gemm, gemm.left.from(top, 0), gemm.right.from(0, strip));
      for_each_tile([&]<int Tile> { tiles.store<Tile>(place(Tile), result.pitch); });
    }
  }

 private:
  template <class Visit>
  static SMALT_INLINE void for_each_tile(const Visit& visit) {
    visit.template operator()<0>();
    if constexpr (Across == 2) visit.template operator()<1>();
    if constexpr (Down == 2) visit.template operator()<2>();
    if constexpr (Down == 2 && Across == 2) visit.template operator()<3>();
  }

  // The product of planes i and j is 2^(8 (i + j)) times smaller than the first. Those beyond a
  // float's 24 bits are left out.
  static SMALT_INLINE void main_loop(Tiles& tiles, const BlockGemm& gemm, const GemmOperand left,
                                     const GemmOperand right) {
    const int planes = gemm.format.planes;
    for (int k = 0, depth = gemm.depth; k < depth; k += kTileSide) {
      for (int i = planes - 1; i >= 0; --i) {
        const Strips a = left.plane(i).from(0, k / kTileSide);
        for (int j = 0; j < min(planes, 3 - i); ++j) {
          const Strips b = right.plane(j).from(k, 0);
          if (j == 0) tiles.load<4>(a.words, a.pitch);
          tiles.load<6>(b.words, b.pitch);
          tiles.multiply_add<0, 4, 6>();
          if constexpr (Down == 2) {
            if (j == 0) tiles.load<5>(a.at(kTileSide, 0), a.pitch);
            tiles.multiply_add<2, 5, 6>();
          }
          if constexpr (Across == 2) {
            tiles.load<7>(b.at(0, 1), b.pitch);
            tiles.multiply_add<1, 4, 7>();
            if constexpr (Down == 2) tiles.multiply_add<3, 5, 7>();
          }
        }
      }
      if (gemm.upcoming != nullptr) gemm.upcoming->advance<8>();
    }
  }
};

}  // namespace smalt::cpu
