#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "array.hpp"
#include "bindings.hpp"
#include "exchange.hpp"
#include "smalt/error.hpp"
#include "smalt/model.hpp"
#include "smalt/module.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;
using Floats = nb::ndarray<nb::numpy, float, nb::ndim<1>>;

// One guard, since nanobind does not make several in order, and the first needs the GIL.
struct ReadingGuard {
  NeedsHost asked;
  WithoutGil released;
};
using Reads = nb::call_guard<ReadingGuard>;

// Runs `compute` without the GIL, and hands its vector to NumPy without a copy.
template <class Compute>
Floats as_numpy(const Compute& compute) {
  const NeedsHost guard;
  auto values = std::make_unique<std::vector<float>>();
  {
    const WithoutGil released;
    *values = compute();
  }
  const nb::capsule owner(
      values.get(), [](void* held) noexcept { delete static_cast<std::vector<float>*>(held); });
  std::vector<float>& held = *values.release();
  return {held.data(), {held.size()}, owner};
}

std::optional<DType> parse_precision(std::string_view name) {
  return name == "auto" ? std::nullopt : std::optional(parse_dtype(name));
}

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// A vector stands for one column.
std::optional<ArrayRef> weights_of(const Array* weights) {
  if (weights == nullptr) return std::nullopt;
  return weights->shape.size() == 1 ? weights->column("weights") : weights->matrix("weights");
}

ArrayRef result_in(const Array& array, std::string_view what) {
  if (!array.writable) throw std::invalid_argument(concat(what, " cannot be written in place"));
  return array.matrix(what);
}

void hold(const Array& x, const Array& y, const Array* third = nullptr) {
  hold_until_done(
      std::span<const Array* const>(std::array{&x, &y, third}).first(third != nullptr ? 3 : 2));
}

template <auto Method>
void evaluate(const Model& model, const Array& x, const Array& out) {
  (model.*Method)(x.matrix("x"), result_in(out, "out"));
  hold(x, out);
}

