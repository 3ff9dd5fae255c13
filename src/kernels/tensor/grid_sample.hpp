// Sampling images and volumes at the points of a grid, and the gradients of that.
#pragma once

#include "kernels/tensor/resample.hpp"

namespace smalt::tensor {

// These two are numbered as in PyTorch.
enum class Interpolation : u8 { linear, nearest, cubic };
enum class Outside : u8 { zeros, border, reflection };

struct Sampling {
  Interpolation interpolation;
  Outside outside;
  bool aligns_corners;
};

template <class T>
struct GridSample {
  static constexpr const char* kHeader = "kernels/tensor/grid_sample.hpp";

  Elements<T> input;    // Dense [images, channels, z, y, x], or with its channels last.
  Elements<T> grid;     // Dense [images, points, rank], with x first.
  Elements<T> samples;  // Dense [images, channels, points]: the result, or its gradient.
  View<T> of_input;     // Laid out as the input is, and zero at first. May be empty.
  Elements<T> of_grid;  // Empty in the forward pass.
  i64 images;
  i64 channels;
  i64 points;
  i64 image_stride;
  i64 channel_stride;
  i64 strides[3];  // From x to z, as are the sizes.
  int sizes[3];
  int rank;
  Sampling sampling;
  bool ordered;  // A member takes a whole image, and so needs no atomics.

  void operator()(Group& group) const {
    if constexpr (target::Member::kSerial) {
      if (suits_runs()) return sample_runs(group.items(images * points));
    }
    for (i64 item : ordered ? long_items(group, images) : group.items(images * points)) {
      const i64 first = ordered ? 0 : take_digit(item, points);
      for (i64 point = first; point < (ordered ? points : first + 1); ++point) {
        sample(group, item, point);
      }
    }
  }

 private:
  // Along one dimension. A tap that is outside has a negative offset.
  struct Taps {
    int count;
    i64 offset[4];
    T weight[4];
    T slope[4];  // Of the weight, against the grid's coordinate.
  };

  // On a CPU, the forward pass of the usual kinds finds the corners of a run of points in vectors.
  bool suits_runs() const {
    return of_grid.size == 0 && rank == 2 && sampling.interpolation != Interpolation::cubic &&
           image_stride > 0 && image_stride < i64{1} << 30 && (channel_stride > 1 || channels <= 4);
  }

  void sample_runs(const Range<i64>& items) const {
    for (i64 item = *items.begin(); item < *items.end();) {
      const i64 point = item % points;
      const i64 count = min(min(*items.end() - item, points - point), i64{kSerialRun});
      sample_run(item / points, point, count);
      item += count;
    }
  }

  void sample_run(i64 image, i64 first, i64 count) const {
    const int taps = sampling.interpolation == Interpolation::linear ? 2 : 1;
    alignas(64) int offsets[2][2][kSerialRun];  // For each dimension and tap.
    alignas(64) T weights[2][2][kSerialRun];
    alignas(64) T places[kSerialRun];
    for (int d = 0; d < 2; ++d) {
      const int size = sizes[d];
      const auto stride = static_cast<int>(strides[d]);
      for (i64 i = 0; i < count; ++i) {
        T slope;
        places[i] = position_of(grid.load(2 * (image * points + first + i) + d), size, slope);
      }
      for (i64 i = 0; i < count && sampling.outside != Outside::zeros; ++i) {
        T slope = 0;
        places[i] = confine(places[i], size, slope);
      }
      for (int k = 0; k < taps; ++k) {
        for (i64 i = 0; i < count; ++i) {
          const T below = taps == 2 ? floor(places[i]) : rint(places[i]);
          const T fraction = taps == 2 ? places[i] - below : 0;
          const T place = below + static_cast<T>(k);
          const bool inside = (place >= 0) & (place < static_cast<T>(size));
          offsets[d][k][i] = min(static_cast<int>(inside ? place : -1), size - 1) * stride;
          weights[d][k][i] = k == 0 ? 1 - fraction : fraction;
        }
      }
    }
    for (i64 channel = 0; channel < channels; ++channel) {
      const T* const plane =
          input.template as<T>().data() + image * image_stride + channel * channel_stride;
      T* __restrict const to =
          samples.template as<T>().data() + (image * channels + channel) * points + first;
      for (int corner = 0; corner < taps * taps; ++corner) {
        const int* const x = offsets[0][corner % 2];
        const int* const y = offsets[1][corner / 2];
        for (i64 i = 0; i < count; ++i) places[i] = plane[max(x[i] + y[i], 0)];
        for (i64 i = 0; i < count; ++i) {
          const T weight = weights[0][corner % 2][i] * weights[1][corner / 2][i];
          to[i] = (corner == 0 ? 0 : to[i]) + weight * ((x[i] | y[i]) < 0 ? 0 : places[i]);
        }
      }
    }
  }

  // A coordinate in units of the input's places, with the derivative of that.
  SMALT_INLINE T position_of(T coordinate, int size, T& slope) const {
    slope = static_cast<T>(size - int{sampling.aligns_corners}) / 2;
    return (coordinate + 1) * slope - (sampling.aligns_corners ? 0 : T{0.5F});
  }

  // Brings a position into the input, and multiplies `slope` by the derivative of that.
  SMALT_INLINE T confine(T at, int size, T& slope) const {
    if (sampling.outside == Outside::zeros) return at;
    const T last = static_cast<T>(size - 1);
    if (sampling.outside == Outside::reflection) {
      const T low = sampling.aligns_corners ? 0 : -0.5F;
      const T span = sampling.aligns_corners ? last : last + 1;
      const T period = max(2 * span, T{1});
      const T phase = abs(at - low) - floor(abs(at - low) / period) * period;
      if ((at < low) != (phase >= span)) slope = -slope;
      at = span - abs(phase - span) + low;
    }
    if (at > 0 && at < last) return at;
    slope = 0;
    return at > 0 ? last : 0;
  }

