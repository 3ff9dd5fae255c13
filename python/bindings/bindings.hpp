// Shared by the files of the smalt._core module, which is private to the Python package.
#pragma once

#include <nanobind/nanobind.h>

#include "gil.hpp"

namespace smalt::python {

namespace nb = nanobind;
using ReleaseGil = nb::call_guard<WithoutGil>;

// A static object of this type adds a file's bindings to the module, after those of devices and
// arrays.
struct Bindings {
  explicit Bindings(void (*bind)(nb::module_& module));
};

void bind_devices(nb::module_& module);
void bind_arrays(nb::module_& module);

}  // namespace smalt::python