void bind_model(nb::module_& module) {
  module.def("standard_json", standard_json, "text"_a, "what"_a);

  nb::class_<PendingLoss>(module, "PendingLoss", "The loss of a step; float() waits for it.")
      .def("__float__", &PendingLoss::value, Reads())
      .def("__format__",
           [](nb::handle self, const nb::str& format) {
             return nb::cast<nb::str>(nb::float_(self).attr("__format__")(format));
           })
      .def("__repr__", [](nb::handle self) { return nb::repr(nb::float_(self)); });

  nb::class_<Model>(module, "Model")
      .def(
          "__init__",
          [](Model* self, int inputs, int outputs, const nb::bytes& config, const Device& device,
             std::string_view precision, u64 seed, bool deterministic) {
            const std::string_view text = view_of(config);
            const WithoutGil released;
            new (self) Model(inputs, outputs, text,
                             {device.name(), parse_precision(precision), seed, deterministic});
          },
          "inputs"_a, "outputs"_a, "config"_a, "device"_a, "precision"_a, "seed"_a,
          "deterministic"_a)
      .def_prop_ro("n_input_dims", &Model::n_input_dims)
      .def_prop_ro("n_output_dims", &Model::n_output_dims)
      .def_prop_ro("n_params", &Model::n_params)
      .def_prop_ro("device", &Model::device)
      .def_prop_ro("precision", [](const Model& model) { return name_of(model.precision()); })
      .def_prop_ro("config", &Model::config)
      .def("max_level", &Model::max_level, ReleaseGil())
      .def("set_max_level", &Model::set_max_level, "levels"_a.none(), ReleaseGil())
      .def("steps", &Model::steps, Reads())
      .def("skipped_steps", &Model::skipped_steps, Reads())
      .def("learning_rate", &Model::learning_rate)
      .def("set_learning_rate", &Model::set_learning_rate, "rate"_a, ReleaseGil())
      .def(
          "train_step",
          [](Model& model, const Array& x, const Array& y, const Array* weights) {
            PendingLoss loss = model.train_step(x.matrix("x"), y.matrix("y"), weights_of(weights));
            hold(x, y, weights);
            return loss;
          },
          "x"_a, "y"_a, "weights"_a.none() = nb::none(), ReleaseGil())
      .def("inference", evaluate<&Model::inference>, ReleaseGil())
      .def("forward", evaluate<&Model::forward>, ReleaseGil())
      .def(
          "backward",
          [](Model& model, const Array& x, const Array& dy, const Array* dx) {
            model.backward(x.matrix("x"), dy.matrix("dy"),
                           dx != nullptr ? std::optional(result_in(*dx, "dx")) : std::nullopt);
            hold(x, dy, dx);
          },
          "x"_a, "dy"_a, "dx"_a.none(), ReleaseGil())
      .def("step",
           [](Model& model) {
             const std::optional<Queue> captured = captured_by_pytorch(model.device());
             const WithoutGil released;
             model.step(captured);
           })
      .def(
          "gradients",
          [](const Model& model, const Array& x, const Array& y, const Array* weights) {
            return as_numpy(
                [&] { return model.gradients(x.matrix("x"), y.matrix("y"), weights_of(weights)); });
          },
          "x"_a, "y"_a, "weights"_a.none())
      .def("params", [](const Model& model) { return as_numpy([&] { return model.params(); }); })
      .def("inference_params",
           [](const Model& model) { return as_numpy([&] { return model.inference_params(); }); })
      .def("set_params",
           [](Model& model, const nb::ndarray<const float, nb::ndim<1>, nb::c_contig>& values) {
             const NeedsHost guard;
             const WithoutGil released;
             model.set_params({values.data(), values.size()});
           })
      .def("save",
           [](const Model& model, const nb::bytes& path, bool weights_only) {
             const std::string_view name = view_of(path);
             const NeedsHost guard;
             const WithoutGil released;
             model.save(name, weights_only ? SavedState::weights_only : SavedState::all);
           })
      .def_static("load",
                  [](const nb::bytes& path, const Device& device, std::string_view precision) {
                    const std::string_view name = view_of(path);
                    const WithoutGil released;
                    return Model::load(name, device.name(), parse_precision(precision));
                  })
      .def("to_bytes",
           [](const Model& model) {
             const NeedsHost guard;
             const i64 size = [&] {
               const WithoutGil released;
               return model.file_size();
             }();
             auto bytes = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, size));
             if (!bytes.is_valid()) throw nb::python_error();
             const std::span unfilled(PyBytes_AsString(bytes.ptr()), size);
             {
               const WithoutGil released;
               model.to_bytes(unfilled);
             }
             return bytes;
           })
      .def_static("from_bytes",
                  [](const nb::bytes& bytes, const Device& device) {
                    const std::string_view file = view_of(bytes);
                    const WithoutGil released;
                    return Model::from_bytes(file, device.name());
                  })
      .def("import_tcnn",
           [](Model& model, const nb::bytes& bytes, const std::vector<nb::bytes>& binaries) {
             const std::string_view serialized = view_of(bytes);
             std::vector<std::string_view> attachments(binaries.size());
             std::ranges::transform(binaries, attachments.begin(), view_of);
             const WithoutGil released;
             model.import_tcnn(serialized, attachments);
           });
}

using Objects = nb::typed<nb::sequence, nb::object>;

// Scratch memory from the arrays' library: `allocate` returns (owner, address). That call takes as
// long as a launch, so small blocks are kept and used again, by later passes or members.
class ForeignScratch {
 public:
  explicit ForeignScratch(nb::handle allocate) : allocate_(allocate) {}

  std::shared_ptr<void> operator()(i64 bytes) {
    constexpr i64 kLargestKept = 4 << 20;
    for (const auto& [size, block] : kept_) {
      if (size == bytes && block.use_count() == 1) return block;
    }
    const WithGil gil;
    const nb::object owner = allocate_(bytes);
    std::shared_ptr<void> block(share(owner),
                                reinterpret_cast<void*>(nb::cast<std::uintptr_t>(owner[1])));
    if (bytes <= kLargestKept) kept_.emplace_back(bytes, block);
    return block;
  }

 private:
  nb::handle allocate_;
  std::vector<std::pair<i64, std::shared_ptr<void>>> kept_;
};

