// The emu back end: a grid of tiles with a memory of its own, on which every access is checked.
#include <cstdio>
#include <cstring>
#include <mutex>

#include "backends/emu/machine.hpp"
#include "backends/emu/portable.hpp"
#include "backends/emu/settings.hpp"
#include "runtime/fork_safety.hpp"
#include "smalt/backend/host.hpp"
#include "smalt/backend/host_compiler.hpp"
#include "smalt/backend/immediate_queue.hpp"
#include "smalt/settings.hpp"

namespace smalt::emu {
namespace {

// Planners size launches by this. Not a power of two, so that uneven shares get exercised.
constexpr int kComputeUnits = 3;
// The rest of the host's memory is left for the checks.
constexpr i64 kShareOfHostMemory = 8;

thread_local GridCounts latest_counts;
thread_local Stamp latest_start = 0;

struct Chip {
  explicit Chip(i64 capacity) : memory(capacity) {}

  detail::CallMutex launching;  // One launch runs at a time.
  // Guards the rest. A launch lets go of it while it pauses, since the interrupt's poll may wait
  // for a thread that is freeing a buffer.
  detail::ForkSafeMutex mutex;
  EmulatorSettings settings;
  Memory memory;
  Machine machine{memory};
};

class EmuQueue final : public backend::ImmediateQueue {
 public:
  explicit EmuQueue(Chip& chip) : chip_(chip) {}

  void launch(const backend::Launch& launch) override {
    const std::scoped_lock turn(chip_.launching);
    if (chip_.launching.is_reentered()) {
      throw std::runtime_error("emu cannot launch a kernel from a signal's handler during another");
    }
    check_interrupt();
    std::unique_lock lock(chip_.mutex);
    if (smalt::settings().trace.get()) {
      std::fprintf(stderr, "smalt: emu: launching %dx%d tiles in each of %ld groups\n",
                   chip_.settings.columns, chip_.settings.rows, launch.shape.groups);
    }
    // Whatever the kernel prints should appear before what the caller prints next.
    const std::unique_ptr<std::FILE, int (*)(std::FILE*)> flush(stdout, std::fflush);
    latest_counts = chip_.machine.run(launch, chip_.settings, [&] {
      lock.unlock();
      check_interrupt();
      lock.lock();
    });
    latest_start = chip_.machine.start_of_last_launch();
  }

  void upload(void* device, const void* host, i64 bytes) override {
    const std::scoped_lock lock(chip_.mutex);
    mark_written(device, bytes, "an upload writes");
    std::memcpy(device, host, bytes);
  }

  void download(void* host, const void* device, i64 bytes) override {
    const std::scoped_lock lock(chip_.mutex);
    chip_.memory.require(device, bytes, "a download reads");
    std::memcpy(host, device, bytes);
  }

  void copy(void* to, const void* from, i64 bytes) override {
    const std::scoped_lock lock(chip_.mutex);
    Block& source = chip_.memory.require(from, bytes, "a copy reads");
    Block& target = chip_.memory.require(to, bytes, "a copy writes");
    target.shadow.copy_from(source.shadow, source.offset_of(from), target.offset_of(to), bytes);
    std::memmove(to, from, bytes);
  }

  void fill(void* device, u8 byte, i64 bytes) override {
    const std::scoped_lock lock(chip_.mutex);
    mark_written(device, bytes, "a fill writes");
    ImmediateQueue::fill(device, byte, bytes);
  }

 private:
  void mark_written(void* device, i64 bytes, const char* action) {
    Block& block = chip_.memory.require(device, bytes, action);
    block.shadow.mark_written(block.offset_of(device), bytes, kByHost);
  }

  Chip& chip_;
};

class EmuDevice final : public backend::Device, public Emulator {
 public:
  explicit EmuDevice(i64 memory_bytes) : chip_(memory_bytes) {
    info_.name = "emu";
    info_.description = "Manycore emulator";
    info_.kind = DeviceKind::emulator;
    info_.finds_races = true;
    // Small tests should reach several groups, and the paths that a GPU takes.
    info_.throughput = {.least_group_work = 0, .has_quick_atomics = true};
    info_.memory_bytes = memory_bytes;
    info_.compute_units = kComputeUnits;
    apply(settings_from_environment());
  }

  const DeviceInfo& info() const override { return info_; }

  void* allocate(i64 bytes) override {
    const std::scoped_lock lock(chip_.mutex);
    const Block* block = chip_.memory.allocate(bytes);
    return block == nullptr ? nullptr : block->pages.data();
  }
  void free(void* block) noexcept override {
    const std::scoped_lock lock(chip_.mutex);
    chip_.memory.free(block);
  }
  bool caches_memory() const override { return false; }

  std::unique_ptr<backend::Queue> create_queue() override {
    return std::make_unique<EmuQueue>(chip_);
  }
  std::unique_ptr<backend::Queue> adopt_queue(std::uintptr_t /*native_stream*/) override {
    return create_queue();
  }

  void* load(const KernelSource& kernel) override {
    if (const Entry entry = find_portable_kernel(kernel.type))
      return reinterpret_cast<void*>(entry);
    // Unoptimised, so that a debugger sees every line and variable.
    return backend::build_entry(kernel,
                                {.device = "emu",
                                 .flags = {"-O0", "-g", "-fstack-clash-protection"},
                                 .target_header = SMALT_TARGET_HEADER},
                                "backends/emu/entry.hpp", "smalt::emu::run_tile");
  }

  void* extension(std::string_view interface) override {
    return interface == Emulator::kName ? static_cast<Emulator*>(this) : nullptr;
  }

  EmulatorSettings settings() const override {
    const std::scoped_lock lock(chip_.mutex);
    return chip_.settings;
  }

  void configure(const EmulatorSettings& settings) override {
    validate(settings);
    const std::scoped_lock lock(chip_.mutex);
    apply(settings);
  }

  GridCounts last_counts() const override { return latest_counts; }

  bool last_launch_wrote(const void* value, i64 bytes) const override {
    const std::scoped_lock lock(chip_.mutex);
    const Block& block = chip_.memory.require(value, bytes, "a check reads");
    return !chip_.settings.checks ||
           block.shadow.is_written_since(block.offset_of(value), bytes, latest_start);
  }

 private:
  void apply(const EmulatorSettings& settings) {
    chip_.settings = settings;
    info_.architecture = concat(settings.columns, "x", settings.rows, " tiles");
    info_.min_group_size = info_.max_group_size = settings.columns * settings.rows;
    info_.scratchpad_bytes = settings.scratchpad_bytes;
  }

  DeviceInfo info_;
  mutable Chip chip_;
};

backend::Discovery discover() {
  backend::Discovery discovery;
  discovery.devices.push_back(
      std::make_unique<EmuDevice>(backend::host_memory() / kShareOfHostMemory));
  return discovery;
}

}  // namespace
}  // namespace smalt::emu

SMALT_BACKEND(smalt::emu::discover)
