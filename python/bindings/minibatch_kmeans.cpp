#include "smalt/minibatch_kmeans.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "callbacks.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;

template <class Value>
using HostValues = nb::ndarray<Value, nb::c_contig, nb::device::cpu>;

// A generator's key, and then its position. Python shares these with the core.
using GeneratorWords =
    nb::ndarray<u32, nb::shape<RandomState::kWords + 1>, nb::c_contig, nb::device::cpu>;

void read_generator(const GeneratorWords& words, RandomState& random) {
  std::copy_n(words.data(), RandomState::kWords, random.key.begin());
  random.position = words.data()[RandomState::kWords];
}

void write_generator(const RandomState& random, const GeneratorWords& words) {
  *std::ranges::copy(random.key, words.data()).out = random.position;
}

struct MiniBatchEstimator : MiniBatchKMeans {
  GeneratorWords generator;
  std::shared_ptr<void> given_centres_owner;

  template <auto Method>
  MiniBatchFit call(const Array& rows, const Array* weights, const Array* labels) {
    read_generator(generator, state().random);
    const MiniBatchFit result =
        (this->*Method)(rows.matrix("X"), optional_column(weights, "sample_weight"),
                        optional_column(labels, "labels"));
    write_generator(state().random, generator);
    return result;
  }
};

void construct_minibatch(MiniBatchEstimator* self, const Device& device,
                         const GeneratorWords& generator, i64 clusters, bool random_seeding,
                         i64 starts, i64 batch_rows, i64 seeding_rows, i64 max_epochs,
                         double tolerance, std::optional<i64> patience, double reassignment_ratio,
                         bool draws_by_weight, bool float64, const Array* given_centres,
                         const Callback<std::vector<i64>>& initial_centres,
                         const Callback<std::vector<double>>& rank,
                         const Callback<std::string>& log, const Callback<i64, i64>& progress,
                         const Callback<>& poll) {
  using Seeding = KMeansOptions::Seeding;
  MiniBatchOptions options{.clusters = clusters,
                           .seeding = random_seeding ? Seeding::random : Seeding::kmeans_plus_plus,
                           .starts = starts,
                           .batch_rows = batch_rows,
                           .seeding_rows = seeding_rows,
                           .max_epochs = max_epochs,
                           .tolerance = tolerance,
                           .patience = patience,
                           .reassignment_ratio = reassignment_ratio,
                           .draws_by_weight = draws_by_weight,
                           .float64 = float64,
                           .given_centres = optional_host_matrix(given_centres, "init"),
                           .log = listener(log),
                           .progress = listener(progress),
                           .poll = listener(poll)};
  if (initial_centres) {
    options.initial_centres = [function = *initial_centres, generator](
                                  const std::vector<i64>& sample, RandomState& random) {
      write_generator(random, generator);
      std::vector<double> centres = call_for<double>(function, sample);
      read_generator(generator, random);
      return centres;
    };
  }
  if (rank) {
    options.rank = [function = *rank](const std::vector<double>& weights) {
      return call_for<i64>(function, weights);
    };
  }
  new (self) MiniBatchEstimator{MiniBatchKMeans(std::move(options), device), generator,
                                given_centres ? given_centres->owner : nullptr};
}

template <class T>
void resume(MiniBatchEstimator& model, const HostValues<const T>& centres,
            const HostValues<const double>& weights, i64 rows_since_reassignment) {
  MiniBatchState& state = model.state();
  state.centres = std::vector<T>(centres.data(), centres.data() + centres.size());
  state.weights.assign(weights.data(), weights.data() + weights.size());
  state.rows_since_reassignment = rows_since_reassignment;
}

// A flat NumPy array that takes over the values' memory.
template <class T>
nb::object into_array(std::vector<T>& values) {
  auto* held = new std::vector<T>(std::move(values));
  const nb::capsule owner(held, [](void* at) noexcept { delete static_cast<std::vector<T>*>(at); });
  return nb::cast(nb::ndarray<nb::numpy, T>(held->data(), {held->size()}, owner));
}

// The centres, the weights and the rows since the last reassignment.
nb::tuple take_state(MiniBatchEstimator& model) {
  MiniBatchState& state = model.state();
  return nb::make_tuple(std::visit([](auto& all) { return into_array(all); }, state.centres),
                        into_array(state.weights), state.rows_since_reassignment);
}

void bind_minibatch(nb::module_& module) {
  nb::class_<MiniBatchFit>(module, "MiniBatchFit")
      .def_ro("inertia", &MiniBatchFit::inertia)
      .def_ro("steps", &MiniBatchFit::steps);

  nb::class_<MiniBatchEstimator>(module, "MiniBatchKMeans")
      .def("__init__", construct_minibatch, "device"_a, "generator"_a.noconvert(), nb::kw_only(),
           "clusters"_a, "random_seeding"_a, "starts"_a, "batch_rows"_a, "seeding_rows"_a,
           "max_epochs"_a, "tolerance"_a, "patience"_a.none(), "reassignment_ratio"_a,
           "draws_by_weight"_a, "float64"_a, "given_centres"_a.none(), "initial_centres"_a.none(),
           "rank"_a.none(), "log"_a = nb::none(), "progress"_a = nb::none(), "poll"_a = nb::none())
      .def("fit", &MiniBatchEstimator::call<&MiniBatchKMeans::fit>, "rows"_a, "weights"_a.none(),
           "labels"_a.none(), ReleaseGil())
      .def("partial_fit", &MiniBatchEstimator::call<&MiniBatchKMeans::partial_fit>, "rows"_a,
           "weights"_a.none(), "labels"_a.none(), ReleaseGil())
      .def("resume", resume<float>, "centres"_a.noconvert(), "weights"_a,
           "rows_since_reassignment"_a)
      .def("resume", resume<double>, "centres"_a, "weights"_a, "rows_since_reassignment"_a)
      .def("take_state", take_state, nb::sig("def take_state(self) -> tuple[typing.Any, ...]"));
}

const Bindings kMiniBatchBindings(bind_minibatch);

}  // namespace
}  // namespace smalt::python
