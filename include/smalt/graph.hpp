// Record a step once, and replay it with one call. See docs/recording.md.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "smalt/queue.hpp"

namespace smalt {

namespace detail {
class GraphState;
}

// A shared handle to recorded work. While it lasts, so does all of Smalt's memory that the work
// uses, even if its buffer or model has been destroyed.
class SMALT_API Graph {
 public:
  explicit Graph(std::shared_ptr<detail::GraphState> state) : state_(std::move(state)) {}

  // Repeats the work on the queue that it began on, in order with the others that it used. No
  // interrupt cuts it short.
  void operator()() const;

 private:
  std::shared_ptr<detail::GraphState> state_;
};

// Notes the launches, copies and fills that this thread makes while it lives. Queue::record_graph
// is the usual way to use one; the rest is for code whose host part must keep up with the replays.
class SMALT_API Recorder {
 public:
  using Task = std::function<void(const Queue&)>;

  enum class Mode : u8 {
    run,      // The work also takes effect, and a refusal throws.
    attempt,  // As `run`, but after a refusal the work goes on, and only finish() throws.
    defer,    // As `run`, but only replays do the work.
  };

  explicit Recorder(Mode mode = Mode::run);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  // Ends the recording. Throws if it is empty, or if a refusal was caught and ignored.
  Graph finish();
  // The first reason given to refuse(), or empty.
  std::string_view refusal() const;
  bool defers() const;

  // This thread's, or null.
  static Recorder* current();
  // Throws if this thread is recording. `reason` completes "this cannot be recorded, because".
  static void refuse(std::string_view reason);
  static void refuse_upload() {
    refuse("it copies values from the host; do that before each replay");
  }
  static void refuse_download() {
    refuse("it reads a result on the host; return it, and read it after a replay");
  }
  // Runs `task` now and, if this thread is recording, at this point of each replay. On a GPU that
  // costs a replay one more submission.
  static void repeat(const Queue& queue, Task task);

  // These last as long as the graph. The address may be anywhere within a Buffer.
  void hold(std::shared_ptr<void> owner);
  void hold_buffer(const void* address);
  // What was put here earlier in this recording under the same key, or null.
  std::shared_ptr<void>& attachment(const void* key);

  void before_each_replay(Task task);
  void after_each_replay(Task task);

  // Work in its scope is not recorded, as suits a step's one-time preparations.
  class SMALT_API Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    Recorder* paused_;
  };

  detail::GraphState& state() const { return *state_; }

 private:
  void stop() noexcept;

  std::shared_ptr<detail::GraphState> state_;
};

}  // namespace smalt
