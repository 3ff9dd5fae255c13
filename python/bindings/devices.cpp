#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "smalt/backend/backend.hpp"
#include "smalt/backend/compile_cache.hpp"
#include "smalt/backend/environment.hpp"
#include "smalt/error.hpp"
#include "smalt/queue.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;

template <auto Field>
auto read_info(const Device& device) {
  return device.info().*Field;
}

std::string_view kind_of(const Device& device) {
  switch (device.info().kind) {
    case DeviceKind::cpu: return "cpu";
    case DeviceKind::gpu: return "gpu";
    default: return "emulator";
  }
}

std::optional<Device> device_of_sycl_queue(std::uintptr_t queue) {
  for (const Device& device : devices()) {
    if (device.name().starts_with("sycl") && device.backend().owns_stream(queue)) return device;
  }
  return std::nullopt;
}

}  // namespace

void bind_devices(nb::module_& module) {
  nb::class_<Device>(module, "Device", "A processor that Smalt can run on.")
      .def_prop_ro("name", &Device::name)
      .def_prop_ro("kind", kind_of, "'cpu', 'gpu' or 'emulator'.")
      .def_prop_ro("description", read_info<&DeviceInfo::description>)
      .def_prop_ro("architecture", read_info<&DeviceInfo::architecture>)
      .def_prop_ro("memory_bytes", read_info<&DeviceInfo::memory_bytes>)
      .def_prop_ro("compute_units", read_info<&DeviceInfo::compute_units>)
      .def_prop_ro("scratchpad_bytes", read_info<&DeviceInfo::scratchpad_bytes>)
      .def_prop_ro("has_float64", read_info<&DeviceInfo::has_float64>)
      .def(
          "synchronize", [](const Device& device) { device.queue().synchronize(); }, ReleaseGil(),
          "Waits for the work on the device's default queue.")
      .def("__eq__", &Device::operator==, nb::is_operator(),
           nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](const Device& device) { return nb::hash(nb::cast(device.name())); })
      .def("__str__", &Device::name)
      .def("__repr__", [](const Device& device) {
        return concat("<smalt.Device ", device.name(), ": ", device.info().description, ">");
      });

  module.def("devices", devices, ReleaseGil());
  module.def(
      "find_device", [](std::string_view name, bool float64) { return Device(name, {float64}); },
      "name"_a, "float64"_a = false, ReleaseGil());
  module.def("device_of_sycl_queue", device_of_sycl_queue, "queue"_a, ReleaseGil());
  module.def("module_directory", backend::module_directory);
  module.def("kernel_headers_digest", backend::embedded_headers_digest);
  module.def("device_details", read_info<&DeviceInfo::details>, "device"_a);
  module.def("missing_backends", [] {
    std::vector<std::pair<std::string, std::string>> missing;
    for (const auto& [name, reason] : missing_backends()) missing.emplace_back(name, reason);
    return missing;
  });
  module.def("add_package_directory", backend::add_package_directory, "directory"_a,
             nb::sig("def add_package_directory(directory: str) -> None"));

  nb::class_<MemoryStats>(module, "MemoryStats")
      .def_ro("in_use", &MemoryStats::in_use)
      .def_ro("peak_in_use", &MemoryStats::peak_in_use)
      .def_ro("cached", &MemoryStats::cached);
  module.def("memory_stats", &Device::memory, "device"_a);
  module.def("available_memory", &Device::available_memory, "device"_a, ReleaseGil());
  module.def("reset_peak_memory", &Device::reset_peak_memory, "device"_a);
  module.def("empty_cache", empty_cache, ReleaseGil());
  module.def("release_cached_memory", &Device::release_cached_memory, "device"_a, ReleaseGil());

  nb::class_<backend::CompileStats>(module, "CompileStats")
      .def_ro("compilations", &backend::CompileStats::compilations)
      .def_ro("cache_hits", &backend::CompileStats::cache_hits)
      .def_ro("seconds", &backend::CompileStats::seconds);
  module.def("compile_stats", backend::compile_stats);

  nb::class_<Event>(module, "Event").def("seconds_since", &Event::seconds_since, ReleaseGil());
  module.def(
      "record_event", [](const Device& device) { return device.queue().record_timed(); },
      "device"_a);
}

}  // namespace smalt::python
