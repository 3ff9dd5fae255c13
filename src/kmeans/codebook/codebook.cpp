#include "smalt/codebook.hpp"

#include <array>
#include <cstring>
#include <variant>

#include "kmeans/call.hpp"
#include "kmeans/codebook/search.hpp"
#include "runtime/state.hpp"
#include "smalt/backend/threads.hpp"
#include "smalt/graph.hpp"

namespace smalt {
namespace {

using namespace kmeans;

template <class T>
std::vector<T> copy_to_host(const ArrayRef& array) {
  if (!array.queue) return to_vector<T>(array.matrix);
  Matrix host = array.matrix;
  std::vector<u8> bytes(host.extent() * size_of(host.dtype));
  array.queue->download(bytes.data(), host.data, std::ssize(bytes));
  host.data = bytes.data();
  return to_vector<T>(host);
}

template <class T>
void require_searchable(std::span<const T> values, i64 columns, Metric metric) {
  for (i64 centre = 0; centre * columns < std::ssize(values); ++centre) {
    const std::span<const T> point = values.subspan(centre * columns, columns);
    const T largest = largest_or_nan(point);
    if (!is_finite(largest)) {
      const auto bad = std::ranges::find_if(point, [](T value) { return !is_finite(value); });
      throw std::invalid_argument(concat("centre ", centre, " has ", *bad, " in column ",
                                         bad - point.begin(), "; the centres must be finite"));
    }
    if (metric == Metric::cosine && largest == 0) {
      throw std::invalid_argument(concat("centre ", centre, " is all zeros, but the cosine metric ",
                                         "needs a direction; leave it out, or give another"));
    }
    check_interrupt();
  }
}

void require_result(const ArrayRef& array, const char* what, i64 rows, i64 columns, DType dtype,
                    Device device) {
  require_output(array, what, rows, columns, dtype);
  if (rows > 0) require_usable(array, what, device);
}

}  // namespace

struct Codebook::State {
  std::variant<std::vector<float>, std::vector<double>> values;
  Matrix centres;
  Metric metric = Metric::euclidean;
  // By the device's ordinal.
  std::array<std::tuple<Lazy<Prepared<float>>, Lazy<Prepared<double>>>, Kernel::kMaxDevices>
      prepared;

  template <class T>
  void keep(const ArrayRef& given) {
    const std::vector<T>& kept = values.emplace<std::vector<T>>(copy_to_host<T>(given));
    require_searchable<T>(kept, given.matrix.columns, metric);
    centres = Matrix::row_major(kept.data(), given.matrix.rows, given.matrix.columns);
  }

  // A call's checked input, and where it runs.
  struct Request {
    Input input;
    Queue queue;
  };

  Request request(const ArrayRef& rows, const std::optional<ArrayRef>& weights,
                  const OptionalDevice& chosen, DType result = DType::float32) const {
    const Device device = chosen ? *chosen : rows.queue ? rows.queue->device() : Device("cpu");
    const Input input{rows, weights, metric,
                      centres.dtype == DType::float64 || result == DType::float64};
    if (rows.matrix.columns != centres.columns) {
      throw std::invalid_argument(concat("X has ", rows.matrix.columns,
                                         " columns, but the centres ", "have ", centres.columns));
    }
    if (rows.matrix.rows != 0) require_input(device, input, input.float64);
    return {input, rows.queue ? *rows.queue : device.queue()};
  }

