#include "runtime/openmp.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <sstream>
#include <string>

namespace smalt::backend {
namespace {

using Clock = std::chrono::steady_clock;

// GCC's interface, which LLVM's and Intel's runtimes offer too.
struct OpenMpRuntime {
  void (*parallel)(void (*body)(void*), void* context, unsigned threads, unsigned flags) = nullptr;
  int (*max_threads)() = nullptr;
  int (*in_parallel)() = nullptr;
  int (*thread_number)() = nullptr;

  bool find() {
    const auto found = []<class Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(dlsym(RTLD_DEFAULT, name));
      return function != nullptr;
    };
    return found(parallel, "GOMP_parallel") && found(max_threads, "omp_get_max_threads") &&
           found(in_parallel, "omp_in_parallel") && found(thread_number, "omp_get_thread_num");
  }
};

// In a forked child, libgomp waits for ever for the threads of its parent's team. The fork may have
// come before this library was loaded, so only Linux knows.
bool may_be_forked() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  constexpr int kFieldsBeforeFlags = 6;  // After the program's name, which may hold spaces.
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int i = 0; i < kFieldsBeforeFlags; ++i) fields >> line;
  unsigned flags = 0;
  return !(fields >> flags) || (flags & kForkedWithoutExec) != 0;
}

// Null while there is none. Each thread would get a team of its own, so only the main one has any.
const OpenMpRuntime* usable_openmp() {
  constexpr std::chrono::milliseconds kBetweenLooks{100};
  static const pid_t process = may_be_forked() ? 0 : getpid();
  if (gettid() != process) return nullptr;
  static OpenMpRuntime runtime;
  static bool is_found = false;
  static Clock::time_point next_look;
  if (!is_found && Clock::now() >= next_look) {  // It may be loaded at any time.
    is_found = runtime.find();
    next_look = Clock::now() + kBetweenLooks;
  }
  return is_found ? &runtime : nullptr;
}

}  // namespace

bool run_on_openmp_team(int threads, void (*body)(const void*, int), const void* context) {
  const OpenMpRuntime* const openmp = usable_openmp();
  if (openmp == nullptr || openmp->max_threads() != threads || openmp->in_parallel() != 0) {
    return false;
  }
  // A team waits for its last thread, even for one that another process has kept from its core. Our
  // own pool does not, so after such a delay it takes over, long enough to make the loss small.
  constexpr std::chrono::milliseconds kLongDelay{1};
  constexpr int kPauseOverDelay = 30;
  static Clock::time_point end_of_pause;
  const Clock::time_point start = Clock::now();
  if (start < end_of_pause) return false;
  Clock::duration working{};
  auto each = [&] {
    const int thread = openmp->thread_number();
    const Clock::time_point began = Clock::now();
    body(context, thread);
    if (thread == 0) working = Clock::now() - began;
  };
  openmp->parallel([](void* self) { (*static_cast<decltype(each)*>(self))(); }, &each, 0, 0);
  const Clock::time_point end = Clock::now();
  if (const Clock::duration delay = end - start - working; delay > kLongDelay) {
    end_of_pause = end + kPauseOverDelay * std::min<Clock::duration>(delay, 30 * kLongDelay);
  }
  return true;
}

}  // namespace smalt::backend
