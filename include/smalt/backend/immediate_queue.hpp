// A base for queues that work in host memory and have finished each call when it returns.
#pragma once

#include "smalt/backend/backend.hpp"

namespace smalt::backend {

class SMALT_API ImmediateQueue : public Queue {
 public:
  void upload(void* device, const void* host, i64 bytes) override { copy(device, host, bytes); }
  void download(void* host, const void* device, i64 bytes) override { copy(host, device, bytes); }
  void copy(void* to, const void* from, i64 bytes) override;
  void fill(void* device, u8 byte, i64 bytes) override;
  std::shared_ptr<Event> record(bool timed) override;
  void wait(Event& /*event*/) override {}
  void synchronize() override {}
};

}  // namespace smalt::backend
