#include "kmeans/split/split.hpp"

#include <cstring>
#include <numeric>

#include "kmeans/split/pooled_split.hpp"

namespace smalt::kmeans {
namespace {

template <class Value>
std::vector<Plain<Value>> to_host(const Queue& queue, View<Value> values) {
  std::vector<Plain<Value>> host(values.size());
  queue.download(host.data(), values.data(), values.size() * i64{sizeof(Value)});
  return host;
}

}  // namespace

template <class T>
class SplitDataset<T>::SplitGreedySeeding final : public GreedySeeding {
 public:
  SplitGreedySeeding(SplitDataset& rows, std::vector<double> uniforms, bool unbounded)
      : rows_(rows),
        unbounded_(unbounded),
        uniforms_(std::move(uniforms)),
        points_{++rows.last_id_, {}},
        masses_(rows.ask({.question = Question::weigh, .unbounded = unbounded}).totals) {}

  void round(i64 count) override {
    const auto uniforms = std::span(uniforms_).subspan(used_, count);
    used_ += count;
    Picks tried = rows_.pick({.unbounded = unbounded_, .seeds = points_}, masses_, uniforms);
    const bool has_mass = !tried.rows.empty();
    if (!has_mass) tried = rows_.read(std::vector<i64>(count));  // As DrawSeeds does.
    Request<T> request{.question = Question::weigh,
                       .unbounded = unbounded_,
                       .seeds = points_,
                       .candidates = tried.values};
    if (seeds_.empty()) request.seeds.values = tried.values;
    const std::vector<Total> masses = rows_.ask(std::move(request)).totals;

    std::vector<Total> totals(count);
    for (i64 at = 0; at < std::ssize(masses); ++at) totals[at % count] += masses[at];
    const i64 best = std::ranges::min_element(totals) - totals.begin();
    for (i64 part = 0; part < std::ssize(masses_); ++part)
      masses_[part] = masses[part * count + best];
    seeds_.push_back(has_mass ? tried.rows[best] : -1);
    const auto point = tried.values.begin() + best * rows_.problem().columns;
    points_.values.insert(points_.values.end(), point, point + rows_.problem().columns);
  }

  Total potential() override { return std::accumulate(masses_.begin(), masses_.end(), Total{0}); }
  std::vector<i64> seeds() override { return seeds_; }

 private:
  SplitDataset& rows_;
  bool unbounded_;
  std::vector<double> uniforms_;
  i64 used_ = 0;
  std::vector<i64> seeds_;
  Snapshot<T> points_;
  std::vector<Total> masses_;  // Of each part, given the seeds.
};

// Labels follow from centres, so centres stand for them here.
template <class T>
class SplitDataset<T>::SplitLabelling final : public Labelling<T> {
 public:
  explicit SplitLabelling(SplitDataset& rows)
      : Labelling<T>(rows.queue()), rows_(rows), queue_(rows.queue()) {}

  void reset() override {
    current_ = {};
    queue_.fill(this->progress().data(), 0, this->progress().bytes());
  }

  void assign(const Centres<T>& centres, const Sums& sums) override {
    std::vector<i32> progress = this->progress().to_host();
    if (progress[kState] != kRunning) return;
    Snapshot<T> next{++rows_.last_id_, to_host(queue_, centres.values)};
    Reply<T> change = rows_.ask({.question = Question::assign,
                                 .previous = std::move(current_),
                                 .centres = next,
                                 .bottoms = to_host(queue_, sums.bottoms),
                                 .depth = sums.depth});
    current_ = std::move(next);
    change.merge({.words = to_host(queue_, sums.words)});
    queue_.upload(sums.words.data(), change.words.data(), sums.words.size() * i64{sizeof(i64)});
    progress[kLabelsChanged] |= change.labels_changed;
    queue_.upload(this->progress().data(), progress.data(), this->progress().bytes());
  }

  Total inertia(const Centres<T>& /*centres*/) override {
    const std::vector<Total> parts =
        rows_.ask({.question = Question::inertia, .centres = current_}).totals;
    return std::accumulate(parts.begin(), parts.end(), Total{0});
  }

  FarRows<T> farthest(const Centres<T>& /*centres*/, i64 count) override {
    const Reply<T> reply =
        rows_.ask({.question = Question::farthest, .centres = current_, .count = count});
    std::vector<std::tuple<Total, i64, i64>> ranked;
    ranked.reserve(reply.found.size());
    for (const FoundRow<T>& found : reply.found) {
      ranked.emplace_back(found.distance, found.row, std::ssize(ranked));
    }
    keep_greatest(ranked, count);

    const i64 columns = rows_.problem().columns;
    FarRows<T> far;
    std::vector<T> values;  // Each row is followed by its weight.
    std::vector<i32> labels;
    for (const auto& [distance, row, at] : ranked) {
      far.ranked.emplace_back(distance, std::ssize(labels));
      const auto point = reply.values.begin() + at * columns;
      values.insert(values.end(), point, point + columns);
      values.push_back(reply.found[at].weight);
      labels.push_back(static_cast<i32>(reply.found[at].label));
    }
    far_values_ = Buffer<T>(queue_, values);
    far_labels_ = Buffer<i32>(queue_, labels);
    const Matrix table = far_values_.matrix(std::ssize(labels), columns + 1);
    far.data = {table.column_range(0, columns),
                rows_.problem().weighted ? table.column_range(columns, 1) : Matrix{},
                rows_.units_.scale, rows_.units_.weight_scale};
    far.labels = far_labels_.view();
    return far;
  }

