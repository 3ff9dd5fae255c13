// Work that waits for a kernel to compile.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <future>
#include <mutex>

namespace smalt::cuda {

// A program on the PyTorch device names its kernels one at a time, so waiting for each would
// compile them in turn. Instead a launch whose kernel is not ready is held here, with all that
// comes after it on the device, and the program runs on to name the next. Nobody can tell: whatever
// could observe the work, such as a copy or an event, first calls finish().
class Backlog {
 public:
  bool is_empty() const { return size_.load(std::memory_order_acquire) == 0; }

  // `work` is called once `needed`, if that is valid, is ready. It may not use the backlog.
  void add(std::shared_future<void> needed, std::function<void()> work);

  // An interrupt may end the wait, and loses nothing.
  void finish() {
    if (!is_empty()) wait_for_all();
  }

  // For destructors, which no interrupt may end.
  void finish_uninterrupted();

 private:
  struct Entry {
    std::shared_future<void> needed;
    std::function<void()> work;
  };

  // Returns what the first entry that is left needs, if any is.
  std::shared_future<void> do_what_is_ready();
  void wait_for_all();

  std::mutex mutex_;
  std::deque<Entry> entries_;
  std::atomic<std::size_t> size_ = 0;  // Counts an entry until its work has returned.
};

}  // namespace smalt::cuda
