#include "runtime/keep_alive.hpp"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <system_error>
#include <thread>
#include <utility>

#include "runtime/state.hpp"

namespace smalt::detail {
namespace {

// Recording and polling a GPU's event takes microseconds, so calls in quick succession share one.
constexpr std::chrono::microseconds kBetweenEvents{100};
// Releasing an owner may take Python's GIL from the caller, so a queue must be quiet this long.
constexpr std::chrono::milliseconds kQuiet{4};

class Sweeper {
 public:
  static Sweeper& instance() {
    static Sweeper* const sweeper = [] {
      // A child has no such thread, and cannot use the GPUs that the parent's was watching.
      pthread_atfork(nullptr, nullptr, [] { new (&instance()) Sweeper; });
      // Drivers must not be called while they shut down.
      std::atexit([] { instance().stop(); });
      return new Sweeper;
    }();
    return *sweeper;
  }

  void watch(std::shared_ptr<QueueState> queue) {
    const std::scoped_lock lock(mutex_);
    arrivals_.push_back(std::move(queue));
    wake_.notify_one();
    try {
      if (!started_) std::thread([this] { serve(); }).detach();
      started_ = true;
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): later calls release too.
    }
  }

 private:
  [[noreturn]] void serve() {
    pthread_setname_np(pthread_self(), "smalt-sweeper");
    for (std::vector<std::shared_ptr<QueueState>> queues;;) {
      {
        std::unique_lock lock(mutex_);
        wake_.wait(lock, [&] { return !queues.empty() || !arrivals_.empty(); });
        std::ranges::move(arrivals_, std::back_inserter(queues));
        arrivals_.clear();
      }
      std::this_thread::sleep_for(kQuiet);
      const std::scoped_lock lock(sweeping_);
      std::erase_if(queues, [](const auto& queue) { return !queue->kept.sweep(); });
    }
  }

  // The thread may be waiting for an interpreter that has gone, and then never lets go.
  void stop() {
    [[maybe_unused]] const bool idle =
        sweeping_.try_lock_until(std::chrono::system_clock::now() + 25 * kQuiet);
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::shared_ptr<QueueState>> arrivals_;
  bool started_ = false;
  std::timed_mutex sweeping_;
};

}  // namespace

void KeptAlive::add(std::shared_ptr<void> owner) {
  // Only the sweeper would mark the last of them, and it may not touch a stream that can die.
  const bool shares =
      queue_.is_lasting && queue_.device.backend->info().throughput.runs_behind_host;
  Owners owners;
  {
    const auto now = Clock::now();
    const std::scoped_lock lock(queue_.device.mutex);
    unmarked_.push_back(std::move(owner));
    if (shares && is_watched_ && now - last_marked_ < kBetweenEvents) return;
    last_marked_ = now;
    owners.swap(unmarked_);
  }
  // A graph runs later and many times, so the program that captures it keeps its arrays.
  if (queue_.backend->is_capturing()) return;
  release_finished();
  mark(std::move(owners));
}

void KeptAlive::mark(Owners owners) {
  std::shared_ptr<backend::Event> until = queue_.backend->record(false);
  // A GPU has hardly ever finished what it was just given.
  if (!queue_.device.backend->info().throughput.runs_behind_host && until->done()) return;
  {
    const std::scoped_lock lock(queue_.device.mutex);
    held_.push_back({std::move(until), std::move(owners)});
    if (std::exchange(is_watched_, true)) return;
  }
  Sweeper::instance().watch(queue_.shared_from_this());
}

void KeptAlive::release_finished() {
  // Owners die after the lock is gone: their destructors may take others, such as Python's.
  std::vector<Held> finished;
  const std::scoped_lock lock(queue_.device.mutex);
  while (!held_.empty() && held_.front().until->done()) {
    finished.push_back(std::move(held_.front()));
    held_.pop_front();
  }
}

KeptAlive::Owners KeptAlive::take_unmarked() {
  const std::scoped_lock lock(queue_.device.mutex);
  return std::exchange(unmarked_, {});
}

bool KeptAlive::sweep() {
  std::deque<Held> lost;
  try {
    {
      const std::scoped_lock lock(queue_.device.mutex);
      if (Clock::now() - last_marked_ < kQuiet) return true;
    }
    queue_.device.backend->enter_background_thread();
    if (queue_.is_lasting && !queue_.backend->is_capturing()) {
      if (Owners owners = take_unmarked(); !owners.empty()) mark(std::move(owners));
    }
    release_finished();
  } catch (const std::exception&) {
    // The device has failed, which its next call reports, and will touch the arrays no more.
    const Owners unmarked = take_unmarked();
    const std::scoped_lock lock(queue_.device.mutex);
    lost.swap(held_);
  }
  const std::scoped_lock lock(queue_.device.mutex);
  is_watched_ = !held_.empty() || !unmarked_.empty();
  return is_watched_;
}

}  // namespace smalt::detail
