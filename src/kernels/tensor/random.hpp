// Tensors of random numbers, the same on every device.
#pragma once

#include "kernels/tensor/special.hpp"

namespace smalt::tensor {

// A launch uses one block of four words for each 16 bytes of output, or each four booleans.
struct RandomStream {
  u64 seed;
  u64 first_block;
};

SMALT_INLINE RandomStream resumed(RandomStream stream, View<const RandomStream> origin) {
  RandomStream from = origin.empty() ? RandomStream{stream.seed, 0} : origin[0];
  from.first_block += stream.first_block;
  return from;
}

// float and double: uniform in [0, 1), or standard normal if `parameter` is set.
// i64: uniform below `parameter`, of which 0 stands for 2^64.
// u8: 1 with a probability of `parameter` / 2^32.
template <class T>
struct Random {
  static constexpr const char* kHeader = "kernels/tensor/random.hpp";
  static constexpr int kPerBlock = sizeof(T) == 8 ? 2 : 4;

  View<T> values;
  RandomStream stream;
  u64 parameter;
  // In a graph, where the stream stood when this replay began. `stream` then counts from there.
  View<const RandomStream> origin;

  void operator()(Group& group) const {
    const RandomStream from = resumed(stream, origin);
    const i64 blocks = ceil_div(values.size(), kPerBlock);
    for (const i64 item : group.items(ceil_div(blocks, kBatch))) {
      const int count =
          static_cast<int>(kBatch == 1 ? 1 : min(blocks - item * kBatch, i64{kBatch}));
      T drawn[kBatch * kPerBlock];
      for (int b = 0; b < count; ++b) {
        const PhiloxBlock block(from.seed, from.first_block + item * kBatch + b);
        for_lanes<kPerBlock>(kPerBlock, [&](int i) { drawn[b * kPerBlock + i] = value(block, i); });
      }
      if constexpr (is_same<T, float> || is_same<T, double>) {
        for_lanes<kBatch == 1 ? kPerBlock / 2 : kSerialRun>(
            parameter == 0 ? 0 : count * kPerBlock / 2, [&](int pair) {  // Box and Muller's.
              const T radius = sqrt(-2 * logarithm(1 - drawn[2 * pair]));
              const T angle = 2 * kPi<T> * drawn[2 * pair + 1];
              drawn[2 * pair] = radius * cosine(angle);
              drawn[2 * pair + 1] = radius * sine(angle);
            });
      }
      const i64 first = item * kBatch * kPerBlock;
      for_lanes<kBatch * kPerBlock>(
          static_cast<int>(min(values.size() - first, i64{kBatch * kPerBlock})),
          [&](int i) { values[first + i] = drawn[i]; });
    }
  }

 private:
  // The blocks that a member takes at once. A CPU's fill a run, so that their loops vectorise.
  static constexpr int kBatch = target::Member::kSerial ? kSerialRun / kPerBlock : 1;

  SMALT_INLINE T value(const PhiloxBlock& block, int i) const {
    if constexpr (is_same<T, u8>) {
      return block.word[i] < parameter;
    } else if constexpr (is_same<T, i64>) {
      return static_cast<i64>(parameter == 0 ? block.wide(i) : block.wide(i) % parameter);
    } else if constexpr (is_same<T, float>) {
      return static_cast<T>(static_cast<i32>(block.word[i] >> 8)) * kEpsilon<T>;
    } else {
      return static_cast<T>(block.wide(i) >> 11) * kEpsilon<T>;
    }
  }
};

// Stores where a stream stands, for fused kernels to draw from. Its arguments are Random's.
struct MarkStream {
  static constexpr const char* kHeader = "kernels/tensor/random.hpp";

  View<RandomStream> mark;
  RandomStream stream;
  View<const RandomStream> origin;

  void operator()(Group& group) const {
    if (group.rank() == 0) mark[0] = resumed(stream, origin);
  }
};

}  // namespace smalt::tensor
