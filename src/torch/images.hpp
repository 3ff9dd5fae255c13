// The tensors of an operator on signals, images or volumes, as [images, channels, z, y, x].
#pragma once

#include "idioms.hpp"
#include "tensor/images.hpp"

namespace smalt::shim {

class Images {
 public:
  // New results take their type and their layout from `like`.
  Images(Call& call, const at::Tensor& like)
      : call_(call),
        like_(like),
        spatial_(name_has(call, "3d")   ? 3
                 : name_has(call, "1d") ? 1
                                        : 2) {
    TORCH_CHECK(like.dim() == spatial_ + 1 || like.dim() == spatial_ + 2, call.schema().name(),
                " takes ", spatial_ + 1, " or ", spatial_ + 2, " dimensions, but got ",
                like.sizes());
  }

  int spatial() const { return spatial_; }

  Tensor given(std::string_view name = "self") const { return as_images(call_.input(name)); }

  Tensor result(const Dims& sizes, std::optional<ScalarType> dtype = std::nullopt) const {
    // As on PyTorch's CPU, where padding keeps a layout even without a batch, and two others never.
    const bool keeps_layout = (like_.dim() == spatial_ + 2 || name_has(call_, "_pad")) &&
                              !name_has(call_, "adaptive_avg_pool3d") &&
                              !name_has(call_, "unpool3d");
    return as_images(call_.view(
        call_.result(sizes, dtype.value_or(like_.scalar_type()),
                     keeps_layout ? like_.suggest_memory_format() : at::MemoryFormat::Contiguous)));
  }

  Tensor as_images(Tensor tensor) const {
    TORCH_CHECK(tensor.rank() == like_.dim(), call_.schema().name(), ": a tensor of ", tensor.sizes,
                " does not suit one of ", like_.sizes());
    if (tensor.rank() == spatial_ + 1) tensor = tensor.with_unit(0);
    while (tensor.rank() < 5) tensor = tensor.with_unit(2);
    return tensor;
  }

 private:
  Call& call_;
  const at::Tensor& like_;
  int spatial_;
};

}  // namespace smalt::shim
