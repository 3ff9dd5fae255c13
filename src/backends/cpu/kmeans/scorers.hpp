// Three GEMM-like microkernels. Each scores a panel of rows against a run of kCentres centres, with
// one row in each vector lane. The accumulators stay in registers, and only their minima are
// stored.
#pragma once

#include <algorithm>

#include "backends/cpu/kmeans/along_rows.hpp"
#include "backends/cpu/kmeans/panel.hpp"
#include "kernels/kmeans/filter.hpp"

namespace smalt::cpu {

// The register tile: kCentres x kVectors accumulators, which take three quarters of the registers.
template <class T>
struct ScorerShape {
  static constexpr int kVectors = 3;
  static constexpr int kRows = kVectors * kLanes<T>;
  static constexpr int kCentres = kVectorRegisters / 4;

  // The epilogue. Lowers each slot's running minimum in `slots`, and stores this run's minimum in
  // `run`. score(c, v) gives centre c's scores for vector v of the rows.
  template <class Score>
  static SMALT_INLINE void keep_minima(const Score& score, T* slots, T* run) {
    Vector<T> lowest[kVectors];
    SMALT_UNROLL
    for (int c = 0; c < kCentres; ++c) {
      SMALT_UNROLL
      for (int v = 0; v < kVectors; ++v, slots += kLanes<T>) {
        const Vector<T> found = score(c, v);
        store<T>(slots, vector_min(found, load(slots)));
        lowest[v] = c == 0 ? found : vector_min(lowest[v], found);
      }
    }
    SMALT_UNROLL
    for (int v = 0; v < kVectors; ++v) store<T>(run + v * kLanes<T>, lowest[v]);
  }

  // A long sum would loosen the bound, so each block of columns has accumulators of its own.
  static constexpr i64 kSummed = 1024;

  static SMALT_INLINE void find_norms(const T* panel, i64 columns, T* norms) {
    Vector<T> totals[kVectors] = {};
    for (i64 first = 0; first < columns; first += kSummed) {
      Vector<T> squares[kVectors] = {};
      for (i64 column = first; column < min(first + kSummed, columns); ++column) {
        SMALT_UNROLL
        for (int v = 0; v < kVectors; ++v, panel += kLanes<T>)
          squares[v] = multiply_add(load(panel), load(panel), squares[v]);
      }
      for (int v = 0; v < kVectors; ++v) totals[v] += squares[v];
    }
    for (int v = 0; v < kVectors; ++v) store<T>(norms + v * kLanes<T>, totals[v]);
    for (int lane = 0; lane < kRows; ++lane) norms[lane] = sqrt(norms[lane]);
  }
};

// Scores |c|^2 / 2 - x.c in T.
template <class T>
class NativeScorer : public ScorerShape<T> {
  using Shape = ScorerShape<T>;

 public:
  using Shape::kCentres, Shape::kVectors;

  // How many values a run of centres takes in kmeans::FrameCentres' layout.
  static constexpr i64 run_size(i64 columns) { return (columns + 1) * kCentres; }

  // A product meets the roundings of its own block of columns, and one for each block after the
  // first.
  static kmeans::FilterBound<T> bound(i64 columns) {
    return kmeans::FilterBound<T>::native(min(columns, kSummed) + (columns - 1) / kSummed);
  }

  static SMALT_INLINE void score(const T* panel, i64 columns, const T* centres, T* slots, T* run) {
    const T* const constants = centres + columns * kCentres;
    if (columns <= kSummed) return score_block(panel, centres, constants, constants, slots, run);
    score_blocks(panel, columns, centres, slots, run);
  }

 private:
  static constexpr i64 kSummed = Shape::kSummed;

  // Not inlined, so that the accumulators have the registers to themselves.
  SMALT_OUTLINED static void score_block(const T* panel, const T* centres, const T* end,
                                         const T* constants, T* slots, T* run) {
    Vector<T> sums[kCentres][kVectors];
    SMALT_UNROLL
    for (int c = 0; c < kCentres; ++c) {
      SMALT_UNROLL
      for (Vector<T>& sum : sums[c]) sum = broadcast(constants[c]);
    }
    do {
      Vector<T> values[kVectors];
      SMALT_UNROLL
      for (int v = 0; v < kVectors; ++v, panel += kLanes<T>) values[v] = load(panel);
      SMALT_UNROLL
      for (int c = 0; c < kCentres; ++c, ++centres) {
        SMALT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[c][v] = multiply_add(values[v], broadcast(*centres), sums[c][v]);
        }
      }
    } while (centres != end);
    Shape::keep_minima([&](int c, int v) { return sums[c][v]; }, slots, run);
  }

