#include "smalt/backend/threads.hpp"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <exception>
#include <mutex>
#include <span>
#include <system_error>
#include <thread>

#include "runtime/openmp.hpp"
#include "smalt/interrupt.hpp"
#include "smalt/settings.hpp"

namespace smalt::backend {
namespace {

// Launches come in bursts, and waking a sleeping thread costs more than a small kernel.
constexpr std::chrono::microseconds kSpinBeforeSleep{200};

constexpr std::size_t kCacheLine = 64;

// Thread t of n starts with tasks t, t + n, ... So a chain of like launches finds its data in the
// same cores' caches, and threads contend for a counter only when they come to help each other.
struct alignas(kCacheLine) Share {
  std::atomic<i64> next = 0;
};

class Job {
 public:
  Job(i64 count, void (*task)(const void*, i64), const void* context)
      : count_(count), task_(task), context_(context) {}

  void divide(std::span<Share> shares) {
    shares_ = shares.first(std::min(shares.size(), static_cast<std::size_t>(count_)));
    i64 first = 0;
    for (Share& share : shares_) share.next.store(first++, std::memory_order_relaxed);
  }

  void work(int thread) noexcept {
    guarded([&] {
      const i64 step = std::ssize(shares_);
      for (i64 turn = 0; turn < step; ++turn) {
        std::atomic<i64>& next = shares_[(thread + turn) % step].next;
        while (next < count_ && !failed_) {
          if (const i64 index = next.fetch_add(step); index < count_) task_(context_, index);
        }
      }
    });
  }

  // A worker hears of the caller's interrupt as the job's failure.
  void work_for_the_caller(int thread) noexcept {
    const InterruptScope scope(
        [](void* job) {
          if (static_cast<Job*>(job)->failed_) throw std::runtime_error("the job has ended");
        },
        this);
    work(thread);
  }

  void check_interrupt() noexcept {
    if (!failed_) guarded(smalt::check_interrupt);
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  template <class Step>
  void guarded(const Step& step) noexcept {
    try {
      step();
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  i64 count_;
  void (*task_)(const void*, i64);
  const void* context_;
  std::span<Share> shares_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
};

// Never destroyed: its threads sleep through the process's exit.
class Pool {
 public:
  // False, having done nothing, if the pool is busy.
  bool run(Job& job, int threads) {
    if (busy_.exchange(true)) return false;
    job.divide(std::span(shares_).first(threads));
    job_ = &job;
    if (!run_on_openmp_team(threads, [&](int thread) { thread == 0 ? lead(job) : help(thread); })) {
      run_on_own_threads(job, threads);
    }
    busy_ = false;
    return true;
  }

 private:
  // The caller works too, and does not wait for a worker that is slow to wake.
  void run_on_own_threads(Job& job, int threads) {
    if (threads != threads_) resize(threads);
    ++generation_;
    if (sleepers_ > 0) {
      mutex_.lock();  // A worker that has counted itself is now waiting.
      mutex_.unlock();
      wake_.notify_all();
    }
    lead(job);
  }

  void help(int worker) {
    ++inside_;  // Before reading job_, so that run() cannot return while we hold its job.
    if (Job* job = job_) job->work_for_the_caller(worker);
    --inside_;
  }

  void lead(Job& job) {
    job.work(0);
    job_ = nullptr;
    while (inside_ > 0) {
      job.check_interrupt();
      std::this_thread::yield();
    }
  }

  // Workers beyond the number sleep until it grows again.
  void resize(int threads) {
    const std::scoped_lock lock(mutex_);
    threads_ = threads;
    resized_.notify_all();
    try {
      for (; started_ < threads; ++started_) {
        std::thread([this, worker = started_] { serve(worker); }).detach();
      }
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The system allows no more threads. Results do not depend on how many there are.
    }
  }

  [[noreturn]] void serve(int worker) {
    sigset_t interrupts;
    sigemptyset(&interrupts);
    sigaddset(&interrupts, SIGINT);
    pthread_sigmask(SIG_BLOCK, &interrupts, nullptr);
    pthread_setname_np(pthread_self(), "smalt-worker");
    for (u64 seen = 0;;) {
      await_generation_after(seen);
      if (worker >= threads_) {
        std::unique_lock lock(mutex_);
        resized_.wait(lock, [&] { return worker < threads_; });
      }
      seen = generation_;
      help(worker);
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
  int started_ = 1;  // Counting the caller.
  std::atomic<int> threads_ = 1;
  std::atomic<Job*> job_ = nullptr;
  alignas(kCacheLine) std::atomic<u64> generation_ = 0;  // Idle workers spin on it.
  alignas(kCacheLine) std::atomic<int> inside_ = 0;
  std::array<Share, kMaxThreads> shares_;
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable resized_;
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

int thread_count() { return std::clamp(settings().num_threads.get(), 1, kMaxThreads); }

void run_tasks(i64 count, void (*task)(const void*, i64), const void* context, int threads) {
  Job job(count, task, context);
  if (count > 1 && threads > 1 && pool().run(job, std::min(threads, kMaxThreads))) {
    return job.rethrow();
  }
  for (i64 index = 0; index < count; ++index) task(context, index);
}

void parallel_copy(void* to, const void* from, i64 bytes) {
  const InterruptScope uninterrupted;  // Callers hold locks.
  constexpr i64 kPiece = i64{512} << 10;
  parallel_for(ceil_div(bytes, kPiece), [&](i64 piece) {
    const i64 first = piece * kPiece;
    std::memcpy(static_cast<u8*>(to) + first, static_cast<const u8*>(from) + first,
                static_cast<std::size_t>(std::min(kPiece, bytes - first)));
  });
}

}  // namespace smalt::backend
