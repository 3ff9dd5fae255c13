#include "smalt/settings.hpp"

#include <nanobind/stl/optional.h>

#include "bindings.hpp"
#include "smalt/backend/threads.hpp"

namespace smalt::python {
namespace {

template <class T>
void bind_setting(nb::module_& module, const char* name) {
  nb::class_<Setting<T>>(module, name)
      .def("get", &Setting<T>::get)
      .def("given", &Setting<T>::given)
      .def("set", &Setting<T>::set, nb::arg("value").none());
}

nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

const Bindings kSettingsBindings([](nb::module_& module) {
  bind_setting<bool>(module, "Switch");
  bind_setting<int>(module, "Count");
  nb::class_<TextSetting>(module, "Text")
      .def("get", [](const TextSetting& text) { return to_bytes(text.get()); })
      .def("given",
           [](const TextSetting& text) {
             const auto given = text.given();
             return given ? std::optional(to_bytes(*given)) : std::nullopt;
           })
      .def(
          "set",
          [](TextSetting& text, const std::optional<nb::bytes>& value) {
            text.set(value ? std::optional(std::string(value->c_str(), value->size()))
                           : std::nullopt);
          },
          nb::arg("value").none());
  nb::class_<Settings>(module, "Settings")
      .def_ro("strict", &Settings::strict)
      .def_ro("portable", &Settings::portable)
      .def_ro("trace", &Settings::trace)
      .def_ro("verify", &Settings::verify)
      .def_ro("print_compiled", &Settings::print_compiled)
      .def_ro("cuda_mma_sync", &Settings::cuda_mma_sync)
      .def_ro("kmeans_memory", &Settings::kmeans_memory)
      .def_ro("tcnn_float16", &Settings::tcnn_float16)
      .def_ro("num_threads", &Settings::num_threads)
      .def_ro("cache_dir", &Settings::cache_dir);
  module.def("settings", settings, nb::rv_policy::reference);
  module.attr("MAX_THREADS") = backend::kMaxThreads;
});

}  // namespace
}  // namespace smalt::python
