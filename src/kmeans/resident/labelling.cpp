#include "kmeans/resident/labelling.hpp"

#include <cstring>

namespace smalt::kmeans {
namespace {

// Reads labels until `mapping` is inconsistent or has `enough` evidence.
template <class T>
LabelMapping map_labels(const Dataset<T>& dataset, const Buffer<i32>& ours,
                        const Buffer<i32>& theirs, i64 enough) {
  constexpr i64 kLabelsPerRead = 1 << 16;
  const Queue& queue = dataset.queue();
  LabelMapping mapping(dataset.job().clusters);
  for (i64 first = 0; first < ours.size(); first += kLabelsPerRead) {
    const auto read = [&](const Buffer<i32>& labels) {
      std::vector<i32> host(std::min(kLabelsPerRead, labels.size() - first));
      queue.download(host.data(), labels.data() + first, std::ssize(host) * i64{sizeof(i32)});
      return host;
    };
    const std::vector<i32> left = read(ours);
    const std::vector<i32> right = &ours == &theirs ? left : read(theirs);
    add_label_pairs(mapping, queue, dataset.input(), dataset.units(), first, left, right);
    if (!mapping.consistent() || std::ssize(mapping.evidence()) >= enough) break;
  }
  return mapping;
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
  if (const auto& unit = dataset_.unit_rows()) unit->mend_labels(dataset_.queue(), labels_.view());
}

template <class T>
Pass<T> DeviceLabelling<T>::pass(const Centres<T>& centres, const Sums& sums) const {
  return {dataset_.job().data, centres, labels_.view(), sums, this->progress().view()};
}

template <class T>
template <class Arithmetic>
std::vector<SpanCost<Arithmetic>> DeviceLabelling<T>::costs(
    const Centres<T>& centres, View<typename Arithmetic::Square> distances) const {
  const Spans spans = dataset_.spans();
  const Buffer<SpanCost<Arithmetic>> costs(dataset_.queue(), spans.count());
  Pass<T> measured = pass(centres);
  measured.data = dataset_.data(Arithmetic{});
  dataset_.launch(
      MeasureCost<T, Solo, Arithmetic>{measured, spans, costs.view(), distances}, spans.count(),
      dataset_.rows() * dataset_.columns(),
      is_same<Arithmetic, Bounded<T>> ? dataset_.substitute(Step::measure_cost) : Substitute{});
  return costs.to_host();
}

template <class T>
template <class Arithmetic>
Total DeviceLabelling<T>::inertia_in(const Centres<T>& centres) const {
  Total total = 0;
  for (const auto& cost : costs<Arithmetic>(centres, {})) total += to_total(cost.inertia);
  return total;
}

template <class T>
Total DeviceLabelling<T>::inertia(const Centres<T>& centres) {
  const Total scaled = inertia_in<Bounded<T>>(centres);
  if (!is_reliable<T>(scaled, dataset_.problem())) return inertia_in<Unbounded<T>>(centres);
  const Units<T>& units = dataset_.units();
  return scaled / units.scale / units.scale / units.weight_scale;
}

template <class T>
template <class Arithmetic>
std::vector<std::pair<Total, i64>> DeviceLabelling<T>::farthest_in(const Centres<T>& centres,
                                                                   i64 count) const {
  using Square = typename Arithmetic::Square;
  constexpr i64 kMostReads = 8;
  const Spans spans = dataset_.spans();
  const auto distances = Buffer<Square>::zeros(dataset_.queue(), spans.count() * spans.length);
  // The farthest rows lie in as many spans at most, so only those are read.
  std::vector<std::pair<Total, i64>> far_spans;
  for (const auto& cost : costs<Arithmetic>(centres, distances.view().slice(0, spans.rows))) {
    far_spans.emplace_back(to_total(cost.farthest), std::ssize(far_spans));
  }
  keep_greatest(far_spans, count);

  std::vector<std::pair<Total, i64>> ranked;
  const Total least =
      std::ssize(far_spans) == count && count > 0 ? std::max<Total>(far_spans.back().first, 0) : 0;
  constexpr i64 kSquareBytes = sizeof(Square);
  constexpr i64 kValuesPerSquare = kSquareBytes / i64{sizeof(T)};
  // A span is a row of this matrix, so that a few reads serve many.
  const Matrix by_span = Matrix::row_major(distances.view().template as<T>().data(), spans.count(),
                                           spans.length * kValuesPerSquare);
  const Spans reads{std::ssize(far_spans), ceil_div(spans.count(), kMostReads)};
  for (i64 read = 0; read < reads.count(); ++read) {
    std::vector<i64> chosen(reads.size(read));
    for (i64 i = 0; i < reads.size(read); ++i) chosen[i] = far_spans[reads.first(read) + i].second;
    const std::vector<T> values =
        read_rows<T>(dataset_.queue(), ArrayRef{by_span, dataset_.queue()}, chosen);
    for (i64 i = 0; i < std::ssize(chosen); ++i) {
      for (i64 slot = 0; slot < spans.size(chosen[i]); ++slot) {
        Square found;
        std::memcpy(&found, &values[(i * spans.length + slot) * kValuesPerSquare], sizeof found);
        if (to_total(found) >= least)
          ranked.emplace_back(to_total(found), spans.first(chosen[i]) + slot);
      }
    }
    if (std::ssize(ranked) > 8 * count) keep_greatest(ranked, count);
  }
  keep_greatest(ranked, count);
  return ranked;
}

template <class T>
FarRows<T> DeviceLabelling<T>::farthest(const Centres<T>& centres, i64 count) {
  const Units<T>& units = dataset_.units();
  FarRows<T> far{dataset_.job().data, labels_.view(), farthest_in<Bounded<T>>(centres, count)};
  if (far.ranked.empty()) return far;
  // Initial centres can be beyond the reach of the rows' scale.
  if (std::isinf(far.ranked.front().first) ||
      (units.is_wide && far.ranked.back().first <= least_reliable_square<T>(dataset_.columns()))) {
    far.ranked = farthest_in<Unbounded<T>>(centres, count);
  } else {
    for (auto& [square, row] : far.ranked) square = square / units.scale / units.scale;
  }
  return far;
}

template <class T>
bool DeviceLabelling<T>::refines_kept() {
  return map_labels(dataset_, labels_, kept_, dataset_.job().clusters + 1).consistent();
}

template <class T>
i64 DeviceLabelling<T>::distinct_kept() {
  return std::ssize(map_labels(dataset_, kept_, kept_, dataset_.job().clusters).evidence());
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
