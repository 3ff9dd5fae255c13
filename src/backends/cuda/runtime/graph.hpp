// Recorded work as a CUDA graph.
#pragma once

#include <functional>
#include <vector>

#include "backends/cuda/runtime/queue.hpp"
#include "backends/cuda/vendor/libraries.hpp"

namespace smalt::cuda {

// The caller's stream is never captured, so while a step is recorded it may allocate, compile and
// wait, and may be the default stream. Instead the work is given again, in brief captures of a
// stream of the graph's own. Those keep the overlap of programmatic dependent launches.
class CudaGraph final : public backend::Graph {
 public:
  CudaGraph(Context& context, Staging& staging) : context_(context), queue_(context, staging) {}
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;
  ~CudaGraph() override;

  void add_launch(const backend::Launch& launch) override;
  void add_copy(void* to, const void* from, i64 bytes) override;
  void add_fill(void* device, u8 byte, i64 bytes) override;
  backend::Launch finish() override;

 private:
  void capture_pending();

  Context& context_;
  CudaQueue queue_;
  std::vector<std::function<void()>> pending_;
  std::vector<CUgraph> captures_;
  CUgraphExec executable_ = nullptr;
  LibraryCall call_{};
};

}  // namespace smalt::cuda