// A ModuleCall with what it points to. The arrays' library orders their memory by stream.
// Parameters with more than one dimension are an ensemble's.
class BoundCall {
 public:
  BoundCall(const Module& module, nb::handle x, nb::handle parameters, nb::handle borrow,
            nb::handle allocate, std::optional<int> max_level, bool deterministic = false)
      : arrays_(borrow), call_(call_on(module.device(), *arrays_.take(x, "the input"))) {
    const Array& all = *arrays_.take(parameters, "params", true);
    call_.parameters = floats_of(all);
    if (all.shape.size() == 2) call_.members = all.shape[0];
    call_.deterministic = deterministic;
    call_.max_level = max_level;
    if (allocate.is_none()) return;
    allocator_ = ForeignScratch(allocate);
    call_.allocator = &allocator_;
  }

  void add(const Objects& directions, const Objects& tape) {
    for (std::size_t i = 0, count = nb::len(directions); i < count; ++i) {
      const nb::object parts = directions[i];
      directions_.push_back({matrix(parts[0], "a direction"), floats(parts[1], "a direction")});
    }
    for (std::size_t i = 0, count = nb::len(tape); i < count; ++i) {
      const Array* segment = arrays_.take(tape[i], "the tape");
      if (segment == nullptr || segment->dtype != DType::uint8 || !segment->is_row_major()) {
        throw TypeError("a tape's segments must be contiguous uint8 arrays");
      }
      tape_.emplace_back(static_cast<u8*>(segment->data), segment->size());
    }
    call_.directions = directions_;
    call_.tape = tape_;
  }

  // None gives an absent one.
  Matrix matrix(nb::handle object, const char* what) {
    const Array* array = arrays_.take(object, what);
    return array != nullptr ? array->matrix(what).matrix : Matrix{};
  }
  View<float> floats(nb::handle object, const char* what) {
    const Array* array = arrays_.take(object, what, true);
    return array != nullptr ? floats_of(*array) : View<float>{};
  }

  // The value and its derivatives, in order. Those past the end are absent.
  AxisDerivatives derivatives(const Objects& all, const char* what) {
    const auto at = [&](std::size_t order) {
      return order < nb::len(all) ? matrix(all[order], what) : Matrix{};
    };
    return {at(0), at(1), at(2)};
  }

  const ModuleCall& call() const { return call_; }

 private:
  static ModuleCall call_on(const Device& device, const Array& x) {
    return {x.queue ? *x.queue : device.queue(), x.matrix("the input").matrix};
  }

  static View<float> floats_of(const Array& array) {
    if (array.dtype != DType::float32 || !array.is_row_major()) {
      throw TypeError("parameters and gradients must be contiguous float32 arrays");
    }
    return {static_cast<float*>(array.data), array.size()};
  }

  CallArrays arrays_;
  ModuleCall call_;
  std::vector<ModuleCall::Direction> directions_;
  std::vector<View<u8>> tape_;
  ScratchAllocator allocator_;
};

