// The compile cache and the compiler, for what Python builds itself.
#include "smalt/backend/compile_cache.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "smalt/backend/host_compiler.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;

const Bindings kCompileCacheBindings([](nb::module_& module) {
  module.def(
      "compile_cached",
      [](const std::string& key, const nb::typed<nb::callable, nb::bytes()>& compile) {
        const std::string image = backend::compile_cached(key, [&] {
          const auto bytes = nb::cast<nb::bytes>(compile());
          return std::string(bytes.c_str(), bytes.size());
        });
        return nb::bytes(image.data(), image.size());
      },
      "key"_a, "compile"_a);
  module.def(
      "image_path",
      [](const nb::bytes& image) { return backend::image_path({image.c_str(), image.size()}); },
      "image"_a);
  module.def(
      "find_compiler", [](const std::string& need) { return backend::find_compiler({}, need); },
      "need"_a);
});

}  // namespace
}  // namespace smalt::python
