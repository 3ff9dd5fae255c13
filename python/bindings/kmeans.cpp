#include "smalt/kmeans.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "array.hpp"
#include "bindings.hpp"
#include "callbacks.hpp"
#include "smalt/frontend/kmeans.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;
struct Estimator : KMeans {
  Estimator(KMeansOptions given, const Device& device)
      : KMeans(given, device), options(std::move(given)) {}

  KMeansOptions options;
  std::shared_ptr<void> given_centres_owner;
};

void construct(Estimator* self, const Device& device, i64 clusters, bool random_seeding,
               i64 local_trials, std::optional<bool> pooled, i64 starts, i64 max_iterations,
               double tolerance, u32 seed, Metric metric, bool float64, const Array* given_centres,
               const Callback<>& initial_centres, const Callback<std::size_t>& random,
               const Callback<std::string>& log, const Callback<i64, i64>& progress,
               const Callback<>& poll, const Callback<std::vector<double>>& mean) {
  using Seeding = KMeansOptions::Seeding;
  KMeansOptions options{.clusters = clusters,
                        .seeding = random_seeding ? Seeding::random : Seeding::kmeans_plus_plus,
                        .local_trials = local_trials,
                        .pooled = pooled,
                        .starts = starts,
                        .max_iterations = max_iterations,
                        .tolerance = tolerance,
                        .seed = seed,
                        .metric = metric,
                        .float64 = float64,
                        .given_centres = optional_host_matrix(given_centres, "init"),
                        .log = listener(log),
                        .progress = listener(progress),
                        .poll = listener(poll),
                        .mean = listener(mean)};
  if (initial_centres) {
    options.initial_centres = [function = *initial_centres] { return call_for<double>(function); };
  }
  if (random) {
    options.random = [function = *random](std::span<double> out) {
      const std::vector<double> numbers = call_for<double>(function, out.size());
      std::copy_n(numbers.begin(), std::min(numbers.size(), out.size()), out.begin());
    };
  }
  new (self) Estimator(std::move(options), device);
  if (given_centres) self->given_centres_owner = given_centres->owner;
}

// Fills a row-major host array of the work's type.
void copy_centres(const Estimator& model, const Array& centres) {
  const Matrix fitted = model.centres();
  if (centres.queue || centres.dtype != fitted.dtype || centres.size() != fitted.extent()) {
    throw std::invalid_argument("the array for the centres does not match them");
  }
  std::memcpy(centres.data, fitted.data, fitted.extent() * size_of(fitted.dtype));
}

std::string from_python(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::bytes to_python(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

void bind_remote(nb::module_& module) {
  using kmeans::RemoteBlock;
  using kmeans::RemoteRows;
  using Ask = nb::typed<nb::callable, nb::bytes(nb::bytes, std::vector<i64>)>;
  nb::class_<RemoteRows>(module, "RemoteRows")
      .def(
          "__init__",
          [](RemoteRows* self, std::vector<i64> sizes, i64 columns, const std::string& dtype,
             bool weighted, const Ask& ask) {
            const auto call = [ask](const std::string& request, const std::vector<i64>& blocks) {
              const WithGil gil;
              return from_python(nb::cast<nb::bytes>(ask(to_python(request), blocks)));
            };
            new (self) RemoteRows{std::move(sizes), columns, parse_dtype(dtype), weighted, call};
          },
          "sizes"_a, "columns"_a, "dtype"_a, "weighted"_a, "ask"_a);

  nb::class_<RemoteBlock>(module, "RemoteBlock")
      .def_static(
          "create",
          [](const Device& device, const Array& rows, const Array* weights, i64 first_row,
             Metric metric, bool float64) {
            return RemoteBlock::create(
                device,
                {rows.matrix("X"), optional_column(weights, "sample_weight"), metric, float64},
                first_row);
          },
          "device"_a, "rows"_a, "weights"_a.none(), "first_row"_a, "metric"_a, "float64"_a,
          nb::keep_alive<0, 2>(), nb::keep_alive<0, 3>())
      .def(
          "answer",
          [](RemoteBlock& block, const nb::bytes& request) {
            std::string message = from_python(request);
            {
              const WithoutGil release;
              message = block.answer(message);
            }
            return to_python(message);
          },
          "request"_a);

  module.def(
      "merge_replies",
      [](const std::vector<nb::bytes>& replies) {
        std::vector<std::string> copies(replies.size());
        std::ranges::transform(replies, copies.begin(), from_python);
        return to_python(kmeans::merge_replies(copies));
      },
      "replies"_a);
}

void bind(nb::module_& module) {
  nb::enum_<Metric>(module, "Metric")
      .value("euclidean", Metric::euclidean)
      .value("cosine", Metric::cosine);
  bind_remote(module);
  module.def("check_kmeans_size", kmeans::require_feasible, "rows"_a, "columns"_a, "clusters"_a);
  module.def("kmeans_budget", kmeans::memory_budget, "device"_a);

  nb::class_<KMeansFit>(module, "KMeansFit")
      .def_ro("inertia", &KMeansFit::inertia)
      .def_ro("iterations", &KMeansFit::iterations)
      .def_ro("distinct_labels", &KMeansFit::distinct_labels)
      .def_ro("shift_threshold", &KMeansFit::shift_threshold);

  const KMeansOptions defaults;
  nb::class_<Estimator>(module, "KMeans")
      .def("__init__", construct, "device"_a, nb::kw_only(), "clusters"_a = defaults.clusters,
           "random_seeding"_a = false, "local_trials"_a = defaults.local_trials,
           "pooled"_a = nb::none(), "starts"_a = defaults.starts,
           "max_iterations"_a = defaults.max_iterations, "tolerance"_a = defaults.tolerance,
           "seed"_a = defaults.seed, "metric"_a = defaults.metric, "float64"_a = false,
           "given_centres"_a = nb::none(), "initial_centres"_a = nb::none(),
           "random"_a = nb::none(), "log"_a = nb::none(), "progress"_a = nb::none(),
           "poll"_a = nb::none(), "mean"_a = nb::none())
      .def(
          "fit",
          [](Estimator& model, const Array& rows, const Array* weights, const Array& labels) {
            return model.fit(rows.matrix("X"), optional_column(weights, "sample_weight"),
                             labels.column("labels"));
          },
          "rows"_a, "weights"_a.none(), "labels"_a, ReleaseGil())
      .def(
          "fit_remote",
          [](Estimator& model, const kmeans::RemoteRows& rows) {
            return kmeans::fit_remote(rows, model.options, model);
          },
          "rows"_a, ReleaseGil())
      .def(
          "seed_remote",
          [](Estimator& model, const kmeans::RemoteRows& rows) {
            return kmeans::seed_remote(rows, model.options, model);
          },
          "rows"_a, ReleaseGil())
      .def("copy_centres", copy_centres, "to"_a)
      .def(
          "seed",
          [](Estimator& model, const Array& rows, const Array* weights) {
            return model.seed(rows.matrix("X"), optional_column(weights, "sample_weight"));
          },
          "rows"_a, "weights"_a.none(), ReleaseGil());
}

const Bindings kKmeansBindings(bind);

}  // namespace
}  // namespace smalt::python
