#include "backends/cuda/runtime/loaded_kernel.hpp"

#include "backends/cuda/runtime/gpu.hpp"
#include "smalt/backend/background.hpp"

namespace smalt::cuda {

// Only the PyTorch device's, since other work is often on a stream that its caller goes on to use.
LoadedKernel::LoadedKernel(const Compiler& compiler, const KernelSource& source,
                           const DeviceInfo& device)
    : uses_pdl(Gpu::of(device).capability >= 90),
      compile_([&compiler, source] { return compiler.compile_cached(source); }),
      entry_(Compiler::entry_name(source)),
      shared_bytes_(static_cast<int>(device.scratchpad_bytes)),
      ready_(false) {
  if (source.name.starts_with("tensor::") && source.variant != "custom") {
    compilation_ = backend::in_background([this] { cubin_ = compile_(); });
  } else {
    cubin_ = compile_();
  }
}

void LoadedKernel::make_ready() {
  if (is_ready()) return;
  if (compilation_.valid()) backend::wait_for_end(compilation_);
  const std::scoped_lock lock(mutex_);
  if (is_ready()) return;
  if (cubin_.empty()) cubin_ = compile_();  // It failed there, so its error is raised here.
  CUmodule module = nullptr;
  check(driver().cuModuleLoadData(&module, cubin_.data()), "load a kernel");
  check(driver().cuModuleGetFunction(&function, module, entry_.c_str()), "find a kernel");
  check(driver().cuFuncGetAttribute(&max_group_size, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                                    function),
        "describe a kernel");
  check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    shared_bytes_),
        "give a kernel its shared memory");
  std::string().swap(cubin_);
  ready_.store(true, std::memory_order_release);
}

}  // namespace smalt::cuda
