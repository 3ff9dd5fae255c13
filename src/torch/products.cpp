// Matrix products and convolutions.
#include <ATen/Context.h>

#include "call.hpp"
#include "windows.hpp"

namespace smalt::shim {
namespace {

// The switches are PyTorch's own for CUDA, so that a program has one precision on a GPU.
bool allows_tf32(at::Float32Op kind) {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, kind) ==
         at::Float32Precision::TF32;
}

// Serves mm and bmm, and addmm and baddbmm, whose first argument is the addend.
void matrix_product(Call& call) {
  const bool adds = call.has("beta");
  const at::Tensor& left = call.arguments()[adds].toTensor();
  const at::Tensor& right = call.arguments()[adds + 1].toTensor();
  const int rank = call.schema().name().ends_with("bmm") ? 3 : 2;
  TORCH_CHECK(left.dim() == rank && right.dim() == rank, call.schema().name(), " takes tensors of ",
              rank, " dimensions, but got ", left.sizes(), " and ", right.sizes());
  TORCH_CHECK_NOT_IMPLEMENTED(left.dtype() != at::kBool || left.numel() == 0 || right.numel() == 0,
                              call.schema().name(), " is not implemented for 'Bool'");
  if (adds && !left.is_floating_point()) {
    for (const char* name : {"alpha", "beta"}) converted(call[name].toScalar(), left.scalar_type());
  }
  Dims sizes = dims_of(left.sizes());
  sizes[rank - 1] = right.size(-1);
  const auto batched = [&](const at::Tensor& tensor) {
    return rank == 3 ? call.view(tensor) : call.view(tensor).with_unit(0);
  };
  const Tensor result = batched(call.result(sizes, left.scalar_type()));
  // The GELU is the tanh form, as on PyTorch's CUDA device.
  const Epilogue epilogue = !call.has("use_gelu")   ? Epilogue::none
                            : call.flag("use_gelu") ? Epilogue::tanh_gelu
                                                    : Epilogue::relu;
  multiply(
      call.queue(),
      {result, batched(left), batched(right), adds ? std::optional(call.input()) : std::nullopt,
       call.real("alpha", 1), call.real("beta", 1), allows_tf32(at::Float32Op::MATMUL)},
      epilogue);
}

Tensor as_volumes(Tensor tensor) {
  while (tensor.rank() < 5) tensor = tensor.with_unit(2);
  return tensor;
}

// One value for each channel of `tensor`.
Tensor by_channel(Tensor values, const at::Tensor& tensor) {
  while (values.rank() < tensor.dim() - 1) values = values.with_unit(1);
  return values;
}

// A transposed convolution is an ordinary one's gradient, so the image and the output swap.
void convolve_for(const Call& call, const at::Tensor& input, const at::Tensor& weight,
                  const at::Tensor& output, Convolution::Unknown unknown) {
  using Unknown = Convolution::Unknown;
  const bool transposed = call.flag("transposed");
  Convolution task{.image = as_volumes(call.view(transposed ? output : input)),
                   .weight = as_volumes(call.view(weight)),
                   .output = as_volumes(call.view(transposed ? input : output)),
                   .groups = call.integer("groups"),
                   .unknown = unknown,
                   .allows_tf32 = allows_tf32(at::Float32Op::CONV),
                   .deterministic = at::globalContext().deterministicAlgorithms() ||
                                    at::globalContext().deterministicCuDNN()};
  if (transposed && unknown != Unknown::weight) {
    task.unknown = unknown == Unknown::image ? Unknown::output : Unknown::image;
  }
  const int spatial = static_cast<int>(input.dim()) - 2;
  for (int d = 0; d < spatial; ++d) {
    const int own = 5 - spatial + d;
    slide_at(task.windows, spatial, d) = make_slide(
        task.image.sizes[own], task.output.sizes[own], weight.size(d + 2),
        setting(call, "stride", d), setting(call, "padding", d), setting(call, "dilation", d));
  }
  convolve(call.queue(), task, call.has("bias") ? std::optional(call.input("bias")) : std::nullopt);
}

// The channels come last in every result if they do in the input or the weight.
at::MemoryFormat convolution_format(const Call& call) {
  const at::MemoryFormat format = call.tensor("input").suggest_memory_format();
  return format == at::MemoryFormat::Contiguous ? call.tensor("weight").suggest_memory_format()
                                                : format;
}

void convolution_forward(Call& call) {
  const at::Tensor& input = call.tensor("input");
  const at::Tensor& weight = call.tensor("weight");
  const bool transposed = call.flag("transposed");
  Dims sizes{input.size(0), transposed ? weight.size(1) * call.integer("groups") : weight.size(0)};
  for (int d = 0; d + 2 < input.dim(); ++d) {
    const i64 stride = setting(call, "stride", d);
    const i64 loss =
        (weight.size(d + 2) - 1) * setting(call, "dilation", d) - 2 * setting(call, "padding", d);
    sizes.push_back(transposed ? (input.size(d + 2) - 1) * stride + loss +
                                     setting(call, "output_padding", d) + 1
                               : (input.size(d + 2) - loss - 1) / stride + 1);
    TORCH_CHECK(sizes[d + 2] > 0, "an input of ", input.sizes(),
                " is too small for this convolution");
  }
  TORCH_CHECK(!call.has("bias") || call.tensor("bias").dtype() == input.dtype(), "Input type (",
              input.dtype(), ") and bias type (", call.tensor("bias").dtype(),
              ") should be the same");
  convolve_for(call, input, weight,
               call.result(sizes, input.scalar_type(), convolution_format(call)),
               Convolution::Unknown::output);
}

void convolution_backward(Call& call) {
  const at::Tensor& gradient = call.tensor("grad_output");
  const at::Tensor& input = call.tensor("input");
  const at::Tensor& weight = call.tensor("weight");
  const c10::List<bool> wanted = call["output_mask"].toBoolList();
  const auto next = [&](const at::Tensor& like) {
    return call.result(dims_of(like.sizes()), like.scalar_type(), convolution_format(call));
  };
  wanted[0] ? convolve_for(call, next(input), weight, gradient, Convolution::Unknown::image)
            : call.give(at::Tensor());
  wanted[1] ? convolve_for(call, input, next(weight), gradient, Convolution::Unknown::weight)
            : call.give(at::Tensor());
  if (!wanted[2]) return call.give(at::Tensor());
  const at::Tensor sums = call.result({gradient.size(1)}, gradient.scalar_type());
  reduce(call.queue(), Fold::sum, by_channel(call.view(sums), gradient), call.view(gradient));
}

const Operators kProductOperators{
    {"mm.out bmm.out addmm.out baddbmm.out _addmm_activation.out", matrix_product},
    {"convolution_overrideable.", convolution_forward},
    {"convolution_backward_overrideable.", convolution_backward},
};

}  // namespace
}  // namespace smalt::shim
