// The cpu back end: each group of a launch is a task for the thread pool.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "backends/cpu/instruction_set.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "smalt/backend/environment.hpp"
#include "smalt/backend/host_compiler.hpp"
#include "smalt/backend/immediate_queue.hpp"
#include "smalt/backend/threads.hpp"
#include "smalt/error.hpp"

namespace smalt::cpu {
namespace {

// A limit on mistakes, not a cache size: planners should ask for what fits a core's cache.
constexpr i64 kScratchpadLimit = i64{256} << 20;

void* allocate_aligned(i64 bytes) {
  constexpr i64 kHugePage = 2 << 20;
  const i64 alignment = bytes >= 2 * kHugePage ? kHugePage : 256;
  const auto size = static_cast<std::size_t>(round_up(bytes, alignment));
  void* block = std::aligned_alloc(static_cast<std::size_t>(alignment), size);
  if (block != nullptr && alignment == kHugePage) madvise(block, size, MADV_HUGEPAGE);
  return block;
}

u8* thread_scratchpad(i64 bytes) {
  thread_local std::unique_ptr<void, void (*)(void*)> memory(nullptr, std::free);
  thread_local i64 capacity = 0;
  if (bytes > capacity) {
    memory.reset(allocate_aligned(bytes));
    capacity = memory ? bytes : 0;
    if (!memory) throw OutOfMemory(concat("cpu cannot allocate a scratchpad of ", bytes, " bytes"));
  }
  return static_cast<u8*>(memory.get());
}

std::string processor_name() {
  std::ifstream processors("/proc/cpuinfo");
  for (std::string line; std::getline(processors, line);) {
    const auto colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

// Not -march=native: machines that share a home folder share its cache.
std::vector<std::string> flags_for(std::string_view architecture) {
  if (architecture.starts_with("avx512")) return {"-O3", "-march=x86-64-v4"};
  if (architecture == "avx2") return {"-O3", "-march=x86-64-v3"};
  return {"-O3"};
}

class CpuQueue final : public backend::ImmediateQueue {
 public:
  void launch(const backend::Launch& launch) override {
    const auto entry = reinterpret_cast<Entry>(launch.loaded);
    const LaunchShape& shape = launch.shape;
    backend::parallel_for(shape.groups, [&](i64 group) {
      entry(launch.arguments.data(),
            {group, shape.groups, thread_scratchpad(shape.scratch_bytes), shape.scratch_bytes});
    });
  }
};

class CpuDevice final : public backend::Device {
 public:
  CpuDevice() {
    const InstructionSet set = select_instruction_set();
    backend::Library(backend::module_directory() / concat("smalt_cpu_", set.library, ".so"))
        .function<void(Tables*)>("smalt_cpu_tables")(&tables_);
    info_.name = "cpu";
    info_.description = processor_name();
    info_.architecture = set.name;
    info_.memory_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    info_.compute_units = backend::thread_count();
    info_.scratchpad_bytes = kScratchpadLimit;
    info_.uses_host_memory = true;
    info_.fastest_precision = set.name == "avx512bf16" ? DType::bfloat16 : DType::float32;
  }

  const DeviceInfo& info() const override { return info_; }

  // Linux would promise more than it has, and kill the process when it was used.
  void* allocate(i64 bytes) override {
    return bytes > info_.memory_bytes ? nullptr : allocate_aligned(bytes);
  }
  void free(void* block) noexcept override { std::free(block); }

  std::unique_ptr<backend::Queue> create_queue() override { return std::make_unique<CpuQueue>(); }
  std::unique_ptr<backend::Queue> adopt_queue(std::uintptr_t /*native_stream*/) override {
    return create_queue();
  }

  void* load(const KernelSource& kernel) override {
    if (const Entry entry = tables_.kernels->find(kernel.type))
      return reinterpret_cast<void*>(entry);
    return backend::build_entry(kernel, {.device = "cpu", .flags = flags_for(info_.architecture)},
                                "backends/cpu/kernels/entry.hpp", "smalt::cpu::run_group");
  }

  void* extension(std::string_view interface) override {
    return tables_.extensions->find(interface);
  }

 private:
  DeviceInfo info_;
  Tables tables_;
};

backend::Discovery discover() {
  backend::Discovery discovery;
  discovery.devices.push_back(std::make_unique<CpuDevice>());
  return discovery;
}

}  // namespace
}  // namespace smalt::cpu

SMALT_BACKEND(smalt::cpu::discover)
