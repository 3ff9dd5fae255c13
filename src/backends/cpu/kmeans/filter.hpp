// A CPU's filter: centres that are packed for one of the microkernels, and a panel of rows that is
// scored against them. Searches, seeding and codebooks all use it. T is the job's type, and S that
// of the scores, which may be float32 for a job in float64.
#pragma once

#include "backends/cpu/kmeans/tile_scorer.hpp"
#include "smalt/buffer.hpp"

// For code that only plans launches. It is compiled for its size, which is quicker too.
#define SMALT_PLANNING __attribute__((cold, noinline))

namespace smalt::cpu {

enum class Scoring : u8 { native, integer, direct, tiles };

// A kernel, under a variant that tells traces which microkernel it has been given.
template <class Arguments>
const Kernel& kernel_for(Scoring scoring) {
  static constexpr const char* kVariants[] = {"vector", "vector int16", "vector direct",
                                              kVectorBytes == 64 ? "amx" : "plain-tiles"};
  static constinit KernelSlot slots[std::size(kVariants)];
  const int index = static_cast<int>(scoring);
  return keep_kernel(slots[index], typeid(Arguments), nullptr, kVariants[index]);
}

// Whether packing a row would cost more than direct differences add to its scores. The longer the
// rows, the less of a panel stays in the cache.
template <class T>
constexpr bool has_few_long_centres(i64 columns, i64 clusters) {
  return clusters <= min(8 + columns / 512, i64{16}) && columns >= 16 * kLanes<T>;
}

template <class S>
struct Filter {
  static constexpr int kCentres = ScorerShape<S>::kCentres;

  Scoring scoring;
  kmeans::FilterBound<S> bound;
  View<const S> centres;  // In the microkernel's form.
  int count;
  kmeans::CentreExtremes<S> extremes = {};  // Only for tiles, which measure the residuals.
  View<const i32> excluded = {};            // Only for direct scoring. See PackedCentres::exclude.

  // Direct scoring packs nothing, so it serves only where S is the centres' own type.
  static Filter direct(const kmeans::Centres<S>& own, View<const i32> flags) {
    return {Scoring::direct, DirectScorer<S>::bound(own.columns), own.values, own.count, {}, flags};
  }

  constexpr int runs() const { return ceil_div(count, kCentres); }
  static constexpr i64 run_size(Scoring scoring, i64 columns) {
    if (scoring == Scoring::tiles) return TileScorer::run_size(columns);
    return scoring == Scoring::integer ? IntegerScorer::run_size(columns)
                                       : NativeScorer<S>::run_size(columns);
  }

  // The bound's functions of these names, made tighter by the residuals if those are measured.
  SMALT_INLINE S threshold(S best, S norm, S residual) const {
    if (!is_measured()) return bound.threshold(best, norm);
    return bound.threshold(best, norm, residual, extremes);
  }
  SMALT_INLINE S hamerly_gap(S best, S second, S norm, S residual) const {
    if (!is_measured()) return bound.hamerly_gap(best, second, norm);
    return between_copies().hamerly_gap(best, second, norm) -
           2 * (residual + centre_residual(second, norm));
  }
  SMALT_INLINE S gap_beyond(S upper, S second, S norm, S residual) const {
    if (!is_measured()) return bound.gap_beyond(upper, second, norm);
    return between_copies().gap_beyond(upper, second, norm) -
           (residual + centre_residual(second, norm));
  }
  // For a loop over those: calls work(filter) in a form that shows the compiler which they are.
  template <class Work>
  SMALT_INLINE void with_known_bound(const Work& work) const {
    if (is_measured()) return work(Filter{Scoring::tiles, bound, {}, count, extremes});
    work(Filter{Scoring::native, bound, {}, count});
  }

