// Depthwise convolution and its gradients, in any layout. A thread takes a vector of channels of
// one image, and copies it, a band of rows at a time, into a padded plane of vectors in its cache.
#pragma once

#include <algorithm>

#include "backends/cpu/simd/vector.hpp"
#include "tensor/operators.hpp"

namespace smalt::cpu {

// A tensor of [image, channel, 1, row, column].
struct ImageBatch {
  void* data = nullptr;
  DType dtype = DType::float32;
  int rows = 1;
  int columns = 1;
  i64 strides[4] = {};

  ImageBatch() = default;
  explicit ImageBatch(const tensor::Tensor& tensor)
      : data(tensor.data),
        dtype(tensor.dtype),
        rows(static_cast<int>(tensor.sizes[3])),
        columns(static_cast<int>(tensor.sizes[4])),
        strides{tensor.strides[0], tensor.strides[1], tensor.strides[3], tensor.strides[4]} {}
};

// Some channels of one image, as the lanes of vectors.
struct ChannelLanes {
  i64 image;
  i64 first;
  int count;

  // Moves `length` columns of a row, from `column` on, and vectors that are `spacing` apart.
  template <bool Stores>
  __attribute__((noinline)) void move(const ImageBatch& batch, i64 row, i64 column, i64 length,
                                      Vector<float>* vectors, i64 spacing = 1) const {
    constexpr int kAll = kLanes<float>;
    const i64 by_channel = batch.strides[1];
    const i64 by_column = batch.strides[3];
    float* __restrict lanes = reinterpret_cast<float*>(vectors);
    with_float_type(batch.dtype, [&]<class S>(S) {
      S* __restrict values = static_cast<S*>(batch.data) + image * batch.strides[0] +
                             first * by_channel + row * batch.strides[2] + column * by_column;
      const auto one = [](S& value, float& lane) {
        if constexpr (Stores) {
          value = S(lane);
        } else {
          lane = value;
        }
      };
      for (i64 x = 0; x < length; ++x, values += by_column, lanes += spacing * kAll) {
        if (by_channel == 1 && count == kAll) {
          for (int c = 0; c < kAll; ++c) one(values[c], lanes[c]);
        } else {
          for (int c = 0; c < count; ++c) one(values[c * by_channel], lanes[c]);
        }
      }
    });
  }
};

// The image's gradient is a convolution too: of the output's, spread out by the stride, with the
// weight turned round.
struct DepthwiseConvolution {
  static constexpr const char* kVariant = "vectorised";
  static constexpr int kTile = 4;  // Sums under way at once, to hide an addition's latency.

  // Element i of the source lies at offset + i * spacing in the plane. Windows start `step` apart.
  struct Axis {
    int taps;
    int dilation;
    int offset;
    int spacing;
    int step;

    Axis(const tensor::Slide& slide, bool turned)
        : taps(slide.taps),
          dilation(slide.dilation),
          offset(turned ? (taps - 1) * dilation - slide.padding : slide.padding),
          spacing(turned ? slide.stride : 1),
          step(turned ? 1 : slide.stride) {}

    i64 extent(i64 windows) const { return (windows - 1) * step + i64{taps - 1} * dilation + 1; }
    // The first element that lies at `place` or after it.
    i64 first_from(i64 place, i64 length) const {
      return min(ceil_div(max(place - offset, i64{0}), spacing), length);
    }
  };

  ImageBatch source;
  ImageBatch windows;  // An element for each window: the result, or else the output's gradient.
  ImageBatch weight;   // One image, or for its gradient float32 sums for each image.
  ImageBatch bias;
  Axis y;
  Axis x;
  tensor::Convolution::Unknown unknown;
  i64 images;
  i64 channels;
  i64 band = 1;  // Rows of windows.

  i64 width() const { return round_up(windows.columns, kTile); }
  i64 pitch() const { return x.extent(width()); }
  i64 taps() const { return i64{y.taps} * x.taps; }
  i64 tasks() const { return images * ceil_div(channels, kLanes<float>); }
  i64 scratch_vectors() const { return y.extent(band) * pitch() + width() + taps() + 2; }

  void operator()(Group& group) const {
    using Unknown = tensor::Convolution::Unknown;
    const auto start =
        reinterpret_cast<u64>(group.scratch<u8>(scratch_vectors() * kVectorBytes).data());
    auto* const filter = reinterpret_cast<Vector<float>*>(round_up(start, kVectorBytes));
    Vector<float>* const shift = filter + taps();
    Vector<float>* const line = shift + 1;
    Vector<float>* const plane = line + width();
    for (const i64 task : group.tasks(tasks())) {
      const i64 first = task / images * kLanes<float>;
      const ChannelLanes lanes{task % images, first,
                               static_cast<int>(min(channels - first, i64{kLanes<float>}))};
      std::fill(filter, plane, Vector<float>{});
      if (unknown != Unknown::weight) {
        const ChannelLanes parameters{0, first, lanes.count};
        for (i64 k = 0; k < y.taps; ++k)
          parameters.move<false>(weight, k, 0, x.taps, filter + k * x.taps);
        if (unknown == Unknown::image) std::reverse(filter, shift);
        if (bias.data != nullptr) parameters.move<false>(bias, 0, 0, 1, shift);
      }
      for (i64 top = 0; top < windows.rows; top += band) {
        const i64 rows = min(band, windows.rows - top);
        fill_plane(lanes, top * y.step, y.extent(rows), plane);
        for (i64 row = 0; row < rows; ++row) {
          const Vector<float>* covered = plane + row * y.step * pitch();
          if (unknown == Unknown::weight) {
            lanes.move<false>(windows, top + row, 0, windows.columns, line);
            correlate(covered, line, filter);
          } else {
            convolve(covered, filter, *shift, line);
            lanes.move<true>(windows, top + row, 0, windows.columns, line);
          }
        }
      }
      for (i64 k = 0; unknown == Unknown::weight && k < y.taps; ++k) {
        lanes.move<true>(weight, k, 0, x.taps, filter + k * x.taps);
      }
    }
  }

