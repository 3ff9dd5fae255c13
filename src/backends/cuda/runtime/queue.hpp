// A CUDA stream.
#pragma once

#include "backends/cuda/runtime/loaded_kernel.hpp"
#include "backends/cuda/runtime/staging.hpp"

namespace smalt::cuda {

class CudaQueue final : public backend::Queue {
 public:
  // A new stream, or the caller's.
  CudaQueue(Context& context, Staging& staging);
  CudaQueue(Context& context, Staging& staging, CUstream stream)
      : context_(context), staging_(staging), stream_(stream) {}
  CudaQueue(const CudaQueue&) = delete;
  CudaQueue& operator=(const CudaQueue&) = delete;
  ~CudaQueue() override;

  void launch(const backend::Launch& launch) override;
  void upload(void* device, const void* host, i64 bytes) override;
  void download(void* host, const void* device, i64 bytes) override;
  void copy(void* to, const void* from, i64 bytes) override;
  void fill(void* device, u8 byte, i64 bytes) override;
  std::shared_ptr<backend::Event> record(bool timed) override;
  void wait(backend::Event& event) override;
  void synchronize() override;
  bool is_capturing() override;
  u64 capture_id() override;
  void when_captured_graph_dies(void (*notify)(void*), void* object) override;

  // With all earlier work given to it.
  CUstream stream() const {
    context_.backlog.finish();
    return stream_;
  }

 private:
  bool hold_back(const backend::Launch& launch);
  void launch_now(const backend::Launch& launch);

  Context& context_;
  Staging& staging_;
  CUstream stream_ = nullptr;
  bool owns_stream_ = false;
};

}  // namespace smalt::cuda