  // Slots that start at infinity end as a block's sums.
  SMALT_OUTLINED static void score_blocks(const T* panel, i64 columns, const T* centres, T* slots,
                                          T* run) {
    constexpr int kScores = kCentres * Shape::kRows;
    constexpr T kZeros[kCentres] = {};
    T totals[kScores] = {};
    for (i64 first = 0; first < columns; first += kSummed) {
      T sums[kScores];
      std::ranges::fill(sums, infinity<T>());
      score_block(panel + first * Shape::kRows, centres + first * kCentres,
                  centres + min(first + kSummed, columns) * kCentres,
                  first == 0 ? centres + columns * kCentres : kZeros, sums, run);
      SMALT_VECTORISE
      for (int i = 0; i < kScores; ++i) totals[i] += sums[i];
    }
    Shape::keep_minima([&](int c, int v) { return load(totals + (c * kVectors + v) * kLanes<T>); },
                       slots, run);
  }
};

// Scores |x - c|^2 / 2 by direct differences of the caller's own values. That is the native filter
// in a frame whose origin is the row itself, so the row's norm is zero, and the errors are relative
// to the distances however far the points lie from anything else. It takes two operations for each
// product. It serves the rows for which another scorer rules out little, and rows or centres that
// are too few to repay packing the others.
template <class T>
class DirectScorer : public ScorerShape<T> {
  using Shape = ScorerShape<T>;

 public:
  using Shape::kCentres, Shape::kVectors;

  // Whether rows are wide enough for PairTile, which needs no panel.
  static constexpr bool reads_in_place(i64 columns) { return columns >= 6 * kLanes<T>; }

  // A square meets the roundings of its own block of columns, and one more for each block.
  static kmeans::FilterBound<T> bound(i64 columns) {
    return kmeans::FilterBound<T>::native(min(columns, kBlock) + ceil_div(columns, kBlock));
  }

  void load(const Matrix& rows, const i32* listed, int count, T* panel) {
    panel_ = panel;
    columns_ = rows.columns;
    count_ = count;
    if (!reads_in_place(columns_)) return load_panel<T>(rows, listed, kRows, nullptr, 1, panel);
    const int lanes = round_up(count, Tile::kThree);
    if (rows.column_stride != 1) gather(rows, listed, round_up(lanes, kStripColumns<T>), panel);
    for (int lane = 0; lane < lanes; ++lane) {
      T* const own = panel + lane * columns_;
      rows_[lane] =
          rows.column_stride != 1 ? own : kmeans::row_values(rows, listed[lane], 0, columns_, own);
    }
  }

  // For `count` row-major centres. The run's other slots score infinity, as does a centre with a
  // nonzero flag in `excluded`, which may be null.
  SMALT_OUTLINED void score(const T* centres, int count, const i32* excluded, T* slots,
                            T* run) const {
    const T* points[kCentres];
    for (int c = 0; c < kCentres; ++c) points[c] = centres + min(c, count - 1) * columns_;
    alignas(kVectorBytes) T squares[kCentres][kRows];
    reads_in_place(columns_) ? along_rows(points, count, squares) : across_panel(points, squares);
    Shape::keep_minima(
        [&](int c, int v) {
          const bool counts = c < count && (excluded == nullptr || excluded[c] == 0);
          return counts ? cpu::load(squares[c] + v * kLanes<T>) / 2 : broadcast(infinity<T>());
        },
        slots, run);
  }

 private:
  using Tile = PairTile<T>;
  static constexpr int kRows = Shape::kRows;
  static constexpr i64 kBlock = 256;  // No narrower than a panel that is read across.

  // Copies rows whose values lie apart. Column-major ones share their cache lines, so all take a
  // few columns at a time, and neighbours are transposed in registers.
  SMALT_OUTLINED void gather(const Matrix& rows, const i32* listed, int lanes, T* panel) const {
    constexpr i64 kPiece = 32;
    constexpr int kStep = kStripColumns<T>;
    const bool has_strips = rows.dtype == dtype_of<T> && rows.row_stride == 1;
    const auto address = [&, size = size_of(rows.dtype)](i64 row, i64 column) {
      return static_cast<const u8*>(rows.data) + rows.offset(row, column) * size;
    };
    for (i64 first = 0; first < columns_; first += kPiece) {
      const i64 width = min(kPiece, columns_ - first);
      for (int lane = 0; lane < lanes; lane += kStep) {
        for (i64 ahead = first + kPiece; ahead < min(first + 2 * kPiece, columns_); ++ahead)
          __builtin_prefetch(address(listed[lane], ahead), 0, 2);
        T* const to = panel + lane * columns_ + first;
        if (!has_strips || width < kPiece || lane + kStep > count_ ||
            listed[lane + kStep - 1] - listed[lane] >= kStep) {
          for (int i = 0; i < kStep; ++i)
            kmeans::widen(rows, listed[lane + i], first, width, to + i * columns_);
          continue;
        }
        for (i64 at = 0; at < kPiece; at += kLanes<T>) {
          const T* const from =
              static_cast<const T*>(rows.data) + rows.offset(listed[lane], first + at);
          Strip<T> strip;
          load_strip<T>([&](int i) { return from + i * rows.column_stride; }, strip);
          SMALT_UNROLL
          for (int i = 0; i < kStep; ++i) store<T>(to + i * columns_ + at, strip[i]);
        }
      }
    }
  }

