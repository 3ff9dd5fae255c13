// The CUDA driver, loaded at run time.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>
#include <mutex>
#include <optional>

#include "backends/cuda/runtime/backlog.hpp"
#include "smalt/device.hpp"

namespace smalt::cuda {

// cuda.h maps some of these names to versioned ones, such as cuMemAlloc_v2.
#define SMALT_CUDA_FUNCTIONS(X)        \
  X(cuInit)                            \
  X(cuDriverGetVersion)                \
  X(cuGetErrorString)                  \
  X(cuDeviceGetCount)                  \
  X(cuDeviceGet)                       \
  X(cuDeviceGetName)                   \
  X(cuDeviceGetAttribute)              \
  X(cuDeviceTotalMem)                  \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuCtxGetCurrent)                   \
  X(cuCtxSetCurrent)                   \
  X(cuCtxSynchronize)                  \
  X(cuMemGetInfo)                      \
  X(cuMemAlloc)                        \
  X(cuMemFree)                         \
  X(cuMemHostAlloc)                    \
  X(cuMemFreeHost)                     \
  X(cuPointerGetAttributes)            \
  X(cuMemcpyHtoDAsync)                 \
  X(cuMemcpyDtoHAsync)                 \
  X(cuMemcpyAsync)                     \
  X(cuMemsetD8Async)                   \
  X(cuStreamCreate)                    \
  X(cuStreamDestroy)                   \
  X(cuStreamSynchronize)               \
  X(cuStreamWaitEvent)                 \
  X(cuStreamIsCapturing)               \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuStreamBeginCapture)              \
  X(cuStreamEndCapture)                \
  X(cuGraphCreate)                     \
  X(cuGraphDestroy)                    \
  X(cuGraphAddChildGraphNode)          \
  X(cuGraphInstantiateWithFlags)       \
  X(cuGraphExecDestroy)                \
  X(cuUserObjectCreate)                \
  X(cuGraphRetainUserObject)           \
  X(cuGraphLaunch)                     \
  X(cuEventCreate)                     \
  X(cuEventDestroy)                    \
  X(cuEventRecord)                     \
  X(cuEventQuery)                      \
  X(cuEventSynchronize)                \
  X(cuEventElapsedTime)                \
  X(cuModuleLoadData)                  \
  X(cuModuleGetFunction)               \
  X(cuFuncGetAttribute)                \
  X(cuFuncSetAttribute)                \
  X(cuLaunchKernelEx)

struct Driver {
#define SMALT_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  SMALT_CUDA_FUNCTIONS(SMALT_DECLARE)
#undef SMALT_DECLARE
};

// Throws if the driver's library is missing.
const Driver& driver();

// Throws unless `result` is success. `action` completes "CUDA could not ...".
void check(CUresult result, const char* action);

inline constexpr const char* kForkedMessage =
    "CUDA cannot be used in a process forked after it was started; use the 'spawn' start method, "
    "or the 'cpu' device";

// Untimed events to use again. A stream's wait is for what an event held when it was asked to
// wait, so recording it anew disturbs nothing.
class SpareEvents {
 public:
  // Null if there is none.
  CUevent take() noexcept {
    for (std::atomic<CUevent>& slot : slots_) {
      if (CUevent event = slot.load() != nullptr ? slot.exchange(nullptr) : nullptr) return event;
    }
    return nullptr;
  }

  // False if there is no room.
  bool offer(CUevent event) noexcept {
    return std::ranges::any_of(slots_, [&](std::atomic<CUevent>& slot) {
      CUevent empty = nullptr;
      return slot.compare_exchange_strong(empty, event);
    });
  }

 private:
  std::array<std::atomic<CUevent>, 8> slots_{};
};

// A device's primary context, which PyTorch and CuPy use too. It is made on first use, so that
// listing devices takes none of their memory.
class Context {
 public:
  explicit Context(CUdevice device) : device_(device) {}

  // Makes the context current for a scope, then restores the thread's own.
  class Scope {
   public:
    explicit Scope(Context& context);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

    // For a framework's threads, which launch all the time. To CUDA's runtime, a thread without a
    // context is on the first device, so it can be left with that one's.
    void stay_if_unnoticed(const Context& context) {
      if (to_restore_ == nullptr && context.device_ == 0) to_restore_.reset();
    }

   private:
    std::optional<CUcontext> to_restore_;  // Null for a thread that had none.
  };

  // For destructors. Does nothing in a forked child, or once the driver has shut down.
  template <class Cleanup>
  void clean_up(const Cleanup& cleanup) noexcept {
    try {
      const Scope scope(*this);
      cleanup();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nothing is left to free.
    }
  }

  SpareEvents spare_events;
  Backlog backlog;

 private:
  CUcontext handle();

  CUdevice device_;
  std::once_flag retained_;
  CUcontext handle_ = nullptr;
};

// Of one of this back end's devices.
Context& context_of(Device device);

}  // namespace smalt::cuda
