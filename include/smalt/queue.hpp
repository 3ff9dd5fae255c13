// In-order queues of work, and events between them.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <type_traits>

#include "smalt/launch.hpp"

namespace smalt {

class Graph;

namespace backend {
class Event;
class Queue;
}  // namespace backend
namespace detail {
struct QueueState;
}

// A point in a queue's work.
class SMALT_API Event {
 public:
  explicit Event(std::shared_ptr<backend::Event> event) : event_(std::move(event)) {}

  bool done() const;
  void wait() const;
  // Waits for this event. Both must come from Queue::record_timed on one device.
  double seconds_since(const Event& earlier) const;

  backend::Event& backend() const { return *event_; }

 private:
  std::shared_ptr<backend::Event> event_;
};

// A shared handle. Work runs in the order given; a GPU's calls return before it has run, and the
// CPU's after. Any thread may use a queue.
class SMALT_API Queue {
 public:
  explicit Queue(std::shared_ptr<detail::QueueState> state) : state_(std::move(state)) {}

  Device device() const;

  // Runs `arguments(group)` on every member of every group.
  template <class Arguments>
  void launch(const Arguments& arguments, LaunchShape shape) const {
    launch(kernel_of<Arguments>(), arguments, shape);
  }
  template <class Arguments>
  void launch(const Kernel& kernel, const Arguments& arguments, LaunchShape shape) const {
    static_assert(std::is_trivially_copyable_v<Arguments>, "kernels travel as bytes");
    launch_bytes(kernel, std::as_bytes(std::span(&arguments, 1)), shape);
  }
  void launch_bytes(const Kernel& kernel, std::span<const std::byte> arguments,
                    LaunchShape shape) const;

  // Has finished with `host` when it returns.
  void upload(void* device, const void* host, i64 bytes) const;
  // Waits for earlier work, and has filled `host` when it returns.
  void download(void* host, const void* device, i64 bytes) const;
  void copy(void* to, const void* from, i64 bytes) const;
  void fill(void* device, u8 byte, i64 bytes) const;

  Event record() const;
  Event record_timed() const;
  // Later work waits for `event`, which must be of the same back end. The host does not wait.
  void wait(const Event& event) const;
  void synchronize() const;

  // Calls `step` twice, to warm up and to record. Both calls take effect. See smalt/graph.hpp.
  Graph record_graph(const std::function<void()>& step) const;

  // Whether the caller is capturing this stream in a graph of its own, as torch.cuda.graph does.
  // Work then runs only when that graph does, which keeps every Buffer that the work uses. What
  // needs the host, such as a download, throws.
  bool is_captured() const;

  // Holds `owner` until the work given so far is done. It may then be released on another thread.
  void keep_alive(std::shared_ptr<void> owner) const;

  backend::Queue& backend() const;
  detail::QueueState& state() const { return *state_; }
  bool operator==(const Queue&) const = default;

 private:
  std::shared_ptr<detail::QueueState> state_;
};

// Lets `guest` use `home`'s buffers for a scope: the guest first waits for home's work, and home
// then waits for the guest's. Free when they are one queue. A guest that is being captured
// runs nothing now, so whoever launches its graph must order that.
class SMALT_API QueueVisit {
 public:
  QueueVisit(Queue home, Queue guest);
  QueueVisit(const QueueVisit&) = delete;
  QueueVisit& operator=(const QueueVisit&) = delete;
  ~QueueVisit();

 private:
  Queue home_;
  Queue guest_;
  bool is_ordered_ = false;
};

}  // namespace smalt
