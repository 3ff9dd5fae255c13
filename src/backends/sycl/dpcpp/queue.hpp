// In-order SYCL queues and their events. SYCL's exceptions leave here as std::runtime_error.
#pragma once

#include <unistd.h>

#include <chrono>
#include <optional>

#include "backends/sycl/dpcpp/kernel_table.hpp"
#include "smalt/backend/backend.hpp"
#include "smalt/error.hpp"

namespace smalt::intel {

// The runtime's threads do not survive a fork, so a child would wait for ever.
inline const pid_t kOwner = getpid();

template <class Body>
decltype(auto) attempt(const Body& body, std::string_view action, std::string_view object = "") {
  if (getpid() != kOwner) {
    throw std::runtime_error("SYCL does not work in a forked process; use the 'spawn' method");
  }
  try {
    return body();
  } catch (const sycl::exception& error) {
    throw std::runtime_error(concat("SYCL could not ", action, object, ": ", error.what()));
  }
}

// Makes the next wait throw an error that arose on the device. SYCL's own handler would abort.
inline void rethrow_first(const sycl::exception_list& errors) {
  for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
}

inline auto command_of(const backend::Launch& launch) {
  return [&launch](sycl::handler& handler) {
    const LaunchShape& shape = launch.shape;
    const sycl::nd_range<1> range(shape.groups * shape.group_size, shape.group_size);
    reinterpret_cast<Entry>(launch.loaded)(handler, launch.arguments.data(), range,
                                           shape.scratch_bytes);
  };
}

class SyclEvent final : public backend::Event {
 public:
  using Clock = std::chrono::steady_clock;

  explicit SyclEvent(sycl::event event, std::optional<Clock::time_point> finished = {})
      : event_(std::move(event)), finished_(finished) {}

  const sycl::event& handle() const { return event_; }

  bool done() override {
    using namespace sycl::info;
    return attempt([&] { return event_.get_info<event::command_execution_status>(); },
                   "query an event") == event_command_status::complete;
  }

  void wait() override {
    attempt([&] { event_.wait_and_throw(); }, "finish earlier work");
  }

  double seconds_since(backend::Event& earlier) override {
    return 1e-9 *
           static_cast<double>(nanoseconds() - static_cast<SyclEvent&>(earlier).nanoseconds());
  }

 private:
  i64 nanoseconds() const {
    if (finished_) return std::chrono::nanoseconds(finished_->time_since_epoch()).count();
    return static_cast<i64>(attempt(
        [&] { return event_.get_profiling_info<sycl::info::event_profiling::command_end>(); },
        "time an event"));
  }

  sycl::event event_;
  std::optional<Clock::time_point> finished_;  // Where the device keeps no time.
};

class SyclQueue final : public backend::Queue {
 public:
  explicit SyclQueue(std::shared_ptr<sycl::queue> queue) : queue_(std::move(queue)) {}

  void launch(const backend::Launch& launch) override {
    attempt([&] { queue_->submit(command_of(launch)); }, "launch ", launch.kernel.name);
  }

  void upload(void* device, const void* host, i64 bytes) override { download(device, host, bytes); }
  void download(void* host, const void* device, i64 bytes) override {
    copy(host, device, bytes);
    synchronize();
  }
  void copy(void* to, const void* from, i64 bytes) override {
    attempt([&] { queue_->memcpy(to, from, bytes); }, "copy memory");
  }
  void fill(void* device, u8 byte, i64 bytes) override {
    attempt([&] { queue_->memset(device, byte, bytes); }, "fill memory");
  }

  std::shared_ptr<backend::Event> record(bool timed) override {
    return attempt([&] { return std::make_shared<SyclEvent>(timed ? stamp() : mark()); },
                   "record an event");
  }
  void wait(backend::Event& event) override {
    attempt([&] { queue_->ext_oneapi_submit_barrier({static_cast<SyclEvent&>(event).handle()}); },
            "wait for an event");
  }
  void synchronize() override {
    attempt([&] { queue_->wait_and_throw(); }, "finish earlier work");
  }

 private:
  SyclEvent mark() { return SyclEvent(queue_->ext_oneapi_submit_barrier()); }

  SyclEvent stamp() {
    if (queue_->get_device().has(sycl::aspect::ext_oneapi_queue_profiling_tag)) {
      return SyclEvent(sycl::ext::oneapi::experimental::submit_profiling_tag(*queue_));
    }
    queue_->wait_and_throw();
    return SyclEvent({}, SyclEvent::Clock::now());
  }

  std::shared_ptr<sycl::queue> queue_;
};

}  // namespace smalt::intel
