// Leaving and re-entering the interpreter. Unlike nanobind's guards, these let Ctrl-C end a long
// call, and let the process exit while a daemon thread is in one.
#pragma once

#include <Python.h>

#include "smalt/interrupt.hpp"

namespace smalt::python {

// For a call into the core. On the main thread, long work runs Python's signal handlers.
class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  InterruptScope interrupts_;
  PyThreadState* state_;
};

class WithGil {
 public:
  WithGil();
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// Call once, when the module is imported.
void prepare_for_exit();

// Drops a reference from any thread. Once the process is exiting, it is left to the system.
void release(PyObject* object);

}  // namespace smalt::python
