#include "smalt/backend/immediate_queue.hpp"

#include <chrono>
#include <cstring>

#include "smalt/backend/threads.hpp"

namespace smalt::backend {
namespace {

class PastEvent final : public Event {
 public:
  bool done() override { return true; }
  void wait() override {}
  double seconds_since(Event& earlier) override {
    return std::chrono::duration<double>(time_ - dynamic_cast<PastEvent&>(earlier).time_).count();
  }

 private:
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
};

}  // namespace

void ImmediateQueue::copy(void* to, const void* from, i64 bytes) { parallel_copy(to, from, bytes); }

void ImmediateQueue::fill(void* device, u8 byte, i64 bytes) {
  std::memset(device, byte, static_cast<std::size_t>(bytes));
}

std::shared_ptr<Event> ImmediateQueue::record(bool /*timed*/) {
  return std::make_shared<PastEvent>();
}

}  // namespace smalt::backend
