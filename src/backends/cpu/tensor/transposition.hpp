// Copies whose source is adjacent along another dimension than their result is, in tiles that
// shuffles turn.
#pragma once

#include "backends/cpu/simd/transpose.hpp"
#include "smalt/kernel/list.hpp"
#include "tensor/choice.hpp"

namespace smalt::cpu {

// The result is adjacent along the walk's dimension 0, and the input along dimension 1.
template <class Word>
struct Transposition {
  static constexpr i64 kSide = 256 / sizeof(Word);  // Of a tile: a few cache lines each way.

  tensor::Walk walk;

  i64 tiles() const {
    return ceil_div(walk.sizes[0], kSide) * ceil_div(walk.sizes[1], kSide) *
           (walk.rows / walk.sizes[1]);
  }

  void operator()(Group& group) const {
    const i64 to_pitch = walk.operands[0].strides[1];
    const i64 from_pitch = walk.operands[1].strides[0];
    const i64 across = ceil_div(walk.sizes[0], kSide);
    const i64 down = ceil_div(walk.sizes[1], kSide);
    const i64 share = ceil_div(tiles(), group.count());
    for (i64 tile = group.index() * share; tile < min((group.index() + 1) * share, tiles());
         ++tile) {
      tensor::Cursor cursor = walk.start(walk.layout);
      walk.advance(walk.layout, cursor, tile / across / down, 2, walk.layout.rank);
      const i64 column = tile % across * kSide;
      const i64 row = tile / across % down * kSide;
      turn(static_cast<Word*>(walk.operands[0].data) + cursor.at[0] + row * to_pitch + column,
           to_pitch,
           static_cast<Word*>(walk.operands[1].data) + cursor.at[1] + column * from_pitch + row,
           from_pitch, min(walk.sizes[1] - row, kSide), min(walk.sizes[0] - column, kSide));
    }
  }

 private:
  // Through a tile of its own, so that both sides move whole cache lines whatever their pitch.
  static void turn(Word* to, i64 to_pitch, const Word* from, i64 from_pitch, i64 rows,
                   i64 columns) {
    constexpr i64 kRows = kStripColumns<Word>;
    alignas(kVectorBytes) Word tile[kSide][kSide];
    const i64 whole_rows = rows - rows % kRows;
    const i64 whole_columns = columns - columns % kLanes<Word>;
    for (i64 column = 0; column < whole_columns; column += kLanes<Word>) {
      for (i64 row = 0; row < whole_rows; row += kRows) {
        Strip<Word> strip;
        load_strip<Word>([&](int lane) { return from + (column + lane) * from_pitch + row; },
                         strip);
        SMALT_UNROLL
        for (int i = 0; i < kRows; ++i) store<Word>(&tile[row + i][column], strip[i]);
      }
    }
    for (i64 row = 0; row < rows; ++row) {
      const i64 turned = row < whole_rows ? whole_columns : 0;
      Word* const line = to + row * to_pitch;
      for (i64 i = 0; i < turned; i += kLanes<Word>) store<Word>(line + i, load(&tile[row][i]));
      for (i64 i = turned; i < columns; ++i) line[i] = from[i * from_pitch + row];
    }
  }
};

using Transpositions =
    KernelList<Transposition<u8>, Transposition<u16>, Transposition<u32>, Transposition<u64>>;

inline bool launch_transposition(const Queue& queue, tensor::Walk walk) {
  const int bytes = size_of(walk.layout.formats[0].dtype);
  i64* const from = walk.operands[1].strides;
  const auto adjacent = std::find(from + 1, from + walk.layout.rank, 1) - from;
  if (adjacent == walk.layout.rank || walk.operands[0].strides[0] != 1 || abs(from[0]) <= 1 ||
      walk.sizes[0] * bytes < kVectorBytes || walk.sizes[adjacent] * bytes < 16) {
    return false;
  }
  for (i64* values : {walk.sizes, walk.operands[0].strides, from}) {
    std::swap(values[1], values[adjacent]);
  }
  const auto launch = [&]<class Word>(Word) {
    const Transposition<Word> kernel{walk};
    queue.launch(kernel, tensor::shape_for_runs(queue, kernel.tiles(), walk.sizes[0] * walk.rows));
  };
  bytes == 1   ? launch(u8{})
  : bytes == 2 ? launch(u16{})
  : bytes == 4 ? launch(u32{})
               : launch(u64{});
  return true;
}

}  // namespace smalt::cpu
