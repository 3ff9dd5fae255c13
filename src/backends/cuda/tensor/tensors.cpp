#include "backends/cuda/tensor/tensors.hpp"

#include "backends/cuda/runtime/gpu.hpp"
#include "backends/cuda/runtime/initializer.hpp"
#include "backends/cuda/runtime/memo.hpp"
#include "smalt/backend/registry.hpp"

namespace smalt::cuda {

namespace {

std::string operand_source(const tensor::Format& format) {
  if (format.source == tensor::Source::constant) return "Constant";
  if (format.source == tensor::Source::position) return "Positions";
  return concat(format.access == tensor::Access::repeated ? "Repeated<" : "Varying<",
                tensor::element_source(format.dtype), '>');
}

}  // namespace

// Only numbers, enumerations and the library's own names reach the source.
KernelSource specialised_source(const tensor::Specialisation& plan) {
  constexpr std::array kKernels{"Map", "MapEach", "Reduce", "StepEach"};  // In the order of Form.
  constexpr std::array kHeaders{"map", "vector_list", "reduce", "optimizer"};
  constexpr std::array kStatistics{"",  // In the order of Statistic.
                                   "Softmax",
                                   "MaskedSoftmax",
                                   "LogSoftmax",
                                   "SoftmaxGradient",
                                   "LogSoftmaxGradient",
                                   "Moments",
                                   "Normalize",
                                   "RmsNormalize",
                                   "ParameterGradients",
                                   "BatchGradient",
                                   "LayerGradient",
                                   "RmsGradient"};
  const int form = static_cast<int>(plan.form);
  const auto& [statistic, fold, along] = plan.reduction;
  const bool reduces = plan.form == tensor::Specialisation::Form::reduce;
  std::string type =
      concat(kKernels.at(form), '<', tensor::element_source(plan.type), ", Specialised<",
             plan.function.name, plan.is_huge ? ", i64, " : ", int, ", plan.run);
  for (const tensor::Format& format : std::span(plan.formats).first(plan.inputs + 1)) {
    type += ", " + operand_source(format);
  }
  type += '>';
  if (reduces) {
    type += concat(", KnownReduction<", enumerator("Statistic", statistic), ", ",
                   enumerator("Fold", fold), ", ", std::boolalpha, along, '>');
  }
  const char* task = statistic == tensor::Statistic::fold
                         ? plan.function.name
                         : kStatistics.at(static_cast<int>(statistic));
  return {.name = concat("tensor::", kKernels.at(form), '<', task, '>'),
          .variant = "specialised",
          .type = "smalt::tensor::Chosen",
          .source = concat("#include \"backends/cuda/tensor/specialised.cuh\"\n",
                           "#include \"kernels/tensor/", kHeaders.at(form), ".hpp\"\n",
                           "namespace smalt::tensor { using Chosen = ", type, ">; }\n"),
          .group_size = reduces ? plan.largest_group() : 0};
}

bool has_aligned_rows(const tensor::Tensor& tensor) {
  const int last = tensor.rank() - 1;
  u64 offsets = reinterpret_cast<u64>(tensor.data);
  for (int d = 0; d < last; ++d) {
    if (tensor.strides[d] <= 0) return false;
    offsets |= tensor.strides[d] * size_of(tensor.dtype);
  }
  return tensor.strides[last] == 1 && offsets % 16 == 0;
}

tensor::Tensor with_aligned_rows(const tensor::Tensor& like, const Queue* queue) {
  const int last = like.rank() - 1;
  tensor::Dims sizes = like.sizes;
  sizes[last] = round_up(sizes[last], 16 / size_of(like.dtype));
  return (queue != nullptr ? tensor::Tensor::empty(*queue, like.dtype, sizes)
                           : tensor::Tensor::dense(nullptr, like.dtype, sizes))
      .narrowed(last, 0, like.sizes[last]);
}

namespace {

class CudaTensors final : public tensor::TunedTensors {
 public:
  const Kernel* specialise(const tensor::Specialisation& plan) override {
    u64 formats = 0;
    for (const tensor::Format& format : std::span(plan.formats).first(plan.inputs + 1)) {
      formats = formats << 8 | static_cast<u64>(format.dtype) << 4 |
                static_cast<u64>(format.source) << 2 | static_cast<u64>(format.access);
    }
    const auto& [statistic, fold, along] = plan.reduction;
    u64 rest = plan.function.number;
    for (const int part :
         {static_cast<int>(plan.form), static_cast<int>(plan.type), static_cast<int>(statistic),
          static_cast<int>(fold), int{along} | int{plan.is_huge} << 1}) {
      rest = rest << 8 | part;
    }
    return kernels_.get({formats, rest}, [&]() -> const Kernel* {
      if (++kinds_ <= kMostKernels) return &shared_kernel(specialised_source(plan));
      if (kinds_ == kMostKernels + 1) {
        warn(concat("this process has made ", kMostKernels,
                    " kinds of elementwise call; further kinds run on a slower, general kernel"));
      }
      return nullptr;
    });
  }

  bool multiply(const Queue& queue, const tensor::Product& product) override {
    return multiply_with_epilogue(queue, product, tensor::Epilogue::none);
  }

  bool multiply_with_epilogue(const Queue& queue, const tensor::Product& product,
                              tensor::Epilogue epilogue) override {
    return has_units_for(queue, product.result.dtype) &&
           multiply_with_cublas(queue, product, epilogue);
  }

  bool convolve(const Queue& queue, const tensor::Convolution& convolution) override {
    return has_units_for(queue, convolution.image.dtype) && convolve_with_cudnn(queue, convolution);
  }

  bool convolve_depthwise(const Queue& queue, const tensor::Convolution& convolution,
                          const std::optional<tensor::Tensor>& bias) override {
    return launch_depthwise(queue, convolution, bias);
  }

 private:
  static bool has_units_for(const Queue& queue, DType dtype) {
    return tensor::is_floating(dtype) &&
           (dtype != DType::bfloat16 || Gpu::of(queue.device().info()).capability >= 80);
  }

  // A kernel stays loaded. Its key holds types but no shape, so few programs come near.
  static constexpr std::size_t kMostKernels = 8192;

  Memo<std::pair<u64, u64>, const Kernel*, 2 * kMostKernels> kernels_;  // Refusals too.
  std::size_t kinds_ = 0;                                               // Under the memo's lock.
};

const backend::RegisterExtension<tensor::TunedTensors, CudaTensors> kTensors;

}  // namespace
}  // namespace smalt::cuda
