// The KMeans filter. A GEMM scores float16 copies into local memory, and its epilogue lists the
// rows that have a surviving centre other than their present one, for kmeans::ResolveShortlists.
#pragma once

#include "backends/sycl/kmeans/scores.hpp"
#include "kernels/kmeans/shortlist.hpp"

namespace smalt::intel {

using Shortlist = kmeans::Shortlist<kStrip, 1>;

// A team of one sub-group; see kmeans::Solo. Defined beside the kernel table.
struct SubGroup;

template <class T, class Team>
using Resolve = kmeans::ResolveShortlists<T, Team, kStrip, 1>;

struct SearchArguments {
  HalfOperands operands;
  View<const float> extremes;
  kmeans::FilterBound<float> bound;
  kmeans::Shortlists lists;  // One for each of a fit's groups.
  View<const i32> labels;
  View<const i32> progress;

  // In a batch, those are the first fit's arrays, and each further fit's lie so many bytes on.
  i64 filter_stride = 0;
  i64 state_stride = 0;  // Of the labels and the progress.

  SMALT_INLINE SearchArguments of_fit(i64 fit) const {
    SearchArguments own = *this;
    advance(fit * filter_stride, own.operands.rows, own.operands.roundings, own.operands.centres,
            own.extremes, own.lists.words, own.lists.lengths);
    advance(fit * state_stride, own.labels, own.progress);
    return own;
  }

 private:
  template <class... Values>
  static SMALT_INLINE void advance(i64 bytes, View<Values>&... views) {
    ((views = {views.data() + bytes / i64{sizeof(Values)}, views.size()}), ...);
  }
};

// Collects a superset of one row's surviving centres as the runs of scores go by. The threshold
// falls with the best score, and what was collected is dropped once the old best is beyond it.
class ShortlistBuilder {
 public:
  // `threshold` is the filter's, for a best score.
  template <class Threshold>
  SMALT_INLINE void add_run(int run, const float* scores, const Threshold& threshold) {
    float least = scores[0];
    SMALT_UNROLL
    for (int slot = 1; slot < kStrip; ++slot) least = min(least, scores[slot]);
    if (least > limit_) return;
    if (least < best_) {
      limit_ = threshold(least);
      if (best_ > limit_) slots_ = runs_ = 0;
      best_ = least;
    }
    SMALT_UNROLL
    for (int slot = 0; slot < kStrip; ++slot) slots_ |= (scores[slot] > limit_ ? 0U : 1U) << slot;
    if (runs_++ == 0) first_run_ = run;
    last_run_ = run;
  }

  SMALT_INLINE bool is_only(int label) const {
    return label >= 0 && runs_ == 1 && first_run_ == label / kStrip &&
           slots_ == 1U << label % kStrip;
  }

  SMALT_INLINE u32 shortlist_word() const {
    if (runs_ > 2) return Shortlist::part_word(slots_, Shortlist::kEveryRun, Shortlist::kNoRun);
    return Shortlist::part_word(slots_, first_run_ % Shortlist::kRunNames,
                                runs_ == 2 ? last_run_ % Shortlist::kRunNames : Shortlist::kNoRun);
  }

 private:
  float best_ = infinity<float>();
  float limit_ = infinity<float>();
  u32 slots_ = 0;
  u32 runs_ = 0;
  int first_run_ = 0;
  int last_run_ = 0;
};

template <class Unit>
struct Search : SearchArguments, TileKernel<Unit> {
  void operator()(Group& group) const {
    const i64 parts = lists.lengths.size();
    run(group.as_part(group.index() % parts, parts), of_fit(group.index() / parts));
  }

 private:
  static SMALT_INLINE void run(const Group& group, const SearchArguments& fit) {
    if (!kmeans::is_running(fit.progress)) return;
    u32* const entries = &fit.lists.words[group.index() * fit.lists.capacity];
    i64 listed = 0;
    for (const i64 tile : group.tasks(fit.operands.tiles())) {
      const i64 row = tile * HalfOperands::kRows + group.rank();
      const kmeans::RowRounding rounding = fit.operands.roundings[row];
      const auto threshold = [&](float best) {
        return fit.bound.threshold(best, rounding.norm, rounding.residual,
                                   {fit.extremes[0], fit.extremes[1]});
      };
      ShortlistBuilder survivors;
      fit.operands.for_runs<Unit>(group, tile, [&](int first, const float* scores) {
        survivors.add_run(first / kStrip, scores, threshold);
      });
      const int is_listed = row < fit.labels.size() && !survivors.is_only(fit.labels[row]) ? 1 : 0;
      u32* const entry = entries + (listed + group.exclusive_sum(is_listed)) * Shortlist::kWords;
      listed += group.sum(is_listed);
      if (is_listed != 0) {
        entry[0] = static_cast<u32>(row);
        entry[1] = survivors.shortlist_word();
      }
    }
    if (group.rank() == 0) fit.lists.lengths[group.index()] = static_cast<u32>(listed);
  }
};

}  // namespace smalt::intel
