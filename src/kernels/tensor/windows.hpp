// Sliding windows over planes of up to three dimensions: the patches of a convolution, and pooling.
// The backward kernel gathers, so it needs no atomics.
#pragma once

#include "kernels/tensor/fold.hpp"

namespace smalt::tensor {

// One dimension. Window `o` covers o * stride - padding + k * dilation, for k below `taps`.
struct Slide {
  int input = 1;
  int output = 1;
  int taps = 1;  // Zero for adaptive windows, which share the input out evenly.
  int stride = 1;
  int padding = 0;
  int dilation = 1;

  // A window's bounds before they are cut to the input.
  SMALT_INLINE int first(int o) const {
    return taps == 0 ? static_cast<int>(i64{o} * input / output) : o * stride - padding;
  }
  SMALT_INLINE int end(int o) const {
    return taps == 0 ? static_cast<int>(ceil_div(i64{o + 1} * input, output))
                     : first(o) + (taps - 1) * dilation + 1;
  }
  // The places of a window that lie in the input.
  SMALT_INLINE Range<int> inside(int o) const {
    const int start = first(o);
    return {start + round_up(max(-start, 0), dilation), min(end(o), input), dilation};
  }
  // The windows whose tap `k` lies from `low` up to `high`.
  SMALT_INLINE int first_reaching(int k, int low) const {
    return min(ceil_div(max(low + padding - k * dilation, 0), stride), output);
  }
  SMALT_INLINE Range<int> reaching(int k, int low, int high) const {
    return {first_reaching(k, low), first_reaching(k, high), 1};
  }
};

struct Windows {
  Slide z;
  Slide y;
  Slide x;

  constexpr i64 input_size() const { return i64{z.input} * y.input * x.input; }
  constexpr i64 output_size() const { return i64{z.output} * y.output * x.output; }
  constexpr i64 taps() const { return i64{z.taps} * y.taps * x.taps; }
  constexpr i64 input_row(int k, int j) const { return (i64{k} * y.input + j) * x.input; }
  constexpr i64 output_row(int k, int j) const { return (i64{k} * y.output + j) * x.output; }
};

// A member's part of one plane: all of it on a CPU, and one element elsewhere.
struct PlanePart {
  i64 plane;
  Range<int> z;
  Range<int> y;
  int first_x;
  int end_x;

  template <class Body>
  static SMALT_INLINE void for_each(const Group& group, i64 planes, int depth, int height,
                                    int width, const Body& body) {
    if constexpr (target::Member::kSerial) {
      for (const i64 plane : group.items(planes)) {
        body(PlanePart{plane, {0, depth, 1}, {0, height, 1}, 0, width});
      }
    } else {
      for (const i64 item : group.items(planes * depth * height * width)) {
        const int x = static_cast<int>(item % width);
        const int y = static_cast<int>(item / width % height);
        const int z = static_cast<int>(item / width / height % depth);
        body(PlanePart{item / width / height / depth, {z, z + 1, 1}, {y, y + 1, 1}, x, x + 1});
      }
    }
  }
};

// images[image][channel][place] and patches[channel][tap][image][window].
template <class T>
struct Patches {
  static constexpr const char* kHeader = "kernels/tensor/windows.hpp";

  View<T> images;
  View<T> patches;
  Windows windows;
  i64 image_count;
  i64 channels;
  bool adjoint;  // Sums the patches into the images.

  void operator()(Group& group) const {
    const auto& [z, y, x] = windows;
    if constexpr (target::Member::kSerial) {
      if (has_small_shifted_planes()) {
        for (const i64 plane : group.items(image_count * channels)) shift(plane);
        return;
      }
    }
    if (adjoint) {
      PlanePart::for_each(group, image_count * channels, z.input, y.input, x.input,
                          [&](const PlanePart& part) { sum(part); });
    } else {
      PlanePart::for_each(group, channels * windows.taps() * image_count, z.output, y.output,
                          x.output, [&](const PlanePart& part) { extract(part); });
    }
  }

 private:
  static constexpr i64 kSmallPlane = 1024;

  // Whether each tap's patch is the plane itself, shifted, and rows are too short to take singly.
  bool has_small_shifted_planes() const {
    const auto& [z, y, x] = windows;
    return x.input == x.output && windows.output_size() <= kSmallPlane && x.stride == 1 &&
           y.stride == 1 && z.input == 1 && z.output == 1 && z.taps == 1 && z.padding == 0;
  }