  SMALT_INLINE void along_rows(const T* const* points, int count, T (*squares)[kRows]) const {
    for (int c = 0; c < count; c += Tile::kFour) {
      T totals[kRows][Tile::kFour] = {};
      for (i64 first = 0, width = 0; first < columns_; first += width) {
        width = Tile::block_width(first, columns_);
        const T* const four[] = {points[c] + first, points[c + 1] + first, points[c + 2] + first,
                                 points[c + 3] + first};
        for (int lane = 0; lane < count_; lane += Tile::kThree) {
          const T* const three[] = {rows_[lane] + first, rows_[lane + 1] + first,
                                    rows_[lane + 2] + first};
          Tile::template add<false>(four, three, width, 1, totals + lane);
        }
      }
      SMALT_VECTORISE
      for (int lane = 0; lane < kRows; ++lane) {
        for (int i = 0; i < Tile::kFour; ++i) squares[c + i][lane] = totals[lane][i];
      }
    }
  }

  SMALT_INLINE void across_panel(const T* const* points, T (*squares)[kRows]) const {
    // Sixteen registers leave none for the differences beside a whole tile.
    constexpr int kAtOnce = kVectorRegisters > 16 ? kCentres : kCentres / 2;
    SMALT_VECTORISE
    for (int first = 0; first < kCentres; first += kAtOnce) {
      Vector<T> sums[kAtOnce][kVectors] = {};
      for (i64 column = 0; column < columns_; ++column) {
        SMALT_UNROLL
        for (int c = 0; c < kAtOnce; ++c) {
          const Vector<T> centre = broadcast(points[first + c][column]);
          SMALT_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Vector<T> difference =
                centre - cpu::load(panel_ + column * kRows + v * kLanes<T>);
            sums[c][v] = multiply_add(difference, difference, sums[c][v]);
          }
        }
      }
      SMALT_UNROLL
      for (int c = 0; c < kAtOnce; ++c) {
        SMALT_UNROLL
        for (int v = 0; v < kVectors; ++v) store<T>(squares[first + c] + v * kLanes<T>, sums[c][v]);
      }
    }
  }

  const T* rows_[kRows];
  const T* panel_;
  i64 columns_;
  int count_;
};

// Multiplies 16-bit integers, which a vector holds twice as many of. Each row and each centre is
// quantised with a step of its own, which gives it a norm of kNorm steps. By the Cauchy-Schwarz
// inequality a dot product then fits in 32 bits, so it is exact. Two columns share a 32-bit word.
class IntegerScorer : public ScorerShape<float> {
 public:
  static constexpr i64 kMostColumns = 1 << 12;  // With more, its steps rule out too little.

  // Rounding a row costs what is saved on a few dozen centres, and finishing a score what is saved
  // on a few columns.
  static bool repays(i64 columns, i64 clusters) {
    return multiplies_halves_quickly() && columns >= 8 && columns <= kMostColumns &&
           clusters * (columns - 4) >= 48 * columns;
  }

  // A run has the centres' words, then each one's step, then half of each one's squared norm.
  static constexpr i64 run_size(i64 columns) { return (ceil_div(columns, 2) + 2) * kCentres; }

  // Only the conversion of a dot product to a score is rounded, so `accumulation` does not grow
  // with the columns. Each coordinate is off by at most half a step.
  static kmeans::FilterBound<float> bound(i64 columns) {
    constexpr float kEpsilon = kmeans::Real<float>::kEpsilon;
    const float steps = sqrt(static_cast<float>(columns)) / 2;  // The longest residual, in steps.
    const float rounding = kStepSlack * steps / kNorm + kScalingEpsilons * kEpsilon;
    auto bound =
        kmeans::FilterBound<float>::of(kScoreEpsilons * kEpsilon, rounding, rounding * kLeastNorm,
                                       kmeans::FilterBound<float>::native(columns).range);
    // These residuals can be larger than the float16 ones that kNormGrowthFromRounding allows for.
    bound.root_accumulation += rounding;
    return bound;
  }

