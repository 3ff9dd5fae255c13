// Fused attention. Where a device has none for a call, PyTorch makes it from products and a
// softmax.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include "call.hpp"

namespace smalt::shim {
namespace {

// Heads lie side by side in memory, as models go on to view them.
Tensor by_position(void* data, DType dtype, const Dims& sizes) {
  return Tensor::dense(data, dtype, {sizes[0], sizes[2], sizes[1], sizes[3]}).transposed(1, 2);
}

Tensor result_by_position(Call& call, const Tensor& layout) {
  const at::Tensor result =
      call.tensor("query").new_empty_strided(sizes_of(layout.sizes), sizes_of(layout.strides));
  call.give(result);
  return call.view(result);
}

// The results have layouts, but no memory yet.
Attention describe(const Tensor& query, const Tensor& key, const Tensor& value,
                   std::optional<Tensor> bias, double dropout, bool causal,
                   std::optional<double> scale) {
  Dims sizes = query.sizes;
  sizes[3] = value.sizes[3];
  if (bias) {
    while (bias->rank() < 4) bias = bias->with_unit(0);
    const Dims scores{bias->sizes[0], bias->sizes[1], query.sizes[2], key.sizes[2]};
    if (bias->sizes != scores) bias = bias->expanded(scores);
  }
  const Tensor word = Tensor::dense(nullptr, DType::int64, {});
  return {.query = query,
          .key = key,
          .value = value,
          .bias = bias,
          .scale = scale.value_or(1 / std::sqrt(static_cast<double>(query.sizes[3]))),
          .causal = causal,
          .dropout = dropout,
          .seed = word,
          .offset = word,
          .output = by_position(nullptr, query.dtype, sizes),
          .log_totals = Tensor::dense(nullptr, DType::float32, {sizes[0], sizes[1], sizes[2]})};
}

Attention::Gradients gradient_layouts(const Attention& task) {
  const auto like = [](const Tensor& x) { return by_position(nullptr, x.dtype, x.sizes); };
  return {task.output, like(task.query), like(task.key), like(task.value)};
}

Attention task_of(const Call& call) {
  return describe(call.input("query"), call.input("key"), call.input("value"),
                  call.has("attn_bias") ? std::optional(call.input("attn_bias")) : std::nullopt,
                  call.real("dropout_p"), call.flag("is_causal"),
                  call["scale"].toOptional<double>());
}

void require_rank_four(const Call& call) {
  for (const char* name : {"query", "key", "value"}) {
    TORCH_CHECK(call.tensor(name).dim() == 4, name, " must have 4 dimensions, but has shape ",
                call.tensor(name).sizes());
  }
}

void attention_forward(Call& call) {
  require_rank_four(call);
  Attention task = task_of(call);
  task.output = result_by_position(call, task.output);
  task.log_totals = call.view(call.result(task.log_totals.sizes, at::kFloat));
  for (int unused = 0; unused < 2; ++unused) call.give(at::Tensor());
  call.give(task.query.sizes[2]);
  call.give(task.key.sizes[2]);
  task.seed = call.view(call.result({}, at::kLong));
  task.offset = call.view(call.result({}, at::kLong));
  call.give(at::Tensor());
  if (task.dropout > 0) {
    with_random_stream({}, call.device(),
                       [&](RandomStream& stream) { draw(call.queue(), stream, task.seed, 0); });
    copy(call.queue(), task.offset, 0);
  }
  attend(call.queue(), task);
}

void attention_backward(Call& call) {
  require_rank_four(call);
  Attention task = task_of(call);
  Attention::Gradients gradients = gradient_layouts(task);
  const auto in_layout = [&](const char* name, const Tensor& layout) {
    Tensor given = call.input(name);
    if (given.strides == layout.strides && reinterpret_cast<u64>(given.data) % 16 == 0)
      return given;
    Tensor laid = Tensor::empty(call.queue(), layout.dtype, layout.sizes);
    laid.strides = layout.strides;
    copy(call.queue(), laid, given);
    return laid;
  };
  gradients.output = in_layout("grad_out", task.output);
  task.output = in_layout("out", task.output);
  task.log_totals = in_layout("logsumexp", task.log_totals);
  task.seed = call.input("philox_seed");
  task.offset = call.input("philox_offset");
  for (Tensor* result : {&gradients.query, &gradients.key, &gradients.value}) {
    *result = result_by_position(call, *result);
  }
  call.give(at::Tensor());
  task.gradients = gradients;
  attend(call.queue(), task);
}

i64 choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& mask, double dropout, bool causal,
                     std::optional<double> scale, bool shares_heads) {
  constexpr auto kUnfused = static_cast<i64>(at::SDPBackend::math);
  const at::Context& settings = at::globalContext();
  const auto is_plain = [&](const at::Tensor& x) {
    return !x.is_nested() && x.has_storage() && x.device() == query.device() &&
           dtype_for(x.scalar_type());
  };
  const auto is_learnt = [](const at::Tensor& x) {
    return x.requires_grad() && at::GradMode::is_enabled();
  };
  const bool trains = is_learnt(query) || is_learnt(key) || is_learnt(value);
  for (const at::Tensor* x : {&query, &key, &value}) {
    if (!is_plain(*x) || x->dim() != 4 || (!shares_heads && x->size(1) != query.size(1)))
      return kUnfused;
  }
  if (!(settings.userEnabledCuDNNSDP() || settings.userEnabledOverrideableSDP()) ||
      (trains && settings.deterministicAlgorithms()) ||
      (mask && (!is_plain(*mask) || is_learnt(*mask) || causal || mask->dim() > 4))) {
    return kUnfused;
  }
  // Each new shape takes about a second to compile, which small ones would never repay.
  constexpr i64 kFewestScores = 1 << 22;
  const i64 scores = query.size(0) * query.size(1) * query.size(2) * key.size(2);
  if (scores < kFewestScores && settings.userEnabledMathSDP()) return kUnfused;
  std::optional<Tensor> bias;
  if (mask && mask->dtype() == at::kBool) {  // PyTorch will make a dense bias of it.
    bias = Tensor::dense(nullptr, view_of(query).dtype, dims_of(mask->sizes()));
  } else if (mask) {
    bias = view_of(*mask);
  }
  const Queue queue = current_queue(query.device());
  try {
    Attention task =
        describe(view_of(query), view_of(key), view_of(value), bias, dropout, causal, scale);
    if (!can_attend(queue, task)) return kUnfused;
    task.gradients = gradient_layouts(task);
    if (trains && !can_attend(queue, task)) return kUnfused;
  } catch (const std::invalid_argument&) {
    return kUnfused;  // Which broadcasts more shapes, and has PyTorch's own errors for the rest.
  }
  return static_cast<i64>(at::SDPBackend::overrideable);
}

const Operators kAttentionOperators{
    {"_scaled_dot_product_fused_attention_overrideable.", attention_forward},
    {"_scaled_dot_product_fused_attention_overrideable_backward.", attention_backward},
};

}  // namespace

void install_attention() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
}

}  // namespace smalt::shim
