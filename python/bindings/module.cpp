#include <cerrno>
#include <filesystem>
#include <vector>

#include "bindings.hpp"
#include "smalt/error.hpp"

namespace smalt::python {
namespace {

std::vector<void (*)(nb::module_&)>& registered() {
  static std::vector<void (*)(nb::module_&)> functions;
  return functions;
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
  }
}

void warn_in_python(const std::string& message) {
  const nb::gil_scoped_acquire gil;
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 2) != 0) throw nb::python_error();
}

}  // namespace

Bindings::Bindings(void (*bind)(nb::module_&)) { registered().push_back(bind); }

}  // namespace smalt::python

NB_MODULE(_core, module) {
  namespace python = smalt::python;
  // Queues may hold arrays until the process ends.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(python::translate);
  smalt::set_warning_handler(python::warn_in_python);
  python::bind_devices(module);
  python::bind_arrays(module);
  for (const auto bind : python::registered()) bind(module);
}