 private:
  SMALT_INLINE bool is_measured() const { return is_same<S, float> && scoring == Scoring::tiles; }
  SMALT_INLINE kmeans::FilterBound<S> between_copies() const {
    kmeans::FilterBound<S> exact = bound;
    exact.rounding = 0;
    return exact;
  }
  // Of a centre that scores this or less. One that scores more gains more distance than residual.
  SMALT_INLINE S centre_residual(S score, S norm) const {
    const S distance = sqrt(max(norm * norm + 2 * score, S{0}));
    return min(extremes.residual, bound.rounding * (norm + distance));
  }
};

// One panel of rows, ready to be scored.
template <class T, class S>
class Panel {
 public:
  static constexpr int kRows = ScorerShape<S>::kRows;
  static constexpr int kCentres = ScorerShape<S>::kCentres;

  static constexpr i64 scratch_bytes(i64 columns) {
    return columns * kRows * i64{sizeof(S) + (is_same<T, S> ? 0 : sizeof(T))} +
           Group::kScratchAlignment;
  }

  Panel(Group& group, const Filter<S>& filter, const kmeans::Frame<T>& frame, i64 columns)
      : tiles_(filter.scoring == Scoring::tiles),
        filter_(filter),
        frame_(frame),
        columns_(columns),
        values_(group.scratch<S>(columns * kRows).data()),
        wide_(group.scratch<T>(is_same<T, S> ? 0 : columns * kRows).data()) {}

  // Takes kRows rows as load_panel() does. Those from `count` on only fill the panel.
  SMALT_OUTLINED void load(const Matrix& rows, const i32* listed, int count) {
    if constexpr (is_same<T, S>) {
      if (filter_.scoring == Scoring::direct) {
        std::ranges::fill(norms_, 0);
        std::ranges::fill(residuals_, 0);
        return direct_.load(rows, listed, count, values_);
      }
      load_panel(rows, listed, kRows, frame_.origin.data(), frame_.scale, values_);
    } else {
      load_panel(rows, listed, kRows, frame_.origin.data(), frame_.scale, wide_);
      std::copy_n(wide_, columns_ * kRows, values_);
    }
    if constexpr (is_same<S, float>) {
      if (filter_.scoring == Scoring::tiles)
        return tiles_.round_panel(values_, columns_, norms_, residuals_);
    }
    ScorerShape<S>::find_norms(values_, columns_, norms_);
    if constexpr (is_same<S, float>) {
      if (filter_.scoring == Scoring::integer) integer_.round_panel(values_, columns_, norms_);
    }
    for (int lane = 0; lane < kRows; ++lane)
      residuals_[lane] = filter_.bound.rounding * norms_[lane];
  }
  // The same for consecutive rows.
  void load(const Matrix& rows, i64 first, int count) {
    i32 listed[kRows];
    for (int lane = 0; lane < kRows; ++lane) listed[lane] = min(lane, count - 1);
    load(rows.row_range(first, rows.rows - first), listed, count);
  }

  // Of the rows' copies.
  const S* norms() const { return norms_; }
  const S* residuals() const { return residuals_; }

  // Lowers each slot's running minimum in `slots`, and stores the run's own in `least`.
  SMALT_INLINE void score(i64 run, S* slots, S* least) {
    with_microkernel([&](const auto& microkernel) { microkernel(run, slots, least); });
  }

  // Loads the first of `count` listed rows, and finds the minimum of each slot and then of each
  // run. Prefetches of the next panel's rows are spread over the runs.
  SMALT_OUTLINED void find_minima(const Matrix& rows, const i32* listed, int count, S* minima) {
    load(rows, listed, min(count, kRows));
    std::fill_n(minima, kCentres * kRows, infinity<S>());
    const int runs = filter_.runs();
    const int stride = ceil_div(kRows, runs);
    const int last = min(2 * kRows, count);
    const RowPrefetcher prefetch(rows);
    with_microkernel([&](const auto& microkernel) __attribute__((always_inline)) {
      for (int run = 0, next = kRows; run < runs; ++run) {
        for (const int stop = min(next + stride, last); next < stop; ++next) prefetch(listed[next]);
        microkernel(run, minima, minima + i64{kCentres + run} * kRows);
      }
    });
  }
  static constexpr i64 minima_size(i64 centres) {
    return (kCentres + ceil_div(centres, kCentres)) * kRows;
  }

