// The CPU's search: a register-blocked product of a panel of rows with the centres, as a filter.
#pragma once

#include "backends/cpu/tuned/kmeans_panel.hpp"
#include "kernels/kmeans/filter.hpp"

namespace smalt::cpu {

template <class T>
struct FilterAndAssign {
  static constexpr const char* kVariant = "vector";
  static constexpr int kVectors = 3;
  static constexpr int kRows = kVectors * kLanes<T>;
  static constexpr int kCentres = kVectorRegisters / 4;
  static constexpr int kMostClusters = 1 << 22;  // Twice this is still exact in T.

  kmeans::Pass<T> pass;
  kmeans::Frame<T> frame;
  kmeans::FilterBound<T> bound;
  View<const T> framed;  // From FrameCentres, interleaved by kCentres.

  // Besides the Settler's.
  static constexpr i64 scratch_bytes(i64 columns, i64 clusters) {
    return (columns + round_up(clusters, kCentres)) * kRows * i64{sizeof(T)};
  }

  void operator()(Group& group) const {
    if (!kmeans::is_running(pass.progress)) return;
    const i64 columns = pass.centres.columns;
    const int clusters = pass.centres.count;
    T* panel = group.scratch<T>(columns * kRows).data();
    T* scores = group.scratch<T>(i64{round_up(clusters, kCentres)} * kRows).data();
    kmeans::Settler<T> settler(group, pass);

    const i64 rows = pass.data.rows.rows;
    const i64 share = round_up(ceil_div(rows, group.count()), kRows);
    const i64 end = min(rows, (group.index() + 1) * share);
    for (i64 first = group.index() * share; first < end; first += kRows) {
      for (int lane = 0; lane < kRows; lane += kLanes<T>) {
        load_lanes(pass.data.rows, first + lane, frame.origin.data(), frame.scale, panel + lane,
                   kRows);
      }
      T limits[kRows];
      i32 labels[kRows];
      score(panel, scores, limits);
      sift(scores, limits, labels);
      const auto count = static_cast<int>(min(i64{kRows}, end - first));
      for (u64 open = unsettled(first, count, labels); open != 0; open &= open - 1) {
        const int lane = __builtin_ctzll(open);
        const int label =
            labels[lane] >= 0 ? labels[lane] : recheck(first + lane, {scores + lane, limits[lane]});
        settler.template assign<kmeans::Solo>(first + lane, label);
      }
    }
    settler.finish();
  }

 private:
  struct Survivors {
    const T* scores;
    T limit;

    template <class Visit>
    SMALT_INLINE void for_each(int count, const Visit& visit) const {
      for (int centre = 0; centre < count; ++centre) {
        if (!(scores[i64{centre} * kRows] > limit)) visit(centre);
      }
    }
  };

  __attribute__((noinline)) int recheck(i64 row, Survivors survivors) const {
    return kmeans::nearest<kmeans::Solo>(pass.data, row, pass.centres, survivors);
  }

  __attribute__((noinline)) void score(const T* panel, T* scores, T* limits) const {
    const i64 columns = pass.centres.columns;
    Vector<T> best[kVectors];
    for (Vector<T>& lanes : best) lanes = broadcast(infinity<T>());
    const T* const last = framed.data() + framed.size();
    for (const T* centres = framed.data(); centres != last; centres += kCentres * (columns + 1)) {
      Vector<T> sums[kCentres][kVectors];
      SMALT_UNROLL
      for (int c = 0; c < kCentres; ++c) {
        SMALT_UNROLL
        for (Vector<T>& sum : sums[c]) sum = broadcast(centres[columns * kCentres + c]);
      }
      i64 column = 0;
      do {
        SMALT_UNROLL
        for (int c = 0; c < kCentres; ++c) {
          const Vector<T> coordinate = broadcast(centres[column * kCentres + c]);
          SMALT_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            sums[c][v] = vector_multiply_add<T>(load(panel + column * kRows + v * kLanes<T>),
                                                coordinate, sums[c][v]);
          }
        }
      } while (++column < columns);
      SMALT_UNROLL
      for (int c = 0; c < kCentres; ++c) {
        SMALT_UNROLL
        for (int v = 0; v < kVectors; ++v, scores += kLanes<T>) {
          store<T>(scores, sums[c][v]);
          best[v] = vector_min(best[v], sums[c][v]);
        }
      }
    }

    T least[kRows];
    T squares[kRows];
    for (int v = 0; v < kVectors; ++v) {
      Vector<T> square{};
      for (i64 column = 0; column < columns; ++column) {
        const Vector<T> value = load(panel + column * kRows + v * kLanes<T>);
        square = vector_multiply_add<T>(value, value, square);
      }
      store<T>(squares + v * kLanes<T>, square);
      store<T>(least + v * kLanes<T>, best[v]);
    }
    const kmeans::FilterBound<T> local = bound;
    for (int lane = 0; lane < kRows; ++lane) {
      limits[lane] = local.threshold(least[lane], sqrt(squares[lane]));
    }
  }

  // Gives each row its one survivor, or -1. Each survivor adds clusters + its index to a tally.
  SMALT_INLINE void sift(const T* scores, const T* limits, i32* labels) const {
    const auto clusters = static_cast<T>(pass.centres.count);
    Vector<T> tallies[kVectors] = {};
    Vector<T> tag = broadcast(clusters);
    for (int centre = 0; centre < pass.centres.count; ++centre, tag += 1) {
      SMALT_UNROLL
      for (int v = 0; v < kVectors; ++v, scores += kLanes<T>) {
        tallies[v] = load(scores) > load(limits + v * kLanes<T>) ? tallies[v] : tallies[v] + tag;
      }
    }
    T survivors[kRows];
    for (int v = 0; v < kVectors; ++v) {
      const Vector<T> index = tallies[v] - clusters;
      store<T>(survivors + v * kLanes<T>, index < clusters ? index : broadcast(T{-1}));
    }
    for (int lane = 0; lane < kRows; ++lane) labels[lane] = static_cast<i32>(survivors[lane]);
  }

  // A bit for each row that is undecided or has changed cluster.
  SMALT_INLINE u64 unsettled(i64 first, int count, const i32* labels) const {
    const i32* previous = pass.labels.data() + first;
    u64 bits = 0;
    int lane = 0;
#ifdef __AVX2__
    for (; lane + 8 <= count; lane += 8) {
      const __m256i now = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(labels + lane));
      const __m256i then = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(previous + lane));
      const __m256i settled = _mm256_andnot_si256(now, _mm256_cmpeq_epi32(now, then));
      bits |= static_cast<u64>(_mm256_movemask_ps(_mm256_castsi256_ps(settled)) ^ 0xff) << lane;
    }
#endif
    for (; lane < count; ++lane) {
      bits |= u64{labels[lane] < 0 || labels[lane] != previous[lane]} << lane;
    }
    return bits;
  }
};

}  // namespace smalt::cpu
