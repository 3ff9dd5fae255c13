#include <utility>

#include "runtime/recording/graph_state.hpp"

namespace smalt {
namespace {

thread_local Recorder* this_thread = nullptr;

}  // namespace

void Graph::operator()() const { state_->replay(); }

Graph Queue::record_graph(const std::function<void()>& step) const {
  Recorder::refuse("it records a graph of its own; call its step instead");
  step();
  Recorder recorder;
  recorder.state().enter(*this);
  step();
  return recorder.finish();
}

Recorder::Recorder(Mode mode) : state_(std::make_shared<detail::GraphState>(mode)) {
  refuse("it records a graph of its own; call its step instead");
  this_thread = this;
}

Recorder::~Recorder() { stop(); }

void Recorder::stop() noexcept {
  if (this_thread == this) this_thread = nullptr;
}

Graph Recorder::finish() {
  stop();
  state_->finish();
  return Graph(state_);
}

std::string_view Recorder::refusal() const { return state_->refusal(); }

bool Recorder::defers() const { return state_->defers(); }

Recorder* Recorder::current() { return this_thread; }

void Recorder::refuse(std::string_view reason) {
  if (this_thread != nullptr) this_thread->state_->refuse(reason);
}

void Recorder::repeat(const Queue& queue, Task task) {
  detail::GraphState* const recording = detail::recording_on(queue);
  if (!detail::is_deferred(recording)) {
    const Pause pause;
    task(queue);
  }
  if (recording != nullptr) recording->add_task(std::move(task));
}

void Recorder::hold(std::shared_ptr<void> owner) { state_->owners.push_back(std::move(owner)); }

void Recorder::hold_buffer(const void* address) { state_->hold_buffer(address); }

std::shared_ptr<void>& Recorder::attachment(const void* key) { return state_->attachments[key]; }

void Recorder::before_each_replay(Task task) { state_->before.push_back(std::move(task)); }

void Recorder::after_each_replay(Task task) { state_->after.push_back(std::move(task)); }

Recorder::Pause::Pause() : paused_(std::exchange(this_thread, nullptr)) {}

Recorder::Pause::~Pause() { this_thread = paused_; }

}  // namespace smalt