  // One loop takes all the rows. What it wraps round from one row to the next is padding, and is
  // cleared afterwards.
  void shift(i64 plane) const {
    const Slide x = windows.x;
    const Slide y = windows.y;
    const i64 width = x.input;
    const i64 size = windows.output_size();
    T* const image = images.data() + plane * windows.input_size();
    T* patch = patches.data() +
               (plane % channels * windows.taps() * image_count + plane / channels) * size;
    for (i64 i = 0; adjoint && i < windows.input_size(); ++i) image[i] = 0;
    for (int ky = 0; ky < y.taps; ++ky) {
      const i64 down = ky * y.dilation - y.padding;
      const i64 top = clamp(-down, i64{0}, i64{y.output});
      const i64 bottom = clamp(y.input - down, top, i64{y.output});
      for (int kx = 0; kx < x.taps; ++kx, patch += image_count * size) {
        const i64 across = kx * x.dilation - x.padding;
        const i64 left = clamp(-across, i64{0}, width);
        const i64 right = clamp(width - across, left, width);
        const bool is_empty = top == bottom || left == right;
        const i64 first = is_empty ? 0 : top * width + left;
        const i64 end = is_empty ? 0 : (bottom - 1) * width + right;
        const i64 offset = down * width + across;
        T terms[kSmallPlane];
        T* const to = adjoint ? terms : patch;
        const T* const from = adjoint ? patch : image;
        for (i64 i = first, skew = adjoint ? 0 : offset; i < end; ++i) to[i] = from[i + skew];
        for (i64 column = right; column < width + left; ++column) {
          for (i64 i = top * width + column; i < end; i += width) to[i] = 0;
        }
        if (adjoint) {
          for (i64 i = first; i < end; ++i) image[i + offset] += terms[i];
        } else {
          for (i64 i = 0; i < first; ++i) patch[i] = 0;
          for (i64 i = end; i < size; ++i) patch[i] = 0;
        }
      }
    }
  }

  void extract(const PlanePart& part) const {
    const Slide x = windows.x;
    const int tap = static_cast<int>(part.plane / image_count % windows.taps());
    const i64 channel = part.plane / image_count / windows.taps();
    const i64 image = (part.plane % image_count * channels + channel) * windows.input_size();
    const int shift = tap % x.taps * x.dilation - x.padding;
    const int low = clamp(x.first_reaching(tap % x.taps, 0), part.first_x, part.end_x);
    const int high = clamp(x.first_reaching(tap % x.taps, x.input), low, part.end_x);
    const int down = tap / x.taps % windows.y.taps * windows.y.dilation;
    const int deep = tap / x.taps / windows.y.taps * windows.z.dilation;
    for (const int oz : part.z) {
      for (const int oy : part.y) {
        const int iz = windows.z.first(oz) + deep;
        const int iy = windows.y.first(oy) + down;
        const bool inside = iz >= 0 && iz < windows.z.input && iy >= 0 && iy < windows.y.input;
        const i64 from = image + windows.input_row(iz, iy) + shift;
        const i64 to = part.plane * windows.output_size() + windows.output_row(oz, oy);
        for (i64 o = part.first_x; o < (inside ? low : high); ++o) patches[to + o] = 0;
        for (i64 o = low; inside && o < high; ++o) patches[to + o] = images[from + o * x.stride];
        for (i64 o = high; o < part.end_x; ++o) patches[to + o] = 0;
      }
    }
  }

  void sum(const PlanePart& part) const {
    const Slide x = windows.x;
    const i64 image = part.plane * windows.input_size();
    for (const int iz : part.z) {
      for (const int iy : part.y) {
        const i64 row = image + windows.input_row(iz, iy);
        for (i64 i = part.first_x; i < part.end_x; ++i) images[row + i] = 0;
      }
    }
    const auto reaching = [](const Slide& slide, int k, const Range<int>& places) {
      return slide.reaching(k, *places.begin(), *places.end());
    };
    for (int tap = 0; tap < windows.taps(); ++tap) {
      const int kx = tap % x.taps;
      const int ky = tap / x.taps % windows.y.taps;
      const int kz = tap / x.taps / windows.y.taps;
      const i64 plane =
          (part.plane % channels * windows.taps() + tap) * image_count + part.plane / channels;
      const i64 low = x.first_reaching(kx, part.first_x);
      const i64 high = x.first_reaching(kx, part.end_x);
      for (const int oz : reaching(windows.z, kz, part.z)) {
        for (const int oy : reaching(windows.y, ky, part.y)) {
          const i64 to = image + kx * x.dilation - x.padding +
                         windows.input_row(windows.z.first(oz) + kz * windows.z.dilation,
                                           windows.y.first(oy) + ky * windows.y.dilation);
          const i64 from = plane * windows.output_size() + windows.output_row(oz, oy);
          for (i64 o = low; o < high; ++o) images[to + o * x.stride] += patches[from + o];
        }
      }
    }
  }
};

}  // namespace smalt::tensor
