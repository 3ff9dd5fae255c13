// The KMeans filter. A GEMM scores float16 copies into local memory, and its epilogue lists the
// rows that have a surviving centre other than their present one, for kmeans::ResolveShortlists.
#pragma once

#include "backends/sycl/linalg/product.hpp"
#include "kernels/kmeans/half_copy.hpp"
#include "kernels/kmeans/shortlist.hpp"

namespace smalt::intel {

using Shortlist = kmeans::Shortlist<kStrip, 1>;

// Each kPoints points are the Strips of a left operand.
struct PointLayout {
  static constexpr int kPoints = 128;

  static SMALT_INLINE i64 block(i64 point, int block, int blocks) {
    return ((point / kPoints * blocks + block) / 2 * kPoints + point % kPoints) * 2 + block % 2;
  }
};

template <class T>
using RoundPoints = kmeans::RoundToHalves<T, kmeans::Solo, PointLayout>;

// A team of one sub-group; see kmeans::Solo. Defined beside the kernel table.
struct SubGroup;

template <class T, class Team>
using Resolve = kmeans::ResolveShortlists<T, Team, kStrip, 1>;

// Makes the rounded centres a right operand.
struct PairCentres {
  static constexpr const char* kVariant = "tiled";

  View<const kmeans::HalfBlock> centres;
  View<u16> pairs;
  int depth;

  void operator()(Group& group) const {
    constexpr int kColumns = kmeans::HalfBlock::kColumns;
    const int blocks = depth / kColumns;
    for (const i64 item : group.items(centres.size())) {
      const i64 centre = item / blocks;
      const auto block = static_cast<int>(item % blocks);
      const kmeans::HalfBlock source = centres[PointLayout::block(centre, block, blocks)];
      const Pairs strip{&pairs[centre / kStrip * kStrip * depth], depth};
      SMALT_UNROLL
      for (int i = 0; i < kColumns; ++i) {
        *strip.at(block * kColumns + i, static_cast<int>(centre % kStrip)) = source.values[i].bits;
      }
    }
  }
};

// A member follows one row of its group's tile.
struct SearchArguments {
  static constexpr int kRows = PointLayout::kPoints;
  static constexpr int kCentres = 64;  // That are scored at a time.
  static constexpr i64 kScratchBytes = kRows * kCentres * sizeof(float);

  View<u16> rows;
  View<u16> centres;
  int depth;
  int clusters;
  View<const kmeans::RowRounding> roundings;
  View<const float> extremes;
  View<const i32> labels;
  View<const i32> progress;
  kmeans::FilterBound<float> bound;
  kmeans::Shortlists lists;  // One for each group.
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

template <int Lanes, bool Xmx>
struct Search : SearchArguments, TileKernel<Lanes, Xmx> {
  void operator()(Group& group) const {
    if (!kmeans::is_running(progress)) return;
    const Strips<float> scores{group.scratch<float>(kRows * kCentres).data(), kRows};
    u32* const entries = &lists.words[group.index() * lists.capacity];
    i64 listed = 0;
    for (const i64 tile : group.tasks(roundings.size() / kRows)) {
      const i64 row = tile * kRows + group.rank();
      const ShortlistBuilder survivors = score(group, tile, roundings[row], scores);
      const int is_listed = row < labels.size() && !survivors.is_only(labels[row]) ? 1 : 0;
      u32* const entry = entries + (listed + group.exclusive_sum(is_listed)) * Shortlist::kWords;
      listed += group.sum(is_listed);
      if (is_listed != 0) {
        entry[0] = static_cast<u32>(row);
        entry[1] = survivors.shortlist_word();
      }
    }
    if (group.rank() == 0) lists.lengths[group.index()] = static_cast<u32>(listed);
  }

 private:
  SMALT_INLINE ShortlistBuilder score(const Group& group, i64 tile, kmeans::RowRounding rounding,
                                      Strips<float> scores) const {
    const auto threshold = [&](float best) {
      return bound.threshold(best, rounding.norm, rounding.residual, {extremes[0], extremes[1]});
    };
    const Strips<u16> left{&rows[tile * kRows * depth], kRows};
    ShortlistBuilder survivors;
    for (int first = 0; first < clusters; first += kCentres) {
      const int columns = min(round_up(clusters - first, kStrip), kCentres);
      multiply<Lanes, Xmx, Space::global>(
          group, {DType::float16, left, {&centres[i64{first} * depth], depth}}, kRows, columns,
          scores);
      for (int column = 0; column < columns; column += kStrip) {
        survivors.add_run((first + column) / kStrip, scores.at(group.rank(), column), threshold);
      }
      group.barrier();
    }
    return survivors;
  }
};

}  // namespace smalt::intel
