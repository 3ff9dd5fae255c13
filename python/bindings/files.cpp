#include "smalt/frontend/files.hpp"

#include "bindings.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;
using detail::FileReplacement;

const Bindings kFilesBindings([](nb::module_& module) {
  nb::class_<FileReplacement>(module, "FileReplacement")
      .def(
          "__init__",
          [](FileReplacement* self, const nb::bytes& path) {
            new (self) FileReplacement(std::string_view(path.c_str(), path.size()));
          },
          "path"_a)
      .def_prop_ro("descriptor", &FileReplacement::descriptor)
      .def("commit", &FileReplacement::commit, ReleaseGil())
      .def("discard", &FileReplacement::discard);
});

}  // namespace
}  // namespace smalt::python
