// What the kernels over images share: their elements, and their division among members.
#pragma once

#include "kernels/tensor/run.hpp"

namespace smalt::tensor {

// Removes the lowest digit of a number in mixed radix.
SMALT_INLINE i64 take_digit(i64& number, i64 radix) {
  const i64 whole = number;
  number = quotient(whole, radix);
  return whole - number * radix;
}

// Elements of the type of the computation. On a GPU, where a conversion is free and a pass over
// memory is not, floats may also be stored in 16 bits.
template <class T>
struct Elements {
  static constexpr bool kMayBeNarrow = is_same<T, float> && !target::Member::kSerial;

  void* data;
  i64 size;
  DType dtype;

  template <class S>
  SMALT_INLINE View<S> as() const {
    return {static_cast<S*>(data), size};
  }

  // Calls `body` with a value of the stored type.
  template <bool Narrow = kMayBeNarrow, class Body>
  SMALT_INLINE void with_stored(const Body& body) const {
    if constexpr (Narrow) {
      with_float_type(dtype, body);
    } else {
      body(T{});
    }
  }

  template <bool Narrow = kMayBeNarrow>
  SMALT_INLINE T load(i64 at) const {
    T value;
    with_stored<Narrow>([&]<class S>(S) { value = static_cast<T>(as<const S>()[at]); });
    return value;
  }

  template <bool Narrow = kMayBeNarrow>
  SMALT_INLINE void store(i64 at, T value) const {
    with_stored<Narrow>([&]<class S>(S) { as<S>()[at] = S(value); });
  }
};

// One place of the output, in several planes or channels, which share the work of finding its
// window. A CPU's `kSerialRun` lanes are adjacent channels.
template <int N>
struct Lanes {
  int z;
  int y;
  int x;
  int count;
  i64 input;  // The first lane's offset at the input's first place.
  i64 output;
  i64 input_step;
  i64 output_step;

  // Calls use(lane, value). Spare lanes of a short run repeat the last, so that its loads need no
  // branches.
  template <class T, class Use>
  SMALT_INLINE void load(const Elements<T>& from, i64 offset, const Use& use) const {
    from.with_stored([&]<class S>(S) {
      for_lanes<N>(loaded(), [&](int i) {
        const i64 lane = N == kSerialRun ? i : min(i, count - 1) * input_step;
        use(i, static_cast<T>(from.template as<const S>()[input + offset + lane]));
      });
    });
  }
  SMALT_INLINE int loaded() const { return N == kSerialRun ? count : N; }
  SMALT_INLINE i64 output_of(int lane) const {
    return output + lane * (N == kSerialRun ? 1 : output_step);
  }
};

// The outputs of a kernel from dense [planes, places, channels] to [planes, z, y, x, channels].
struct Sweep {
  static constexpr int kFewLanes = 4;
  static constexpr int kSerialStretch =
      256;  // The places in a row that a CPU thread takes at once.

  i64 planes;
  i64 channels;
  i64 input_places;
  int depth;
  int height;
  int width;

  SMALT_INLINE i64 items(bool serial) const {
    return (channels == 1 ? ceil_div(planes, kFewLanes) : planes) * depth * height *
           (serial ? ceil_div(width, kSerialStretch) : width * bundles());
  }

  template <class Body>
  SMALT_INLINE void for_each(const Group& group, const Body& body) const {
    constexpr bool kSerial = target::Member::kSerial;
    for (i64 item : long_items(group, items(kSerial))) {
      const i64 bundle = kSerial || channels == 1 ? 0 : take_digit(item, bundles());
      const int first = static_cast<int>(
          kSerial ? take_digit(item, ceil_div(width, kSerialStretch)) * kSerialStretch
                  : take_digit(item, width));
      const int y = static_cast<int>(take_digit(item, height));
      const int z = depth == 1 ? 0 : static_cast<int>(take_digit(item, depth));
      if constexpr (kSerial) {
        for (int x = first; x < min(first + kSerialStretch, width); ++x) {
          if (channels <= kFewLanes) {
            body(few(item, z, y, x, 0));
            continue;
          }
          for (i64 channel = 0; channel < channels; channel += kSerialRun) {
            body(lanes<kSerialRun>(item, z, y, x, channel, channels - channel, 1, 1));
          }
        }
      } else {
        body(few(item, z, y, first, bundle));
      }
    }
  }

 private:
  SMALT_INLINE i64 bundles() const { return ceil_div(channels, kFewLanes); }

  // Neighbouring members take neighbouring elements, so a member's own lanes lie apart.
  SMALT_INLINE Lanes<kFewLanes> few(i64 plane, int z, int y, int x, i64 bundle) const {
    if (channels == 1) {
      return lanes<kFewLanes>(plane * kFewLanes, z, y, x, 0, planes - plane * kFewLanes,
                              input_places, i64{depth} * height * width);
    }
    int count = 1;
    while (count < kFewLanes && bundle + count * bundles() < channels) ++count;
    return lanes<kFewLanes>(plane, z, y, x, bundle, count, bundles(), bundles());
  }

  template <int N>
  SMALT_INLINE Lanes<N> lanes(i64 plane, int z, int y, int x, i64 channel, i64 count,
                              i64 input_step, i64 output_step) const {
    return {z,
            y,
            x,
            static_cast<int>(min(count, i64{N})),
            plane * input_places * channels + channel,
            (((plane * depth + z) * height + y) * width + x) * channels + channel,
            input_step,
            output_step};
  }
};

}  // namespace smalt::tensor
