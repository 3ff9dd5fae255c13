#include "smalt/codebook.hpp"

#include <nanobind/stl/optional.h>

#include <array>

#include "array.hpp"
#include "bindings.hpp"
#include "callbacks.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;

void search_codebook(const Codebook& codebook, const Array& rows, const Array& distances,
                     const Array& indices, const Codebook::OptionalDevice& device) {
  codebook.search(rows.matrix("X"), distances.matrix("distances"), indices.matrix("indices"),
                  device);
  hold_until_done(std::array{&rows, &distances, &indices});
}

nb::ndarray<nb::numpy, nb::ro> view_of_centres(const Codebook& codebook) {
  const Matrix centres = codebook.centres();
  const std::array shape{static_cast<std::size_t>(centres.rows),
                         static_cast<std::size_t>(centres.columns)};
  const auto dtype = centres.dtype == DType::float64 ? nb::dtype<double>() : nb::dtype<float>();
  return {centres.data, shape.size(), shape.data(), nb::find(codebook), nullptr, dtype};
}

void bind_codebook(nb::module_& module) {
  using OptionalDevice = Codebook::OptionalDevice;
  nb::class_<Codebook>(module, "Codebook")
      .def(
          "__init__",
          [](Codebook* self, const Array& centres, Metric metric) {
            new (self) Codebook(centres.matrix("centroids"), metric);
          },
          "centres"_a, "metric"_a, ReleaseGil())
      .def("search", search_codebook, "rows"_a, "distances"_a, "indices"_a, "device"_a.none(),
           ReleaseGil())
      .def(
          "predict",
          [](const Codebook& codebook, const Array& rows, const Array& labels,
             const OptionalDevice& device) {
            codebook.predict(rows.matrix("X"), labels.column("labels"), device);
          },
          "rows"_a, "labels"_a, "device"_a.none(), ReleaseGil())
      .def(
          "transform",
          [](const Codebook& codebook, const Array& rows, const Array& distances,
             const OptionalDevice& device) {
            codebook.transform(rows.matrix("X"), distances.matrix("distances"), device);
          },
          "rows"_a, "distances"_a, "device"_a.none(), ReleaseGil())
      .def(
          "score",
          [](const Codebook& codebook, const Array& rows, const Array* weights,
             const OptionalDevice& device) {
            return codebook.score(rows.matrix("X"), optional_column(weights, "sample_weight"),
                                  device);
          },
          "rows"_a, "weights"_a.none(), "device"_a.none(), ReleaseGil())
      .def("centres", view_of_centres,
           nb::sig("def centres(self) -> numpy.typing.NDArray[numpy.floating]"))
      .def_prop_ro("count", [](const Codebook& codebook) { return codebook.centres().rows; })
      .def_prop_ro(
          "is_float64",
          [](const Codebook& codebook) { return codebook.centres().dtype == DType::float64; })
      .def_prop_ro("metric", &Codebook::metric)
      .def(
          "has_centres",
          [](const Codebook& codebook, const Array& centres) {
            return !centres.queue && centres.shape.size() == 2 &&
                   codebook.has_centres(centres.matrix("centres").matrix);
          },
          "centres"_a, ReleaseGil());
}

const Bindings kCodebookBindings(bind_codebook);

}  // namespace
}  // namespace smalt::python
