#include "smalt/backend/background.hpp"

#include <unistd.h>

#include <semaphore>
#include <thread>
#include <utility>
#include <vector>

#include "smalt/backend/host.hpp"
#include "smalt/interrupt.hpp"

namespace smalt::backend {
namespace {

// One thread's. The main thread's are destroyed before any static object is.
class BackgroundTasks {
 public:
  BackgroundTasks() = default;
  BackgroundTasks(const BackgroundTasks&) = delete;
  BackgroundTasks& operator=(const BackgroundTasks&) = delete;
  ~BackgroundTasks() {
    forget_ended();
    for (const std::shared_future<void>& task : tasks_) task.wait();
  }

  void add(const std::shared_future<void>& task) {
    forget_ended();
    tasks_.push_back(task);
  }

 private:
  // In a forked child, the parent's never end.
  void forget_ended() {
    if (std::exchange(process_, getpid()) != getpid()) tasks_.clear();
    std::erase_if(tasks_, has_ended);
  }

  pid_t process_ = getpid();
  std::vector<std::shared_future<void>> tasks_;
};

}  // namespace

// Compiling is brief, so it ignores a limit on threads, such as the one that torchrun sets.
std::shared_future<void> in_background(std::function<void()> task) {
  static auto& processors = *new std::counting_semaphore<>(host_processors());
  thread_local BackgroundTasks own;
  std::packaged_task<void()> packaged(std::move(task));
  std::shared_future<void> end = packaged.get_future().share();
  std::thread([packaged = std::move(packaged)]() mutable {
    processors.acquire();
    packaged();
    processors.release();
  }).detach();
  own.add(end);
  return end;
}

void wait_for_end(const std::shared_future<void>& task) {
  constexpr std::chrono::milliseconds kBetweenPolls(50);
  while (task.wait_for(kBetweenPolls) != std::future_status::ready) check_interrupt();
}

}  // namespace smalt::backend
