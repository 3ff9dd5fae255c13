#include "smalt/kmeans.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "array.hpp"
#include "bindings.hpp"
#include "kmeans/checks.hpp"
#include "kmeans/split/budget.hpp"
#include "kmeans/split/remote.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;
using Doubles = nb::ndarray<const double, nb::c_contig, nb::device::cpu>;
template <class... Arguments>
using Callback = std::optional<nb::typed<nb::callable, nb::object(Arguments...)>>;

template <class... Arguments>
std::vector<double> call_for_doubles(const nb::callable& function, Arguments... arguments) {
  const WithGil gil;
  const auto values = nb::cast<Doubles>(function(arguments...));
  return {values.data(), values.data() + values.size()};
}

struct Estimator : KMeans {
  Estimator(KMeansOptions given, const Device& device)
      : KMeans(given, device), options(std::move(given)) {}

  KMeansOptions options;
};

void construct(Estimator* self, const Device& device, i64 clusters, bool random_seeding,
               i64 local_trials, i64 starts, i64 max_iterations, double tolerance, u32 seed,
               const Callback<>& initial_centres, const Callback<std::size_t>& random,
               const Callback<std::string>& log, const Callback<std::vector<double>>& mean) {
  using Seeding = KMeansOptions::Seeding;
  KMeansOptions options{.clusters = clusters,
                        .seeding = random_seeding ? Seeding::random : Seeding::kmeans_plus_plus,
                        .local_trials = local_trials,
                        .starts = starts,
                        .max_iterations = max_iterations,
                        .tolerance = tolerance,
                        .seed = seed};
  if (initial_centres) {
    options.initial_centres = [function = *initial_centres] { return call_for_doubles(function); };
  }
  if (random) {
    options.random = [function = *random](std::span<double> out) {
      const std::vector<double> numbers = call_for_doubles(function, out.size());
      std::copy_n(numbers.begin(), std::min(numbers.size(), out.size()), out.begin());
    };
  }
  if (log) {
    options.log = [function = *log](const std::string& line) {
      const WithGil gil;
      function(line);
    };
  }
  if (mean) {
    options.mean = [function = *mean](const std::vector<double>& values) {
      const WithGil gil;
      function(values);
    };
  }
  new (self) Estimator(std::move(options), device);
}

KMeans::OptionalArray weights_of(const Array* weights) {
  return weights ? std::optional(weights->column("sample_weight")) : std::nullopt;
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
          [](const Device& device, const Array& rows, const Array* weights, i64 first_row) {
            return RemoteBlock::create(device, {rows.matrix("X"), weights_of(weights)}, first_row);
          },
          "device"_a, "rows"_a, "weights"_a.none(), "first_row"_a, nb::keep_alive<0, 2>(),
          nb::keep_alive<0, 3>())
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
  bind_remote(module);
  module.def("kmeans_budget", kmeans::memory_budget, "device"_a);
  module.def(
      "check_kmeans_size",
      [](i64 rows, i64 columns, i64 clusters) {
        kmeans::require_size(rows, columns);
        kmeans::require_enough_rows(rows, clusters);
        kmeans::require_within("n_clusters", clusters, 1, kmeans::kMostClusters);
      },
      "rows"_a, "columns"_a, "clusters"_a);

  nb::class_<KMeansFit>(module, "KMeansFit")
      .def_ro("inertia", &KMeansFit::inertia)
      .def_ro("iterations", &KMeansFit::iterations)
      .def_ro("distinct_labels", &KMeansFit::distinct_labels)
      .def_ro("shift_threshold", &KMeansFit::shift_threshold);

  const KMeansOptions defaults;
  nb::class_<Estimator>(module, "KMeans")
      .def("__init__", construct, "device"_a, nb::kw_only(), "clusters"_a = defaults.clusters,
           "random_seeding"_a = false, "local_trials"_a = defaults.local_trials,
           "starts"_a = defaults.starts, "max_iterations"_a = defaults.max_iterations,
           "tolerance"_a = defaults.tolerance, "seed"_a = defaults.seed,
           "initial_centres"_a = nb::none(), "random"_a = nb::none(), "log"_a = nb::none(),
           "mean"_a = nb::none())
      .def(
          "fit",
          [](Estimator& model, const Array& rows, const Array* weights, const Array& labels) {
            return model.fit(rows.matrix("X"), weights_of(weights), labels.column("labels"));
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
            return model.seed(rows.matrix("X"), weights_of(weights));
          },
          "rows"_a, "weights"_a.none(), ReleaseGil())
      .def(
          "set_centres",
          [](Estimator& model, const Array& centres) {
            if (centres.queue) throw std::invalid_argument("the centres must be on the host");
            model.set_centres(centres.matrix("cluster_centers_").matrix);
          },
          "centres"_a)
      .def(
          "predict",
          [](const Estimator& model, const Array& rows, const Array& labels) {
            model.predict(rows.matrix("X"), labels.column("labels"));
          },
          "rows"_a, "labels"_a, ReleaseGil())
      .def(
          "transform",
          [](const Estimator& model, const Array& rows, const Array& distances) {
            model.transform(rows.matrix("X"), distances.matrix("distances"));
          },
          "rows"_a, "distances"_a, ReleaseGil())
      .def(
          "score",
          [](const Estimator& model, const Array& rows, const Array* weights) {
            return model.score(rows.matrix("X"), weights_of(weights));
          },
          "rows"_a, "weights"_a.none(), ReleaseGil());
}

const Bindings kKmeansBindings(bind);

}  // namespace
}  // namespace smalt::python
