#include "runtime/files.hpp"

#include "bindings.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;

void bind(nb::module_& module) {
  module.def(
      "replace_file",
      [](const nb::bytes& path, const nb::bytes& contents) {
        detail::replace_file(std::string_view(path.c_str(), path.size()),
                             {contents.c_str(), contents.size()});
      },
      "path"_a, "contents"_a);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace smalt::python
