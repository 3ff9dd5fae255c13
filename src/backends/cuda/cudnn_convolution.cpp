// Convolutions through cuDNN.
#include "backends/cuda/cudnn.hpp"
#include "backends/cuda/libraries.hpp"
#include "backends/cuda/tensors.hpp"

namespace smalt::cuda {
namespace {

using cudnn::Type;
using tensor::Convolution;
using tensor::Dims;
using tensor::Slide;
using tensor::Tensor;

// An operation's attributes are alpha, beta and the convolution, then these in some order.
struct Direction {
  int operation;
  int alpha;
  int image;
  int weight;
  int output;
};
constexpr std::array kDirections{Direction{10, 700, 704, 703, 705},  // In the order of Unknown.
                                 Direction{12, 706, 710, 709, 711},
                                 Direction{11, 712, 716, 715, 717}};

// The tensors are dense.
bool run(const Queue& queue, const Convolution& task) {
  static const Kernel kLabel({"tensor::Convolution", "cuDNN", LibraryCall::kType});
  constexpr int kConvolution = 1;
  constexpr int kComputeType = 100;
  constexpr int kMode = 101;
  constexpr int kDilations = 102;
  constexpr int kStrides = 103;
  constexpr int kPaddingAfter = 104;
  constexpr int kPaddingBefore = 105;
  constexpr int kSpatialRank = 106;
  constexpr i64 kCrossCorrelation = 1;
  const Slide z = task.windows.z;
  const bool flat = z.input == 1 && z.output == 1 && z.taps == 1 && z.padding == 0;
  const auto each = [&](int Slide::* member) {
    Dims values{task.windows.y.*member, task.windows.x.*member};
    if (!flat) values.insert(0, z.*member);
    return values;
  };
  const DType type = tensor::compute_type(task.image.dtype);
  cudnn::Graph graph({.deterministic = task.deterministic,
                      .tensor_cores = task.image.dtype != DType::float32 || task.allows_tf32});
  const auto stored = [&](const Tensor& tensor) {
    const Tensor dense = tensor.viewed(tensor.sizes);  // With usual strides where a size is 1.
    return Dims{graph.stored(flat ? dense.selected(2, 0) : dense).descriptor};
  };
  const i64 convolution =
      graph.describe(kConvolution, {{kComputeType, Type::data_type, {cudnn::data_type(type)}},
                                    {kMode, Type::convolution_mode, {kCrossCorrelation}},
                                    {kSpatialRank, Type::int64, {flat ? 2 : 3}},
                                    {kDilations, Type::int64, each(&Slide::dilation)},
                                    {kStrides, Type::int64, each(&Slide::stride)},
                                    {kPaddingBefore, Type::int64, each(&Slide::padding)},
                                    {kPaddingAfter, Type::int64, each(&Slide::padding)}});
  const Direction& direction = kDirections.at(static_cast<int>(task.unknown));
  const Type real = type == DType::float64 ? Type::float64 : Type::float32;
  const i64 one = type == DType::float64 ? bit_cast<i64>(1.0) : bit_cast<u32>(1.F);
  graph.operate(direction.operation, {{direction.alpha, real, {one}},
                                      {direction.alpha + 1, real, {0}},
                                      {direction.alpha + 2, Type::descriptor, {convolution}},
                                      {direction.image, Type::descriptor, stored(task.image)},
                                      {direction.weight, Type::descriptor, stored(task.weight)},
                                      {direction.output, Type::descriptor, stored(task.output)}});
  return graph.run(queue, kLabel);
}

}  // namespace

bool convolve_with_cudnn(const Queue& queue, const Convolution& convolution) {
  constexpr i64 kLargest = 0x7fffffff;
  Convolution task = convolution;
  if (cudnn::version() == 0 ||
      std::max({task.image.count(), task.weight.count(), task.output.count()}) > kLargest) {
    return false;
  }
  for (Tensor* tensor : {&task.image, &task.weight, &task.output}) {
    if (tensor->is_dense() && reinterpret_cast<u64>(tensor->data) % 16 == 0) continue;
    const Tensor given = std::exchange(*tensor, Tensor::empty(queue, tensor->dtype, tensor->sizes));
    if (tensor != &task.result()) copy(queue, *tensor, given);
  }
  if (!run(queue, task)) return false;
  if (task.result().data != convolution.result().data) {
    copy(queue, convolution.result(), task.result());
  }
  return true;
}

}  // namespace smalt::cuda