 private:
  void fill_plane(const ChannelLanes& lanes, i64 top, i64 height, Vector<float>* plane) const {
    std::fill_n(plane, height * pitch(), Vector<float>{});
    const i64 left = x.first_from(0, source.columns);
    const i64 length = x.first_from(pitch(), source.columns) - left;
    const i64 end = length > 0 ? y.first_from(top + height, source.rows) : 0;
    for (i64 row = y.first_from(top, source.rows); row < end; ++row) {
      lanes.move<false>(
          source, row, left, length,
          plane + (y.offset + row * y.spacing - top) * pitch() + x.offset + left * x.spacing,
          x.spacing);
    }
  }

  // Calls visit(tap, the first window's element under it).
  template <class Visit>
  SMALT_INLINE void for_each_tap(const Vector<float>* plane, const Visit& visit) const {
    const i64 down = y.dilation * pitch();
    for (i64 j = 0, tap = 0; j < y.taps; ++j) {
      for (i64 i = 0; i < x.taps; ++i) visit(tap++, plane + j * down + i * x.dilation);
    }
  }

  void convolve(const Vector<float>* plane, const Vector<float>* filter, Vector<float> shift,
                Vector<float>* line) const {
    const i64 step = x.step;
    for (i64 first = 0; first < windows.columns; first += kTile) {
      Vector<float> sums[kTile] = {shift, shift, shift, shift};
      for_each_tap(plane + first * step, [&](i64 tap, const Vector<float>* under) {
        SMALT_UNROLL
        for (int i = 0; i < kTile; ++i)
          sums[i] = multiply_add(filter[tap], under[i * step], sums[i]);
      });
      SMALT_UNROLL
      for (int i = 0; i < kTile; ++i) line[first + i] = sums[i];
    }
  }

  void correlate(const Vector<float>* plane, const Vector<float>* line,
                 Vector<float>* filter) const {
    const i64 step = x.step;
    for_each_tap(plane, [&](i64 tap, const Vector<float>* under) {
      Vector<float> sums[kTile] = {};
      i64 first = 0;
      for (; first + kTile <= windows.columns; first += kTile) {
        SMALT_UNROLL
        for (int i = 0; i < kTile; ++i)
          sums[i] = multiply_add(line[first + i], under[(first + i) * step], sums[i]);
      }
      for (; first < windows.columns; ++first)
        sums[0] = multiply_add(line[first], under[first * step], sums[0]);
      filter[tap] += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    });
  }
};

inline bool launch_depthwise(const Queue& queue, const tensor::Convolution& task,
                             const std::optional<tensor::Tensor>& bias) {
  using tensor::Tensor;
  using Unknown = tensor::Convolution::Unknown;
  constexpr i64 kCachedBytes = 256 << 10;
  constexpr i64 kMostBytes = 16 << 20;
  const bool turned = task.unknown == Unknown::image;
  DepthwiseConvolution kernel{.source = ImageBatch(turned ? task.output : task.image),
                              .windows = ImageBatch(turned ? task.image : task.output),
                              .weight = ImageBatch(task.weight.transposed(0, 1)),
                              .y = {task.windows.y, turned},
                              .x = {task.windows.x, turned},
                              .unknown = task.unknown,
                              .images = task.image.sizes[0],
                              .channels = task.groups};
  if (kernel.y.extent(1) > kMostBytes / kVectorBytes / kernel.pitch()) return false;
  kernel.band = clamp(kCachedBytes / kVectorBytes / kernel.pitch() / kernel.y.step, i64{1},
                      i64{kernel.windows.rows});
  if (bias) kernel.bias = ImageBatch(bias->expanded({1, 1, 1, 1, task.groups}).transposed(1, 4));
  Tensor sums;
  if (task.unknown == Unknown::weight) {
    sums = Tensor::empty(queue, DType::float32,
                         {kernel.images, task.groups, 1, kernel.y.taps, kernel.x.taps});
    kernel.weight = ImageBatch(sums);
  }
  const i64 cost = task.windows.output_size() * (kernel.taps() + 2 * kLanes<float>);
  LaunchShape shape = shape_for_items(queue.device().info(), kernel.tasks(), cost);
  shape.scratch_bytes = kernel.scratch_vectors() * kVectorBytes;
  queue.launch(kernel, shape);
  if (task.unknown == Unknown::weight)
    reduce(queue, tensor::Fold::sum, task.weight.transposed(0, 1), sums);
  return true;
}

}  // namespace smalt::cpu
