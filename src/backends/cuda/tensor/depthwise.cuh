// Depthwise convolution and its gradients, in either layout. A thread takes a tile: a few places of
// one channel, in a line `along` one axis of the plane, so that it loads each element once for all
// that axis's taps. Neighbouring threads differ in the channel or in the place `across` the other
// axis, whichever is adjacent in memory.
#pragma once

#include "kernels/tensor/windows.hpp"

namespace smalt::cuda {

// A tensor's strides. No offset passes 31 bits.
struct Planes {
  void* data = nullptr;
  int image = 0;
  int channel = 0;
  int across = 0;
  int along = 0;
};

struct DepthwiseTask {
  static constexpr int kTile = 8;
  static constexpr int kGroupSize = 256;

  Planes image;
  Planes weight;  // For its gradient: float32 sums, with an `image` for each slice.
  Planes output;
  const void* bias = nullptr;
  tensor::Slide across;
  tensor::Slide along;
  int images = 0;
  int channels = 0;
  int channel_bits = 0;  // 2^channel_bits neighbouring threads take neighbouring channels.
  int tiles = 0;         // In a line.
  int chunks = 0;        // Of the images, for the weight's gradient.
};

// The last three arguments are those of the slide along the tiles.
template <class S, int Taps, int Stride, int Dilation>
struct Depthwise : DepthwiseTask {
  static_assert(kTile % Stride == 0);
  static constexpr int kReach = (Taps - 1) * Dilation;
  static constexpr int kSpan = (kTile - 1) * Stride + kReach + 1;  // Of a tile's windows.

  // Takes the digits of a thread's number in turn, the lowest first.
  struct Digits {
    u32 rest;

    SMALT_INLINE int take(int base) {
      const u32 digit = rest % base;
      rest /= base;
      return static_cast<int>(digit);
    }
  };

  struct Place {
    int first;
    int second;
    int channel;
    int last;
  };

  SMALT_INLINE Place place_of(const Group& group, int firsts, int seconds) const {
    const auto thread = static_cast<u32>(group.index() * group.size() + group.rank());
    const int width = 1 << channel_bits;
    Digits digits{thread >> channel_bits};
    const int first = digits.take(firsts);
    const int second = digits.take(seconds);
    const int channel = digits.take((channels + width - 1) >> channel_bits) * width +
                        static_cast<int>(thread & (width - 1));
    return {first, second, channel, static_cast<int>(digits.rest)};
  }

  static SMALT_INLINE S* line(const Planes& planes, int index, int channel, int place) {
    return static_cast<S*>(planes.data) +
           (index * planes.image + channel * planes.channel + place * planes.across);
  }

  // Zeros beyond the line's ends.
  template <int Count>
  static SMALT_INLINE void load(const S* from, int stride, int first, int length,
                                float (&to)[Count]) {
    SMALT_UNROLL
    for (int i = 0; i < Count; ++i) {
      to[i] = static_cast<u32>(first + i) < static_cast<u32>(length)
                  ? static_cast<float>(from[(first + i) * stride])
                  : 0;
    }
  }

  SMALT_INLINE void store(S* to, int stride, int first, int length, int channel,
                          const float (&from)[kTile]) const {
    const float shift =
        bias == nullptr ? 0 : static_cast<float>(static_cast<const S*>(bias)[channel]);
    SMALT_UNROLL
    for (int i = 0; i < kTile; ++i) {
      if (static_cast<u32>(first + i) < static_cast<u32>(length))
        to[(first + i) * stride] = S(from[i] + shift);
    }
  }

