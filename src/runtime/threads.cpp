#include "smalt/backend/threads.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <exception>
#include <fstream>
#include <mutex>
#include <system_error>
#include <thread>

#include "smalt/backend/environment.hpp"

namespace smalt::backend {
namespace {

// Launches come in bursts, and waking a sleeping thread costs more than a small kernel.
constexpr std::chrono::microseconds kSpinBeforeSleep{200};

int available_processors() {
  cpu_set_t allowed;
  long count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                   ? CPU_COUNT(&allowed)
                   : static_cast<long>(std::thread::hardware_concurrency());
  long quota = 0;
  long period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && quota > 0 && period > 0) {
    count = std::min(count, ceil_div(quota, period));
  }
  return static_cast<int>(std::max(count, 1L));
}

class Job {
 public:
  Job(i64 count, void (*task)(const void*, i64), const void* context)
      : count_(count), task_(task), context_(context) {}

  void work() noexcept {
    try {
      for (i64 index = next_++; index < count_; index = next_++) task_(context_, index);
    } catch (...) {
      next_ = count_;
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  i64 count_;
  void (*task_)(const void*, i64);
  const void* context_;
  std::atomic<i64> next_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
};

// Never destroyed: its threads sleep through the process's exit.
class Pool {
 public:
  // The caller works too, and does not wait for a worker that is slow to wake.
  void run(Job& job) {
    if (busy_.exchange(true)) return job.work();
    if (!started_) start_workers();
    job_ = &job;
    ++generation_;
    if (sleepers_ > 0) {
      const std::scoped_lock lock(mutex_);
      wake_.notify_all();
    }
    job.work();
    job_ = nullptr;
    while (inside_ > 0) std::this_thread::yield();
    busy_ = false;
  }

 private:
  void start_workers() {
    started_ = true;
    try {
      for (int worker = 1; worker < thread_count(); ++worker) {
        std::thread([this] { serve(); }).detach();
      }
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The system allows no more threads. Results do not depend on how many there are.
    }
  }

  [[noreturn]] void serve() {
    sigset_t interrupts;
    sigemptyset(&interrupts);
    sigaddset(&interrupts, SIGINT);
    pthread_sigmask(SIG_BLOCK, &interrupts, nullptr);
    pthread_setname_np(pthread_self(), "smalt-worker");
    for (u64 seen = 0;;) {
      await_generation_after(seen);
      seen = generation_;
      ++inside_;  // Before reading job_, so that run() cannot return while we hold its job.
      if (Job* job = job_) job->work();
      --inside_;
    }
  }

  void await_generation_after(u64 seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinBeforeSleep;
    while (generation_ == seen && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
    }
    if (generation_ != seen) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, [&] { return generation_ != seen; });
    --sleepers_;
  }

  std::atomic<bool> busy_ = false;
  bool started_ = false;
  std::atomic<Job*> job_ = nullptr;
  std::atomic<u64> generation_ = 0;
  std::atomic<int> inside_ = 0;
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

Pool& pool() {
  static Pool* current = [] {
    // A forked child has none of the threads, and perhaps a locked mutex: it starts afresh.
    pthread_atfork(nullptr, nullptr, [] { new (&pool()) Pool; });
    return new Pool;
  }();
  return *current;
}

}  // namespace

int thread_count() {
  static const int count = static_cast<int>(
      environment_integer("SMALT_NUM_THREADS", 1, 1024).value_or(available_processors()));
  return count;
}

void run_tasks(i64 count, void (*task)(const void*, i64), const void* context) {
  Job job(count, task, context);
  if (count > 1 && thread_count() > 1) {
    pool().run(job);
  } else {
    job.work();
  }
  job.rethrow();
}

void parallel_copy(void* to, const void* from, i64 bytes) {
  constexpr i64 kPiece = i64{512} << 10;
  parallel_for(ceil_div(bytes, kPiece), [&](i64 piece) {
    const i64 first = piece * kPiece;
    std::memcpy(static_cast<u8*>(to) + first, static_cast<const u8*>(from) + first,
                static_cast<std::size_t>(std::min(kPiece, bytes - first)));
  });
}

}  // namespace smalt::backend
