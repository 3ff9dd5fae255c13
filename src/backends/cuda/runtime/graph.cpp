#include "backends/cuda/runtime/graph.hpp"

#include <utility>

namespace smalt::cuda {

// The driver lets a launch that is under way finish.
CudaGraph::~CudaGraph() {
  context_.clean_up([&] {
    if (executable_ != nullptr) driver().cuGraphExecDestroy(executable_);
    for (CUgraph capture : captures_) {
      if (capture != nullptr) driver().cuGraphDestroy(capture);
    }
  });
}

void CudaGraph::add_launch(const backend::Launch& launch) {
  pending_.emplace_back(
      [this, launch, arguments = std::vector(launch.arguments.begin(), launch.arguments.end())] {
        queue_.launch({launch.kernel, launch.loaded, arguments, launch.shape});
      });
  // A library's routine refers to its caller's variables.
  if (launch.kernel.type == LibraryCall::kType) capture_pending();
}

void CudaGraph::add_copy(void* to, const void* from, i64 bytes) {
  pending_.emplace_back([=, this] { queue_.copy(to, from, bytes); });
}

void CudaGraph::add_fill(void* device, u8 byte, i64 bytes) {
  pending_.emplace_back([=, this] { queue_.fill(device, byte, bytes); });
}

void CudaGraph::capture_pending() {
  const Context::Scope scope(context_);
  CUgraph& capture = captures_.emplace_back();
  check(driver().cuStreamBeginCapture(queue_.stream(), CU_STREAM_CAPTURE_MODE_RELAXED),
        "begin a graph");
  try {
    for (const auto& work : std::exchange(pending_, {})) work();
  } catch (...) {
    driver().cuStreamEndCapture(queue_.stream(), &capture);
    throw;
  }
  check(driver().cuStreamEndCapture(queue_.stream(), &capture), "capture a graph");
}

backend::Launch CudaGraph::finish() {
  if (!pending_.empty()) capture_pending();
  const Context::Scope scope(context_);
  if (const std::size_t parts = captures_.size(); parts > 1) {
    check(driver().cuGraphCreate(&captures_.emplace_back(), 0), "create a graph");
    CUgraphNode last = nullptr;
    for (CUgraph part : std::span(captures_).first(parts)) {
      CUgraphNode earlier = last;
      check(driver().cuGraphAddChildGraphNode(&last, captures_.back(), &earlier,
                                              earlier == nullptr ? 0 : 1, part),
            "join two graphs");
    }
  }
  check(driver().cuGraphInstantiateWithFlags(&executable_, captures_.back(), 0), "prepare a graph");
  call_ = {[](const void* executable, CUstream stream) {
             check(driver().cuGraphLaunch(*static_cast<const CUgraphExec*>(executable), stream),
                   "launch a graph");
           },
           static_cast<const void*>(&executable_)};
  static const KernelSource kLabel{"Graph", "CUDA graph", LibraryCall::kType};
  static LoadedKernel library_call;
  return {kLabel, &library_call, std::as_bytes(std::span(&call_, 1)), {}};
}

}  // namespace smalt::cuda
