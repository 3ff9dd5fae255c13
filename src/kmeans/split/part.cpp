#include "kmeans/split/part.hpp"

namespace smalt::kmeans {
namespace {

template <class T>
class UploadedCentres {
 public:
  UploadedCentres(const Queue& queue, const Snapshot<T>& centres, int clusters)
      : values_(queue, centres.values), clusters_(clusters) {}

  Centres<T> view() const {
    return {values_.view(), clusters_, static_cast<int>(values_.size() / clusters_)};
  }

 private:
  Buffer<T> values_;
  int clusters_;
};

}  // namespace

// What new centres change, gathered on the device.
template <class T>
class SumsDelta {
 public:
  SumsDelta(const Queue& queue, const Request<T>& request)
      : centres_(queue, request.centres, request.clusters),
        bottoms_(queue, request.bottoms),
        words_(Buffer<i64>::zeros(queue, i64{request.clusters} * request.depth * bottoms_.size())),
        depth_(request.depth) {}

  Centres<T> centres() const { return centres_.view(); }
  Sums sums() const { return {words_.view(), bottoms_.view(), depth_}; }
  void note(const std::vector<i32>& progress) { labels_changed_ |= progress[kLabelsChanged]; }
  Reply<T> reply() const { return {.words = words_.to_host(), .labels_changed = labels_changed_}; }

