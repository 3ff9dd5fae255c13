// Encodings of one input at a time, into a row-major matrix. A thread makes one input's features in
// shared memory, and the block then writes whole lines of them.
#pragma once

#include "backends/cuda/mlp/rows.cuh"
#include "kernels/nn/encodings.hpp"

namespace smalt::cuda {

// If Paired, the features have 16 bits and each even one starts a word, so they are stored in twos.
template <nn::ScalarFeatures::Kind Kind, int Count, DType Type, bool Paired>
struct EncodeRows {
  using Element = typename Storage<Type>::type;
  static constexpr int kWidth = nn::ScalarFeatures{Kind, Count}.width();
  static constexpr int kStride = ceil_div<int>(kWidth * sizeof(Element), 4) | 1;  // In words.

  nn::Encode<nn::ScalarFeatures, 0> task;

  SMALT_INLINE void operator()(Group& /*group*/) const {
    const u32 inputs = task.work.slices;
    const u32 first = blockIdx.x * blockDim.x;
    const u32 count = min(blockDim.x, task.work.rows * inputs - first);
    u32* staged = reinterpret_cast<u32*>(target::shared_memory);
    const auto features_of = [&](u32 item) {
      return reinterpret_cast<Element*>(staged + item * kStride);
    };
    // Where each thread's features go, so that the copy needs no division.
    i64* places = reinterpret_cast<i64*>(staged + blockDim.x * kStride);
    const Matrix& output = task.output.plane[0];
    if (threadIdx.x < count) {
      const u32 row = (first + threadIdx.x) / inputs;
      const u32 input = (first + threadIdx.x) % inputs;
      const float x = task.input.load<0>(row, input);
      places[threadIdx.x] = row * output.row_stride + input * kWidth;
      nn::ScalarFeatures{Kind, Count, task.features.map}(
          &x, [&](int slot, float value) { features_of(threadIdx.x)[slot] = Element(value); });
    }
    __syncthreads();
    constexpr u32 kMoves = Paired ? kWidth / 2 : kWidth;
#pragma unroll 8
    for (u32 move = threadIdx.x; move < count * kMoves; move += blockDim.x) {
      const u32 item = move / kMoves;
      Element* to = static_cast<Element*>(output.data) + places[item];
      if constexpr (Paired) {
        reinterpret_cast<u32*>(to)[move % kMoves] = staged[item * kStride + move % kMoves];
      } else {
        to[move % kMoves] = features_of(item)[move % kMoves];
      }
    }
  }
};

}  // namespace smalt::cuda
