#include "kmeans/labelling.hpp"

namespace smalt::kmeans {
namespace {

// Reads labels until `partners` is inconsistent or has `enough` evidence.
Partners pair_up(const Queue& queue, const Buffer<i32>& ours, const Buffer<i32>& theirs,
                 int clusters, i64 enough) {
  constexpr i64 kLabelsPerRead = 1 << 16;
  Partners partners(clusters);
  for (i64 first = 0; first < ours.size(); first += kLabelsPerRead) {
    const auto read = [&](const Buffer<i32>& labels) {
      std::vector<i32> host(std::min(kLabelsPerRead, labels.size() - first));
      queue.download(host.data(), labels.data() + first, std::ssize(host) * i64{sizeof(i32)});
      return host;
    };
    const std::vector<i32> left = read(ours);
    const std::vector<i32> right = &ours == &theirs ? left : read(theirs);
    for (std::size_t i = 0; i < left.size(); ++i) partners.add({left[i], right[i]});
    if (!partners.consistent() || std::ssize(partners.evidence()) >= enough) break;
  }
  return partners;
}

}  // namespace

template <class T>
DeviceLabelling<T>::DeviceLabelling(const Dataset<T>& dataset)
    : Labelling<T>(dataset.queue()), dataset_(dataset) {}

template <class T>
void DeviceLabelling<T>::reset() {
  if (labels_.size() == 0) labels_ = Buffer<i32>(dataset_.queue(), dataset_.rows());
  dataset_.queue().fill(labels_.data(), 0xff, labels_.bytes());
  dataset_.queue().fill(this->progress().data(), 0, this->progress().bytes());
}

template <class T>
void DeviceLabelling<T>::assign(const Centres<T>& centres, const Sums& sums) {
  if (!assigner_ && dataset_.tuned()) assigner_ = dataset_.tuned()->assigner(dataset_.job());
  if (!assigner_) {
    assigner_ = std::make_unique<ExhaustiveAssigner<T>>(dataset_.job(), kernel_of<Assign<T>>());
  }
  assigner_->assign(pass(centres, sums));
}

template <class T>
Pass<T> DeviceLabelling<T>::pass(const Centres<T>& centres, const Sums& sums) const {
  return {dataset_.job().data, centres, labels_.view(), sums, this->progress().view()};
}

template <class T>
std::vector<SpanCost<T>> DeviceLabelling<T>::costs(const Centres<T>& centres,
                                                   View<T> distances) const {
  const Spans spans = dataset_.spans();
  const Buffer<SpanCost<T>> costs(dataset_.queue(), spans.count());
  dataset_.launch(MeasureCost<T>{pass(centres), spans, costs.view(), distances}, spans.count(),
                  dataset_.rows() * dataset_.columns(), dataset_.substitute(Step::measure_cost));
  return costs.to_host();
}

template <class T>
double DeviceLabelling<T>::scaled_inertia(const Centres<T>& centres) {
  std::vector<double> parts;
  for (const SpanCost<T>& cost : costs(centres, {})) parts.push_back(to_double(cost.inertia));
  return total_inertia(parts);
}

template <class T>
FarRows<T> DeviceLabelling<T>::farthest(const Centres<T>& centres, i64 count) {
  const Buffer<T> distances(dataset_.queue(), dataset_.rows());
  // The farthest rows lie in as many spans at most, so only those are read.
  std::vector<std::pair<T, i64>> far_spans;
  for (const SpanCost<T>& cost : costs(centres, distances.view())) {
    far_spans.emplace_back(cost.farthest, std::ssize(far_spans));
  }
  keep_greatest(far_spans, count);

  FarRows<T> far{dataset_.job().data, labels_.view(), {}};
  const Spans spans = dataset_.spans();
  std::vector<T> host(spans.length);
  for (const auto& [farthest, span] : far_spans) {
    dataset_.queue().download(host.data(), distances.data() + spans.first(span),
                              spans.size(span) * i64{sizeof(T)});
    for (i64 slot = 0; slot < spans.size(span); ++slot) {
      far.ranked.emplace_back(host[slot], spans.first(span) + slot);
    }
    if (std::ssize(far.ranked) > 8 * count) keep_greatest(far.ranked, count);
  }
  keep_greatest(far.ranked, count);
  return far;
}

template <class T>
bool DeviceLabelling<T>::refines_kept() {
  const int clusters = dataset_.job().clusters;
  return pair_up(dataset_.queue(), labels_, kept_, clusters, clusters + 1).consistent();
}

template <class T>
i64 DeviceLabelling<T>::distinct_kept() {
  const int clusters = dataset_.job().clusters;
  return std::ssize(pair_up(dataset_.queue(), kept_, kept_, clusters, clusters).evidence());
}

template <class T>
void DeviceLabelling<T>::deliver_kept(const ArrayRef& to) {
  const Queue& queue = dataset_.queue();
  if (!to.queue) return queue.download(to.matrix.data, kept_.data(), kept_.bytes());
  queue.copy(to.matrix.data, kept_.data(), kept_.bytes());
  queue.synchronize();
}

template class DeviceLabelling<float>;
template class DeviceLabelling<double>;

}  // namespace smalt::kmeans
