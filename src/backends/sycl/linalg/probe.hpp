// What the self-check runs: one product, with each operand in turn in the scratchpad.
#pragma once

#include "backends/sycl/linalg/product.hpp"

namespace smalt::intel {

struct ProbeArguments {
  static constexpr int kSide = 64;
  static constexpr int kSize = kSide * kSide;
  static constexpr i64 kScratchBytes = kSize * (sizeof(float) + sizeof(u16));

  DType precision;
  View<u16> operands;   // The left one, then the right.
  View<float> results;  // The product, twice.
};

template <class Unit>
struct Probe : ProbeArguments, TileKernel<Unit> {
  void operator()(Group& group) const {
    float* const sums = group.scratch<float>(kSize).data();
    u16* const local = group.scratch<u16>(kSize).data();
    run<Space::scratch, Space::global>(group, 0, local, &operands[kSize], sums);
    run<Space::global, Space::scratch>(group, kSize, operands.data(), local, sums);
  }

 private:
  template <Space Left, Space Right>
  SMALT_INLINE void run(const Group& group, int first, u16* left, u16* right, float* sums) const {
    u16* const local = Left == Space::scratch ? left : right;
    for (const int i : group.each(kSize)) local[i] = operands[first + i];
    group.barrier();
    multiply<Unit, Left, Right>(group, {precision, {left, kSide}, {right, kSide}}, kSide, kSide,
                                {sums, kSide});
    for (const int i : group.each(kSize)) results[first + i] = sums[i];
  }
};

}  // namespace smalt::intel
