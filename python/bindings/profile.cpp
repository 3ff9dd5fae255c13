// The profiler, and the emulator's settings.
#include "smalt/profile.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;

// Stops when told to, rather than when Python collects it.
struct StoppableProfiler {
  std::shared_ptr<Profiler> running = std::make_shared<Profiler>();

  Profile stop() {
    const auto profiler = std::exchange(running, nullptr);
    return profiler ? profiler->profile() : Profile{};
  }
};

void bind_profiler(nb::module_& module) {
  nb::class_<TileCounts>(module, "TileCounts")
      .def_ro("loads", &TileCounts::loads)
      .def_ro("stores", &TileCounts::stores)
      .def_ro("atomics", &TileCounts::atomics)
      .def_ro("barriers", &TileCounts::barriers);
  nb::class_<KernelProfile>(module, "KernelProfile")
      .def_ro("name", &KernelProfile::name)
      .def_ro("variant", &KernelProfile::variant)
      .def_ro("device", &KernelProfile::device)
      .def_ro("launches", &KernelProfile::launches)
      .def_ro("seconds", &KernelProfile::seconds)
      .def_prop_ro("columns", [](const KernelProfile& kernel) { return kernel.counts.columns; })
      .def_prop_ro("tiles", [](const KernelProfile& kernel) { return kernel.counts.tiles; });
  nb::class_<LaunchProfile>(module, "LaunchProfile")
      .def_ro("kernel", &LaunchProfile::kernel)
      .def_ro("queue", &LaunchProfile::queue)
      .def_ro("start", &LaunchProfile::start)
      .def_ro("seconds", &LaunchProfile::seconds)
      .def_prop_ro("groups", [](const LaunchProfile& launch) { return launch.shape.groups; })
      .def_prop_ro("group_size",
                   [](const LaunchProfile& launch) { return launch.shape.group_size; })
      .def_prop_ro("scratch_bytes",
                   [](const LaunchProfile& launch) { return launch.shape.scratch_bytes; });
  nb::class_<Profile>(module, "Profile")
      .def_ro("kernels", &Profile::kernels)
      .def_ro("launches", &Profile::launches);
  nb::class_<StoppableProfiler>(module, "Profiler")
      .def(nb::init<>(), ReleaseGil())
      .def("stop", &StoppableProfiler::stop, ReleaseGil());
}

Emulator& emulator() { return *Device("emu").extension<Emulator>(); }

void bind_emulator(nb::module_& module) {
  nb::class_<EmulatorSettings>(module, "EmulatorSettings")
      .def_rw("columns", &EmulatorSettings::columns)
      .def_rw("rows", &EmulatorSettings::rows)
      .def_rw("scratchpad_bytes", &EmulatorSettings::scratchpad_bytes)
      .def_rw("seed", &EmulatorSettings::seed)
      .def_rw("checks", &EmulatorSettings::checks);
  module.def("emulator_settings", [] { return emulator().settings(); }, ReleaseGil());
  module.def(
      "configure_emulator",
      [](const EmulatorSettings& settings) { emulator().configure(settings); }, "settings"_a,
      ReleaseGil());
}

const Bindings kProfiler(bind_profiler);
const Bindings kEmulator(bind_emulator);

}  // namespace
}  // namespace smalt::python
