#include "kmeans/minibatch/draws.hpp"

#include <algorithm>
#include <numeric>

#include "smalt/error.hpp"

namespace smalt::kmeans {
namespace {

template <class T>
std::vector<i64> lightest_first(const MiniBatchOptions& options, const std::vector<T>& weights) {
  std::vector<i64> clusters(weights.size());
  std::iota(clusters.begin(), clusters.end(), 0);
  if (!options.rank) {
    std::ranges::stable_sort(clusters, {}, [&](i64 cluster) { return weights[cluster]; });
    return clusters;
  }
  const std::vector<i64> ranked = options.rank({weights.begin(), weights.end()});
  std::vector<i64> sorted = ranked;
  std::ranges::sort(sorted);
  if (sorted != clusters) throw std::invalid_argument("`rank` must name every cluster once");
  return ranked;
}

}  // namespace

std::vector<i64> draw_evenly(RandomState& random, i64 rows, i64 count) {
  std::vector<i64> drawn(count);
  for (i64& row : drawn) row = random.below(rows);
  return drawn;
}

// RandomState.choice sums the shares in double, and its roundings decide some draws. Equal shares
// of float32 sum exactly.
template <class T>
BatchSampler<T>::BatchSampler(i64 rows, const std::vector<T>& weights, bool by_weight)
    : rows_(rows), by_weight_(by_weight), population_(static_cast<double>(rows)) {
  if (!by_weight || (weights.empty() && is_same<T, float>)) return;
  const long double total =
      weights.empty() ? rows : std::accumulate(weights.begin(), weights.end(), 0.0L);
  population_ = static_cast<double>(total);
  const bool is_in_range = is_finite(static_cast<T>(total));
  shares_.resize(rows + 1);
  for (i64 row = 0; row < rows; ++row) {
    const T weight = weights.empty() ? 1 : weights[row];
    if (weight < 0) {
      throw std::invalid_argument(concat("sample_weight is ", weight, " in row ", row,
                                         ", but batches are drawn by weight; give 0 or more"));
    }
    const T share = is_in_range ? weight / static_cast<T>(total) : static_cast<T>(weight / total);
    shares_[row + 1] = shares_[row] + share;
  }
  const double sum = shares_.back();
  for (double& share : shares_) share /= sum;
  guide_.resize(rows);
  for (i64 slot = 0, row = 0; slot < rows; ++slot) {
    while (even_row(shares_[row + 1]) < slot) ++row;
    guide_[slot] = static_cast<i32>(row);
  }
}

template <class T>
void BatchSampler<T>::draw(RandomState& random, std::span<i32> batch) const {
  if (!by_weight_) {
    for (i32& row : batch) row = static_cast<i32>(random.below(rows_));
  } else if (shares_.empty()) {
    for (i32& row : batch) row = even_row(random.uniform());
  } else {
    std::vector<double> uniforms(batch.size());
    for (double& uniform : uniforms) uniform = random.uniform();
    // In separate loops, so that their cache misses overlap.
    for (std::size_t i = 0; i < batch.size(); ++i) batch[i] = guide_[even_row(uniforms[i])];
    for (std::size_t i = 0; i < batch.size(); ++i)
      batch[i] += shares_[batch[i] + 1] <= uniforms[i] ? 1 : 0;
    for (std::size_t i = 0; i < batch.size(); ++i) {
      while (shares_[batch[i] + 1] <= uniforms[i]) ++batch[i];
    }
  }
}

template <class T>
std::vector<Relocation> draw_reassignments(const MiniBatchOptions& options, i64 batch_rows,
                                           std::vector<T>& weights, RandomState& random) {
  if (options.reassignment_ratio == 0) return {};
  const T least = static_cast<T>(options.reassignment_ratio) * std::ranges::max(weights);
  std::vector<u8> is_light(weights.size());
  std::ranges::transform(weights, is_light.begin(), [&](T weight) { return weight < least; });
  if (2 * std::ranges::count(is_light, 1) > batch_rows) {  // At most half the batch may be taken.
    const std::vector<i64> ranked = lightest_first(options, weights);
    for (const i64 cluster : std::span(ranked).subspan(batch_rows / 2)) is_light[cluster] = 0;
  }

  std::vector<Relocation> moves;
  T lightest_kept = infinity<T>();
  for (int cluster = 0; cluster < std::ssize(weights); ++cluster) {
    if (is_light[cluster] != 0) {
      moves.push_back({0, cluster});
    } else {
      lightest_kept = std::min(lightest_kept, weights[cluster]);
    }
  }
  if (moves.empty()) return moves;
  if (moves.size() == weights.size()) {
    throw std::invalid_argument(concat("reassignment_ratio is ", options.reassignment_ratio,
                                       ", which would move every centre; give at most 1"));
  }
  if (options.log) {
    options.log(concat("[MiniBatchKMeans] Reassigning ", moves.size(), " cluster centers."));
  }

  // The front of a Fisher-Yates shuffle, as RandomState.choice makes it without replacement.
  std::vector<i32> rows(batch_rows);
  std::iota(rows.begin(), rows.end(), 0);
  for (i64 last = batch_rows - 1; last > 0; --last) {
    std::swap(rows[last], rows[random.below(last + 1)]);
  }
  for (std::size_t i = 0; i < moves.size(); ++i) {
    moves[i].row = rows[i];
    weights[moves[i].to] = lightest_kept;
  }
  return moves;
}

template class BatchSampler<float>;
template class BatchSampler<double>;
template std::vector<Relocation> draw_reassignments(const MiniBatchOptions&, i64,
                                                    std::vector<float>&, RandomState&);
template std::vector<Relocation> draw_reassignments(const MiniBatchOptions&, i64,
                                                    std::vector<double>&, RandomState&);

}  // namespace smalt::kmeans