 private:
  UploadedCentres<T> centres_;
  Buffer<i32> bottoms_;
  Buffer<i64> words_;
  int depth_;
  i32 labels_changed_ = 0;
};

template <class T>
Part<T>::Part(Queue queue, Queue copier, Input input, i64 first_row, i64 span,
              std::function<void()> poll)
    : queue_(std::move(queue)),
      copier_(std::move(copier)),
      input_(std::move(input)),
      first_row_(first_row),
      span_(span),
      poll_(std::move(poll)) {}

template <class T>
Reply<T> Part<T>::answer(const Request<T>& request, const std::function<void()>& meanwhile) {
  switch (request.question) {
    case Question::gather: {
      std::vector<FoundRow<T>> rows;
      for (i64 slot = 0; slot < std::ssize(request.rows); ++slot) {
        if (holds(request.rows[slot])) rows.push_back({request.rows[slot], slot});
      }
      return fetch(std::move(rows));
    }
    case Question::survey: return {.stats = dataset(request).survey(request.survey_options)};
    case Question::row_counts: {
      RowCounts row_counts = dataset(request).row_counts(request.survey_options.ceiling);
      for (i64& row : row_counts.examples) row += first_row_;
      return {.words = std::move(row_counts.counts), .examples = std::move(row_counts.examples)};
    }
    case Question::weigh:
    case Question::draw:
      return request.unbounded ? sample<Unbounded<T>>(request, meanwhile)
                               : sample<Bounded<T>>(request, meanwhile);
    case Question::potential:
    case Question::candidates:
    case Question::gains: return answer_pooled(request, meanwhile);
    case Question::assign: {
      SumsDelta<T> delta(queue_, request);
      assign(request, delta, meanwhile);
      return delta.reply();
    }
    case Question::inertia: {
      const UploadedCentres<T> centres(queue_, request.centres, request.clusters);
      return {.totals = {labelling(request, request.centres).inertia(centres.view())}};
    }
    case Question::farthest: return farthest(request);
    case Question::mapping: return mapping(request);
    case Question::labels: return {.labels = labels(request, request.centres)};
  }
  throw std::invalid_argument("a part of a KMeans fit got an unknown request");
}

template <class T>
void Part<T>::load(int clusters) {
  if (dataset_) return;
  dataset_ = std::make_unique<Dataset<T>>(queue_, copier_, input_, clusters, poll_, span_);
  if (copier_ != queue_) arrival_ = copier_.record();
}

template <class T>
void Part<T>::unload() {
  // The copier will reuse the rows' memory, and knows nothing of this queue's work.
  if (dataset_) queue_.synchronize();
  labelling_.reset();
  dataset_.reset();
}

template <class T>
Dataset<T>& Part<T>::dataset(const Request<T>& request) {
  load(request.clusters);
  dataset_->use(request.units);
  // Only now, or the last part's results would be held up behind this upload.
  if (arrival_) queue_.wait(*arrival_);
  arrival_.reset();
  return *dataset_;
}

template <class T>
DeviceLabelling<T>& Part<T>::labelling(const Request<T>& request, const Snapshot<T>& centres) {
  if (labelling_ && labels_id_ == centres.id) return *labelling_;
  if (!labelling_) labelling_ = std::make_unique<DeviceLabelling<T>>(dataset(request));
  labelling_->reset();
  const Buffer<i32>& labels = labelling_->labels();
  if (centres.id == 0) {
    labels_id_ = 0;
  } else if (centres.id == labels_id_) {
    queue_.upload(labels.data(), labels_.data(), labels.bytes());
  } else {
    labelling_->assign(UploadedCentres<T>(queue_, centres, request.clusters).view(), {});
    download_labels(centres.id);
  }
  return *labelling_;
}

// Into the same memory every time, since fresh pages would cost more than the copy.
template <class T>
void Part<T>::download_labels(i64 centres_id) {
  labels_id_ = 0;
  labels_.resize(size());
  queue_.download(labels_.data(), labelling_->labels().data(), labelling_->labels().bytes());
  labels_id_ = centres_id;
}

template <class T>
const std::vector<i32>& Part<T>::labels(const Request<T>& request, const Snapshot<T>& centres) {
  if (labels_id_ != centres.id) labelling(request, centres);
  return labels_;
}

template <class T>
Reply<T> Part<T>::fetch(std::vector<FoundRow<T>> rows) {
  std::vector<i64> own;
  own.reserve(rows.size());
  for (const FoundRow<T>& found : rows) own.push_back(found.row - first_row_);
  const std::vector<T> weights = read_weights<T>(queue_, input_, own);
  for (std::size_t i = 0; i < weights.size(); ++i) rows[i].weight = weights[i];
  return {.found = std::move(rows), .values = read_rows<T>(queue_, input_, own)};
}

template <class T>
template <class Arithmetic>
void Part<T>::try_seeds(const Request<T>& request, Sampler<T, Arithmetic>& sampler) {
  const i64 columns = input_.rows.matrix.columns;
  const std::vector<T>& seeds = request.seeds.values;
  const i64 count = std::ssize(seeds) / columns;
  // The last seed always takes part, as the kernel's first point.
  const bool is_known = seeds_id_ == request.seeds.id && seeds_seen_ <= count &&
                        std::ssize(closest_) == sampler.closest().bytes();
  const i64 seen = is_known ? std::min(seeds_seen_, count - 1) : 0;
  if (seen > 0) queue_.upload(sampler.closest().data(), closest_.data(), sampler.closest().bytes());
  for (i64 seed = seen; seed < count; ++seed) {
    const std::span<const T> point = std::span(seeds).subspan(seed * columns, columns);
    const std::span<const T> trials =
        seed + 1 == count && !request.candidates.empty() ? request.candidates : point;
    std::vector<T> points(point.begin(), point.end());
    points.insert(points.end(), trials.begin(), trials.end());
    sampler.try_seeds(
        {pack_points<T>(*dataset_, points, Arithmetic::point_scale(dataset_->job().data)).view(),
         static_cast<int>(std::ssize(points) / columns), static_cast<int>(columns)},
        seed == 0);
  }
}

template <class T>
template <class Arithmetic>
Reply<T> Part<T>::sample(const Request<T>& request, const std::function<void()>& meanwhile) {
  const i64 columns = input_.rows.matrix.columns;
  Sampler<T, Arithmetic> sampler(dataset(request), request.trials(columns));
  if (request.seeds.values.empty()) {
    std::vector<i64> held;
    for (const i64 row : request.rows) {
      if (holds(row)) held.push_back(row - first_row_);
    }
    sampler.weigh(held);
    meanwhile();
  } else {
    try_seeds(request, sampler);
    meanwhile();
    closest_.resize(sampler.closest().bytes());
    queue_.download(closest_.data(), sampler.closest().data(), sampler.closest().bytes());
    seeds_id_ = request.seeds.id;
    seeds_seen_ = std::ssize(request.seeds.values) / columns;
  }
  if (request.question == Question::weigh)
    return {.totals = sampler.totals(request.trials(columns))};

  std::vector<FoundRow<T>> rows;
  std::vector<double> uniforms;
  for (i64 slot = 0; slot < std::ssize(request.draws); ++slot) {
    if (request.draws[slot].first_row != first_row_) continue;
    rows.push_back({first_row_, slot});
    uniforms.push_back(request.draws[slot].uniform);
  }
  const std::vector<i64> drawn = sampler.draw(uniforms);
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i].row += std::max<i64>(drawn[i], 0);
  return fetch(std::move(rows));
}

