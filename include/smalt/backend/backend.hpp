// The contract between the runtime and a back end.
//
// A back end is a shared library named smalt_backend_NAME.so that defines SMALT_BACKEND. The
// runtime validates arguments, caches memory and traces; a back end only does the work, and throws
// standard exceptions. Any thread may call any method.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "smalt/launch.hpp"

namespace smalt::backend {

// Changes whenever anything in this folder or in the kernel language changes its layout.
inline constexpr int kInterfaceVersion = 4;

class SMALT_API Event {
 public:
  virtual ~Event() = default;
  virtual bool done() = 0;
  virtual void wait() = 0;
  virtual double seconds_since(Event& earlier) = 0;
};

struct Launch {
  const KernelSource& kernel;
  void* loaded;  // From Device::load.
  std::span<const std::byte> arguments;
  LaunchShape shape;  // Within the device's limits, with at least one group.
};

// See smalt::Queue for each method's meaning. Sizes are positive.
class SMALT_API Queue {
 public:
  virtual ~Queue() = default;
  virtual void launch(const Launch& launch) = 0;
  virtual void upload(void* device, const void* host, i64 bytes) = 0;
  virtual void download(void* host, const void* device, i64 bytes) = 0;
  virtual void copy(void* to, const void* from, i64 bytes) = 0;
  virtual void fill(void* device, u8 byte, i64 bytes) = 0;
  virtual std::shared_ptr<Event> record(bool timed) = 0;
  virtual void wait(Event& event) = 0;
  virtual void synchronize() = 0;
  // Whether work given now would go into, or would break, a graph that the caller is capturing.
  virtual bool is_capturing() { return false; }
  // A number of its own for each graph that the caller captures on this queue, and otherwise zero.
  virtual u64 capture_id() { return 0; }
  // During a capture: calls notify(object), on any thread, once that graph can run no more.
  virtual void when_captured_graph_dies(void (* /*notify*/)(void*), void* /*object*/) {}
};

// Work that has been given to queues once, to be given again in a single launch.
class SMALT_API Graph {
 public:
  virtual ~Graph() = default;
  // The launch's kernel outlives the graph, but its arguments do not outlive this call.
  virtual void add_launch(const Launch& launch) = 0;
  virtual void add_copy(void* to, const void* from, i64 bytes) = 0;
  virtual void add_fill(void* device, u8 byte, i64 bytes) = 0;
  // Does all of it in order, on any queue of the device, for as long as the graph lasts.
  virtual Launch finish() = 0;
};

class SMALT_API Device {
 public:
  virtual ~Device() = default;
  virtual const DeviceInfo& info() const = 0;

  // Aligned to 256 bytes. Null when memory has run out.
  virtual void* allocate(i64 bytes) = 0;
  // Must wait for work that may still use the block.
  virtual void free(void* block) noexcept = 0;
  // What no process is using, where that is known.
  virtual i64 free_memory() { return info().memory_bytes; }
  // A device that checks accesses declines the cache, to see each buffer's true size and life.
  virtual bool caches_memory() const { return true; }

  virtual std::unique_ptr<Queue> create_queue() = 0;
  // Zero names the default queue.
  virtual std::unique_ptr<Queue> adopt_queue(std::uintptr_t native_stream) = 0;

  // Without one, the runtime replays recorded work piece by piece.
  virtual std::unique_ptr<Graph> create_graph() { return nullptr; }

  // For APIs whose streams say which device they are on. The handle must be of this API.
  virtual bool owns_stream(std::uintptr_t /*native_stream*/) const { return false; }
  // Whether the handle means another stream on each thread.
  virtual bool is_per_thread(std::uintptr_t /*native_stream*/) const { return false; }
  // The calling thread is the runtime's own, and will poll events whatever the program is doing.
  virtual void enter_background_thread() {}

  // Makes a kernel launchable for the rest of the process. Never null.
  virtual void* load(const KernelSource& kernel) = 0;

  virtual void* extension(std::string_view /*interface*/) { return nullptr; }
};

struct Discovery {
  std::vector<std::unique_ptr<Device>> devices;
  std::string problem;        // Why there are no devices, and the remedy.
  bool unusable_gpu = false;  // Whether "auto" should warn of the problem.
};

}  // namespace smalt::backend

// Defines a module's entry points, given a function that returns its Discovery.
#define SMALT_BACKEND(discover)                                                      \
  extern "C" SMALT_API int smalt_interface_version() {                               \
    return ::smalt::backend::kInterfaceVersion;                                      \
  }                                                                                  \
  extern "C" SMALT_API void smalt_discover(::smalt::backend::Discovery* discovery) { \
    *discovery = discover();                                                         \
  }
