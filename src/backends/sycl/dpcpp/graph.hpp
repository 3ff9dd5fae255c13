// Recorded work as a SYCL graph, which a queue takes in one submission.
#pragma once

#include <optional>

#include "backends/sycl/dpcpp/queue.hpp"

namespace smalt::intel {

class SyclGraph final : public backend::Graph {
 public:
  SyclGraph(const sycl::context& context, const sycl::device& device) : nodes_(context, device) {}

  void add_launch(const backend::Launch& launch) override { append(command_of(launch)); }
  void add_copy(void* to, const void* from, i64 bytes) override {
    append([&](sycl::handler& handler) { handler.memcpy(to, from, bytes); });
  }
  void add_fill(void* device, u8 byte, i64 bytes) override {
    append([&](sycl::handler& handler) { handler.memset(device, byte, bytes); });
  }

  backend::Launch finish() override {
    static const KernelSource kLabel{"Graph", "SYCL graph"};
    const Entry submit = [](sycl::handler& handler, const void* executable,
                            const sycl::nd_range<1>& /*range*/, i64 /*scratch_bytes*/) {
      handler.ext_oneapi_graph(*static_cast<const Executable*>(executable));
    };
    executable_ = attempt([&] { return nodes_.finalize(); }, "prepare a graph");
    return {
        kLabel, reinterpret_cast<void*>(submit), std::as_bytes(std::span(&*executable_, 1)), {}};
  }

 private:
  using State = sycl::ext::oneapi::experimental::graph_state;
  using Executable = sycl::ext::oneapi::experimental::command_graph<State::executable>;
  using Node = sycl::ext::oneapi::experimental::node;

  template <class Command>
  void append(const Command& command) {
    attempt(
        [&] {
          using After = sycl::ext::oneapi::experimental::property::node::depends_on;
          last_ = last_ ? nodes_.add(command, {After(*last_)}) : nodes_.add(command);
        },
        "add to a graph");
  }

  sycl::ext::oneapi::experimental::command_graph<State::modifiable> nodes_;
  std::optional<Node> last_;
  std::optional<Executable> executable_;
};

}  // namespace smalt::intel