  SMALT_INLINE void find_taps(T coordinate, int d, Taps& taps) const {
    const int size = sizes[d];
    T slope;
    T at = position_of(coordinate, size, slope);
    const auto set = [&](int k, T place, T weight, T rate) {
      const bool inside = place >= 0 && place < static_cast<T>(size);
      taps.offset[k] = inside ? min(static_cast<int>(place), size - 1) * strides[d] : -1;
      taps.weight[k] = weight;
      taps.slope[k] = rate * slope;
    };
    const bool cubic = sampling.interpolation == Interpolation::cubic;
    if (!cubic) at = confine(at, size, slope);
    const T below = floor(at);
    const T fraction = at - below;
    if (sampling.interpolation == Interpolation::linear) {
      taps.count = 2;
      set(0, below, 1 - fraction, -1);
      set(1, below + 1, fraction, 1);
    } else if (!cubic) {
      taps.count = 1;
      set(0, rint(at), 1, 0);
    } else {
      taps.count = 4;
      for_indices<4>(0, 4, [&](int k) {
        constexpr T kSharpness = -0.75F;
        const T t = abs(static_cast<T>(k - 1) - fraction);
        const T rate = k == 1 || k == 2 ? (3 * (kSharpness + 2) * t - 2 * (kSharpness + 3)) * t
                                        : ((3 * t - 10) * t + 8) * kSharpness;
        T unused = 0;
        set(k, confine(below + static_cast<T>(k - 1), size, unused), keys_cubic(t, kSharpness),
            k < 2 ? rate : -rate);
      });
    }
  }

  struct Corner {
    i64 offset;
    T weight;
    T slopes[3];
  };

  // Lists those that are inside, and returns their number.
  SMALT_INLINE int find_corners(const Taps (&taps)[3], Corner (&corners)[16]) const {
    const auto& [x, y, z] = taps;
    int count = 0;
    for (int k = 0; k < z.count; ++k) {
      for (int j = 0; j < y.count; ++j) {
        for (int i = 0; i < x.count; ++i) {
          if ((x.offset[i] | y.offset[j] | z.offset[k]) < 0) continue;
          Corner& corner = corners[count++];
          corner.offset = x.offset[i] + y.offset[j] + z.offset[k];
          corner.weight = x.weight[i] * y.weight[j] * z.weight[k];
          if (of_grid.size == 0) continue;
          corner.slopes[0] = x.slope[i] * y.weight[j] * z.weight[k];
          corner.slopes[1] = x.weight[i] * y.slope[j] * z.weight[k];
          corner.slopes[2] = x.weight[i] * y.weight[j] * z.slope[k];
        }
      }
    }
    return count;
  }

  SMALT_INLINE void sample(const Group& group, i64 image, i64 point) const {
    constexpr int kLanes = 4;
    const i64 coordinates = (image * points + point) * rank;
    Taps taps[3];
    taps[2].count = 1;
    taps[2].offset[0] = taps[2].slope[0] = 0;
    taps[2].weight[0] = 1;
    for_indices<3>(0, rank, [&](int d) { find_taps(grid.load(coordinates + d), d, taps[d]); });
    Corner corners[16];
    const int inside = find_corners(taps, corners);
    // As on the CPU, a place that is not finite gives NaN in an image, and zero in a volume.
    const T start =
        rank == 2 && is_nan(taps[0].weight[0] + taps[1].weight[0]) ? not_a_number<T>() : 0;
    T slopes[3] = {};
    for (i64 channel = 0; channel < channels; channel += kLanes) {
      const int count = static_cast<int>(min(channels - channel, i64{kLanes}));
      const Lanes<kLanes> lanes{0,
                                0,
                                0,
                                count,
                                image * image_stride + channel * channel_stride,
                                (image * channels + channel) * points + point,
                                channel_stride,
                                points};
      T values[kLanes] = {start, start, start, start};
      if (of_grid.size == 0) {
        for (int n = 0; n < inside; ++n) {
          lanes.load(input, corners[n].offset,
                     [&](int c, T value) { values[c] += corners[n].weight * value; });
        }
        for_lanes<kLanes>(count, [&](int c) { samples.store(lanes.output_of(c), values[c]); });
        continue;
      }
      for_lanes<kLanes>(count, [&](int c) { values[c] = samples.load(lanes.output_of(c)); });
      for (int n = 0; n < inside; ++n) {
        const Corner& corner = corners[n];
        T dot = 0;
        lanes.load(input, corner.offset,
                   [&](int c, T value) { dot += c < count ? values[c] * value : 0; });
        for_indices<3>(0, 3, [&](int d) { slopes[d] += dot * corner.slopes[d]; });
        for_lanes<kLanes>(of_input.empty() ? 0 : count, [&](int c) {
          const i64 at = lanes.input + c * channel_stride + corner.offset;
          if (ordered) {
            of_input[at] += corner.weight * values[c];
          } else {
            group.atomic_add(of_input, at, corner.weight * values[c]);
          }
        });
      }
    }
    const bool steps = sampling.interpolation == Interpolation::nearest;
    for_indices<3>(0, of_grid.size == 0 ? 0 : rank,
                   [&](int d) { of_grid.store(coordinates + d, steps ? 0 : slopes[d]); });
  }
};

}  // namespace smalt::tensor