void bind_module(nb::module_& module) {
  module.attr("GRID_INDEXING_WARNING") = kGridIndexingWarning;
  nb::class_<Module>(module, "Module")
      .def(
          "__init__",
          [](Module* self, const Device& device, int inputs, std::optional<int> outputs,
             const std::optional<std::string>& encoding, const std::optional<std::string>& network,
             std::string_view precision) {
            new (self) Module(device, inputs, outputs, encoding, network,
                              parse_precision(precision).value_or(device.info().fastest_precision));
          },
          "device"_a, "inputs"_a, "outputs"_a.none(), "encoding"_a.none(), "network"_a.none(),
          "precision"_a)
      .def_prop_ro("n_input_dims", &Module::n_input_dims)
      .def_prop_ro("n_output_dims", &Module::n_output_dims)
      .def_prop_ro("n_params", &Module::n_params)
      .def_prop_ro("n_levels", &Module::n_levels)
      .def_prop_ro("hyperparams", &Module::hyperparams)
      .def_prop_ro("grid_indexing_is_ambiguous", &Module::grid_indexing_is_ambiguous)
      .def("tape_bytes", &Module::tape_bytes, "rows"_a, "segment"_a)
      .def("encoding_layout", &Module::encoding_layout)
      .def("parameter_blocks",
           [](const Module& self) {
             std::vector<std::tuple<std::string, i64, i64, i64>> blocks;
             for (const auto& [name, offset, rows, columns] : self.parameter_blocks()) {
               blocks.emplace_back(name, offset, rows, columns);
             }
             return blocks;
           })
      .def("initial_params",
           [](const Module& self, u64 seed) {
             return as_numpy([&] { return self.initial_params(seed); });
           })
      .def(
          "forward",
          [](const Module& self, nb::handle x, nb::handle parameters, nb::handle output,
             const Objects& directions, nb::handle allocate, std::optional<int> max_level,
             const Objects& tape, nb::handle borrow) {
            BoundCall bound(self, x, parameters, borrow, allocate, max_level);
            bound.add(directions, tape);
            const Matrix y = bound.matrix(output, "the output");
            const WithoutGil released;
            self.forward(bound.call(), y);
          },
          "x"_a, "parameters"_a, "output"_a, "directions"_a = nb::tuple(),
          "allocate"_a = nb::none(), "max_level"_a = nb::none(), "tape"_a = nb::tuple(),
          "borrow"_a = nb::none())
      .def(
          "backward",
          [](const Module& self, nb::handle x, nb::handle parameters, nb::handle upstream,
             nb::handle input_gradient, nb::handle parameter_gradient, const Objects& directions,
             nb::handle allocate, bool deterministic, std::optional<int> max_level,
             const Objects& tape, nb::handle value_gradient, nb::handle borrow) {
            BoundCall bound(self, x, parameters, borrow, allocate, max_level, deterministic);
            bound.add(directions, tape);
            const Matrix dy = bound.matrix(upstream, "the output's gradient");
            const Matrix of_values = bound.matrix(value_gradient, "the output's gradient");
            const View<float> dx = bound.floats(input_gradient, "a gradient");
            const View<float> dparameters = bound.floats(parameter_gradient, "a gradient");
            const WithoutGil released;
            self.backward(bound.call(), dy, dx, dparameters, of_values);
          },
          "x"_a, "parameters"_a, "upstream"_a, "input_gradient"_a.none(),
          "parameter_gradient"_a.none(), "directions"_a = nb::tuple(), "allocate"_a = nb::none(),
          "deterministic"_a = false, "max_level"_a = nb::none(), "tape"_a = nb::tuple(),
          "value_gradient"_a = nb::none(), "borrow"_a = nb::none())
      .def(
          "derivatives",
          [](const Module& self, nb::handle x, nb::handle parameters, const Objects& results,
             nb::handle allocate, std::optional<int> max_level, nb::handle borrow) {
            BoundCall bound(self, x, parameters, borrow, allocate, max_level);
            const AxisDerivatives all = bound.derivatives(results, "the output");
            const WithoutGil released;
            self.derivatives(bound.call(), all);
          },
          "x"_a, "parameters"_a, "results"_a, "allocate"_a = nb::none(), "max_level"_a = nb::none(),
          "borrow"_a = nb::none())
      .def(
          "derivatives_backward",
          [](const Module& self, nb::handle x, nb::handle parameters, const Objects& upstream,
             nb::handle input_gradient, nb::handle parameter_gradient, nb::handle allocate,
             bool deterministic, std::optional<int> max_level, nb::handle borrow) {
            BoundCall bound(self, x, parameters, borrow, allocate, max_level, deterministic);
            const AxisDerivatives all = bound.derivatives(upstream, "a gradient");
            const View<float> dx = bound.floats(input_gradient, "a gradient");
            const View<float> dparameters = bound.floats(parameter_gradient, "a gradient");
            const WithoutGil released;
            self.derivatives_backward(bound.call(), all, dx, dparameters);
          },
          "x"_a, "parameters"_a, "upstream"_a, "input_gradient"_a.none(),
          "parameter_gradient"_a.none(), "allocate"_a = nb::none(), "deterministic"_a = false,
          "max_level"_a = nb::none(), "borrow"_a = nb::none());
}

const Bindings kModel(bind_model);
const Bindings kModule(bind_module);

}  // namespace
}  // namespace smalt::python
