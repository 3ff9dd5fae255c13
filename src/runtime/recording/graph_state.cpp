#include "runtime/recording/graph_state.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <list>

#include "runtime/fork_safety.hpp"
#include "runtime/recording/pins.hpp"
#include "runtime/trace.hpp"
#include "smalt/error.hpp"

namespace smalt::detail {
namespace {

constexpr const char* kRefused = "this cannot be recorded, because ";

}  // namespace

// The last replay may still be running. Smalt's own blocks are reused in their queues' order.
GraphState::~GraphState() {
  const Recorder::Pause pause;
  spare_scratch_.clear();
  unpin(pinned_);
  if (queues_.empty() || owners.empty()) return;
  try {
    queues_.front().keep_alive(std::make_shared<decltype(owners)>(std::move(owners)));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next call reports it.
  }
}

void GraphState::enter(const Queue& queue) {
  if (std::ranges::count(queues_, queue) > 0) return;
  if (queue.is_captured()) refuse("its stream is being captured in a CUDA graph already");
  if (!queues_.empty() && queues_.front().device() != queue.device()) {
    refuse(concat("it runs on ", queue.device().name(), ", and the step began on ",
                  queues_.front().device().name(), "; record each device's work apart"));
  }
  queues_.push_back(queue);
}

void GraphState::refuse(std::string_view reason) {
  if (refusal_.empty()) refusal_ = reason;
  if (mode_ != Recorder::Mode::attempt) throw std::runtime_error(concat(kRefused, reason));
  keeps_ = Keeps::memory;
}

void GraphState::hold_buffer(const void* address) {
  if (address == nullptr) return;
  pinned_.reserve(std::bit_ceil(pinned_.size() + 1));
  pin(address);
  pinned_.push_back(address);
}

backend::Graph* GraphState::open_graph() {
  if (!open_graph_) open_graph_ = queues_.front().device().backend().create_graph();
  return open_graph_.get();
}

void GraphState::close_graph() {
  if (!open_graph_) return;
  const backend::Launch whole = open_graph_->finish();
  steps_.emplace_back(
      [graph = std::move(open_graph_), whole](const Queue& queue) { launch_traced(queue, whole); });
}

void GraphState::add_launch(const backend::Launch& launch) {
  for (std::size_t at = 0; at + sizeof(void*) <= launch.arguments.size(); at += sizeof(void*)) {
    const void* word = nullptr;
    std::memcpy(static_cast<void*>(&word), &launch.arguments[at], sizeof word);
    hold_buffer(word);
  }
  if (keeps_ == Keeps::memory) return;
  const KernelSource& kernel = kernels_.try_emplace(launch.loaded, launch.kernel).first->second;
  if (backend::Graph* graph = open_graph()) {
    return graph->add_launch({kernel, launch.loaded, launch.arguments, launch.shape});
  }
  steps_.emplace_back(
      [&kernel, loaded = launch.loaded, shape = launch.shape,
       arguments = std::vector(launch.arguments.begin(), launch.arguments.end())](
          const Queue& queue) { launch_traced(queue, {kernel, loaded, arguments, shape}); });
}

void GraphState::add_copy(void* to, const void* from, i64 bytes) {
  hold_buffer(to);
  hold_buffer(from);
  if (keeps_ == Keeps::memory) return;
  if (backend::Graph* graph = open_graph()) return graph->add_copy(to, from, bytes);
  steps_.emplace_back([=](const Queue& queue) { queue.copy(to, from, bytes); });
}

void GraphState::add_fill(void* device, u8 byte, i64 bytes) {
  hold_buffer(device);
  if (keeps_ == Keeps::memory) return;
  if (backend::Graph* graph = open_graph()) return graph->add_fill(device, byte, bytes);
  steps_.emplace_back([=](const Queue& queue) { queue.fill(device, byte, bytes); });
}

void GraphState::add_task(Recorder::Task task) {
  if (keeps_ == Keeps::memory) return;
  close_graph();
  steps_.push_back(std::move(task));
}

void* GraphState::reuse_scratch(const QueueState* queue, i64 bytes) {
  // A capture belongs to no thread, so what was freed during it has gone to the pins.
  if (keeps_ == Keeps::memory) return take_pinned(scratch_, queue, bytes);
  auto spare = spare_scratch_.extract({queue, bytes});
  return spare ? spare.mapped().release() : nullptr;
}

void GraphState::note_scratch(void* block) {
  hold_buffer(block);
  scratch_.insert(block);
}

bool GraphState::keep_scratch(void* block, const ReturnToCache& give_back) noexcept {
  // A device that checks accesses must see each buffer's own life.
  if (!scratch_.contains(block) || !Queue(give_back.queue).device().backend().caches_memory()) {
    return false;
  }
  try {
    const auto spare = spare_scratch_.emplace(std::pair(give_back.queue.get(), give_back.bytes),
                                              Block(nullptr, give_back));
    spare->second.reset(block);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

void GraphState::finish() {
  if (!refusal_.empty()) {
    const bool has_thrown = mode_ != Recorder::Mode::attempt;
    throw std::runtime_error(
        concat(has_thrown ? "the step ignored an error: " : "", kRefused, refusal_));
  }
  close_graph();
  if (steps_.empty()) {
    throw std::invalid_argument(
        "the step gave Smalt no work, so there is nothing to replay; only calls that it makes on "
        "its own thread are recorded");
  }
}

void GraphState::replay() const {
  Recorder::refuse("it replays a graph; call that graph's step instead");
  const Queue& queue = queues_.front();
  {
    std::list<QueueVisit> visits;
    for (const Queue& other : std::span(queues_).subspan(1)) visits.emplace_back(other, queue);
    const Indivisible whole;
    for (const Recorder::Task& task : before) task(queue);
    for (const Recorder::Task& step : steps_) step(queue);
  }
  for (const Recorder::Task& task : after) task(queue);
}

}  // namespace smalt::detail
