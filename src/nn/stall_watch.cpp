#include "nn/stall_watch.hpp"

#include <array>
#include <bit>

#include "smalt/error.hpp"
#include "smalt/graph.hpp"
#include "smalt/model.hpp"

namespace smalt::nn {
namespace {

using Record = std::array<i64, kStallSlots>;

Record read(const Queue& queue, const Buffer<i64>& buffer) {
  Record record{};
  queue.download(record.data(), buffer.data(), buffer.bytes());
  return record;
}

std::string likely_cause(const Record& record, Loss loss) {
  if (record[kHadBatch] == 0) {
    return "some x or dy that backward was given was probably not finite; check the loss that gave "
           "dy, and if that is sound, start again from good params with a lower learning_rate";
  }
  for (const auto& [name, row] :
       {std::pair{"x", record[kBadInputRow]}, std::pair{"y", record[kBadTargetRow]},
        std::pair{"weights", record[kBadWeightRow]}}) {
    if (row < 0) continue;
    return concat("row ", row, " of ", name,
                  " holds NaN or a value that is infinite in float32; remove or replace such rows");
  }
  constexpr float kSuspect = 6e4F;
  const auto largest = std::bit_cast<float>(static_cast<u32>(record[kLargestValue]));
  if (largest > kSuspect) {
    return concat("the data reach ", largest, ", which overflows; scale x and y to about [0, 1]");
  }
  if (record[kLossIsFinite] == 0 && (loss == Loss::cross_entropy || loss == Loss::variance)) {
    return "this loss needs positive outputs; use an output_activation such as Exponential";
  }
  return "the data are finite, so the weights have probably diverged; start again from good "
         "params, with a lower learning_rate";
}

}  // namespace

StallWatch::StallWatch(Queue home, Loss loss)
    : home_(std::move(home)), loss_(loss), record_(Buffer<i64>::zeros(home_, kStallSlots)) {}

bool StallWatch::count_step(const Queue& queue) {
  if (queue.is_captured()) {
    has_uncounted_steps_ = true;
    return false;
  }
  if (Recorder* recorder = Recorder::current()) {
    recorder->after_each_replay([watch = shared_from_this()](const Queue& replayed) {
      if (watch->count_step(replayed)) watch->report();
    });
  }
  if (++launched_ < next_look_) return false;
  const Recorder::Pause pause;
  if (!passed_) passed_ = queue.record();
  if (!passed_->done()) return false;
  passed_.reset();
  if (!side_) side_ = home_.device().create_queue();
  // Later steps may be writing it. Each slot only grows, so a stale one merely delays the news.
  const Record record = read(*side_, record_);
  if (record[kStalls] > reported_) return true;
  next_look_ = record[kStreakStart] + kStallLength;
  return false;
}

void StallWatch::report() {
  if (launched_ < next_look_ && !has_uncounted_steps_) return;
  const Recorder::Pause pause;
  const Record record = read(home_, record_);
  i64 known = reported_;
  if (record[kStalls] <= known || !reported_.compare_exchange_strong(known, record[kStalls]))
    return;
  throw FloatingPointError(concat(kStallLength, " steps in a row were skipped, because their ",
                                  record[kLossIsFinite] != 0 ? "gradient" : "loss",
                                  " was not finite. In the last, ", likely_cause(record, loss_)));
}

}  // namespace smalt::nn
