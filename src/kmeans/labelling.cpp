#include "kmeans/labelling.hpp"

#include <cmath>

namespace smalt::kmeans {
namespace {

constexpr i64 kLabelsPerRead = 1 << 16;

std::vector<i32> read_labels(const Queue& queue, const Buffer<i32>& labels, i64 first) {
  std::vector<i32> host(std::min(kLabelsPerRead, labels.size() - first));
  queue.download(host.data(), labels.data() + first, std::ssize(host) * i64{sizeof(i32)});
  return host;
}

}  // namespace

template <class T>
Labelling<T>::Labelling(const Dataset<T>& dataset)
    : dataset_(dataset), progress_(dataset.queue(), kProgressWords) {
  if (const Tuned<T>* tuned = dataset.tuned()) assigner_ = tuned->assigner(dataset.job());
  if (!assigner_) {
    assigner_ = std::make_unique<ExhaustiveAssigner<T>>(dataset.job(), kernel_of<Assign<T>>());
  }
}

template <class T>
void Labelling<T>::reset() {
  if (labels_.size() == 0) labels_ = Buffer<i32>(dataset_.queue(), dataset_.rows());
  dataset_.queue().fill(labels_.data(), 0xff, labels_.bytes());
  dataset_.queue().fill(progress_.data(), 0, progress_.bytes());
}

template <class T>
Pass<T> Labelling<T>::pass(View<const T> centres, Sums sums) const {
  const Job<T>& job = dataset_.job();
  return {job.data,
          {centres, job.clusters, dataset_.columns()},
          labels_.view(),
          sums,
          progress_.view()};
}

template <class T>
std::vector<SpanCost<T>> Labelling<T>::costs(const Pass<T>& pass, View<T> distances) const {
  const Spans spans = dataset_.spans();
  const Buffer<SpanCost<T>> costs(dataset_.queue(), spans.count());
  dataset_.launch(MeasureCost<T>{pass, spans, costs.view(), distances}, spans.count(),
                  dataset_.rows() * dataset_.columns(), dataset_.substitute(Step::measure_cost));
  return costs.to_host();
}

template <class T>
double Labelling<T>::scaled_inertia(const Pass<T>& pass) const {
  Wide<double> total{};
  for (const SpanCost<T>& cost : costs(pass, {})) total += to_double(cost.inertia);
  return std::isnan(total.high) ? infinity<double>() : total.high;
}

template <class T>
double Labelling<T>::unscaled(double inertia) const {
  const Data<T>& data = dataset_.job().data;
  return std::ldexp(inertia, -2 * std::ilogb(data.scale) - std::ilogb(data.weight_scale));
}

template class Labelling<float>;
template class Labelling<double>;

i64 count_distinct(const Queue& queue, const Buffer<i32>& labels, int clusters) {
  std::vector<u8> seen(clusters);
  i64 distinct = 0;
  for (i64 first = 0; first < labels.size() && distinct < clusters; first += kLabelsPerRead) {
    for (const i32 label : read_labels(queue, labels, first)) {
      if (seen[label] == 0) ++distinct;
      seen[label] = 1;
    }
  }
  return distinct;
}

bool is_same_clustering(const Queue& queue, const Buffer<i32>& first, const Buffer<i32>& second,
                        int clusters) {
  std::vector<i32> partners(clusters, -1);
  for (i64 row = 0; row < first.size(); row += kLabelsPerRead) {
    const std::vector<i32> ours = read_labels(queue, first, row);
    const std::vector<i32> theirs = read_labels(queue, second, row);
    for (std::size_t i = 0; i < ours.size(); ++i) {
      i32& partner = partners[ours[i]];
      if (partner >= 0 && partner != theirs[i]) return false;
      partner = theirs[i];
    }
  }
  return true;
}

}  // namespace smalt::kmeans
