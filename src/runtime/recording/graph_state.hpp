// What a Recorder fills, and its Graph then replays.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "runtime/recording/captures.hpp"
#include "smalt/backend/backend.hpp"
#include "smalt/buffer.hpp"
#include "smalt/graph.hpp"

namespace smalt::detail {

// Work from several queues is replayed on one, in the order that it was given. Every wait for an
// event is then met, so events need no recording.
class GraphState {
 public:
  // A caller's capture has the work already.
  enum class Keeps : u8 { work_and_memory, memory };

  explicit GraphState(Keeps keeps) : keeps_(keeps) {}
  explicit GraphState(Recorder::Mode mode) : mode_(mode) {}
  GraphState(const GraphState&) = delete;
  GraphState& operator=(const GraphState&) = delete;
  ~GraphState();

  // Comes before any work on `queue` is done or added. Throws if it is of a second device.
  void enter(const Queue& queue);
  void add_launch(const backend::Launch& launch);
  void add_copy(void* to, const void* from, i64 bytes);
  void add_fill(void* device, u8 byte, i64 bytes);
  void add_task(Recorder::Task task);
  void hold_buffer(const void* address);
  // Remembers the reason, and throws unless this is only an attempt.
  void refuse(std::string_view reason);
  const std::string& refusal() const { return refusal_; }
  bool defers() const { return mode_ == Recorder::Mode::defer; }

  // Blocks that the step takes and frees serve its later work, and nobody else's.
  void* reuse_scratch(const QueueState* queue, i64 bytes);
  void note_scratch(void* block);
  bool keep_scratch(void* block, const ReturnToCache& give_back) noexcept;

  // After the recording has stopped.
  void finish();
  void replay() const;

  std::vector<Recorder::Task> before;
  std::vector<Recorder::Task> after;
  std::vector<std::shared_ptr<void>> owners;
  std::map<const void*, std::shared_ptr<void>> attachments;

 private:
  // Null if the back end replays work piece by piece.
  backend::Graph* open_graph();
  void close_graph();

  Keeps keeps_ = Keeps::work_and_memory;
  Recorder::Mode mode_ = Recorder::Mode::run;
  std::vector<Queue> queues_;
  std::vector<Recorder::Task> steps_;
  std::shared_ptr<backend::Graph> open_graph_;
  std::map<void*, KernelSource> kernels_;  // By their loaded code, which outlives the Kernel.
  std::vector<const void*> pinned_;
  std::set<void*> scratch_;
  std::multimap<std::pair<const QueueState*, i64>, Block> spare_scratch_;
  std::string refusal_;
};

// This thread's recording, entered with `queue`; or else the caller's capture on it; or null.
inline GraphState* recording_on(const Queue& queue) {
  Recorder* const recorder = Recorder::current();
  if (recorder == nullptr) return capture_on(queue);
  recorder->state().enter(queue);
  return &recorder->state();
}

inline bool is_deferred(const GraphState* recording) {
  return recording != nullptr && recording->defers();
}

}  // namespace smalt::detail
