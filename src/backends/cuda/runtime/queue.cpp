#include "backends/cuda/runtime/queue.hpp"

#include <algorithm>

#include "backends/cuda/vendor/libraries.hpp"
#include "smalt/error.hpp"

namespace smalt::cuda {
namespace {

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace

CudaQueue::CudaQueue(Context& context, Staging& staging)
    : context_(context), staging_(staging), owns_stream_(true) {
  const Context::Scope scope(context_);
  check(driver().cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "create a stream");
}

CudaQueue::~CudaQueue() {
  if (owns_stream_) context_.clean_up([&] { driver().cuStreamDestroy(stream_); });
}

void CudaQueue::launch(const backend::Launch& launch) {
  const auto& kernel = *static_cast<const LoadedKernel*>(launch.loaded);
  void* arguments = const_cast<std::byte*>(launch.arguments.data());
  const Context::Scope scope(context_);
  if (kernel.function == nullptr) {
    const auto& call = *static_cast<const LibraryCall*>(arguments);
    return call.run(call.context, stream_);
  }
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
  staging_.upload(stream_, address(device), host, bytes);
}

void CudaQueue::download(void* host, const void* device, i64 bytes) {
  staging_.download(stream_, host, address(device), bytes);
}

void CudaQueue::copy(void* to, const void* from, i64 bytes) {
  const Context::Scope scope(context_);
  check(driver().cuMemcpyAsync(address(to), address(from), bytes, stream_), "copy memory");
}

void CudaQueue::fill(void* device, u8 byte, i64 bytes) {
  const Context::Scope scope(context_);
  check(driver().cuMemsetD8Async(address(device), byte, bytes, stream_), "fill memory");
}

std::shared_ptr<backend::Event> CudaQueue::record(bool timed) {
  auto event = std::make_shared<CudaEvent>(context_, timed);
  event->record(stream_);
  return event;
}

void CudaQueue::wait(backend::Event& event) {
  const Context::Scope scope(context_);
  check(driver().cuStreamWaitEvent(stream_, dynamic_cast<CudaEvent&>(event).handle(), 0),
        "wait for an event");
}

void CudaQueue::synchronize() {
  const Context::Scope scope(context_);
  check(driver().cuStreamSynchronize(stream_), "finish earlier work");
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

}  // namespace smalt::cuda
