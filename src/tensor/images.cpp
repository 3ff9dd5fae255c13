// Plans pooling, resizing and sampling.
#include "tensor/images.hpp"

#include <cmath>

#include "kernels/tensor/pool.hpp"
#include "tensor/elements.hpp"

namespace smalt::tensor {
namespace {

Tensor with_channels_last(Tensor images) {
  for (int d = 1; d < 4; ++d) images = images.transposed(d, d + 1);
  return images;
}

// As [images, channels, z, y, x, 1] or [images, 1, z, y, x, channels].
Tensor in_memory_order(const Tensor& images, bool channels_last) {
  return channels_last ? with_channels_last(images).with_unit(1) : images.with_unit(5);
}

Sweep sweep_between(const Dims& input, const Dims& output) {
  return {input.product(0, 2),         input[5],
          input.product(2, 5),         static_cast<int>(output[2]),
          static_cast<int>(output[3]), static_cast<int>(output[4])};
}

template <class Kernel>
void launch_sweep(const Queue& queue, const Kernel& kernel) {
  const i64 items = kernel.sweep.items(is_serial(queue));
  launch_items(queue, kernel, items, 4 * (kernel.input.size + kernel.output.size) / items);
}

// The most inputs that one output reads.
i64 taps_of(const Filter& filter) {
  const Slide& slide = filter.slide;
  const auto stretched = [&](double width) {
    return static_cast<i64>(std::min(width * std::max(filter.step, 1.0) + 2, slide.input + 0.0));
  };
  switch (filter.kind) {
    case FilterKind::box:
      return std::min(slide.taps > 0 ? slide.taps : slide.input / slide.output + 2, slide.input);
    case FilterKind::nearest: return 1;
    case FilterKind::linear: return 2;
    case FilterKind::cubic: return 4;
    case FilterKind::smooth_linear: return stretched(2);
    default: return stretched(4);
  }
}

// The filters' matrices or their transposes, in one buffer.
template <class T>
class Matrices {
 public:
  Matrices(const Queue& queue, const Filters& filters, bool transposed) {
    Tabulate<T> kernel{};
    i64 bytes = 0;
    i64 longest = 0;
    for (const bool places : {false, true}) {  // The first pass finds the size.
      if (places) memory_ = Buffer<u8>(queue, std::exchange(bytes, 0));
      const auto take = [&]<class Element>(View<Element>& view, i64 count) {
        view = {places ? reinterpret_cast<Element*>(memory_.data() + bytes) : nullptr, count};
        bytes += round_up(count * i64{sizeof(Element)}, i64{alignof(Band)});
      };
      for (int d = 0; d < 3; ++d) {
        const auto& [kind, slide, step, lead, lag, in_float32, counts_padding, divisor] =
            filters.at(d);
        auto& [filter, matrix, transpose] = kernel.dimensions[d];
        filter = {kind, slide, T(step), T(lead), T(lag), in_float32, counts_padding, divisor};
        const i64 taps = taps_of(filters.at(d));
        const bool is_box = kind == FilterKind::box;
        if (!is_box && slide.output * taps >= i64{1} << 31) {
          throw std::invalid_argument(concat("resizing ", slide.input, " elements to ",
                                             slide.output,
                                             " needs too many weights; split the input"));
        }
        matrix.taps = static_cast<int>(taps);
        take(matrix.rows, slide.output);
        take(matrix.weights, is_box ? taps : slide.output * taps);
        take(transpose.rows, transposed ? slide.input : 0);
        take(transpose.weights, transposed ? slide.output * (is_box ? 1 : taps) : 0);
        matrices_.at(d) = transposed ? transpose : matrix;
        longest = std::max<i64>({longest, slide.output, slide.input});
      }
    }
    launch_items(queue, kernel, longest, 32);
    kernel.transposes = true;
    if (transposed) launch_items(queue, kernel, longest, 128);
  }

  const BandedMatrix<T>& operator[](int d) const { return matrices_.at(d); }

