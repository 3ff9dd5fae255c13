#pragma once

#include "backends/cuda/runtime/driver.hpp"
#include "smalt/backend/backend.hpp"

namespace smalt::cuda {

class CudaEvent final : public backend::Event {
 public:
  CudaEvent(Context& context, bool timed)
      : context_(context), timed_(timed), handle_(timed ? nullptr : context.spare_events.take()) {
    if (handle_ != nullptr) return;
    const Context::Scope scope(context_);
    check(driver().cuEventCreate(&handle_, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING),
          "create an event");
  }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override {
    if (!timed_ && context_.spare_events.offer(handle_)) return;
    context_.clean_up([&] { driver().cuEventDestroy(handle_); });
  }

  CUevent handle() const { return handle_; }

  void record(CUstream stream) {
    const Context::Scope scope(context_);
    check(driver().cuEventRecord(handle_, stream), "record an event");
  }

  bool done() override {
    const Context::Scope scope(context_);
    const CUresult state = driver().cuEventQuery(handle_);
    if (state != CUDA_ERROR_NOT_READY) check(state, "finish earlier work");
    return state == CUDA_SUCCESS;
  }

  void wait() override {
    const Context::Scope scope(context_);
    check(driver().cuEventSynchronize(handle_), "finish earlier work");
  }

  double seconds_since(backend::Event& earlier) override {
    const Context::Scope scope(context_);
    float milliseconds = 0;
    check(driver().cuEventElapsedTime(&milliseconds, dynamic_cast<CudaEvent&>(earlier).handle_,
                                      handle_),
          "time two events");
    return 1e-3 * milliseconds;
  }

 private:
  Context& context_;
  bool timed_;
  CUevent handle_;
};

}  // namespace smalt::cuda
