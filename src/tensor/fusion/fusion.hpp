// Runs an expression graph: lays out its domain, and compiles a kernel for each kind of layout.
#pragma once

#include <future>
#include <map>
#include <mutex>

#include "smalt/queue.hpp"
#include "tensor/fusion/expression_graph.hpp"

namespace smalt::tensor {

struct FusedCall {
  struct Number {
    double real;
    i64 integer;
  };

  std::span<const i64> sizes;  // Of the domain.
  int reduced_rank = 0;        // Its last axes are the reduced ones.
  // For each of the graph's operands: its data, which a position does without; and its first
  // offset, followed by a stride for each axis. Both count elements, and neither is negative.
  std::span<void* const> data;
  std::span<const i64> places;
  std::span<const Number> numbers;
};

// Any thread may use one. It must last as long as the process, as its kernels do.
class SMALT_API Fusion {
 public:
  explicit Fusion(ExpressionGraph graph) : graph_(std::move(graph)) {}

  const ExpressionGraph& graph() const { return graph_; }

  // Starts to compile what such a call would launch. Of the data, only the alignment matters.
  void prepare(Device device, const FusedCall& call);
  // Waits for those compilations, and throws if one failed.
  void finish_preparing();

  // A store may share memory with a load only element for element, and in a graph without
  // reductions.
  void launch(const Queue& queue, const FusedCall& call);

 private:
  class Layout;

  // Also says whether it is new.
  std::pair<const Kernel&, bool> kernel_for(Device device, const Layout& layout);

  ExpressionGraph graph_;
  std::mutex mutex_;
  std::map<std::vector<int>, Kernel> kernels_;  // By Layout::key().
  std::vector<std::shared_future<void>> preparations_;
};

}  // namespace smalt::tensor
