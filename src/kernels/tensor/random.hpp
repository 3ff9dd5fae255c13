// Tensors of random numbers, the same on every device.
#pragma once

#include "kernels/tensor/special.hpp"

namespace smalt::tensor {

// A launch uses one block of four words for each 16 bytes of output, or each four booleans.
struct RandomStream {
  u64 seed;
  u64 first_block;
};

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
    RandomStream from = origin.empty() ? RandomStream{stream.seed, 0} : origin[0];
    from.first_block += stream.first_block;
    for (const i64 item : group.items(ceil_div(values.size(), kPerBlock))) {
      const PhiloxBlock block(from.seed, from.first_block + item);
      SMALT_UNROLL
      for (int i = 0; i < kPerBlock; ++i) {
        if (item * kPerBlock + i < values.size()) values[item * kPerBlock + i] = value(block, i);
      }
    }
  }

 private:
  static SMALT_INLINE T uniform(const PhiloxBlock& block, int i) {
    return static_cast<T>(sizeof(T) == 8 ? block.wide(i % 2) >> 11 : block.word[i] >> 8) *
           kEpsilon<T>;
  }

  SMALT_INLINE T value(const PhiloxBlock& block, int i) const {
    if constexpr (is_same<T, u8>) {
      return block.word[i] < parameter;
    } else if constexpr (is_same<T, i64>) {
      return static_cast<i64>(parameter == 0 ? block.wide(i) : block.wide(i) % parameter);
    } else {
      if (parameter == 0) return uniform(block, i);
      const T radius = sqrt(-2 * log(1 - uniform(block, i & ~1)));
      const T angle = 2 * kPi<T> * uniform(block, i | 1);
      return radius * (i % 2 == 0 ? cos(angle) : sin(angle));
    }
  }
};

}  // namespace smalt::tensor
