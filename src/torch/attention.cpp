// Fused attention. Where a device has none for a call, PyTorch makes it from products and a
// softmax.
#include "tensor/attention.hpp"

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include "call.hpp"

namespace smalt::shim {
namespace {

constexpr const char* kAttentionBackward =
    "_scaled_dot_product_fused_attention_overrideable_backward";

// With its first three dimensions in the order of `like`'s, as PyTorch's own kernels lay it out.
// Sizes may be symbolic.
at::Tensor empty_in_order_of(const at::Tensor& like, const c10::SymInt& features) {
  std::array<c10::SymInt, 4> sizes{like.sym_size(0), like.sym_size(1), like.sym_size(2), features};
  std::array<c10::SymInt, 4> strides{0, 0, 0, 1};
  std::array<int, 3> order{2, 1, 0};
  // Its kernels take no other features than adjacent ones, and its unfused results are contiguous.
  if (like.sym_stride(3) == 1) {
    std::ranges::stable_sort(order,
                             [&](int a, int b) { return like.sym_stride(a) < like.sym_stride(b); });
  }
  c10::SymInt stride = features;
  for (const int d : order) stride = (strides.at(d) = stride) * sizes.at(d);
  return like.new_empty_strided_symint(sizes, strides);
}

Tensor result_in_order_of(Call& call, const char* name, i64 features) {
  const at::Tensor result = empty_in_order_of(call.tensor(name), features);
  call.give(result);
  return call.view(result);
}

double attention_scale(std::optional<double> given, i64 features) {
  return given.value_or(1 / std::sqrt(static_cast<double>(features)));
}

Attention attention_of(const Call& call) {
  for (const char* name : {"query", "key", "value"}) {
    TORCH_CHECK(call.tensor(name).dim() == 4, name, " must have 4 dimensions, but has shape ",
                call.tensor(name).sizes());
  }
  return {
      .query = call.input("query"),
      .key = call.input("key"),
      .value = call.input("value"),
      .bias = call.has("attn_bias") ? std::optional(call.input("attn_bias")) : std::nullopt,
      .scale = attention_scale(call["scale"].toOptional<double>(), call.tensor("query").size(3)),
      .causal = call.flag("is_causal"),
      .dropout = call.real("dropout_p")};
}

void attention_forward(Call& call) {
  Attention task = attention_of(call);
  const Dims& sizes = task.query.sizes;
  task.trains = call.tensor("query").requires_grad() || call.tensor("key").requires_grad() ||
                call.tensor("value").requires_grad();
  task.output = result_in_order_of(call, "query", task.value.sizes[3]);
  task.log_totals = call.view(call.result({sizes[0], sizes[1], sizes[2]}, at::kFloat));
  for (int unused = 0; unused < 2; ++unused) call.give(at::Tensor());
  call.give(sizes[2]);
  call.give(task.key.sizes[2]);
  task.seed = call.view(call.result({}, at::kLong));
  call.result({}, at::kLong);  // Philox's offset, for which there is no use.
  call.give(at::Tensor());
  if (task.dropout > 0) {
    with_random_stream({}, call.device(),
                       [&](RandomStream& stream) { draw(call.queue(), stream, task.seed, 0); });
  }
  attend(call.queue(), task);
}

void attention_backward(Call& call) {
  Attention task = attention_of(call);
  task.output = call.input("out");
  task.log_totals = densely(call.queue(), call.input("logsumexp"), DType::float32);
  task.seed = call.input("philox_seed");
  task.gradients = {call.input("grad_out"), result_in_order_of(call, "query", task.query.sizes[3]),
                    result_in_order_of(call, "key", task.key.sizes[3]),
                    result_in_order_of(call, "value", task.value.sizes[3])};
  call.give(at::Tensor());
  attend(call.queue(), task);
}

// For tracers. The arguments begin with the output's gradient, the query, the key and the value.
void describe_attention_gradients(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::IValue> given = torch::jit::pop(*stack, op.schema().arguments().size());
  for (const c10::IValue& input : std::span(given).subspan(1, 3)) {
    stack->emplace_back(empty_in_order_of(input.toTensor(), input.toTensor().sym_size(3)));
  }
  stack->emplace_back(at::Tensor());
}

// What PyTorch would refuse or broadcast is left to it. No symbolic length is fixed here.
bool have_attention_shapes(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const std::optional<at::Tensor>& mask, bool shares_heads) {
  for (const at::Tensor* x : {&query, &key, &value}) {
    if (x->dim() != 4 || x->scalar_type() != query.scalar_type() || x->sym_numel() == 0 ||
        x->sym_size(0) != query.sym_size(0)) {
      return false;
    }
  }
  if (key.sym_size(1) != value.sym_size(1) || key.sym_size(2) != value.sym_size(2) ||
      key.sym_size(3) != query.sym_size(3) ||
      (shares_heads ? query.sym_size(1) % key.sym_size(1) != 0
                    : query.sym_size(1) != key.sym_size(1))) {
    return false;
  }
  if (!mask) return true;
  if (mask->dim() > 4) return false;
  for (i64 d = -mask->dim(); d < 0; ++d) {
    const c10::SymInt scores = d == -1 ? key.sym_size(2) : query.sym_size(d);
    if (mask->sym_size(d) != 1 && mask->sym_size(d) != scores) return false;
  }
  return true;
}

i64 choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& mask, double dropout, bool causal,
                     std::optional<double> scale, bool shares_heads) {
  constexpr auto kUnfused = static_cast<i64>(at::SDPBackend::math);
  const at::Context& settings = at::globalContext();
  const auto is_plain = [&](const at::Tensor& x) {
    return !x.is_nested() && x.has_storage() && x.device() == query.device() &&
           dtype_for(x.scalar_type()) && !x._fw_grad(0).defined();
  };
  const auto is_learnt = [](const at::Tensor& x) {
    return x.requires_grad() && at::GradMode::is_enabled();
  };
  if (!(settings.userEnabledFlashSDP() || settings.userEnabledMemEfficientSDP() ||
        settings.userEnabledCuDNNSDP() || settings.userEnabledOverrideableSDP()) ||
      !is_plain(query) || !is_plain(key) || !is_plain(value) || !(dropout >= 0 && dropout < 1) ||
      (mask && (!is_plain(*mask) || is_learnt(*mask) || causal)) ||
      !have_attention_shapes(query, key, value, mask, shares_heads)) {
    return kUnfused;
  }
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): they are plain.
  const auto type_of = [](const at::Tensor& x) { return *dtype_for(x.scalar_type()); };
  const auto features_of = [](const at::Tensor& x) {
    return x.sym_size(3).guard_int(__FILE__, __LINE__);
  };
  AttentionKind kind{.dtype = type_of(query),
                     .features = features_of(query),
                     .value_features = features_of(value),
                     .drops = dropout > 0,
                     .has_positive_scale = static_cast<float>(scale.value_or(1)) > 0,
                     .trains = is_learnt(query) || is_learnt(key) || is_learnt(value)};
  // PyTorch makes a bias of a boolean mask.
  if (mask) kind.bias = mask->dtype() == at::kBool ? kind.dtype : type_of(*mask);
  const c10::SymInt scores =
      query.sym_size(0) * query.sym_size(1) * query.sym_size(2) * key.sym_size(2);
  const i64 unfused = settings.userEnabledMathSDP() ? scores.maybe_as_int().value_or(0)
                                                    : std::numeric_limits<i64>::max();
  return should_fuse(device_at(query.device().index()), kind, unfused)
             ? static_cast<i64>(at::SDPBackend::overrideable)
             : kUnfused;
}

const Operators kAttentionOperators{
    {"_scaled_dot_product_fused_attention_overrideable.", attention_forward},
    {"_scaled_dot_product_fused_attention_overrideable_backward.", attention_backward},
};

}  // namespace

void install_attention() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
  const c10::OperatorHandle backward = c10::Dispatcher::singleton().findSchemaOrThrow(
      concat("aten::", kAttentionBackward).c_str(), "");
  if (backward.hasKernelForDispatchKey(c10::DispatchKey::Meta)) return;
  library("aten", c10::DispatchKey::Meta)
      .impl(kAttentionBackward,
            torch::CppFunction::makeFromBoxedFunction<describe_attention_gradients>());
}

}  // namespace smalt::shim
