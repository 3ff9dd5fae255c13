#include "backends/cuda/runtime/queue.hpp"

#include <algorithm>

#include "backends/cuda/vendor/libraries.hpp"
#include "smalt/error.hpp"

namespace smalt::cuda {
namespace {

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

struct CaptureInfo {
  cuuint64_t id = 0;
  CUgraph graph = nullptr;  // Null unless a capture is under way.
};

CaptureInfo capture_info(CUstream stream) {
  // Named with its version, since CUDA 13's cuda.h would choose one that older drivers lack.
  using Function = CUresult(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                            const CUgraphNode**, std::size_t*);
  static Function* const get_info =
      backend::Library("libcuda.so.1").function<Function>("cuStreamGetCaptureInfo_v2");
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CaptureInfo info;
  const CUresult result = get_info(stream, &status, &info.id, &info.graph, nullptr, nullptr);
  // Whatever is wrong with the stream or its capture, the work that follows reports it.
  return result == CUDA_SUCCESS && status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? info : CaptureInfo{};
}

}  // namespace

CudaQueue::CudaQueue(Context& context, Staging& staging)
    : context_(context), staging_(staging), owns_stream_(true) {
  const Context::Scope scope(context_);
  check(driver().cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "create a stream");
}

CudaQueue::~CudaQueue() {
  if (!context_.backlog.is_empty())
    context_.clean_up([&] { context_.backlog.finish_uninterrupted(); });
  if (owns_stream_) context_.clean_up([&] { driver().cuStreamDestroy(stream_); });
}

void CudaQueue::launch(const backend::Launch& launch) {
  const bool is_clear =
      context_.backlog.is_empty() && static_cast<LoadedKernel*>(launch.loaded)->is_ready();
  if (!is_clear && hold_back(launch)) return;
  context_.backlog.finish();
  launch_now(launch);
}

bool CudaQueue::hold_back(const backend::Launch& launch) {
  const auto& kernel = *static_cast<const LoadedKernel*>(launch.loaded);
  if (is_capturing()) return false;
  if (kernel.is_library_call()) {
    const auto& call = *reinterpret_cast<const LibraryCall*>(launch.arguments.data());
    if (call.copy == nullptr) return false;
    context_.backlog.add({}, [this, run = call.run, copy = call.copy(call.context)] {
      const Context::Scope scope(context_);
      run(copy.get(), stream_);
    });
  } else if (kernel.compilation().valid()) {
    const std::vector arguments(launch.arguments.begin(), launch.arguments.end());
    context_.backlog.add(kernel.compilation(), [this, launch, arguments] {
      launch_now({launch.kernel, launch.loaded, arguments, launch.shape});
    });
  }
  return kernel.is_library_call() || kernel.compilation().valid();
}

void CudaQueue::launch_now(const backend::Launch& launch) {
  auto& kernel = *static_cast<LoadedKernel*>(launch.loaded);
  void* arguments = const_cast<std::byte*>(launch.arguments.data());
  Context::Scope scope(context_);
  if (kernel.compilation().valid()) scope.stay_if_unnoticed(context_);
  if (kernel.is_library_call()) {
    const auto& call = *static_cast<const LibraryCall*>(arguments);
    return call.run(call.context, stream_);
  }
  kernel.make_ready();
  CUlaunchAttribute overlap{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  overlap.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{
      .gridDimX = static_cast<u32>(launch.shape.groups),
      .gridDimY = 1,
      .gridDimZ = 1,
      .blockDimX = static_cast<u32>(std::min(launch.shape.group_size, kernel.max_group_size)),
      .blockDimY = 1,
      .blockDimZ = 1,
      .sharedMemBytes = static_cast<u32>(launch.shape.scratch_bytes),
      .hStream = stream_,
      .attrs = &overlap,
      .numAttrs = kernel.uses_pdl ? 1U : 0U};
  const CUresult result = driver().cuLaunchKernelEx(&config, kernel.function, &arguments, nullptr);
  if (result != CUDA_SUCCESS) check(result, concat("launch ", launch.kernel.name).c_str());
}

void CudaQueue::upload(void* device, const void* host, i64 bytes) {
  staging_.upload(stream(), address(device), host, bytes);
}

void CudaQueue::download(void* host, const void* device, i64 bytes) {
  staging_.download(stream(), host, address(device), bytes);
}

void CudaQueue::copy(void* to, const void* from, i64 bytes) {
  const Context::Scope scope(context_);
  check(driver().cuMemcpyAsync(address(to), address(from), bytes, stream()), "copy memory");
}

void CudaQueue::fill(void* device, u8 byte, i64 bytes) {
  const auto work = [=, this] {
    const Context::Scope scope(context_);
    check(driver().cuMemsetD8Async(address(device), byte, bytes, stream_), "fill memory");
  };
  if (!context_.backlog.is_empty() && !is_capturing()) return context_.backlog.add({}, work);
  context_.backlog.finish();
  work();
}

std::shared_ptr<backend::Event> CudaQueue::record(bool timed) {
  auto event = std::make_shared<CudaEvent>(context_, timed);
  event->record(stream());
  return event;
}

void CudaQueue::wait(backend::Event& event) {
  const Context::Scope scope(context_);
  check(driver().cuStreamWaitEvent(stream(), dynamic_cast<CudaEvent&>(event).handle(), 0),
        "wait for an event");
}

void CudaQueue::synchronize() {
  const Context::Scope scope(context_);
  check(driver().cuStreamSynchronize(stream()), "finish earlier work");
}

bool CudaQueue::is_capturing() {
  const Context::Scope scope(context_);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = driver().cuStreamIsCapturing(stream_, &status);
  // The default stream waits for others, so it cannot be used while one of those is captured.
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
  check(result, "ask whether a stream is being captured");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

u64 CudaQueue::capture_id() {
  const Context::Scope scope(context_);
  const CaptureInfo info = capture_info(stream_);
  return info.graph == nullptr ? 0 : info.id + 1;
}

// A user object lives on in the graph's executables and their launches.
void CudaQueue::when_captured_graph_dies(void (*notify)(void*), void* object) {
  const Context::Scope scope(context_);
  CUuserObject held = nullptr;
  check(driver().cuUserObjectCreate(&held, object, notify, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
        "tie memory to a graph");
  check(driver().cuGraphRetainUserObject(capture_info(stream_).graph, held, 1,
                                         CU_GRAPH_USER_OBJECT_MOVE),
        "tie memory to a graph");
}

}  // namespace smalt::cuda
