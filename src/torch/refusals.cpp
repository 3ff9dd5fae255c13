// The kinds of tensor that the device does not have. PyTorch's own error would only list back ends.
#include "call.hpp"

namespace smalt::shim {
namespace {

void refuse_layout(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, op.schema().name(),
      ": the smalt device has no sparse or quantized tensors; keep this one on the CPU, "
      "or use .to_dense() or .dequantize()");
}

[[maybe_unused]] const bool kRefusesLayouts = [] {
  for (const c10::DispatchKey key :
       {c10::DispatchKey::SparsePrivateUse1, c10::DispatchKey::SparseCsrPrivateUse1,
        c10::DispatchKey::QuantizedPrivateUse1}) {
    library("_", key).fallback(torch::CppFunction::makeFromBoxedFunction<refuse_layout>());
  }
  return true;
}();

}  // namespace
}  // namespace smalt::shim
