// Sliding windows over planes of up to three dimensions: the patches of a convolution, and pooling.
// Each backward kernel gathers, so none needs atomics.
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
  // The windows that hold place `i`, if there is no dilation.
  SMALT_INLINE Range<int> holding(int i) const {
    if (taps > 0) return {first_reaching(taps - 1, i), first_reaching(0, i + 1), 1};
    return {static_cast<int>(i64{i} * output / input),
            static_cast<int>(ceil_div(i64{i + 1} * output, input)), 1};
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
    if (adjoint) {
      PlanePart::for_each(group, image_count * channels, z.input, y.input, x.input,
                          [&](const PlanePart& part) { sum(part); });
    } else {
      PlanePart::for_each(group, channels * windows.taps() * image_count, z.output, y.output,
                          x.output, [&](const PlanePart& part) { extract(part); });
    }
  }

 private:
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

enum class Pooling : u8 { maximum, average, average_gradient };

// What an average divides by: `fixed` if that is set, else the size of the window.
struct Divisor {
  i64 fixed = 0;
  bool counts_padding = false;
};

template <class T>
struct Pool {
  static constexpr const char* kHeader = "kernels/tensor/windows.hpp";

  View<T> input;
  View<T> output;
  View<i64> places;  // Of the maxima, within their planes.
  Windows windows;
  Pooling pooling;
  Divisor divisor;

  void operator()(Group& group) const {
    const auto& [z, y, x] = windows;
    const bool backward = pooling == Pooling::average_gradient;
    const int height = backward ? y.input : y.output;
    const int width = backward ? x.input : x.output;
    const int depth = backward ? z.input : z.output;
    const i64 planes = input.size() / windows.input_size();
    PlanePart::for_each(group, planes, depth, height, width, [&](const PlanePart& part) {
      for (const int k : part.z) {
        for (const int j : part.y) {
          for (int i = part.first_x; i < part.end_x; ++i) {
            backward ? spread(part.plane, k, j, i) : pool(part.plane, k, j, i);
          }
        }
      }
    });
  }

 private:
  T count(int oz, int oy, int ox) const {
    const auto length = [&](const Slide& slide, int o) -> i64 {
      const int margin = divisor.counts_padding ? slide.padding : 0;
      return max(min(slide.end(o), slide.input + margin) - max(slide.first(o), -margin), 1);
    };
    return static_cast<T>(divisor.fixed != 0 ? divisor.fixed
                                             : length(windows.z, oz) * length(windows.y, oy) *
                                                   length(windows.x, ox));
  }

  void pool(i64 plane, int oz, int oy, int ox) const {
    T sum = 0;
    T largest = identity<T>(Fold::maximum);
    i64 best = -1;
    for (const int iz : windows.z.inside(oz)) {
      for (const int iy : windows.y.inside(oy)) {
        for (const int ix : windows.x.inside(ox)) {
          const i64 place = windows.input_row(iz, iy) + ix;
          const T value = input[plane * windows.input_size() + place];
          const bool wins = best < 0 || value > largest || is_nan(value);
          sum += value;
          largest = wins ? value : largest;
          best = wins ? place : best;
        }
      }
    }
    const i64 to = plane * windows.output_size() + windows.output_row(oz, oy) + ox;
    output[to] = pooling == Pooling::maximum ? largest : sum / count(oz, oy, ox);
    if (pooling == Pooling::maximum) places[to] = max(best, i64{0});
  }

  void spread(i64 plane, int iz, int iy, int ix) const {
    T sum = 0;
    for (const int oz : windows.z.holding(iz)) {
      for (const int oy : windows.y.holding(iy)) {
        for (const int ox : windows.x.holding(ix)) {
          const T gradient =
              output[plane * windows.output_size() + windows.output_row(oz, oy) + ox];
          sum += gradient / count(oz, oy, ox);
        }
      }
    }
    input[plane * windows.input_size() + windows.input_row(iz, iy) + ix] = sum;
  }
};

}  // namespace smalt::tensor