template <class T>
Reply<T> Part<T>::answer_pooled(const Request<T>& request, const std::function<void()>& meanwhile) {
  const PoolRequest& pool = request.pool;
  Reply<T> reply{.words = std::vector<i64>(pool.script.size()), .pool = {.is_stale = 1}};
  if constexpr (is_same<T, float>) {
    const PooledPart::Access access{[&]() -> const Dataset<T>& { return dataset(request); },
                                    meanwhile};
    if (!pooled_ || pooled_->seeding_id() != pool.seeding_id)
      pooled_ = std::make_unique<PooledPart>(pool.seeding_id, problem_of(input_, request.clusters),
                                             access);
    if (!pooled_->catch_up(pool, access)) return reply;
    if (request.question == Question::potential)
      return {.pool = {.potentials = {pooled_->weigh(pool.unit)}}};
    if (request.question == Question::candidates) return draw_candidates(pool);
    const bool finds_rejections = first_row_ == 0 && !pool.drawn.empty();
    if (const auto gains =
            pooled_->gains(pool, access, finds_rejections ? &reply.pool.rejections : nullptr)) {
      reply.words.assign(gains->begin(), gains->end());
      reply.pool.is_stale = 0;
    }
  }
  return reply;
}

template <class T>
Reply<T> Part<T>::draw_candidates(const PoolRequest& request) {
  std::vector<FoundRow<T>> rows;
  std::vector<u64> targets;
  for (i64 slot = 0; slot < std::ssize(request.targets); ++slot) {
    if (request.targets[slot].first_row != first_row_) continue;
    rows.push_back({first_row_, slot});
    targets.push_back(request.targets[slot].offset);
  }
  std::vector<Candidate> drawn = pooled_->draw(request.unit, targets);
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i].row += drawn[i].row;
  Reply<T> reply = fetch(std::move(rows));
  reply.pool.drawn = std::move(drawn);
  return reply;
}

template <class T>
void Part<T>::assign(const Request<T>& request, SumsDelta<T>& delta,
                     const std::function<void()>& meanwhile) {
  closest_ = std::vector<std::byte>();  // Frees it.
  seeds_id_ = 0;
  pooled_.reset();
  DeviceLabelling<T>& labels = labelling(request, request.previous);
  queue_.fill(labels.progress().data(), 0, labels.progress().bytes());
  labels.assign(delta.centres(), delta.sums());
  meanwhile();
  download_labels(request.centres.id);
  delta.note(labels.progress().to_host());
}

template <class T>
Reply<T> Part<T>::farthest(const Request<T>& request) {
  const UploadedCentres<T> centres(queue_, request.centres, request.clusters);
  const FarRows<T> far =
      labelling(request, request.centres).farthest(centres.view(), request.count);
  std::vector<FoundRow<T>> rows;
  rows.reserve(far.ranked.size());
  for (const auto& [distance, row] : far.ranked) {
    rows.push_back({first_row_ + row, 0, labels_[row], distance});
  }
  return fetch(std::move(rows));
}

template <class T>
Reply<T> Part<T>::mapping(const Request<T>& request) {
  const std::vector<i32> ours = labels(request, request.centres);
  const std::vector<i32>& theirs = labels(request, request.previous);
  LabelMapping mapping(request.clusters);
  add_label_pairs(mapping, queue_, input_, request.units, 0, ours, theirs);
  return {.pairs = mapping.evidence()};
}

template <class T>
Chunks<T>::Chunks(const Queue& queue, const Input& input, Spans chunks, i64 first_row,
                  const std::function<void()>& poll)
    : queue_(queue), poll_(poll) {
  const Queue copier = queue.device().create_queue();
  const i64 span = span_length(queue.device().info(), chunks.rows);
  for (i64 chunk = 0; chunk < chunks.count(); ++chunk) {
    parts_.emplace_back(queue, copier, input.slice(chunks.first(chunk), chunks.size(chunk)),
                        first_row + chunks.first(chunk), chunks.length % span == 0 ? span : 0,
                        poll);
  }
}

template <class T>
void Chunks<T>::unload() {
  for (Part<T>& part : parts_) part.unload();
}

template <class T>
std::vector<i64> Chunks<T>::sizes() const {
  std::vector<i64> sizes(parts_.size());
  std::ranges::transform(parts_, sizes.begin(), &Part<T>::size);
  return sizes;
}

template <class T>
Reply<T> Chunks<T>::ask(const Request<T>& request, const std::vector<i64>& parts) {
  if (!parts.empty() && parts.front() != 0) parts_.front().unload();
  std::optional<SumsDelta<T>> delta;
  if (request.question == Question::assign) delta.emplace(queue_, request);
  Reply<T> all;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    Part<T>& part = parts_[parts[i]];
    const auto load_next = [&] {
      if (i + 1 < parts.size()) {
        parts_[parts[i + 1]].load(request.clusters);
      } else if (delta) {  // Another pass will follow.
        parts_.front().load(request.clusters);
      }
    };
    delta ? part.assign(request, *delta, load_next) : all.merge(part.answer(request, load_next));
    part.unload();
    check_interrupt();
    if (poll_) poll_();
  }
  return delta ? delta->reply() : all;
}

template class Part<float>;
template class Part<double>;
template class Chunks<float>;
template class Chunks<double>;

}  // namespace smalt::kmeans
