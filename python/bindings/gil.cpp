#include "gil.hpp"

#include <nanobind/nanobind.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>

namespace smalt::python {
namespace {

std::atomic<bool> may_release = true;
std::atomic<int> releases = 0;  // Under way.
std::atomic<bool> finalized = false;
std::atomic<int> calls = 0;  // In the core, on all threads.
thread_local int own_calls = 0;

// While the interpreter shuts down, it ends any other thread that asks for the GIL by unwinding its
// stack, and that aborts the process at the first noexcept frame. The thread sleeps here instead.
template <class Acquire>
[[gnu::noinline]] auto acquire_or_sleep(const Acquire& acquire) {
  struct Sleeper {
    bool unwinding = true;
    ~Sleeper() {
      if (!unwinding) return;
      calls -= own_calls;
      for (;;) pause();
    }
  } sleeper;
  const auto result = acquire();
  sleeper.unwinding = false;
  return result;
}

void run_signal_handlers(void* /*context*/) {
  const WithGil gil;
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
}

void stop_if_finalized(void* /*context*/) {
  if (finalized) throw std::runtime_error("the interpreter has exited");
}

// Python runs signal handlers on this one alone. In a child, it is the thread that forked.
pthread_t main_thread;

// Static objects, ours and the drivers', must not be destroyed under a call that still uses them.
void await_daemon_threads() {
  finalized = true;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  while (calls > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  if (calls == 0) return;
  on_exit(  // The last to be registered runs first.
      [](int status, void* /*argument*/) {
        std::fflush(nullptr);
        _exit(status);
      },
      nullptr);
}

// An object's destructor may let go of the GIL, as a tensor's does. If the interpreter began to
// shut down meanwhile, it would end that thread by unwinding, which aborts the process.
void finish_releases() {
  may_release = false;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  while (releases > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

WithoutGil::WithoutGil()
    : interrupts_(pthread_equal(pthread_self(), main_thread) != 0 ? run_signal_handlers
                                                                  : stop_if_finalized) {
  ++own_calls;
  ++calls;
  state_ = PyEval_SaveThread();  // NOLINT(cppcoreguidelines-prefer-member-initializer)
}

WithoutGil::~WithoutGil() {
  --own_calls;
  --calls;
  acquire_or_sleep([this] {
    PyEval_RestoreThread(state_);
    return true;
  });
}

WithGil::WithGil() : state_(acquire_or_sleep(PyGILState_Ensure)) {}

void prepare_for_exit() {
  const nanobind::object main = nanobind::module_::import_("threading").attr("main_thread")();
  main_thread = nanobind::cast<pthread_t>(main.attr("ident"));
  pthread_atfork(nullptr, nullptr, [] {
    main_thread = pthread_self();
    calls = own_calls;
    releases = 0;
  });
  Py_AtExit(await_daemon_threads);
  nanobind::module_::import_("atexit").attr("register")(
      nanobind::cpp_function(finish_releases, nanobind::call_guard<WithoutGil>()));
}

void release(PyObject* object) {
  ++releases;
  if (may_release && Py_IsInitialized() != 0) {
    const WithGil gil;
    Py_DECREF(object);
  }
  --releases;
}

}  // namespace smalt::python
