// What a fit asks of each part of split rows, and what comes back.
//
// A reply depends on the request and the part's rows alone. A part remembers its rows' labels and
// distances only to save work, so one that was lost can be made anew and asked again.
#pragma once

#include "kmeans/resident/labelling.hpp"
#include "kmeans/split/pool_messages.hpp"

namespace smalt::kmeans {

enum class Question : u8 {
  gather,      // `rows`
  survey,      // From `survey_options`
  row_counts,  // Below the ceiling of `survey_options`
  weigh,       // `seeds` and a trial for each of `candidates`; or the weights of all but `rows`
  draw,        // `draws`, by the masses of `seeds`; or by the weights of all but `rows`
  potential,   // Of the seeds of `pool`
  candidates,  // At its targets
  gains,       // Of its script
  assign,      // What changes from `previous` to `centres`; in the sums too, if they have a depth
  inertia,     // Of `centres`
  farthest,    // The `count` farthest rows from `centres`
  mapping,     // Of the clusters of `centres` among those of `previous`
  labels,      // Of `centres`
};

// Row-major points. Within a fit, the id stands for the values. Seeds keep theirs as they grow.
template <class T>
struct Snapshot {
  i64 id = 0;  // Zero for no points.
  std::vector<T> values;
};

struct Draw {
  i64 first_row;   // Of the part that it fell in.
  double uniform;  // Within that part's mass.
};

// The part that a random number falls in, by the parts' masses, and the number within it. Some
// part must have mass.
inline std::pair<i64, double> locate(const std::vector<Total>& masses, double uniform) {
  Total left = uniform * std::accumulate(masses.begin(), masses.end(), Total{0});
  std::pair<i64, double> place;
  for (i64 part = 0; part < std::ssize(masses) && left >= 0; ++part) {
    if (masses[part] > 0)
      place = {part, static_cast<double>(std::min<Total>(left / masses[part], 1))};
    left -= masses[part];
  }
  return place;
}

template <class T>
struct Request {
  Question question{};
  int clusters = 0;
  Units<T> units;
  SurveyOptions<T> survey_options;
  u8 unbounded = 0;  // The arithmetic of masses.
  Snapshot<T> previous;
  Snapshot<T> centres;
  Snapshot<T> seeds;
  std::vector<T> candidates;
  std::vector<i64> rows;
  std::vector<Draw> draws;
  std::vector<i32> bottoms;
  int depth = 0;
  i64 count = 0;
  PoolRequest pool;

  // How many totals a part gives for Question::weigh.
  i64 trials(i64 columns) const { return std::max<i64>(std::ssize(candidates) / columns, 1); }

  void visit_fields(auto&& visit) {
    visit(question, clusters, units.origin, units.bulk_scale, units.scale, units.weight_scale,
          units.is_wide, units.has_weightless, survey_options.origin, survey_options.scale,
          survey_options.ceiling, unbounded, previous.id, previous.values, centres.id,
          centres.values, seeds.id, seeds.values, candidates, rows, draws, bottoms, depth, count);
    pool.visit_fields(visit);
  }
};

template <class T>
struct FoundRow {
  i64 row;   // Among all the rows.
  i64 slot;  // In the request's `rows` or `draws`.
  i64 label;
  Total distance;
  T weight;
};

template <class T>
struct Reply {
  // These combine.
  i64 rows = 0;  // Of the remote blocks that answered.
  std::vector<ColumnStats<T>> stats;
  std::vector<i64> words;  // Of the sums, RowCounts::counts or Script::gains.
  i32 labels_changed = 0;
  // These follow one another, in the order of the parts.
  std::vector<Total> totals;  // The inertia, or each trial's mass.
  std::vector<FoundRow<T>> found;
  std::vector<T> values;  // Of the rows found.
  std::vector<LabelMapping::Pair> pairs;
  std::vector<i32> labels;
  std::vector<i64> examples;
  PoolReply pool;

  // Includes the reply of later parts.
  void merge(const Reply& other) {
    rows += other.rows;
    stats.resize(other.stats.size());
    for (std::size_t i = 0; i < stats.size(); ++i) stats[i].include(other.stats[i]);
    words.resize(other.words.size());
    for (std::size_t i = 0; i < words.size(); ++i) words[i] += other.words[i];
    labels_changed |= other.labels_changed;
    const auto append = [](auto& to, const auto& from) {
      to.insert(to.end(), from.begin(), from.end());
    };
    append(totals, other.totals);
    append(found, other.found);
    append(values, other.values);
    append(pairs, other.pairs);
    append(labels, other.labels);
    append(examples, other.examples);
    pool.merge(other.pool);
  }

  void visit_fields(auto&& visit) {
    visit(rows, stats, words, labels_changed, totals, found, values, pairs, labels, examples);
    pool.visit_fields(visit);
  }
};

// Consecutive, non-empty runs of the rows.
template <class T>
class Parts {
 public:
  virtual ~Parts() = default;
  virtual std::vector<i64> sizes() const = 0;
  // The merged replies of these parts, which are in ascending order.
  virtual Reply<T> ask(const Request<T>& request, const std::vector<i64>& parts) = 0;
};

}  // namespace smalt::kmeans
