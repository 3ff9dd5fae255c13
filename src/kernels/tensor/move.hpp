// Copies and fills that convert nothing. A CPU's Map would take each run through the type of a
// computation and back, which costs several times the move itself.
#pragma once

#include "kernels/tensor/run.hpp"

namespace smalt::tensor {

// The walk's one input is in memory, or is an integer constant.
template <class Word>
struct Move {
  static constexpr const char* kHeader = "kernels/tensor/move.hpp";
  static constexpr int kRun = 4 * kSerialRun;
  static constexpr int kShortRow = 6;

  Walk walk;

  void operator()(Group& group) const {
    const Operand& result = walk.operands[0];
    const Operand& input = walk.operands[1];
    const View<Word> to(static_cast<Word*>(result.data), result.extent);
    const View<const Word> from(static_cast<const Word*>(input.data), input.extent);
    // Starting a loop costs more than the shortest rows, so a stack of those goes by columns.
    const int along = walk.sizes[0] <= kShortRow && walk.layout.stack > kShortRow ? 1 : 0;
    const i64 to_stride = result.strides[along];
    const i64 from_stride = input.strides[along];
    const bool is_constant = walk.layout.formats[1].source == Source::constant;
    for (const i64 run : group.items(walk.runs(kRun))) {
      Cursor cursor = walk.start(walk.layout);
      const i64 total = walk.enter_run(walk.layout, cursor, run, kRun);
      const i64 count = along == 0 ? min(total, walk.sizes[0]) : total / walk.sizes[0];
      for (i64 done = 0; done < total; done += count) {
        const i64 target = cursor.at[0];
        const i64 source = cursor.at[1];
        const auto put = [&](const auto& value) SMALT_LOOP_BODY {
          if (to_stride == 1) {
            for (i64 i = 0; i < count; ++i) to[target + i] = value(i);
          } else {
            for (i64 i = 0; i < count; ++i) to[target + i * to_stride] = value(i);
          }
        };
        if (from_stride == 0) {
          const auto word = is_constant ? static_cast<Word>(input.start) : Word{from[source]};
          put([word](i64) { return word; });
        } else if (from_stride == 1) {
          put([=](i64 i) -> Word { return from[source + i]; });
        } else if (from_stride == -1) {
          put([=](i64 i) -> Word { return from[source - i]; });
        } else {
          put([=](i64 i) -> Word { return from[source + i * from_stride]; });
        }
        cursor.at[0] += result.strides[1 - along];
        cursor.at[1] += input.strides[1 - along];
      }
    }
  }
};

}  // namespace smalt::tensor
