#include "smalt/backend/traps.hpp"

#include <csetjmp>
#include <csignal>
#include <utility>
#include <vector>

namespace smalt::backend {
namespace {

struct Landing {
  sigjmp_buf place;
  Catching catching;
  Trap trap;
  Landing* outer;
};

// Initial-exec, since the first use of any other kind may allocate, which a handler must not.
[[gnu::tls_model("initial-exec")]] thread_local Landing* landing = nullptr;

template <int kSignal>
struct Handler {
  static inline struct sigaction previous{};

  static void handle(int signal, siginfo_t* info, void* context) {
    const bool from_processor = info->si_code > 0;
    if (from_processor && landing != nullptr &&
        (signal == SIGFPE || landing->catching == Catching::everything)) {
      landing->trap = {signal == SIGFPE ? Trap::Kind::division : Trap::Kind::address,
                       info->si_addr};
      siglongjmp(landing->place, 1);
    }
    if ((previous.sa_flags & SA_SIGINFO) != 0) return previous.sa_sigaction(signal, info, context);
    if (previous.sa_handler != SIG_DFL && previous.sa_handler != SIG_IGN) {
      return previous.sa_handler(signal);
    }
    sigaction(signal, &previous, nullptr);  // The instruction traps again when we return.
    if (!from_processor) raise(signal);
  }

  static void install() {
    [[maybe_unused]] static const int installed = [] {
      struct sigaction action{};
      action.sa_sigaction = handle;
      action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;  // The jump restores no mask.
      return sigaction(kSignal, &action, &previous);
    }();
  }
};

// A handler cannot run on the stack that has just overflowed.
class SignalStack {
 public:
  SignalStack() {
    constexpr std::size_t kBytes = 256 << 10;
    if (stack_t present{}; sigaltstack(nullptr, &present) != 0 || present.ss_flags != SS_DISABLE) {
      return;
    }
    memory_.resize(kBytes);
    const stack_t stack{.ss_sp = memory_.data(), .ss_size = kBytes};
    sigaltstack(&stack, nullptr);
  }
  SignalStack(const SignalStack&) = delete;
  SignalStack& operator=(const SignalStack&) = delete;
  ~SignalStack() {
    const stack_t none{.ss_flags = SS_DISABLE};
    if (!memory_.empty()) sigaltstack(&none, nullptr);
  }

 private:
  std::vector<char> memory_;
};

}  // namespace

Trap run_trapped(Catching catching, void (*body)(const void*), const void* context) {
  Handler<SIGFPE>::install();
  if (catching == Catching::everything) {
    thread_local const SignalStack stack;
    Handler<SIGSEGV>::install();
  }
  struct Scope : Landing {
    ~Scope() { landing = outer; }
  } scope{{.catching = catching, .outer = landing}};
  landing = &scope;
  if (sigsetjmp(scope.place, 0) == 0) body(context);
  return landing->trap;
}

}  // namespace smalt::backend
