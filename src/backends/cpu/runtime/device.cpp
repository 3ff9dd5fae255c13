// The cpu back end: each group of a launch is a task for the thread pool.
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <utility>

#include "backends/cpu/runtime/instruction_set.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "smalt/backend/environment.hpp"
#include "smalt/backend/host.hpp"
#include "smalt/backend/host_compiler.hpp"
#include "smalt/backend/immediate_queue.hpp"
#include "smalt/backend/threads.hpp"
#include "smalt/backend/traps.hpp"
#include "smalt/error.hpp"
#include "smalt/interrupt.hpp"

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

// malloc would keep the pages of a block in the middle of its heap.
void free_aligned(void* block) {
  constexpr std::size_t kWorthReturning = 1 << 20;
  if (const std::size_t size = malloc_usable_size(block); size >= kWorthReturning) {
    const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    const std::size_t before = -reinterpret_cast<std::uintptr_t>(block) % page;
    madvise(static_cast<u8*>(block) + before, (size - before) / page * page, MADV_DONTNEED);
  }
  std::free(block);
}

// Takes the thread's scratchpad for one group. A signal's handler may launch a kernel in the middle
// of another, and then finds it gone.
class Scratchpad {
 public:
  explicit Scratchpad(i64 bytes) : held_(std::exchange(spare, {})) {
    if (bytes <= held_.bytes) return;
    held_ = {Memory(allocate_aligned(bytes)), bytes};
    if (!held_.memory) {
      throw OutOfMemory(concat("cpu cannot allocate a scratchpad of ", bytes, " bytes"));
    }
  }
  Scratchpad(const Scratchpad&) = delete;
  Scratchpad& operator=(const Scratchpad&) = delete;
  ~Scratchpad() {
    constexpr i64 kWorthKeeping = 16 << 20;
    if (held_.bytes <= kWorthKeeping) spare = std::move(held_);
  }

  u8* data() const { return static_cast<u8*>(held_.memory.get()); }

 private:
  struct Free {
    void operator()(void* block) const { free_aligned(block); }
  };
  using Memory = std::unique_ptr<void, Free>;
  struct Held {
    Memory memory;
    i64 bytes;
  };

  static inline thread_local Held spare{};
  Held held_;
};

std::string processor_name() {
  std::ifstream processors("/proc/cpuinfo");
  for (std::string line; std::getline(processors, line);) {
    const auto colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

// Not -march=native: machines that share a home folder share its cache.
std::vector<std::string> flags_for(std::string_view library) {
  if (library == "avx512") return {"-O3", "-march=x86-64-v4"};
  if (library == "avx2") return {"-O3", "-march=x86-64-v3"};
  return {"-O3"};
}

class CpuQueue final : public backend::ImmediateQueue {
 public:
  void fill(void* device, u8 byte, i64 bytes) override {
    const InterruptScope uninterrupted;
    constexpr i64 kPiece = 512 << 10;
    backend::parallel_for(ceil_div(bytes, kPiece), [&](i64 piece) {
      const i64 first = piece * kPiece;
      ImmediateQueue::fill(static_cast<u8*>(device) + first, byte, std::min(kPiece, bytes - first));
    });
  }

  void launch(const backend::Launch& launch) override {
    const auto entry = reinterpret_cast<Entry>(launch.loaded);
    const LaunchShape& shape = launch.shape;
    const bool is_custom = launch.kernel.variant == "custom";
    backend::parallel_for(shape.groups, [&](i64 group) {
      check_interrupt();
      const Scratchpad scratchpad(shape.scratch_bytes);
      const auto run = [&] {
        entry(launch.arguments.data(),
              {group, shape.groups, scratchpad.data(), shape.scratch_bytes});
      };
      if (!is_custom) return run();
      if (run_trapped(backend::Catching::division, run).kind != backend::Trap::Kind::none) {
        throw std::runtime_error(concat(launch.kernel.name, " divides an integer by zero in group ",
                                        group, "; run it on the emulator to see where"));
      }
    });
  }
};

class CpuDevice final : public backend::Device {
 public:
  CpuDevice() {
    const auto library = backend::module_directory() / concat("smalt_cpu_", set_.library, ".so");
    if (std::filesystem::exists(library)) {
      backend::Library(library).function<void(Tables*)>("smalt_cpu_tables")(&tables_);
    }
    info_.name = "cpu";
    info_.description = processor_name();
    info_.architecture = set_.name;
    info_.memory_bytes = backend::host_memory();
    info_.compute_units = backend::thread_count();
    info_.scratchpad_bytes = kScratchpadLimit;
    info_.uses_host_memory = true;
  }

  const DeviceInfo& info() const override { return info_; }

  // Linux would promise more than it has, and kill the process when it was used.
  void* allocate(i64 bytes) override {
    return bytes > info_.memory_bytes ? nullptr : allocate_aligned(bytes);
  }
  void free(void* block) noexcept override { free_aligned(block); }
  i64 free_memory() override { return backend::available_host_memory(); }

  std::unique_ptr<backend::Queue> create_queue() override { return std::make_unique<CpuQueue>(); }
  std::unique_ptr<backend::Queue> adopt_queue(std::uintptr_t /*native_stream*/) override {
    return create_queue();
  }

  void* load(const KernelSource& kernel) override {
    if (tables_.kernels == nullptr) {
      warn_of_missing_library();
    } else if (const Entry entry = tables_.kernels->find(kernel.type)) {
      return reinterpret_cast<void*>(entry);
    }
    return backend::build_entry(kernel, {.device = "cpu", .flags = flags_for(set_.library)},
                                "backends/cpu/runtime/entry.hpp", "smalt::cpu::run_group");
  }

  void* extension(std::string_view interface) override {
    return tables_.extensions == nullptr ? nullptr : tables_.extensions->find(interface);
  }

 private:
  void warn_of_missing_library() {
    if (has_warned_.exchange(true)) return;
    warn(concat("this installation of Smalt has no ", set_.library,
                " kernels for the CPU, so slower ones are compiled as they are needed. Build it "
                "on this machine, or name that set in the CMake option SMALT_CPU_ISAS"));
  }

  InstructionSet set_ = select_instruction_set();
  DeviceInfo info_;
  Tables tables_;  // Null if the set's library was not built.
  std::atomic<bool> has_warned_ = false;
};

backend::Discovery discover() {
  backend::Discovery discovery;
  discovery.devices.push_back(std::make_unique<CpuDevice>());
  return discovery;
}

}  // namespace
}  // namespace smalt::cpu

SMALT_BACKEND(smalt::cpu::discover)
