#include "smalt/queue.hpp"

#include <algorithm>
#include <utility>

#include "runtime/jit/rehearsal.hpp"
#include "runtime/recording/graph_state.hpp"
#include "runtime/state.hpp"
#include "runtime/trace.hpp"
#include "smalt/error.hpp"

namespace smalt {
namespace detail {

// A caller's stream may be gone by now. Freeing its blocks waits for the whole device.
QueueState::~QueueState() {
  try {
    if (is_lasting) backend->synchronize();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next call reports it.
  }
  device.allocator.release(this);
}

}  // namespace detail

namespace {

void refuse_if_captured(const Queue& queue, std::string_view reason) {
  if (!queue.is_captured()) return;
  throw std::runtime_error(concat("this cannot be captured in a CUDA graph, because ", reason));
}

}  // namespace

bool Event::done() const { return event_->done(); }

void Event::wait() const { event_->wait(); }

double Event::seconds_since(const Event& earlier) const {
  wait();
  return event_->seconds_since(earlier.backend());
}

Device Queue::device() const { return Device(state_->device); }

backend::Queue& Queue::backend() const { return *state_->backend; }

void Queue::launch_bytes(const Kernel& kernel, std::span<const std::byte> arguments,
                         LaunchShape shape) const {
  constexpr i64 kMaxGroups = 0x7fffffff;
  const DeviceInfo& info = device().info();
  if (shape.groups < 0 || shape.groups > kMaxGroups) {
    throw std::invalid_argument(concat(kernel.source().name, " asks for ", shape.groups,
                                       " groups; a launch takes 0 to ", kMaxGroups));
  }
  if (shape.scratch_bytes < 0 || shape.scratch_bytes > info.scratchpad_bytes) {
    throw std::invalid_argument(concat(kernel.source().name, " asks for ", shape.scratch_bytes,
                                       " bytes of scratchpad, but ", info.name, " has ",
                                       info.scratchpad_bytes));
  }
  if (shape.groups == 0 || note_if_rehearsing(*this, kernel)) return;
  shape.group_size =
      round_up(std::clamp(shape.group_size, 1, info.max_group_size), info.min_group_size);
  const backend::Launch launch{kernel.source(), kernel.load(device()), arguments, shape};
  detail::GraphState* const recording = detail::recording_on(*this);
  if (!detail::is_deferred(recording)) detail::launch_traced(*this, launch);
  if (recording != nullptr) recording->add_launch(launch);
}

void Queue::upload(void* device, const void* host, i64 bytes) const {
  if (bytes <= 0) return;
  Recorder::refuse_upload();
  refuse_if_captured(*this, "it copies values from the host; keep its arrays on the GPU");
  backend().upload(device, host, bytes);
}

void Queue::download(void* host, const void* device, i64 bytes) const {
  if (bytes > 0) {
    Recorder::refuse_download();
    refuse_if_captured(*this, "it reads a result on the host; read that after a replay");
    backend().download(host, device, bytes);
  }
  state_->kept.release_finished();
}

void Queue::copy(void* to, const void* from, i64 bytes) const {
  if (bytes <= 0) return;
  detail::GraphState* const recording = detail::recording_on(*this);
  if (!detail::is_deferred(recording)) backend().copy(to, from, bytes);
  if (recording != nullptr) recording->add_copy(to, from, bytes);
}

void Queue::fill(void* device, u8 byte, i64 bytes) const {
  if (bytes <= 0) return;
  detail::GraphState* const recording = detail::recording_on(*this);
  if (!detail::is_deferred(recording)) backend().fill(device, byte, bytes);
  if (recording != nullptr) recording->add_fill(device, byte, bytes);
}

Event Queue::record() const { return Event(backend().record(false)); }

Event Queue::record_timed() const { return Event(backend().record(true)); }

void Queue::wait(const Event& event) const { backend().wait(event.backend()); }

void Queue::synchronize() const {
  refuse_if_captured(*this, "it waits for the GPU; do that after a replay");
  const detail::KeptAlive::Owners finishing = state_->kept.take_unmarked();
  backend().synchronize();
  state_->kept.release_finished();
  detail::release_dead_captures();
}

void Queue::keep_alive(std::shared_ptr<void> owner) const { state_->kept.add(std::move(owner)); }

QueueVisit::QueueVisit(Queue home, Queue guest) : home_(std::move(home)), guest_(std::move(guest)) {
  if (home_ == guest_) return;
  detail::recording_on(guest_);  // Replays must visit too.
  detail::recording_on(home_);
  if (!guest_.is_captured()) {
    refuse_if_captured(home_, "one of its arrays is on a stream that is not being captured");
  } else if (!home_.is_captured()) {
    return;
  }
  guest_.wait(home_.record());
  is_ordered_ = true;
}

QueueVisit::~QueueVisit() {
  try {
    if (is_ordered_) home_.wait(guest_.record());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next call reports it.
  }
}

}  // namespace smalt
