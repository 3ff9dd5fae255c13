// Maximum, average and adaptive pooling in two and three dimensions.
#include <ATen/Context.h>

#include "windows.hpp"

namespace smalt::shim {
namespace {

struct Pooled {
  Windows windows;
  Dims sizes;
};

i64 count_windows(const Call& call, i64 input, i64 span, i64 stride, i64 padding) {
  const i64 room = input + 2 * padding - span + (call.flag("ceil_mode") ? stride - 1 : 0);
  const i64 count = room < 0 ? 0 : room / stride + 1;
  // The last window must start in the input or the padding before it.
  return count - ((count - 1) * stride >= input + padding);
}

Pooled plan_pooling(const Call& call) {
  const at::Tensor& x = call.tensor();
  const int spatial = call.schema().name().find("3d") == std::string::npos ? 2 : 3;
  const int first = static_cast<int>(x.dim()) - spatial;
  TORCH_CHECK(first == 1 || first == 2, call.schema().name(), " takes ", spatial + 1, " or ",
              spatial + 2, " dimensions, but got ", x.sizes());
  const std::string& name = call.schema().name();
  const bool takes_no_channels = name.find("adaptive") != std::string::npos &&
                                 (first == 1 || name.find("avg_pool2d") != std::string::npos);
  TORCH_CHECK(x.size(first - 1) > 0 || takes_no_channels, name,
              ": only the batch can be empty, but the input is ", x.sizes());
  Pooled pooled{.sizes = dims_of(x.sizes())};
  for (int d = 0; d < spatial; ++d) {
    const i64 input = x.size(first + d);
    i64& output = pooled.sizes[first + d];
    Slide& slide = slide_at(pooled.windows, spatial, d);
    TORCH_CHECK(input > 0, "pooled dimensions cannot be empty, but the input is ", x.sizes());
    if (call.has("kernel_size")) {
      const i64 taps = setting(call, "kernel_size", d);
      slide = make_slide(input, 1, taps, setting(call, "stride", d, taps),
                         setting(call, "padding", d, 0), setting(call, "dilation", d));
      const i64 span = (taps - 1) * slide.dilation + 1;
      TORCH_CHECK(taps > 0 && slide.padding <= span / 2,
                  "the kernel size must be positive and at least twice the ",
                  "padding, but they are ", taps, " and ", slide.padding);
      output = slide.output =
          static_cast<int>(count_windows(call, input, span, slide.stride, slide.padding));
      TORCH_CHECK(output > 0, "an input of ", x.sizes(), " is too small for this pooling");
    } else {
      output = call.has("output_size") ? setting(call, "output_size", d)
                                       : call.tensor("grad_output").size(first + d);
      TORCH_CHECK(output >= 0, "output_size cannot be negative, but has ", output);
      slide = make_slide(input, output, 0, 1, 0, 1);
    }
  }
  return pooled;
}

Divisor divisor_of(const Call& call) {
  const bool fixed = call.has("divisor_override");
  TORCH_CHECK(!fixed || call.integer("divisor_override") != 0, "divisor must be not zero");
  return {fixed ? call.integer("divisor_override") : 0, call.flag("count_include_pad")};
}

void pool_forward(Call& call) {
  const auto [windows, sizes] = plan_pooling(call);
  const Tensor output = call.view(call.result(sizes, call.tensor().scalar_type()));
  if (call.schema().returns().size() == 1) {
    return pool(call.queue(), Pooling::average, windows, call.input(), output, {},
                divisor_of(call));
  }
  pool(call.queue(), Pooling::maximum, windows, call.input(), output,
       call.view(call.result(sizes, at::kLong)));
}

void pool_backward(Call& call) {
  const auto [windows, sizes] = plan_pooling(call);
  const Queue& queue = call.queue();
  const Tensor gradient = call.input("grad_output");
  TORCH_CHECK(gradient.sizes == sizes, "the gradient has shape ", gradient.sizes,
              ", but the output ", sizes);
  const Tensor result = call.view(call.result(call.input().sizes, call.tensor().scalar_type()));
  if (gradient.count() == 0) return copy(queue, result, 0);
  if (!call.has("indices")) {
    return pool(queue, Pooling::average_gradient, windows, result, gradient, {}, divisor_of(call));
  }
  const i64 planes = result.count() / windows.input_size();
  const auto by_plane = [&](const Tensor& tensor, DType dtype) {
    return densely(queue, tensor, dtype).viewed({planes, tensor.count() / planes});
  };
  const DType type = compute_type(result.dtype);
  const bool direct = result.is_dense() && result.dtype == type;
  const Tensor sums = direct ? result : Tensor::empty(queue, type, result.sizes);
  copy(queue, sums, 0);
  scatter(queue, by_plane(sums, type), by_plane(gradient, type),
          {by_plane(call.input("indices"), DType::int64), 1, true,
           at::globalContext().deterministicAlgorithms()},
          Fold::sum);
  if (!direct) copy(queue, result, sums);
}

const Operators kPoolingOperators{
    {"avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool2d "
     "adaptive_avg_pool3d "
     "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d",
     pool_forward},
    {"avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward "
     "_adaptive_avg_pool3d_backward "
     "adaptive_avg_pool3d_backward max_pool2d_with_indices_backward "
     "max_pool3d_with_indices_backward "
     "adaptive_max_pool2d_backward adaptive_max_pool3d_backward",
     pool_backward},
};

}  // namespace
}  // namespace smalt::shim