  // Calls work(search) in the work's type, unless there are no rows.
  template <class Work>
  void run(const Request& call, const Work& work) const {
    const auto run_in = [&]<class T>(T /*type*/) {
      const Device device = call.queue.device();
      const auto& own = std::get<Lazy<Prepared<T>>>(prepared.at(device.state().ordinal));
      const auto make = [&] { return std::make_unique<Prepared<T>>(device, centres, metric); };
      work(Search<T>(call.queue, *own.get(make), call.input));
    };
    if (call.input.rows.matrix.rows == 0) return;
    try {
      call.input.work() == DType::float64 ? run_in(double{}) : run_in(float{});
    } catch (...) {
      call.queue.synchronize();  // The caller may free the arrays as soon as we leave.
      throw;
    }
  }
};

Codebook::Codebook(const ArrayRef& centres, Metric metric) : state_(std::make_shared<State>()) {
  const Matrix& given = centres.matrix;
  if (given.dtype != DType::uint8) require_real(given, "the centres' matrix", DType::float64);
  require_within("the number of centres", given.rows, 1, kMostClusters);
  require_within("the number of columns", given.columns, 1, kMostColumns);
  require_usable(centres, "the centres' matrix",
                 centres.queue ? centres.queue->device() : Device("cpu"));
  state_->metric = metric;
  given.dtype == DType::float64 ? state_->keep<double>(centres) : state_->keep<float>(centres);
}

void Codebook::search(const ArrayRef& rows, const ArrayRef& distances, const ArrayRef& indices,
                      const OptionalDevice& device) const {
  const State::Request call = state_->request(rows, {}, device, distances.matrix.dtype);
  const Device used = call.queue.device();
  const i64 k = indices.matrix.columns;
  require_within("k", k, 1, state_->centres.rows);
  require_result(indices, "indices", rows.matrix.rows, k,
                 indices.matrix.dtype == DType::int32 ? DType::int32 : DType::int64, used);
  require_result(distances, "distances", rows.matrix.rows, k, call.input.work(), used);
  const Visit distances_visit(distances, call.queue);
  const Visit indices_visit(indices, call.queue);
  state_->run(call, [&](const auto& search) { search.nearest(indices, distances); });
  // Once freed, the preparation's memory would be reused in the default queue's order alone.
  if (call.queue != used.queue()) call.queue.keep_alive(state_);
  if (Recorder* const recorder = Recorder::current()) recorder->hold(state_);
}

void Codebook::predict(const ArrayRef& rows, const ArrayRef& labels,
                       const OptionalDevice& device) const {
  const State::Request call = state_->request(rows, {}, device);
  require_result(labels, "labels", rows.matrix.rows, 1, DType::int32, call.queue.device());
  const TrimOnExit trim(call.queue.device());
  const Visit visit(labels, call.queue);
  state_->run(call, [&](const auto& search) { search.nearest(labels, {}); });
}

void Codebook::transform(const ArrayRef& rows, const ArrayRef& distances,
                         const OptionalDevice& device) const {
  const State::Request call = state_->request(rows, {}, device, distances.matrix.dtype);
  require_result(distances, "distances", rows.matrix.rows, state_->centres.rows, call.input.work(),
                 call.queue.device());
  const TrimOnExit trim(call.queue.device());
  const Visit visit(distances, call.queue);
  state_->run(call, [&](const auto& search) { search.transform(distances); });
}

double Codebook::score(const ArrayRef& rows, const std::optional<ArrayRef>& weights,
                       const OptionalDevice& device) const {
  const State::Request call = state_->request(rows, weights, device);
  const TrimOnExit trim(call.queue.device());
  const Visit visit(weights, call.queue);
  Total inertia = 0;
  state_->run(call, [&](const auto& search) { inertia = search.inertia(); });
  return -static_cast<double>(inertia);
}

Matrix Codebook::centres() const { return state_->centres; }

Metric Codebook::metric() const { return state_->metric; }

bool Codebook::has_centres(const Matrix& other) const {
  constexpr i64 kBytesPerTask = 1 << 20;
  const Matrix& own = state_->centres;
  if (other.dtype != own.dtype || other.rows != own.rows || other.columns != own.columns ||
      other.row_stride != own.row_stride || other.column_stride != 1) {
    return false;
  }
  const Spans pieces{own.extent() * size_of(own.dtype), kBytesPerTask};
  std::atomic<bool> is_same = true;
  backend::parallel_for(pieces.count(), [&](i64 piece) {
    const i64 first = pieces.first(piece);
    if (std::memcmp(static_cast<const u8*>(own.data) + first,
                    static_cast<const u8*>(other.data) + first, pieces.size(piece)) != 0) {
      is_same = false;
    }
  });
  return is_same;
}

}  // namespace smalt
