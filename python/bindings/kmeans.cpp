#include "smalt/kmeans.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <cstring>

#include "array.hpp"
#include "bindings.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;
using Doubles = nb::ndarray<const double, nb::c_contig, nb::device::cpu>;
template <class... Arguments>
using Callback = std::optional<nb::typed<nb::callable, nb::object(Arguments...)>>;

// Runs Python's signal handlers, but seldom enough not to fight other threads for the GIL.
class SignalCheck {
 public:
  void operator()() {
    constexpr std::chrono::milliseconds kInterval{50};
    if (std::chrono::steady_clock::now() - last_ < kInterval) return;
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    last_ = std::chrono::steady_clock::now();
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

template <class... Arguments>
std::vector<double> call_for_doubles(const nb::callable& function, Arguments... arguments) {
  const nb::gil_scoped_acquire gil;
  const auto values = nb::cast<Doubles>(function(arguments...));
  return {values.data(), values.data() + values.size()};
}

void construct(KMeans* self, const Device& device, i64 clusters, bool random_seeding,
               i64 local_trials, i64 starts, i64 max_iterations, double tolerance,
               const Callback<>& initial_centres, const Callback<std::size_t>& random,
               const Callback<std::string>& log) {
  using Seeding = KMeansOptions::Seeding;
  KMeansOptions options{.clusters = clusters,
                        .seeding = random_seeding ? Seeding::random : Seeding::kmeans_plus_plus,
                        .local_trials = local_trials,
                        .starts = starts,
                        .max_iterations = max_iterations,
                        .tolerance = tolerance,
                        .poll = SignalCheck()};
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
      const nb::gil_scoped_acquire gil;
      function(line);
    };
  }
  new (self) KMeans(std::move(options), device);
}

KMeans::OptionalArray weights_of(const Array* weights) {
  return weights ? std::optional(weights->column("sample_weight")) : std::nullopt;
}

// Fills a row-major host array of the work's type.
void copy_centres(const KMeans& model, const Array& centres) {
  const Matrix fitted = model.centres();
  if (centres.queue || centres.dtype != fitted.dtype || centres.size() != fitted.extent()) {
    throw std::invalid_argument("the array for the centres does not match them");
  }
  std::memcpy(centres.data, fitted.data, fitted.extent() * size_of(fitted.dtype));
}

void bind(nb::module_& module) {
  nb::class_<KMeansFit>(module, "KMeansFit")
      .def_ro("inertia", &KMeansFit::inertia)
      .def_ro("iterations", &KMeansFit::iterations)
      .def_ro("distinct_labels", &KMeansFit::distinct_labels)
      .def_ro("shift_threshold", &KMeansFit::shift_threshold);

  const KMeansOptions defaults;
  nb::class_<KMeans>(module, "KMeans")
      .def("__init__", construct, "device"_a, nb::kw_only(), "clusters"_a = defaults.clusters,
           "random_seeding"_a = false, "local_trials"_a = defaults.local_trials,
           "starts"_a = defaults.starts, "max_iterations"_a = defaults.max_iterations,
           "tolerance"_a = defaults.tolerance, "initial_centres"_a = nb::none(),
           "random"_a = nb::none(), "log"_a = nb::none())
      .def(
          "fit",
          [](KMeans& model, const Array& rows, const Array* weights, const Array& labels) {
            return model.fit(rows.matrix("X"), weights_of(weights), labels.column("labels"));
          },
          "rows"_a, "weights"_a.none(), "labels"_a, ReleaseGil())
      .def("copy_centres", copy_centres, "to"_a)
      .def(
          "seed",
          [](KMeans& model, const Array& rows, const Array* weights) {
            return model.seed(rows.matrix("X"), weights_of(weights));
          },
          "rows"_a, "weights"_a.none(), ReleaseGil())
      .def(
          "set_centres",
          [](KMeans& model, const Array& centres) {
            if (centres.queue) throw std::invalid_argument("the centres must be on the host");
            model.set_centres(centres.matrix("cluster_centers_").matrix);
          },
          "centres"_a)
      .def(
          "predict",
          [](const KMeans& model, const Array& rows, const Array& labels) {
            model.predict(rows.matrix("X"), labels.column("labels"));
          },
          "rows"_a, "labels"_a, ReleaseGil())
      .def(
          "transform",
          [](const KMeans& model, const Array& rows, const Array& distances) {
            model.transform(rows.matrix("X"), distances.matrix("distances"));
          },
          "rows"_a, "distances"_a, ReleaseGil())
      .def(
          "score",
          [](const KMeans& model, const Array& rows, const Array* weights) {
            return model.score(rows.matrix("X"), weights_of(weights));
          },
          "rows"_a, "weights"_a.none(), ReleaseGil());
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace smalt::python