 private:
  // Calls work(microkernel), where that does as score() does. A short run would notice the choice.
  template <class Work>
  SMALT_INLINE void with_microkernel(const Work& work) {
    const S* const centres = filter_.centres.data();
    const S* const values = values_;
    const i64 columns = columns_;
    const i64 size = Filter<S>::run_size(filter_.scoring, columns);
    if (filter_.scoring == Scoring::native) {
      work([=](i64 run, S* slots, S* least) {
        NativeScorer<S>::score(values, columns, centres + run * size, slots, least);
      });
    } else if (filter_.scoring == Scoring::direct) {
      work([&](i64 run, S* slots, S* least) {
        const auto count = static_cast<int>(min(filter_.count - run * kCentres, i64{kCentres}));
        const i32* const excluded =
            filter_.excluded.empty() ? nullptr : &filter_.excluded[run * kCentres];
        direct_.score(centres + run * kCentres * columns, count, excluded, slots, least);
      });
    } else if constexpr (is_same<S, float>) {
      if (filter_.scoring == Scoring::integer) {
        return work([&](i64 run, S* slots, S* least) {
          integer_.score(values, columns, centres + run * size, slots, least);
        });
      }
      work([&](i64 run, S* slots, S* least) {
        tiles_.score(values, columns, filter_.centres, run, slots, least);
      });
    }
  }

  alignas(kVectorBytes) S norms_[kRows];
  alignas(kVectorBytes) S residuals_[kRows];
  TileScorer tiles_;
  IntegerScorer integer_;
  DirectScorer<S> direct_;
  Filter<S> filter_;
  kmeans::Frame<T> frame_;
  i64 columns_;
  S* values_;
  T* wide_;  // The rows in the frame, if they have yet to be narrowed.
};

// Does what kmeans::FrameCentres does for float32 scores, and then rounds for the other scorers.
template <class T>
struct PackCentres {
  static constexpr int kCentres = ScorerShape<float>::kCentres;

  kmeans::Centres<T> centres;
  View<const i32> chosen;  // If present, only these are packed.
  kmeans::Frame<T> frame;
  Scoring scoring;
  float range;
  View<float> packed;

  static constexpr i64 scratch_bytes(i64 columns) {
    return NativeScorer<float>::run_size(columns) * i64{sizeof(float)};
  }

  void operator()(Group& group) const {
    const i64 size = Filter<float>::run_size(scoring, centres.columns);
    float* const staged =
        group.scratch<float>(NativeScorer<float>::run_size(centres.columns)).data();
    for (const i64 run : group.items(packed.size() / size)) {
      float* const to = &packed[run * size];
      frame_run(run * kCentres, scoring == Scoring::native ? to : staged);
      if (scoring == Scoring::tiles)
        TileScorer::round_run(staged, centres.columns, run, packed.data());
      if (scoring == Scoring::integer) IntegerScorer::round_run(staged, centres.columns, to);
    }
  }