 private:
  Buffer<u8> memory_;
  std::array<BandedMatrix<T>, 3> matrices_;
};

bool changes_nothing(const Filter& filter) {
  const Slide& slide = filter.slide;
  return slide.input == slide.output && filter.fixed_divisor == 0 &&
         (filter.kind == FilterKind::box ? slide.taps <= 1 && slide.stride == 1
                                         : filter.kind == FilterKind::nearest && filter.step == 1);
}

// Between dense tensors in memory order.
template <class T>
void apply_filters(const Queue& queue, const Filters& filters, bool transposed, Tensor from,
                   const Tensor& to) {
  const Matrices<typename Resample<T>::Weight> matrices(queue, filters, transposed);
  const auto matrix = [&](int d) -> typename Resample<T>::Matrix {
    return {matrices[d].rows, matrices[d].weights, from.sizes.product(d + 3)};
  };
  // A GPU does all dimensions at once, unless each element would then take a long loop.
  constexpr double kMostReads = 40;
  double reads = 1;
  std::vector<int> passes;
  for (int d = 0; d < 3; ++d) {
    if (!changes_nothing(filters.at(d))) passes.push_back(d);
    reads *= static_cast<double>(taps_of(filters.at(d)) * filters.at(d).slide.output) /
             static_cast<double>(to.sizes[d + 2]);
  }
  if (passes.empty()) return copy(queue, to, from);
  if (!is_real<T> || (!is_serial(queue) && reads <= kMostReads)) {
    return launch_sweep(
        queue, Resample<T>{elements_of<T>(from), elements_of<T>(to),
                           sweep_between(from.sizes, to.sizes), matrix(0), matrix(1), matrix(2)});
  }
  // The pass along x is the dearest, so it comes when the tensor is smallest.
  std::ranges::sort(passes, {},
                    [&](int d) { return to.sizes[d + 2] > from.sizes[d + 2] ? 6 - d : d; });
  for (const int d : passes) {
    Dims sizes = from.sizes;
    sizes[d + 2] = to.sizes[d + 2];
    const Tensor next = d == passes.back() ? to : Tensor::empty(queue, dtype_of<T>, sizes);
    const Sweep sweep{sizes.product(0, d + 2),       sizes.product(d + 3), from.sizes[d + 2], 1, 1,
                      static_cast<int>(sizes[d + 2])};
    launch_sweep(queue,
                 Resample<T>{elements_of<T>(from), elements_of<T>(next), sweep, {}, {}, matrix(d)});
    from = next;
  }
}

void filter_images(const Queue& queue, const Filters& filters, bool transposed, const Tensor& from,
                   const Tensor& to) {
  for (int d = 0; d < 5; ++d) {
    const Tensor& input = transposed ? to : from;
    const Tensor& output = transposed ? from : to;
    if (d < 2 ? input.sizes[d] != output.sizes[d]
              : input.sizes[d] != filters.at(d - 2).slide.input ||
                    output.sizes[d] != filters.at(d - 2).slide.output) {
      throw std::invalid_argument(concat("cannot resample ", input.sizes, " to ", output.sizes));
    }
  }
  if (to.count() == 0) return;
  if (from.count() == 0) return copy(queue, to, 0);
  const bool blends = std::ranges::any_of(
      filters, [](const Filter& filter) { return filter.kind > FilterKind::nearest; });
  const bool rounds = !is_floating(to.dtype) && blends;
  const bool is_byte = to.dtype == DType::uint8 && filters[2].kind != FilterKind::box;
  const DType type = rounds || is_byte ? DType::float32 : reachable_type(queue, to.dtype);
  const bool channels_last =
      has_channels_last(to) || (to.sizes.product(2) == 1 && has_channels_last(from));
  const Staged result(queue, in_memory_order(to, channels_last), type);
  const Tensor given = densely(queue, in_memory_order(from, channels_last), type);
  with_compute_type(compute_type(type), [&]<class T>(T) {
    apply_filters<T>(queue, filters, transposed, given, *result);
  });
  if (rounds) {
    map<Round>(queue, *result, *result);
    if (is_byte) map<Clamp>(queue, *result, *result, 0, 255);
  }
  result.finish();
}

}  // namespace

bool has_channels_last(const Tensor& images) {
  return !images.is_dense() && with_channels_last(images).is_dense();
}

Tensor empty_images(const Queue& queue, DType dtype, const Dims& sizes, bool channels_last) {
  if (!channels_last) return Tensor::empty(queue, dtype, sizes);
  Tensor images = Tensor::empty(queue, dtype, {sizes[0], sizes[2], sizes[3], sizes[4], sizes[1]});
  for (int d = 4; d > 1; --d) images = images.transposed(d, d - 1);
  return images;
}

void pool_maxima(const Queue& queue, const Windows& windows, const Tensor& input,
                 const Tensor& output, const Tensor& places) {
  if (output.count() == 0) return;
  const DType type = reachable_type(queue, input.dtype);
  const bool channels_last = has_channels_last(input);
  const Tensor given = densely(queue, in_memory_order(input, channels_last), type);
  const Staged values(queue, in_memory_order(output, channels_last), type);
  const Staged found(queue, in_memory_order(places, channels_last), DType::int64);
  with_compute_type(compute_type(type), [&]<class T>(T) {
    launch_sweep(queue,
                 MaxPool<T>{elements_of<T>(given), elements_of<T>(*values), found->view<i64>(),
                            sweep_between(given.sizes, values->sizes), windows});
  });
  values.finish();
  found.finish();
}

void pad(const Queue& queue, const std::array<Margin, 3>& margins, bool reflects,
         const Tensor& input, const Tensor& output) {
  if (output.count() == 0) return;
  const DType type = reachable_type(queue, input.dtype);
  const bool channels_last = has_channels_last(output);
  const Tensor given = densely(queue, in_memory_order(input, channels_last), type);
  const Staged result(queue, in_memory_order(output, channels_last), type);
  with_compute_type(compute_type(type), [&]<class T>(T) {
    launch_sweep(queue, Pad<T>{elements_of<T>(given), elements_of<T>(*result),
                               sweep_between(given.sizes, result->sizes), margins[0], margins[1],
                               margins[2], reflects});
  });
  result.finish();
}

void resample(const Queue& queue, const Filters& filters, const Tensor& input,
              const Tensor& output) {
  filter_images(queue, filters, false, input, output);
}

void resample_gradient(const Queue& queue, const Filters& filters, const Tensor& of_input,
                       const Tensor& of_output) {
  if (!is_floating(of_input.dtype)) {
    throw TypeError(concat("gradients must be floating-point, not ", of_input.dtype));
  }
  filter_images(queue, filters, true, of_output, of_input);
}

void sample_grid(const Queue& queue, const GridSampling& task) {
  const Dims& sizes = task.input.sizes;
  const DType type = reachable_type(queue, task.input.dtype);
  const bool channels_last = has_channels_last(task.input);
  const Tensor input = densely(queue, in_memory_order(task.input, channels_last), type);
  const Tensor grid = densely(queue, task.grid, type);
  const Tensor none = Tensor::dense(nullptr, type, {0});
  const Staged samples(queue, task.samples, type);
  const Staged of_grid(queue, task.of_grid.value_or(none), type);
  const Staged of_input(queue,
                        task.of_input ? in_memory_order(*task.of_input, channels_last) : none,
                        compute_type(type));
  if (task.of_grid && samples->data != task.samples.data) copy(queue, *samples, task.samples);
  copy(queue, *of_input, 0);
  const bool ordered =
      task.of_input && (task.deterministic || !queue.device().info().throughput.has_quick_atomics);
  const i64 points = grid.sizes.product(1, 4);
  const i64 pixel = channels_last ? sizes[1] : 1;
  with_floating_type(type, [&]<class T>(T) {
    launch_items(queue,
                 GridSample<T>{.input = elements_of<T>(input),
                               .grid = elements_of<T>(grid),
                               .samples = elements_of<T>(*samples),
                               .of_input = of_input->view<T>(),
                               .of_grid = elements_of<T>(*of_grid),
                               .images = sizes[0],
                               .channels = sizes[1],
                               .points = points,
                               .image_stride = sizes.product(1),
                               .channel_stride = channels_last ? 1 : sizes.product(2),
                               .strides = {pixel, pixel * sizes[4], pixel * sizes.product(3)},
                               .sizes = {static_cast<int>(sizes[4]), static_cast<int>(sizes[3]),
                                         static_cast<int>(sizes[2])},
                               .rank = static_cast<int>(grid.sizes[4]),
                               .sampling = task.sampling,
                               .ordered = ordered},
                 sizes[0] * (ordered ? 1 : points), (64 + 16 * sizes[1]) * (ordered ? points : 1));
  });
  (task.of_grid ? of_grid : samples).finish();
  of_input.finish();
}

void move_patches(const Queue& queue, const Windows& windows, const Tensor& images,
                  const Tensor& patches, bool adjoint) {
  if (images.count() == 0) return;
  // Only sums need more than 16 bits.
  const bool moves_halves = !adjoint && size_of(patches.dtype) == 2;
  const DType type = moves_halves ? patches.dtype : compute_type(images.dtype);
  require_type(queue, type);
  const Tensor given = densely(queue, adjoint ? patches : images, type);
  const Staged made(queue, adjoint ? images : patches, type);
  const i64 planes = images.sizes.product(0, 2) * (adjoint ? 1 : windows.taps());
  const i64 items = is_serial(queue) ? planes : made->count();
  const auto launch = [&]<class T>(T) {
    launch_items(
        queue,
        Patches<T>{(adjoint ? *made : given).view<T>(), (adjoint ? given : *made).view<T>(),
                   windows, images.sizes[0], images.sizes[1], adjoint},
        items, 2 * patches.count() / items);
  };
  moves_halves ? launch(u16{}) : with_compute_type(type, launch);
  made.finish();
}

}  // namespace smalt::tensor