  void keep() override { kept_ = std::move(current_); }
  bool refines_kept() override { return mapping(current_).consistent(); }
  i64 distinct_kept() override { return std::ssize(mapping(kept_).evidence()); }

  void deliver_kept(const ArrayRef& to) override {
    for (const i64 part : rows_.every_part_) {
      const std::vector<i32> labels =
          rows_.ask({.question = Question::labels, .centres = kept_}, {part}).labels;
      i32* address = static_cast<i32*>(to.matrix.data) + rows_.first_rows_[part];
      if (to.queue) {
        queue_.upload(address, labels.data(), std::ssize(labels) * i64{sizeof(i32)});
      } else {
        std::ranges::copy(labels, address);
      }
    }
    queue_.synchronize();
  }

 private:
  LabelMapping mapping(const Snapshot<T>& ours) {
    const Reply<T> reply =
        rows_.ask({.question = Question::mapping, .previous = kept_, .centres = ours});
    LabelMapping mapping(rows_.problem().clusters);
    for (const LabelMapping::Pair pair : reply.pairs) mapping.add(pair);
    return mapping;
  }

  SplitDataset& rows_;
  Queue queue_;
  Snapshot<T> current_;
  Snapshot<T> kept_;
  Buffer<T> far_values_;
  Buffer<i32> far_labels_;
};

template <class T>
SplitDataset<T>::SplitDataset(const Queue& queue, const Problem& problem,
                              std::unique_ptr<Parts<T>> parts, const std::function<void()>& poll)
    : Source<T>(queue, problem, poll),
      parts_(std::move(parts)),
      first_rows_(parts_->sizes()),
      every_part_(first_rows_.size()) {
  std::exclusive_scan(first_rows_.begin(), first_rows_.end(), first_rows_.begin(), i64{0});
  std::iota(every_part_.begin(), every_part_.end(), 0);
}

template <class T>
Reply<T> SplitDataset<T>::ask(Request<T> request, std::vector<i64> parts) {
  std::ranges::sort(parts);
  parts.erase(std::ranges::unique(parts).begin(), parts.end());
  request.clusters = this->problem().clusters;
  request.units = units_;
  return parts_->ask(request, parts);
}

template <class T>
typename SplitDataset<T>::Picks SplitDataset<T>::in_order(const Reply<T>& reply) const {
  const i64 columns = this->problem().columns;
  Picks picks{std::vector<i64>(reply.found.size()), std::vector<T>(reply.values.size())};
  for (i64 at = 0; at < std::ssize(reply.found); ++at) {
    const i64 slot = reply.found[at].slot;
    picks.rows[slot] = reply.found[at].row;
    std::copy_n(&reply.values[at * columns], columns, &picks.values[slot * columns]);
  }
  return picks;
}

template <class T>
typename SplitDataset<T>::Picks SplitDataset<T>::read(std::span<const i64> indices) {
  std::vector<i64> parts;
  for (const i64 row : indices) {
    parts.push_back(std::ranges::upper_bound(first_rows_, row) - first_rows_.begin() - 1);
  }
  return in_order(
      ask({.question = Question::gather, .rows = {indices.begin(), indices.end()}}, parts));
}

template <class T>
typename SplitDataset<T>::Picks SplitDataset<T>::pick(Request<T> request,
                                                      const std::vector<Total>& masses,
                                                      std::span<const double> uniforms) {
  if (std::ranges::max(masses) <= 0) return {};
  std::vector<i64> parts;
  for (const double uniform : uniforms) {
    const auto [part, within] = locate(masses, uniform);
    request.draws.push_back({first_rows_[part], within});
    parts.push_back(part);
  }
  request.question = Question::draw;
  return in_order(ask(std::move(request), parts));
}

template <class T>
Buffer<T> SplitDataset<T>::gather(std::span<const i64> indices) {
  return {this->queue(), read(indices).values};
}

template <class T>
std::vector<ColumnStats<T>> SplitDataset<T>::survey(const SurveyOptions<T>& survey_options) {
  return ask({.question = Question::survey, .survey_options = survey_options}).stats;
}

template <class T>
RowCounts SplitDataset<T>::row_counts(int ceiling) {
  Reply<T> reply = ask({.question = Question::row_counts, .survey_options = {.ceiling = ceiling}});
  return {std::move(reply.words), thinned(reply.examples)};
}

template <class T>
std::vector<i64> SplitDataset<T>::draw(std::span<const double> uniforms,
                                       std::span<const i64> held) {
  const Request<T> request{
      .question = Question::weigh, .unbounded = units_.is_wide, .rows = {held.begin(), held.end()}};
  std::vector<i64> rows = pick(request, ask(request).totals, uniforms).rows;
  rows.resize(uniforms.size(), -1);
  return rows;
}

template <class T>
std::unique_ptr<GreedySeeding> SplitDataset<T>::greedy_seeding(std::vector<double> uniforms,
                                                               i64 /*trials*/, bool unbounded) {
  return std::make_unique<SplitGreedySeeding>(*this, std::move(uniforms), unbounded);
}

template <class T>
std::unique_ptr<PooledSeeding> SplitDataset<T>::pooled_seeding() {
  if constexpr (is_same<T, float>) {
    return std::make_unique<SplitPooledSeeding>(
        [this](Request<T> request, std::vector<i64> parts) {
          return ask(std::move(request), std::move(parts));
        },
        first_rows_, this->problem().columns, ++last_id_);
  }
  return nullptr;
}

template <class T>
std::unique_ptr<Labelling<T>> SplitDataset<T>::labelling() {
  return std::make_unique<SplitLabelling>(*this);
}

template class SplitDataset<float>;
template class SplitDataset<double>;

}  // namespace smalt::kmeans