 private:
  SMALT_OUTLINED void frame_run(i64 first, float* __restrict to) const {
    const i64 columns = centres.columns;
    const i64 count = chosen.empty() ? centres.count : chosen.size();
    const T* points[kCentres];
    for (int c = 0; c < kCentres; ++c) {
      const i64 place = min(first + c, count - 1);
      points[c] = &centres.values[(chosen.empty() ? place : chosen[place]) * columns];
    }
    const T* const origin = frame.origin.data();
    const T scale = frame.scale;
    for (i64 column = 0; column < columns; ++column) {
      SMALT_UNROLL
      for (int c = 0; c < kCentres; ++c)
        to[column * kCentres + c] =
            static_cast<float>((origin[column] - points[c][column]) * scale);
    }

    // In double the squares are exact, and their sum nearly so.
    constexpr int kSums = 4 * kCentres;
    double sums[kSums] = {};
    i64 at = 0;
    for (; at + kSums <= columns * kCentres; at += kSums) {
      SMALT_VECTORISE
      for (int i = 0; i < kSums; ++i) sums[i] += double{to[at + i]} * to[at + i];
    }
    double squares[kCentres] = {};
    for (int i = 0; i < kSums; ++i) squares[i % kCentres] += sums[i];
    for (; at < columns * kCentres; ++at) squares[at % kCentres] += double{to[at]} * to[at];

    SMALT_VECTORISE
    for (int c = 0; c < kCentres; ++c) {
      const bool is_real = first + c < count && squares[c] < double{range} * range;
      to[columns * kCentres + c] = is_real ? static_cast<float>(squares[c] / 2) : range * range;
      for (i64 column = 0; column < (is_real ? 0 : columns); ++column)
        to[column * kCentres + c] = 0;
    }
  }
};

// A Filter, and the memory of its centres.
template <class S>
struct PackedCentres {
  Buffer<S> values;
  Filter<S> filter;

  // The centres, or the `chosen` ones, padded to a multiple of `multiple` and to whole runs.
  template <class T>
  SMALT_PLANNING static PackedCentres of(const Queue& queue, Scoring scoring,
                                         const kmeans::Centres<T>& centres,
                                         const kmeans::Frame<T>& frame, View<const i32> chosen = {},
                                         int multiple = 1) {
    constexpr int kCentres = Filter<S>::kCentres;
    const int columns = centres.columns;
    const int count = chosen.empty() ? centres.count : static_cast<int>(chosen.size());
    if (scoring == Scoring::tiles) multiple = round_up(multiple, kTileSide);
    const i64 runs = ceil_div(round_up(count, multiple), kCentres);
    PackedCentres packed{{queue, runs * Filter<S>::run_size(scoring, columns)}};
    packed.filter = {scoring, NativeScorer<S>::bound(columns), packed.values.view(), count};
    const S range = packed.filter.bound.range;
    LaunchShape shape = shape_for_items(queue.device().info(), runs, i64{kCentres} * columns);
    if constexpr (is_same<S, float>) {
      if (scoring == Scoring::integer) packed.filter.bound = IntegerScorer::bound(columns);
      if (scoring == Scoring::tiles) packed.filter.bound = TileScorer::bound(columns);
      shape.scratch_bytes = PackCentres<T>::scratch_bytes(columns);
      queue.launch(kernel_for<PackCentres<T>>(scoring),
                   PackCentres<T>{centres, chosen, frame, scoring, range, packed.values.view()},
                   shape);
      if (scoring == Scoring::tiles)
        packed.filter.extremes = TileScorer::extremes(packed.values.view(), columns);
    } else {
      const auto running = Buffer<i32>::zeros(queue, kmeans::kProgressWords);
      queue.launch(kmeans::FrameCentres<T>{{.centres = centres, .progress = running.view()},
                                           frame,
                                           range,
                                           kCentres,
                                           columns + 1,
                                           packed.values.view()},
                   shape);
    }
    return packed;
  }

  // Gives an infinite score to each centre that has a nonzero flag.
  SMALT_PLANNING void exclude(View<const i32> flags, i64 columns) const {
    constexpr int kCentres = Filter<S>::kCentres;
    const i64 size = Filter<S>::run_size(filter.scoring, columns);
    for (i64 centre = 0; centre < flags.size(); ++centre) {
      if (flags[centre] == 0) continue;
      // A run, or a block of runs, ends with half of each centre's squared norm.
      const i64 width = filter.scoring == Scoring::tiles ? kTileSide : kCentres;
      const i64 end = (centre / width + 1) * width / kCentres * size;
      values.data()[end - width + centre % width] = infinity<S>();
    }
  }
};

}  // namespace smalt::cpu
