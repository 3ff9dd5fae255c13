// Recording and replaying a step.
#include "smalt/graph.hpp"

#include <nanobind/stl/string_view.h>

#include "array.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;

// Stops when told to, rather than when Python collects it.
struct StoppableRecorder {
  explicit StoppableRecorder(Recorder::Mode mode) : running(std::make_unique<Recorder>(mode)) {}

  std::unique_ptr<Recorder> running;
};

// A replay would go to the graph's own stream, and so be left out of the capture.
void replay(const Graph& graph) {
  refuse_if_pytorch_captures("it replays a graph; call that graph's step instead");
  const WithoutGil released;
  graph();
}

const Bindings kGraphBindings([](nb::module_& module) {
  nb::class_<Graph>(module, "Graph").def("replay", replay);
  nb::enum_<Recorder::Mode>(module, "RecorderMode")
      .value("run", Recorder::Mode::run)
      .value("attempt", Recorder::Mode::attempt)
      .value("defer", Recorder::Mode::defer);
  nb::class_<StoppableRecorder>(module, "Recorder")
      .def(nb::init<Recorder::Mode>(), "mode"_a)
      .def(
          "finish", [](StoppableRecorder& self) { return self.running->finish(); }, ReleaseGil())
      .def(
          "close", [](StoppableRecorder& self) { self.running.reset(); }, ReleaseGil())
      .def(
          "hold",
          [](StoppableRecorder& self, nb::object owner) {
            self.running->hold(share(std::move(owner)));
          },
          "owner"_a)
      .def_prop_ro("refusal",
                   [](const StoppableRecorder& self) { return self.running->refusal(); });
  module.def("is_recording", [] { return Recorder::current() != nullptr; });
  module.def("refuse_if_recording", &Recorder::refuse, "reason"_a);
});

}  // namespace
}  // namespace smalt::python
