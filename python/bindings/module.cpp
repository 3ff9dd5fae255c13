#include <cerrno>
#include <filesystem>
#include <vector>

#include "bindings.hpp"
#include "smalt/error.hpp"
#include "smalt/model.hpp"

namespace smalt::python {
namespace {

std::vector<void (*)(nb::module_&)>& registered() {
  static std::vector<void (*)(nb::module_&)> functions;
  return functions;
}

// A message may quote a path or a user's file, which need not be UTF-8.
nb::str to_text(const std::string& message) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(message.c_str(), std::ssize(message), "backslashreplace"));
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  const auto raise = [](PyObject* type, const std::exception& error) {
    PyErr_SetObject(type, to_text(error.what()).ptr());
  };
  try {
    std::rethrow_exception(exception);
  } catch (const TypeError& error) {
    raise(PyExc_TypeError, error);
  } catch (const FloatingPointError& error) {
    raise(PyExc_FloatingPointError, error);
  } catch (const std::invalid_argument& error) {
    raise(PyExc_ValueError, error);
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
  } catch (const std::runtime_error& error) {
    raise(PyExc_RuntimeError, error);
  }
}

void warn_in_python(const std::string& message) {
  const WithGil gil;
  if (PyErr_WarnFormat(PyExc_RuntimeWarning, 2, "%U", to_text(message).ptr()) != 0) {
    throw nb::python_error();
  }
}

}  // namespace

Bindings::Bindings(void (*bind)(nb::module_&)) { registered().push_back(bind); }

}  // namespace smalt::python

NB_MODULE(_core, module) {
  namespace python = smalt::python;
  // Queues may hold arrays until the process ends.
  nanobind::set_leak_warnings(false);
  python::prepare_for_exit();
  nanobind::register_exception_translator(python::translate);
  smalt::set_warning_handler(python::warn_in_python);
  python::bind_devices(module);
  python::bind_arrays(module);
  for (const auto bind : python::registered()) bind(module);
}
