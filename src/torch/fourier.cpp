// The three operators beneath torch.fft and torch.stft.
#include <ATen/ops/view_as_real.h>

#include "complex.hpp"
#include "tensor/complex.hpp"

namespace smalt::shim {
namespace {

// PyTorch's fft_norm_mode: no scaling, by the root of the count, or by the count.
double fourier_scale(i64 mode, const Dims& lengths) {
  const auto count = static_cast<double>(lengths.product());
  return mode == 0 ? 1 : mode == 1 ? 1 / std::sqrt(count) : 1 / count;
}

// In memory, the result has the other dimensions first and then the transformed ones, each in the
// order of the input's strides. The last of a real signal's dimensions stays last.
at::Tensor transformed(const Call& call, const at::Tensor& input, at::DimVector dims,
                       FourierKind kind, bool inverse) {
  const auto is_outer = [&](i64 one, i64 other) { return input.stride(one) > input.stride(other); };
  std::stable_sort(dims.begin(), dims.end() - int{kind != FourierKind::complex}, is_outer);
  at::DimVector order;
  for (i64 d = 0; d < input.dim(); ++d) {
    if (std::ranges::count(dims, d) == 0) order.push_back(d);
  }
  std::ranges::stable_sort(order, is_outer);
  order.append(dims);
  const at::Tensor source = input.permute(order).contiguous();

  at::DimVector sizes(source.sizes());
  if (kind == FourierKind::to_real) sizes.back() = call.integer("last_dim_size");
  const Dims lengths = dims_of(at::IntArrayRef(sizes).slice(sizes.size() - dims.size()));
  if (kind == FourierKind::from_real) sizes.back() = sizes.back() / 2 + 1;
  const ScalarType real = c10::toRealValueType(input.scalar_type());
  const at::Tensor result =
      empty_on(call.device(), dims_of(sizes),
               kind == FourierKind::to_real ? real : c10::toComplexType(real));
  const auto as_batch = [&](const at::Tensor& dense) {
    const Tensor parts = call.view(dense.is_complex() ? at::view_as_real(dense) : dense);
    const int others = static_cast<int>(dense.dim()) - lengths.size();
    Dims shape{parts.sizes.product(0, others)};
    for (int d = others; d < parts.rank(); ++d) shape.push_back(parts.sizes[d]);
    return Tensor::dense(parts.data, parts.dtype, shape);
  };
  transform(call.queue(), {as_batch(source), as_batch(result), lengths, kind, inverse,
                           fourier_scale(call.integer("normalization"), lengths)});

  at::DimVector shape(sizes.size());
  at::DimVector strides(sizes.size());
  for (i64 d = 0; d < result.dim(); ++d) {
    shape[order[d]] = result.size(d);
    strides[order[d]] = result.stride(d);
  }
  result.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
  return result;
}

at::DimVector fourier_dims(const Call& call, bool of_complex) {
  const at::Tensor& self = call.tensor();
  TORCH_CHECK(of_complex ? self.is_complex() : self.is_floating_point(), call.schema().name(),
              " cannot transform a tensor of ", self.scalar_type());
  at::DimVector dims = call["dim"].toDimVector();
  for (i64& dim : dims) {
    dim = c10::maybe_wrap_dim(dim, self.dim(), false);
    TORCH_CHECK(self.size(dim) > 0, "Invalid number of data points (0) specified");
  }
  for (const i64 dim : dims)
    TORCH_CHECK(std::ranges::count(dims, dim) == 1, "FFT dims must be unique");
  return dims;
}

void complex_to_complex(Call& call) {
  const at::DimVector dims = fourier_dims(call, true);
  deliver(call, dims.empty() ? call.tensor().clone()
                             : transformed(call, call.tensor(), dims, FourierKind::complex,
                                           !call.flag("forward")));
}

void real_to_complex(Call& call) {
  const at::Tensor& self = call.tensor();
  const at::DimVector dims = fourier_dims(call, false);
  TORCH_CHECK(!dims.empty(), "a real transform needs a dimension");
  deliver(call, call.flag("onesided")
                    ? transformed(call, self, dims, FourierKind::from_real, false)
                    : transformed(call, self.to(c10::toComplexType(self.scalar_type())), dims,
                                  FourierKind::complex, false));
}

void complex_to_real(Call& call) {
  at::DimVector dims = fourier_dims(call, true);
  TORCH_CHECK(!dims.empty(), "a real transform needs a dimension");
  const i64 last = dims.pop_back_val();
  const i64 length = call.integer("last_dim_size");
  TORCH_CHECK(length > 0, "Invalid number of data points (", length, ") specified");
  const at::Tensor half = call.tensor().narrow(last, 0, length / 2 + 1);
  deliver(call,
          transformed(
              call, dims.empty() ? half : transformed(call, half, dims, FourierKind::complex, true),
              {last}, FourierKind::to_real, true));
}

const Operators kFourierOperators{
    {"_fft_c2c", complex_to_complex, Takes::anything},
    {"_fft_r2c", real_to_complex, Takes::anything},
    {"_fft_c2r", complex_to_real, Takes::anything},
};

}  // namespace
}  // namespace smalt::shim
