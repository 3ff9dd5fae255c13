// A run of rows that answers a fit's requests, and need not stay on the device between them.
#pragma once

#include "kmeans/resident/sampler.hpp"
#include "kmeans/split/messages.hpp"
#include "kmeans/split/pooled_part.hpp"

namespace smalt::kmeans {

template <class T>
class SumsDelta;

template <class T>
class Part {
 public:
  // See Dataset for the queues and the span.
  Part(Queue queue, Queue copier, Input input, i64 first_row, i64 span = 0,
       std::function<void()> poll = {});

  i64 size() const { return input_.rows.matrix.rows; }

  // `meanwhile` is called while the device works on a long request. A part that has thrown must
  // be unloaded before it is asked again.
  Reply<T> answer(const Request<T>& request, const std::function<void()>& meanwhile);

  // Answers Question::assign into `delta`, which other parts on the queue may share.
  void assign(const Request<T>& request, SumsDelta<T>& delta,
              const std::function<void()>& meanwhile);

  // Starts to bring the rows to the device, which answer() would otherwise do.
  void load(int clusters);
  void unload();

 private:
  Dataset<T>& dataset(const Request<T>& request);
  // With the labels of `centres`.
  DeviceLabelling<T>& labelling(const Request<T>& request, const Snapshot<T>& centres);
  const std::vector<i32>& labels(const Request<T>& request, const Snapshot<T>& centres);

  // Adds their values and weights.
  Reply<T> fetch(std::vector<FoundRow<T>> rows);
  template <class Arithmetic>
  void try_seeds(const Request<T>& request, Sampler<T, Arithmetic>& sampler);
  template <class Arithmetic>
  Reply<T> sample(const Request<T>& request, const std::function<void()>& meanwhile);
  Reply<T> answer_pooled(const Request<T>& request, const std::function<void()>& meanwhile);
  Reply<T> draw_candidates(const PoolRequest& request);
  void download_labels(i64 centres_id);
  Reply<T> farthest(const Request<T>& request);
  Reply<T> mapping(const Request<T>& request);
  bool holds(i64 row) const { return row >= first_row_ && row < first_row_ + size(); }

  Queue queue_;
  Queue copier_;
  Input input_;
  i64 first_row_;
  i64 span_;
  std::function<void()> poll_;

  std::unique_ptr<Dataset<T>> dataset_;
  std::optional<Event> arrival_;  // Of the rows, until the queue has been told to wait for it.
  std::unique_ptr<DeviceLabelling<T>> labelling_;  // If present, it has `labels_`.

  std::vector<i32> labels_;
  i64 labels_id_ = 0;
  // Squared distances to the first `seeds_seen_` seeds of `seeds_id_`, in their arithmetic.
  std::vector<std::byte> closest_;
  i64 seeds_id_ = 0;
  i64 seeds_seen_ = 0;
  std::unique_ptr<PooledPart> pooled_;
};

// Streams rows through a device. It holds two chunks: one is uploaded while the other is worked on.
template <class T>
class Chunks final : public Parts<T> {
 public:
  Chunks(const Queue& queue, const Input& input, Spans chunks, i64 first_row,
         const std::function<void()>& poll);

  std::vector<i64> sizes() const override;
  Reply<T> ask(const Request<T>& request, const std::vector<i64>& parts) override;
  // Frees the chunks that are on the device, which must follow an exception.
  void unload();

 private:
  Queue queue_;
  std::vector<Part<T>> parts_;
  std::function<void()> poll_;
};

}  // namespace smalt::kmeans
