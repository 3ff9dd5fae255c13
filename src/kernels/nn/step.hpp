// From partial sums to a gradient that is known to be finite. The count of steps lives on the
// device, so that the host need not wait to learn whether one was skipped.
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::nn {

// The slots of a trainer's status array.
enum StatusSlot : u8 { kStepsDone, kStepsSkipped, kStepRejected, kStatusSlots };

SMALT_INLINE void reject_step(const Group& group, View<i64> status) {
  if (!status.empty()) group.atomic_max(status, kStepRejected, 1);
}

// gradient = scale * the sum of the partials, or +=; the same for the loss, which follows the
// gradient in each. The order of the sum depends on `count` alone.
struct SumPartials {
  static constexpr const char* kHeader = "kernels/nn/step.hpp";
  static constexpr int kLanes = 8;  // Independent sums, which hide the latency of memory.
  static constexpr int kColumns = 32;
  static constexpr int kFew = 16;
  static constexpr i64 kScratchBytes = sizeof(float) * kLanes * kColumns;

  View<const float> partials;
  int count;
  i64 stride;  // A multiple of 16.
  float scale;
  bool accumulate;
  View<float> gradient;
  View<float> loss;  // Optional, as is the status.
  View<i64> status;

  void operator()(Group& group) const {
    if constexpr (target::Member::kSerial) return sum_in_runs(group);
    if (count <= kFew) return sum_few(group);
    constexpr int kBurst = 9;  // Loads in flight.
    const View<float> lanes = group.scratch<float>(kLanes * kColumns);
    const i64 length = gradient.size() + loss.size();
    for (const i64 task : group.tasks(ceil_div(length, kColumns))) {
      const i64 first = task * kColumns;
      for (const int cell : group.each(kLanes * kColumns)) {
        const i64 column = first + cell % kColumns;
        float sum = 0;
        for (int p = cell / kColumns; p < count && column < length; p += kLanes * kBurst) {
          SMALT_UNROLL
          for (int next = 0; next < kLanes * kBurst; next += kLanes) {
            sum += p + next < count ? partials[(p + next) * stride + column] : 0.F;
          }
        }
        lanes[cell] = sum;
      }
      group.barrier();
      for (const i64 column : group.each(min(length - first, i64{kColumns}))) {
        float total = 0;
        for (int lane = 0; lane < kLanes; ++lane) total += lanes[lane * kColumns + column];
        finish(group, first + column, total);
      }
      group.barrier();
    }
  }

 private:
  // A thread by itself wants long loops with no branch, which become vectors.
  SMALT_INLINE void sum_in_runs(const Group& group) const {
    constexpr i64 kRun = 256;
    const i64 length = gradient.size() + loss.size();
    const i64 share = round_up(ceil_div(length, group.count()), kRun);
    const i64 end = min((group.index() + 1) * share, length);
    for (i64 first = group.index() * share; first < end; first += kRun) {
      const i64 size = min(end - first, kRun);
      float totals[kRun] = {};
      for (int p = 0; p < count; ++p) {
        for (i64 i = 0; i < size; ++i) totals[i] += partials[p * stride + first + i];
      }
      const i64 weights = min(size, gradient.size() - first);
      u32 is_spoiled = 0;
      for (i64 i = 0; i < weights; ++i) is_spoiled |= u32{!update(gradient, first + i, totals[i])};
      if (is_spoiled != 0) reject_step(group, status);
      if (weights < size) finish(group, gradient.size(), totals[weights]);
    }
  }

  // A large model has few partial sums. Sharing those among lanes would be mostly barriers.
  SMALT_INLINE void sum_few(const Group& group) const {
    for (const i64 column : group.items(gradient.size() + loss.size())) {
      float terms[kFew];
      SMALT_UNROLL
      for (int p = 0; p < kFew; ++p) terms[p] = p < count ? partials[p * stride + column] : 0.F;
      float total = 0;
      SMALT_UNROLL
      for (const float term : terms) total += term;
      finish(group, column, total);
    }
  }

  SMALT_INLINE void finish(const Group& group, i64 column, float total) const {
    const View<float> result = column == gradient.size() ? loss : gradient.slice(column, 1);
    if (!update(result, 0, total)) reject_step(group, status);
  }

  // Returns whether the result is finite.
  SMALT_INLINE bool update(View<float> results, i64 index, float total) const {
    total = accumulate ? total * scale + results[index] : total * scale;
    results[index] = total;
    return is_finite(total);
  }
};

// Unlike an upload, it never waits, and a graph can record it.
struct SetWord {
  static constexpr const char* kHeader = "kernels/nn/step.hpp";

  View<i32> word;
  i32 value;

  void operator()(Group& group) const {
    for (const i64 i : group.items(word.size())) word[i] = value;
  }
};

// This many skipped steps in a row are a stall.
inline constexpr i64 kStallLength = 100;

// The slots of the record from which the host learns of stalls. Those after kStalls describe the
// step that completed the latest.
enum StallSlot : u8 {
  kStepsSeen,
  kStreakStart,  // How many steps came before the current run of skipped ones.
  kStalls,
  kBadInputRow,  // The first that is not finite, or -1.
  kBadTargetRow,
  kBadWeightRow,
  kLargestValue,  // A float's bits.
  kLossIsFinite,
  kHadBatch,  // Zero if the gradient came from the caller, so that no row could be examined.
  kStallSlots,
};

// What a train_step was given. The weights are optional.
struct Batch {
  Matrix input;
  Matrix target;
  Matrix weights;
};

// Counts the step, and clears its sums for the next.
struct FinishStep {
  static constexpr const char* kHeader = "kernels/nn/step.hpp";

  struct alignas(16) Quad {
    float values[4];
  };

  View<i64> status;
  View<i64> stalls;  // Optional. Without it, the rest is not used.
  View<Quad> gradient;
  View<i32> has_gradient;  // Whether there has been a backward pass besides the batch's.
  View<float> loss_sum;
  Batch batch;       // Only a train_step has this,
  View<float> loss;  // and this, to which the sum moves.

  void operator()(Group& group) const {
    for (const i64 i : group.items(gradient.size())) gradient[i] = Quad{};
    if (group.index() != 0) return;
    // The loads come before any store, so that a GPU waits for them all at once.
    const bool watches = !stalls.empty();
    const bool rejected = status[kStepRejected] != 0;
    const i64 done = status[kStepsDone];
    const i64 seen = watches ? stalls[kStepsSeen] + 1 : 0;
    const i64 streak_start = watches ? i64{stalls[kStreakStart]} : 0;
    const float total = watches ? float{loss_sum[0]} : 0;
    const bool idle = watches && loss.empty() && has_gradient[0] == 0;
    const bool stalled = rejected && seen - streak_start == kStallLength;
    group.barrier();
    if (stalled) examine_batch(group);
    if (group.rank() != 0) return;
    if (rejected) {
      status[kStepsSkipped] += 1;
      status[kStepRejected] = 0;
    } else if (!idle) {
      status[kStepsDone] = done + 1;
    }
    if (!watches) return;
    if (!loss.empty()) loss[0] = total;
    loss_sum[0] = 0;
    has_gradient[0] = 0;
    stalls[kStepsSeen] = seen;
    if (stalled) stalls[kStalls] += 1;
    if (idle) {  // It neither ends a run of skipped steps nor adds to it.
      stalls[kStreakStart] = streak_start + 1;
    } else if (stalled || !rejected) {
      stalls[kStreakStart] = seen;
    }
  }

 private:
  // By the time that the host hears of a stall, its batch may be gone.
  void examine_batch(Group& group) const {
    float largest = 0;
    const auto first_bad_row = [&](const Matrix& matrix, const Matrix& weights) {
      i64 first = matrix.rows;
      for (const i64 row : group.each(matrix.rows)) {
        for (i64 column = 0; column < matrix.columns; ++column) {
          if (weights.data != nullptr && weights.load(row, column) == 0) continue;
          const float value = matrix.load(row, column);
          largest = max(largest, abs(value));
          if (!is_finite(value)) first = min(first, row);
        }
      }
      first = group.min(first);
      return first < matrix.rows ? first : -1;
    };
    const i64 input_row = first_bad_row(batch.input, {});
    const i64 target_row = first_bad_row(batch.target, batch.weights);
    const float largest_datum = group.max(largest);
    const i64 weight_row = first_bad_row(batch.weights, {});
    if (group.rank() != 0) return;
    stalls[kBadInputRow] = input_row;
    stalls[kBadTargetRow] = target_row;
    stalls[kBadWeightRow] = weight_row;
    stalls[kLargestValue] = i64{bit_cast<u32>(largest_datum)};
    const float value = loss_sum[0];
    stalls[kLossIsFinite] = i64{is_finite(value)};
    stalls[kHadBatch] = i64{!loss.empty()};
  }
};

}  // namespace smalt::nn