  SMALT_INLINE void find_output(const Group& group) const {
    const Place at = place_of(group, across.output, tiles);
    if (at.channel >= channels || at.last >= images) return;
    float sums[kTile] = {};
    SMALT_ROLLED
    for (int tap = 0; tap < across.taps; ++tap) {
      const int source = at.first * across.stride - across.padding + tap * across.dilation;
      if (source < 0 || source >= across.input) continue;
      float weights[Taps];
      float span[kSpan];
      load(line(weight, 0, at.channel, tap), weight.along, 0, Taps, weights);
      load(line(image, at.last, at.channel, source), image.along,
           at.second * kTile * Stride - along.padding, along.input, span);
      SMALT_UNROLL
      for (int i = 0; i < kTile * Taps; ++i) {
        const int k = i / kTile;
        sums[i % kTile] = fma(weights[k], span[i % kTile * Stride + k * Dilation], sums[i % kTile]);
      }
    }
    store(line(output, at.last, at.channel, at.first), output.along, at.second * kTile,
          along.output, at.channel, sums);
  }

  // Tiles start where a window does, so which taps reach each place is known when compiling.
  SMALT_INLINE void find_image(const Group& group) const {
    constexpr int kEarlier = kReach / Stride;  // Windows that start before the tile and reach it.
    const Place at = place_of(group, across.input, tiles);
    if (at.channel >= channels || at.last >= images) return;
    float sums[kTile] = {};
    SMALT_ROLLED
    for (int tap = 0; tap < across.taps; ++tap) {
      const int start = at.first + across.padding - tap * across.dilation;
      const int source = across.stride == 1 ? start : start / across.stride;
      if (start < 0 || source >= across.output || source * across.stride != start) continue;
      float weights[Taps];
      float gradients[kEarlier + kTile / Stride];
      load(line(weight, 0, at.channel, tap), weight.along, 0, Taps, weights);
      load(line(output, at.last, at.channel, source), output.along,
           (at.second * kTile + along.padding) / Stride - kEarlier, along.output, gradients);
      SMALT_UNROLL
      for (int i = 0; i < kTile * Taps; ++i) {
        const int k = i / kTile;
        const int lead = i % kTile - k * Dilation + kEarlier * Stride;
        if (lead >= 0 && lead % Stride == 0)
          sums[i % kTile] = fma(weights[k], gradients[lead / Stride], sums[i % kTile]);
      }
    }
    store(line(image, at.last, at.channel, at.first), image.along,
          at.second * kTile - along.padding % Stride, along.input, at.channel, sums);
  }

  // A thread takes one tap across, and sums over a slice: one line of each image in a chunk.
  SMALT_INLINE void find_weight(const Group& group) const {
    const Place at = place_of(group, across.taps, across.output);
    if (at.channel >= channels || at.last >= chunks) return;
    const int source = at.second * across.stride - across.padding + at.first * across.dilation;
    const int end = source < 0 || source >= across.input ? 0 : images;
    float sums[Taps] = {};
    SMALT_ROLLED
    for (int index = at.last; index < end; index += chunks) {
      SMALT_ROLLED
      for (int first = 0; first < along.output; first += kTile) {
        float gradients[kTile];
        float span[kSpan];
        load(line(output, index, at.channel, at.second), output.along, first, along.output,
             gradients);
        load(line(image, index, at.channel, source), image.along, first * Stride - along.padding,
             along.input, span);
        SMALT_UNROLL
        for (int i = 0; i < kTile * Taps; ++i) {
          const int k = i % Taps;
          sums[k] = fma(gradients[i / Taps], span[i / Taps * Stride + k * Dilation], sums[k]);
        }
      }
    }
    float* to = static_cast<float*>(weight.data) +
                (at.last * across.output + at.second) * weight.image + at.channel * weight.channel +
                at.first * weight.across;
    SMALT_UNROLL
    for (int k = 0; k < Taps; ++k) to[k * weight.along] = sums[k];
  }
};

// `Unknown` is Convolution::Unknown's value.
template <int Unknown, class Kernel>
struct DepthwiseFor : Kernel {
  SMALT_INLINE void operator()(Group& group) const {
    if constexpr (Unknown == 0) this->find_output(group);
    if constexpr (Unknown == 1) this->find_image(group);
    if constexpr (Unknown == 2) this->find_weight(group);
  }
};

}  // namespace smalt::cuda
