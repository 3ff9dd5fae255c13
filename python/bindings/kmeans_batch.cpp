#include "smalt/kmeans_batch.hpp"

#include "array.hpp"
#include "bindings.hpp"
#include "smalt/error.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;

// An array with `dimensions` serves every problem, and one with more has a part for each. The
// caller has checked its shape.
std::optional<ArrayStack> stack_of(const Array* array, std::size_t dimensions,
                                   std::string_view what) {
  if (array == nullptr) return std::nullopt;
  Array first = *array;
  i64 stride = 0;
  if (first.shape.size() > dimensions) {
    stride = first.shape[0] > 1 ? first.strides[0] : 0;
    first.shape.erase(first.shape.begin());
    first.strides.erase(first.strides.begin());
  }
  return ArrayStack{dimensions == 1 ? first.column(what) : first.matrix(what), stride};
}

Clusterings fit_problems(const Device& device, const Array& rows, const Array* weights,
                         const Array* initial_centres, i64 clusters, bool random_seeding,
                         i64 starts, i64 max_iterations, double tolerance, u32 seed,
                         Metric metric) {
  using Seeding = KMeansOptions::Seeding;
  const KMeansProblems problems{rows.shape.size() > 2 ? rows.shape[0] : 1,
                                *stack_of(&rows, 2, "X"),  // NOLINT(*-optional-access)
                                stack_of(weights, 1, "sample_weight"),
                                stack_of(initial_centres, 2, "init")};
  return fit_kmeans(problems,
                    {.clusters = clusters,
                     .seeding = random_seeding ? Seeding::random : Seeding::kmeans_plus_plus,
                     .starts = starts,
                     .max_iterations = max_iterations,
                     .tolerance = tolerance,
                     .seed = seed,
                     .metric = metric},
                    device);
}

void require_room(const Array& to, i64 bytes) {
  if (to.writable && to.is_row_major() && to.size() * size_of(to.dtype) == bytes) return;
  throw std::invalid_argument("an array for a result of kmeans does not match it");
}

// The array is where the buffer is.
template <class T>
void deliver(const Buffer<T>& from, const Array& to) {
  require_room(to, from.bytes());
  to.queue.value_or(Device("cpu").queue()).copy(to.data, from.data(), from.bytes());
}

template <class T, class From>
void deliver_as(const std::vector<From>& from, const Array& to) {
  const std::vector<T> values(from.begin(), from.end());
  const auto bytes = std::ssize(std::as_bytes(std::span(values)));
  require_room(to, bytes);
  to.queue.value_or(Device("cpu").queue()).upload(to.data, values.data(), bytes);
}

void deliver_results(const Clusterings& results, const Array& centres, const Array& labels,
                     const Array* inertia, const Array* iterations) {
  deliver(results.centres, centres);
  deliver(results.labels, labels);
  if (inertia != nullptr && inertia->dtype == DType::float64) {
    deliver_as<double>(results.inertia, *inertia);
  } else if (inertia != nullptr) {
    deliver_as<float>(results.inertia, *inertia);
  }
  if (iterations != nullptr) deliver_as<i32>(results.iterations, *iterations);
  if (labels.queue) labels.queue->synchronize();
}

void bind_batches(nb::module_& module) {
  nb::class_<Clusterings>(module, "Clusterings")
      .def_prop_ro("first_inertia",
                   [](const Clusterings& results) { return results.inertia.at(0); })
      .def_prop_ro("first_iterations",
                   [](const Clusterings& results) { return results.iterations.at(0); })
      .def("deliver", deliver_results, "centres"_a, "labels"_a, "inertia"_a = nb::none(),
           "iterations"_a = nb::none(), ReleaseGil());
  module.def("fit_kmeans", fit_problems, "device"_a, "rows"_a, "weights"_a.none(),
             "initial_centres"_a.none(), nb::kw_only(), "clusters"_a, "random_seeding"_a,
             "starts"_a, "max_iterations"_a, "tolerance"_a, "seed"_a, "metric"_a, ReleaseGil());
}

const Bindings kBatchBindings(bind_batches);

}  // namespace
}  // namespace smalt::python
