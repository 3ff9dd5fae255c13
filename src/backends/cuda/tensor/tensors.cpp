#include "backends/cuda/tensor/tensors.hpp"

#include "backends/cuda/runtime/gpu.hpp"
#include "backends/cuda/runtime/memo.hpp"
#include "smalt/backend/registry.hpp"

namespace smalt::cuda {

// Only numbers, enumerations and the library's own names reach the source.
KernelSource specialised_source(const tensor::Specialisation& plan) {
  const tensor::Layout& layout = plan.layout;
  const tensor::Reduction reduction = plan.reduction.value_or(tensor::Reduction{});
  const char* kernel = plan.reduction ? "Reduce" : plan.for_each ? "MapEach" : "Map";
  std::ostringstream type;
  type << "smalt::tensor::" << kernel << '<'
       << (plan.type == DType::float32   ? "float"
           : plan.type == DType::float64 ? "double"
                                         : "long")
       << ", smalt::tensor::Specialised<smalt::tensor::" << plan.function.name << ", " << plan.run
       << ", " << std::boolalpha << plan.whole_runs << ", smalt::tensor::Layout{" << layout.inputs
       << ", " << layout.rank << ", " << layout.near << ", {";
  for (const tensor::Format& format : std::span(layout.formats).first(layout.inputs + 1)) {
    type << "{smalt::DType(" << static_cast<int>(format.dtype) << "), smalt::tensor::Source("
         << static_cast<int>(format.source) << "), smalt::tensor::Access("
         << static_cast<int>(format.access) << ")}, ";
  }
  type << "}}, smalt::tensor::Reduction{smalt::tensor::Fold(" << static_cast<int>(reduction.fold)
       << "), " << reduction.along << "}>>";
  return {.name = concat("tensor::", kernel, '<', plan.function.name, '>'),
          .variant = "specialised",
          .type = type.str(),
          .source = "#include \"kernels/tensor/map.hpp\"\n"};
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
    const tensor::Layout& layout = plan.layout;
    u64 formats = 0;
    for (const tensor::Format& format : std::span(layout.formats).first(layout.inputs + 1)) {
      formats = formats << 8 | static_cast<u64>(format.dtype) << 4 |
                static_cast<u64>(format.source) << 2 | static_cast<u64>(format.access);
    }
    const int fold =
        plan.reduction ? 1 + 2 * static_cast<int>(plan.reduction->fold) + plan.reduction->along : 0;
    u64 rest = plan.function.number;
    for (const int part : {static_cast<int>(plan.type), plan.run, int{plan.whole_runs}, layout.rank,
                           layout.near, fold, int{plan.for_each}}) {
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
    return has_units_for(queue, product.result.dtype) && multiply_with_cublas(queue, product);
  }

  bool convolve(const Queue& queue, const tensor::Convolution& convolution) override {
    return has_units_for(queue, convolution.image.dtype) && convolve_with_cudnn(queue, convolution);
  }

  bool attend(const Queue& queue, const tensor::Attention& attention, bool only_plan) override {
    return has_units_for(queue, DType::bfloat16) && attend_with_cudnn(queue, attention, only_plan);
  }

 private:
  static bool has_units_for(const Queue& queue, DType dtype) {
    return tensor::is_floating(dtype) &&
           (dtype != DType::bfloat16 || Gpu::of(queue.device().info()).capability >= 80);
  }

  // A kernel stays loaded. Its key holds types and layouts but no size, so few programs come near.
  static constexpr std::size_t kMostKernels = 8192;

  Memo<std::pair<u64, u64>, const Kernel*, 2 * kMostKernels> kernels_;  // Refusals too.
  std::size_t kinds_ = 0;                                               // Under the memo's lock.
};

const backend::RegisterExtension<tensor::TunedTensors, CudaTensors> kTensors;

}  // namespace
}  // namespace smalt::cuda
