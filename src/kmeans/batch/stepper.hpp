// Launching a kernel of several steps: all at once where that is quicker, and else step by step.
#pragma once

#include "smalt/backend/tuned_batches.hpp"

namespace smalt::kmeans {

// The longest step of one task: so many pieces, each of so many simple operations.
struct StepSize {
  i64 pieces;
  i64 work_per_piece;
};

class Stepper {
 public:
  // `may_be_whole` says whether the kernel can take all its steps in one launch.
  Stepper(Queue queue, const SteppedKernel& kernel, i64 tasks, StepSize size,
          bool may_be_whole = true)
      : queue_(std::move(queue)),
        kernel_(kernel),
        tasks_(tasks),
        pieces_(size.pieces),
        slots_(i64{queue_.device().info().compute_units} * kernel.groups_per_unit),
        scratch_bytes_(kernel.scratch_bytes) {
    // A group does this much in the time of a step's launches. Beyond the other limit, launches
    // cost nothing by comparison, and leave the host chances to be interrupted.
    const double launch_work = queue_.device().info().throughput.runs_behind_host ? 0x1p20 : 0;
    constexpr i64 kLongestStep = i64{1} << 25;
    const double saved = Sharing::of(1, tasks, pieces_, slots_).time -
                         Sharing::quickest(tasks, pieces_, slots_).time;
    is_whole_ = may_be_whole && saved * static_cast<double>(size.work_per_piece) <= launch_work &&
                size.pieces * size.work_per_piece <= kLongestStep;
  }

  // Whether one launch takes all the steps, with a group for each task.
  bool is_whole() const { return is_whole_; }
  // For the longest step, if so many of the tasks have anything left to do.
  i64 parts(i64 running) const { return Sharing::quickest(running, pieces_, slots_).parts; }

  // Gives the steps more scratchpad, if there is room.
  bool widen_scratch(i64 bytes) {
    bytes = round_up(bytes, Group::kScratchAlignment);
    if (scratch_bytes_ + bytes > kernel_.scratch_room) return false;
    scratch_bytes_ += bytes;
    return true;
  }

  // Finds the memory for an arena that has been laid out: the scratchpad, if it fits and need not
  // outlast a launch. `copy` then gets room for `values`, if those fit too.
  template <class T>
  void place(Arena& arena, Slot<T>& copy, i64 values) {
    if (place(arena) && widen_scratch(round_up(values * i64{sizeof(T)}, Arena::kAlignment)))
      arena.add(copy, values);
  }
  bool place(Arena& arena) {
    if (is_whole_ && widen_scratch(arena.bytes)) return true;
    memory_ = Buffer<u8>(queue_, tasks_ * arena.bytes);
    arena.memory = memory_.view();
    return false;
  }

  template <class Arguments>
  void launch(Arguments arguments, u32 steps = Steps::kAll, i64 parts = 1) const {
    arguments.steps = {steps, static_cast<u32>(parts)};
    queue_.launch(*kernel_.kernel, arguments,
                  {.groups = tasks_ * parts, .scratch_bytes = scratch_bytes_});
  }

 private:
  Queue queue_;
  SteppedKernel kernel_;
  i64 tasks_;
  i64 pieces_;
  i64 slots_;
  i64 scratch_bytes_;
  bool is_whole_;
  Buffer<u8> memory_;
};

}  // namespace smalt::kmeans
