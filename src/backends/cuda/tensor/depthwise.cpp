// Plans depthwise convolutions.
#include "backends/cuda/tensor/depthwise.cuh"

#include "backends/cuda/runtime/gpu.hpp"
#include "backends/cuda/runtime/memo.hpp"
#include "backends/cuda/tensor/tensors.hpp"

namespace smalt::cuda {

KernelSource depthwise_source(DType dtype, tensor::Convolution::Unknown unknown,
                              const tensor::Slide& slide) {
  constexpr std::array kNames{"Depthwise", "DepthwiseImageGradient", "DepthwiseWeightGradient"};
  const int number = static_cast<int>(unknown);
  return {.name = concat("tensor::", kNames.at(number)),
          .variant = "tiled",
          .type = "smalt::cuda::Chosen",
          .source = concat("#include \"backends/cuda/tensor/depthwise.cuh\"\n",
                           "namespace smalt::cuda { using Chosen = DepthwiseFor<", number,
                           ", Depthwise<", tensor::element_source(dtype), ", ", slide.taps, ", ",
                           slide.stride, ", ", slide.dilation, ">>; }\n"),
          .group_size = DepthwiseTask::kGroupSize,
          // The loops wait for memory, so more threads beat more registers, short of spilling.
          .groups_per_unit = slide.stride == 1 ? 4 : 2};
}

namespace {

class DepthwisePlanner {
 public:
  using Tensor = tensor::Tensor;
  using Unknown = tensor::Convolution::Unknown;

  DepthwisePlanner(const Queue& queue, const tensor::Convolution& convolution)
      : queue_(queue),
        convolution_(convolution),
        channels_adjacent_(convolution.image.strides[1] == 1),
        task_{.image = planes_of(convolution.image),
              .output = planes_of(convolution.output),
              .across = channels_adjacent_ ? convolution.windows.y : convolution.windows.x,
              .along = channels_adjacent_ ? convolution.windows.x : convolution.windows.y,
              .images = static_cast<int>(convolution.image.sizes[0]),
              .channels = static_cast<int>(convolution.groups),
              .channel_bits = channels_adjacent_ ? kWarpBits : 0} {}

  // A tile's span must fit in registers, a line must be worth a tile, and counts must fit in an
  // int.
  bool suits() const {
    constexpr int kMostTaps = 13;
    constexpr int kShortestLine = 3;
    constexpr i64 kLargest = 0x7fffffff;
    const tensor::Slide& along = task_.along;
    const i64 lines = i64{task_.images} * std::max(task_.across.input, task_.across.output);
    const i64 per_line =
        std::max(tiles_for(std::max(along.input + along.stride, along.output)), task_.across.taps);
    return along.taps <= kMostTaps && DepthwiseTask::kTile % along.stride == 0 &&
           along.input >= kShortestLine &&
           std::max({extent_of(convolution_.image), extent_of(convolution_.output),
                     extent_of(convolution_.weight),
                     convolution_.weight.count() * task_.across.output,
                     threads(lines * per_line)}) <= kLargest;
  }

  void run(const std::optional<Tensor>& bias) {
    if (convolution_.unknown == Unknown::weight) return find_weight();
    const Tensor shifts = bias ? densely(queue_, *bias, bias->dtype) : Tensor{};
    task_.bias = shifts.data;
    Tensor weight = convolution_.weight;
    if (channels_adjacent_) {
      weight = densely(queue_, weight.transposed(0, 4), weight.dtype).transposed(0, 4);
    }
    task_.weight = planes_of(weight.transposed(0, 1));
    const tensor::Slide& along = task_.along;
    const bool forward = convolution_.unknown == Unknown::output;
    task_.tiles = tiles_for(forward ? along.output : along.input + along.padding % along.stride);
    launch(i64{task_.images} * task_.tiles * (forward ? task_.across.output : task_.across.input));
  }

 private:
  static constexpr int kWarpBits = 5;

  static i64 extent_of(const Tensor& tensor) {
    i64 extent = 1;
    for (int d = 0; d < tensor.rank(); ++d)
      extent += (tensor.sizes[d] - 1) * abs(tensor.strides[d]);
    return extent;
  }
  static int tiles_for(int length) { return ceil_div(length, DepthwiseTask::kTile); }

  Planes planes_of(const Tensor& tensor) const {
    const auto stride = [&](int d) { return static_cast<int>(tensor.strides[d]); };
    return {tensor.data, stride(0), stride(1), stride(channels_adjacent_ ? 3 : 4),
            stride(channels_adjacent_ ? 4 : 3)};
  }

  i64 threads(i64 per_channel) const {
    return per_channel * round_up(task_.channels, 1 << task_.channel_bits);
  }

  // Enough chunks to fill the GPU, and few enough that their sums stay in its cache.
  void find_weight() {
    const DeviceInfo& device = queue_.device().info();
    const Tensor& weight = convolution_.weight;
    const i64 per_chunk = i64{task_.across.taps} * task_.across.output;
    const i64 filling = ceil_div(i64{device.compute_units} * device.throughput.members_per_unit,
                                 threads(per_chunk));
    task_.chunks = static_cast<int>(ceil_div(task_.images, ceil_div(i64{task_.images}, filling)));
    const Tensor sums = Tensor::empty(queue_, DType::float32,
                                      {i64{task_.chunks} * task_.across.output, weight.sizes[0], 1,
                                       weight.sizes[3], weight.sizes[4]});
    task_.weight = planes_of(sums);
    launch(task_.chunks * per_chunk);
    reduce(queue_, tensor::Fold::sum, weight.transposed(0, 1), sums);
  }

  void launch(i64 per_channel) const {
    static Memo<std::array<int, 5>, const Kernel*> kernels;
    const DType dtype = convolution_.image.dtype;
    const tensor::Slide& along = task_.along;
    const Kernel* kernel = kernels.get(
        {static_cast<int>(dtype), static_cast<int>(convolution_.unknown), along.taps, along.stride,
         along.dilation},
        [&] { return &shared_kernel(depthwise_source(dtype, convolution_.unknown, along)); });
    constexpr int kGroupSize = DepthwiseTask::kGroupSize;
    queue_.launch(*kernel, task_, {ceil_div(threads(per_channel), kGroupSize), kGroupSize});
  }

  const Queue& queue_;
  const tensor::Convolution& convolution_;
  bool channels_adjacent_;
  DepthwiseTask task_;
};

}  // namespace

bool launch_depthwise(const Queue& queue, const tensor::Convolution& convolution,
                      const std::optional<tensor::Tensor>& bias) {
  DepthwisePlanner planner(queue, convolution);
  if (!planner.suits()) return false;
  planner.run(bias);
  return true;
}

}  // namespace smalt::cuda
