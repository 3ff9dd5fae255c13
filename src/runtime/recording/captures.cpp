#include "runtime/recording/captures.hpp"

#include <atomic>
#include <list>

#include "runtime/fork_safety.hpp"
#include "runtime/recording/graph_state.hpp"
#include "runtime/state.hpp"

namespace smalt::detail {
namespace {

struct Capture {
  explicit Capture(u64 number) : id(number) {}

  u64 id;
  GraphState state{GraphState::Keeps::memory};
  std::atomic<bool> is_dead = false;
};

struct Captures {
  ForkSafeMutex mutex;
  std::list<Capture> all;  // The latest first.
};

Captures& captures() {
  static auto* const all = new Captures;  // Never destroyed: graphs may outlive main.
  return *all;
}

std::atomic<bool> any_dead_captures = false;

void note_death(void* capture) {
  static_cast<Capture*>(capture)->is_dead = true;
  any_dead_captures = true;
}

// Neither the default stream nor one of ours can be captured, so those cost no question.
u64 capture_id(const Queue& queue) {
  return queue.state().is_lasting ? 0 : queue.backend().capture_id();
}

}  // namespace

GraphState* capture_on(const Queue& queue) {
  const u64 id = capture_id(queue);
  if (id == 0) {
    release_dead_captures();
    return nullptr;
  }
  std::list<Capture> made;
  const std::scoped_lock lock(captures().mutex);
  for (Capture& capture : captures().all) {
    if (capture.id == id) return &capture.state;
  }
  Capture& capture = made.emplace_back(id);
  queue.backend().when_captured_graph_dies(note_death, &capture);
  captures().all.splice(captures().all.begin(), made);
  return &capture.state;
}

void release_dead_captures() noexcept {
  if (!any_dead_captures || !any_dead_captures.exchange(false)) return;
  std::list<Capture> dead;  // Their blocks are freed after the lock is gone.
  const std::scoped_lock lock(captures().mutex);
  std::list<Capture>& all = captures().all;
  for (auto next = all.begin(); next != all.end();) {
    if (const auto capture = next++; capture->is_dead) dead.splice(dead.end(), all, capture);
  }
}

}  // namespace smalt::detail

bool smalt::Queue::is_captured() const { return detail::capture_id(*this) != 0; }