  // Converts a run from NativeScorer's form.
  static void round_run(const float* from, i64 columns, float* to) {
    const float* const halves = from + columns * kCentres;
    float* const steps = to + ceil_div(columns, 2) * kCentres;
    float norms[kCentres];
    for (int c = 0; c < kCentres; ++c) norms[c] = sqrt(2 * halves[c]);
    round<kCentres>(from, columns, to, norms, steps);
    for (int c = 0; c < kCentres; ++c) {
      // Padding is all zeros, and keeps its score.
      steps[kCentres + c] = norms[c] == 0 && halves[c] > 1 ? halves[c] : norms[c] * norms[c] / 2;
    }
  }

  // Rounds it in place, and replaces the rows' norms by those of the copies.
  void round_panel(float* panel, i64 columns, float* norms) {
    round<kRows>(panel, columns, panel, norms, steps_);
  }

  // There are three columns or more.
  SMALT_OUTLINED void score(const float* words, i64 columns, const float* centres, float* slots,
                            float* run) const {
    const float* const steps = centres + ceil_div(columns, 2) * kCentres;
    Vector<i32> sums[kCentres][kVectors];
    const auto add_pair = [&](bool is_first) __attribute__((always_inline)) {
      SMALT_UNROLL
      for (int c = 0; c < kCentres; ++c, ++centres) {
        const Vector<i32> centre = broadcast(bit_cast<i32>(*centres));
        SMALT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const auto rows = bit_cast<Vector<i32>>(load(words + v * kLanes<float>));
          sums[c][v] = is_first ? multiply_halves(centre, rows)
                                : add_products_of_halves(sums[c][v], centre, rows);
        }
      }
      words += kRows;
    };
    add_pair(true);
    do add_pair(false);
    while (centres != steps);
    const auto finish = [&](int c, int v) __attribute__((always_inline)) {
      return multiply_add(__builtin_convertvector(sums[c][v], Vector<float>) * steps[c],
                          load(steps_ + v * kLanes<float>), broadcast(steps[kCentres + c]));
    };
    keep_minima(finish, slots, run);
  }

 private:
  static constexpr float kNorm = 32000;
  static constexpr float kLeastNorm = 0x1p-48F;  // A norm below this may have underflowed.
  // A copy's norm can fall short of kNorm steps by 0.3%.
  static constexpr float kStepSlack = 1.01F;
  // Covers three roundings of each coordinate: in the frame, in the step, and in scaling by it.
  static constexpr int kScalingEpsilons = 4;
  // Covers the seven roundings of a score at most, and the threshold's own.
  static constexpr int kScoreEpsilons = 8;

  // Quantises `Width` interleaved points. Replaces their norms by those of the copies, and gives
  // each one's step. A point that overflowed or was NaN gets a norm that is not finite.
  template <int Width>
  static SMALT_INLINE void round(const float* from, i64 columns, float* to, float* norms,
                                 float* steps) {
    constexpr float kRounder = 0x1.8p23F;  // A sum with it has the integer in its low bits.
    float factors[Width];
    u32 squares[Width] = {};
    for (int i = 0; i < Width; ++i) factors[i] = kNorm / max(norms[i], kLeastNorm);
    for (i64 column = 0; column < columns; column += 2, from += 2 * Width, to += Width) {
      const float* const next = column + 1 < columns ? from + Width : kZeros;
      u32 words[Width];
      SMALT_VECTORISE
      for (int i = 0; i < Width; ++i) {
        const auto whole = [&](float value) {
          return bit_cast<u32>(smalt::multiply_add(value, factors[i], kRounder)) -
                 bit_cast<u32>(kRounder);
        };
        const u32 low = whole(from[i]);
        const u32 high = whole(next[i]);
        squares[i] += low * low + high * high;
        words[i] = (low & 0xffffU) | high << 16;
      }
      std::memcpy(to, words, sizeof words);
    }
    for (int i = 0; i < Width; ++i) {
      steps[i] = 1 / factors[i];
      norms[i] = sqrt(static_cast<float>(static_cast<i32>(squares[i]))) * steps[i];
    }
  }

  static constexpr float kZeros[kRows] = {};

  alignas(kVectorBytes) float steps_[kRows];
};

}  // namespace smalt::cpu
