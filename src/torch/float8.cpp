// Conversions from and to the 8-bit floating types, by tables that PyTorch's CPU fills. So every
// such type is served, with this PyTorch's own rounding and overflow.
#include <ATen/ops/arange.h>

#include "device.hpp"
#include "tensor/indexing.hpp"

namespace smalt::shim {
namespace {

// For a float8 `from`, what each of its 256 values becomes. For a float32, what those with each
// upper half become if the lower is zero.
at::Tensor conversion_table(ScalarType to, ScalarType from, c10::Device device) {
  static std::mutex mutex;
  static auto& tables = *new std::map<std::tuple<ScalarType, ScalarType, int>, at::Tensor>;
  const std::scoped_lock lock(mutex);
  at::Tensor& table = tables[{to, from, device.index()}];
  if (!table.defined()) {
    const at::Tensor bits = from == at::kFloat ? at::arange(1 << 16).mul(1 << 16).to(at::kInt)
                                               : at::arange(256).to(at::kByte);
    table = bits.view(from).to(to).to(device);
    current_queue(device).synchronize();  // Any stream may use it.
  }
  return table;
}

at::Tensor look_up(const at::Tensor& table, const at::Tensor& places) {
  const at::Tensor found = table.new_empty(places.sizes());
  const ScalarType words = table.itemsize() == 1 ? at::kByte : at::kFloat;
  gather(current_queue(table.device()), view_of(found.view(words)), view_of(table.view(words)),
         {.picks = {{view_of(places), 0}}});
  return found;
}

}  // namespace

void convert_float8(const at::Tensor& to, const at::Tensor& from) {
  at::Tensor values = from.contiguous().as_strided({from.numel()}, {1});
  if (c10::isFloat8Type(from.scalar_type())) {
    values = look_up(conversion_table(at::kFloat, from.scalar_type(), from.device()),
                     values.view(at::kByte).to(at::kLong));
  }
  if (c10::isFloat8Type(to.scalar_type())) {
    // At most three bits of the fraction are kept, so rounding needs to know of the lower half
    // only whether it is zero. The upper half's last bit can say that.
    const at::Tensor halves = values.to(at::kFloat).view(at::kUInt16);
    const at::Tensor places = values.new_empty({from.numel()}, at::kLong);
    const Queue queue = current_queue(to.device());
    const Tensor pairs = view_of(halves).viewed({from.numel(), 2});
    map<NotEqual>(queue, view_of(places), pairs.selected(1, 0), 0);
    map<BitwiseOr>(queue, view_of(places), view_of(places), pairs.selected(1, 1));
    values = look_up(conversion_table(to.scalar_type(), at::kFloat, to.device()), places);
  }
  to.copy_(values.view(from.sizes()));
}

}  // namespace smalt::shim
