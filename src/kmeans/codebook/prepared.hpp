// A codebook's centres on one device, in one type.
#pragma once

#include <atomic>

#include "kmeans/resident/dataset.hpp"
#include "smalt/backend/tuned_codebook.hpp"

namespace smalt::kmeans {

// A value that is made when it is first needed. Making one runs signal handlers, so no lock may be
// held. Two threads may therefore both make it, and the first to finish wins.
template <class Value>
class Lazy {
 public:
  Lazy() = default;
  Lazy(const Lazy&) = delete;
  Lazy& operator=(const Lazy&) = delete;
  ~Lazy() { delete value_.load(); }

  // `make` returns a std::unique_ptr, which may be null.
  template <class Make>
  const Value* get(const Make& make) const {
    Value* found = value_.load(std::memory_order_acquire);
    if (found != nullptr) return found;
    std::unique_ptr<Value> made = make();
    return value_.compare_exchange_strong(found, made.get()) ? made.release() : found;
  }

 private:
  mutable std::atomic<Value*> value_ = nullptr;
};

// Its device memory is complete before anyone sees it, and is never written again. So any queue may
// read it without waiting for an event.
template <class T>
class Prepared {
 public:
  // `host` is row-major and finite, and outlives this.
  Prepared(Device device, const Matrix& host, Metric metric);

  const Centres<T>& centres() const { return centres_; }
  // It and the scale come from the centres, since rows that matter lie among those. Any would give
  // the same results.
  const Frame<T>& frame() const { return dataset_.job().frame; }
  T scale() const { return dataset_.units().bulk_scale; }

  // See SelectNearest.
  View<const i32> earlier_copies() const { return earlier_copies_.view(); }

  const CentreFilter* filter(const TunedCodebook<T>& tuned) const;
  const DistanceTable<T>* distance_table(const TunedCodebook<T>& tuned) const;
  // As the device has them.
  const std::vector<T>& host_centres() const;

 private:
  std::vector<T> widened_;
  Dataset<T> dataset_;  // Whose rows are the centres.
  Centres<T> centres_;
  Buffer<i32> earlier_copies_;
  Lazy<CentreFilter> filter_;
  Lazy<DistanceTable<T>> distance_table_;
  Lazy<std::vector<T>> host_centres_;
};

}  // namespace smalt::kmeans
