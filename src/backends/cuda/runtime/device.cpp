// The cuda back end: finds the GPUs, and gives each its memory, queues and kernels.
#include <array>
#include <filesystem>

#include "backends/cuda/runtime/compiler.hpp"
#include "backends/cuda/runtime/gpu.hpp"
#include "backends/cuda/runtime/graph.hpp"
#include "backends/cuda/vendor/libraries.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/error.hpp"
#include "tensor/runtime.hpp"

namespace smalt::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kCollectiveBytes = 1024;  // Static shared memory; see kernel/target/cuda.hpp.

int attribute(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, device), "describe the device");
  return value;
}

int capability_of(CUdevice device) {
  return 10 * attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
         attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

// Makes the planners take the GPU for an older one, so that its plans can be tried without it.
// Kernels are still compiled for the real GPU.
void imitate_if_asked(DeviceInfo& info) {
  const auto capability = backend::environment_integer("SMALT_CUDA_CAPABILITY", 50,
                                                       std::min(Gpu::of(info).capability, 89));
  if (!capability) return;
  const i64 shared_kib = *capability == 80   ? 163
                         : *capability > 80  ? 99
                         : *capability >= 70 ? 64
                                             : 48;
  info.architecture = concat("sm_", *capability);
  info.scratchpad_bytes = std::min(info.scratchpad_bytes, (shared_kib << 10) - kCollectiveBytes);
}

class CudaDevice final : public backend::Device, public tensor::PageLocking {
 public:
  CudaDevice(int number, CUdevice device, int driver_version)
      : context_(device),
        staging_(context_),
        compiler_(capability_of(device), driver_version / 1000) {
    std::array<char, 256> product{};
    check(driver().cuDeviceGetName(product.data(), product.size(), device), "name the device");
    std::size_t memory = 0;
    check(driver().cuDeviceTotalMem(&memory, device), "describe the device");
    info_.name = concat("cuda:", number);
    info_.description = product.data();
    info_.architecture = concat("sm_", capability_of(device));
    info_.kind = DeviceKind::gpu;
    info_.throughput = Throughput::of_a_gpu();
    info_.memory_bytes = static_cast<i64>(memory);
    info_.compute_units = attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    info_.min_group_size = kWarp;
    info_.max_group_size = attribute(device, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
    info_.scratchpad_bytes =
        attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) - kCollectiveBytes;
    info_.fastest_precision = DType::float16;
    info_.details = {
        {"driver", concat("CUDA ", driver_version / 1000, ".", driver_version % 1000 / 10)},
        {"compiler", "NVRTC " + compiler_.version()}};
    imitate_if_asked(info_);
  }

  const DeviceInfo& info() const override { return info_; }
  Context& context() { return context_; }

  void* allocate(i64 bytes) override {
    const Context::Scope scope(context_);
    CUdeviceptr block = 0;
    // By default a capture forbids it, since the graph would not keep the block. Our pins do.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver().cuThreadExchangeStreamCaptureMode(&mode);
    const CUresult result = driver().cuMemAlloc(&block, bytes);
    driver().cuThreadExchangeStreamCaptureMode(&mode);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(result, "allocate memory");
    return reinterpret_cast<void*>(block);
  }

  void free(void* block) noexcept override {
    context_.clean_up([&] {
      context_.backlog.finish_uninterrupted();
      driver().cuCtxSynchronize();
      driver().cuMemFree(reinterpret_cast<CUdeviceptr>(block));
    });
  }

  i64 free_memory() override {
    const Context::Scope scope(context_);
    std::size_t free = 0;
    std::size_t total = 0;
    check(driver().cuMemGetInfo(&free, &total), "measure the free memory");
    return static_cast<i64>(free);
  }

  void* allocate_locked(i64 bytes) override {
    const Context::Scope scope(context_);
    void* block = nullptr;
    const CUresult result = driver().cuMemHostAlloc(&block, bytes, CU_MEMHOSTALLOC_PORTABLE);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    check(result, "allocate pinned memory");
    return block;
  }

  void unlock(void* block) noexcept override {
    context_.clean_up([&] { driver().cuMemFreeHost(block); });
  }

  bool is_locked(const void* address) const override {
    CUpointer_attribute asked = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    u32 type = 0;
    void* answer = &type;
    driver().cuPointerGetAttributes(1, &asked, &answer, reinterpret_cast<CUdeviceptr>(address));
    return type == CU_MEMORYTYPE_HOST;
  }

  std::unique_ptr<backend::Queue> create_queue() override {
    return std::make_unique<CudaQueue>(context_, staging_);
  }

  std::unique_ptr<backend::Queue> adopt_queue(std::uintptr_t native_stream) override {
    return std::make_unique<CudaQueue>(context_, staging_,
                                       reinterpret_cast<CUstream>(native_stream));
  }

  std::unique_ptr<backend::Graph> create_graph() override {
    return std::make_unique<CudaGraph>(context_, staging_);
  }

  bool is_per_thread(std::uintptr_t native_stream) const override {
    return reinterpret_cast<CUstream>(native_stream) == CU_STREAM_PER_THREAD;
  }

  // By default, polling an event on any thread would break a graph that another is capturing.
  void enter_background_thread() override {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver().cuThreadExchangeStreamCaptureMode(&mode);
  }

  void* load(const KernelSource& source) override {
    if (source.type == LibraryCall::kType) return new LoadedKernel;
    auto kernel = std::make_unique<LoadedKernel>(compiler_, source, info_);
    if (!kernel->compilation().valid()) {
      const Context::Scope scope(context_);
      kernel->make_ready();
    }
    return kernel.release();
  }

  void* extension(std::string_view interface) override {
    if (interface == PageLocking::kName) return static_cast<PageLocking*>(this);
    return backend::extensions().find(interface);
  }

 private:
  Context context_;
  Staging staging_;
  Compiler compiler_;
  DeviceInfo info_;
};

bool has_nvidia_kernel_module() {
  std::error_code ignored;
  return std::filesystem::exists("/dev/nvidiactl", ignored);
}

backend::Discovery discover() {
  backend::Discovery found;
  try {
    driver();
  } catch (const std::runtime_error& error) {
    found.problem = concat("the NVIDIA driver is not installed (", error.what(),
                           "); with an NVIDIA GPU, install driver 525 or later");
    found.unusable_gpu = has_nvidia_kernel_module();
    return found;
  }
  const CUresult started = driver().cuInit(0);
  if (started == CUDA_ERROR_NO_DEVICE || started == CUDA_ERROR_STUB_LIBRARY) {
    found.problem = "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES";
    return found;
  }
  found.unusable_gpu = true;
  // Another library, such as PyTorch, started the driver in the parent.
  if (started == CUDA_ERROR_NOT_INITIALIZED) {
    found.problem = kForkedMessage;
    return found;
  }
  if (started != CUDA_SUCCESS) {
    found.problem = concat("the NVIDIA driver does not start (error ", started,
                           "); run nvidia-smi to see why, and reboot if it was just updated");
    return found;
  }
  int version = 0;
  int count = 0;
  check(driver().cuDriverGetVersion(&version), "read the driver's version");
  check(driver().cuDeviceGetCount(&count), "count the devices");
  for (int number = 0; number < count; ++number) {
    try {
      CUdevice device = 0;
      check(driver().cuDeviceGet(&device, number), "open the device");
      found.devices.push_back(std::make_unique<CudaDevice>(number, device, version));
    } catch (const std::runtime_error& error) {
      found.problem = error.what();
    }
  }
  return found;
}

}  // namespace

Context& context_of(Device device) { return static_cast<CudaDevice&>(device.backend()).context(); }

}  // namespace smalt::cuda

SMALT_BACKEND(smalt::cuda::discover)
