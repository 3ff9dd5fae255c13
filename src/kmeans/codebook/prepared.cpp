#include "kmeans/codebook/prepared.hpp"

#include <string_view>
#include <unordered_map>

#include "kmeans/algorithm/survey.hpp"
#include "kmeans/call.hpp"

namespace smalt::kmeans {
namespace {

// Empty if no two centres have the same bits. A quantiser's unused codes often do, by the hundred.
std::vector<i32> count_earlier_copies(const Matrix& host) {
  const i64 bytes = host.columns * size_of(host.dtype);
  std::unordered_map<std::string_view, i32> seen(host.rows);
  std::vector<i32> counts(host.rows);
  for (i64 centre = 0; centre < host.rows; ++centre) {
    counts[centre] =
        seen[std::string_view(static_cast<const char*>(host.data) + centre * bytes, bytes)]++;
    check_interrupt();
  }
  return std::ssize(seen) < host.rows ? counts : std::vector<i32>();
}

}  // namespace

template <class T>
Prepared<T>::Prepared(Device device, const Matrix& host, Metric metric)
    : widened_(host.dtype == dtype_of<T> ? std::vector<T>() : to_vector<T>(host)),
      dataset_(device.queue(), device.queue(),
               {.rows = widened_.empty() ? ArrayRef{host}
                                         : ArrayRef::host(widened_.data(), host.rows, host.columns),
                .metric = metric},
               1, {}),
      centres_{dataset_.job().data.rows.template values<const T>(), static_cast<int>(host.rows),
               static_cast<int>(host.columns)},
      earlier_copies_(device.queue(), count_earlier_copies(host)) {
  Survey<T>::glance(dataset_, 0);
  dataset_.queue().synchronize();
}

template <class T>
const CentreFilter* Prepared<T>::filter(const TunedCodebook<T>& tuned) const {
  return filter_.get([&] { return tuned.filter(dataset_.queue(), centres_, frame()); });
}

template <class T>
const DistanceTable<T>* Prepared<T>::distance_table(const TunedCodebook<T>& tuned) const {
  return distance_table_.get(
      [&] { return tuned.distance_table(dataset_.queue(), centres_, scale()); });
}

template <class T>
const std::vector<T>& Prepared<T>::host_centres() const {
  return *host_centres_.get([&] {
    auto values = std::make_unique<std::vector<T>>(centres_.values.size());
    dataset_.queue().download(values->data(), centres_.values.data(),
                              centres_.values.size() * i64{sizeof(T)});
    return values;
  });
}

template class Prepared<float>;
template class Prepared<double>;

}  // namespace smalt::kmeans
