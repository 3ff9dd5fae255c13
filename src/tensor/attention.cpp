#include "tensor/attention.hpp"

#include <cmath>

#include "kernels/attention/tiled.hpp"
#include "smalt/backend/tuned_tensors.hpp"
#include "tensor/planning.hpp"

namespace smalt::tensor {
namespace {

bool is_attention_type(DType dtype) { return is_floating(dtype) && dtype != DType::float64; }

bool has_attention_types(const AttentionKind& kind) {
  return is_attention_type(kind.dtype) && is_attention_type(kind.bias.value_or(kind.dtype));
}

TunedAttention* tuned_attention_for(Device device, const AttentionKind& kind) {
  auto* const tuned = device.tuned<TunedAttention>();
  return tuned != nullptr && tuned->takes(device, kind) ? tuned : nullptr;
}

// Of the portable kernel's tiles, or zero if none fits.
int attention_tile_side(const DeviceInfo& device, const AttentionKind& kind) {
  int side = 32;
  while (side >= 2 && TiledAttention::scratch_bytes(side, kind.features, kind.value_features) >
                          device.scratchpad_bytes) {
    side /= 2;
  }
  return side >= 2 ? side : 0;
}

void check_attention(const Attention& task) {
  constexpr i64 kLongest = 1 << 30;
  const Dims& query = task.query.sizes;
  const Dims& key = task.key.sizes;
  require_shape(key, {query[0], key[1], key[2], query[3]}, "the key");
  require_shape(task.value.sizes, {key[0], key[1], key[2], task.value.sizes[3]}, "the value");
  require_shape(task.output.sizes, {query[0], query[1], query[2], task.value.sizes[3]},
                "the output");
  require_shape(task.log_totals.sizes, {query[0], query[1], query[2]}, "logsumexp");
  if (task.gradients) require_shape(task.gradients->output.sizes, task.output.sizes, "a gradient");
  const DType dtype = task.query.dtype;
  const bool has_one_type = task.key.dtype == dtype && task.value.dtype == dtype &&
                            task.output.dtype == dtype && task.log_totals.dtype == DType::float32 &&
                            (!task.gradients || task.gradients->output.dtype == dtype);
  if (!has_one_type || task.key.count() == 0 || task.output.count() == 0 ||
      query[1] % key[1] != 0 || std::max({query[0], query[1], query[2], key[2]}) > kLongest ||
      !(task.dropout >= 0 && task.dropout < 1)) {
    throw std::invalid_argument(concat("fused attention cannot take ", dtype, " queries of shape ",
                                       query, " with ", task.key.dtype, " keys of shape ", key,
                                       " and a dropout of ", task.dropout,
                                       "; choose SDPBackend.MATH with sdpa_kernel"));
  }
}

bool has_rows_on_16_bytes(const Tensor& tensor) {
  u64 offsets = reinterpret_cast<u64>(tensor.data);
  for (int d = 0; d < 3; ++d) {
    if (tensor.sizes[d] > 1) offsets |= tensor.strides[d] * size_of(tensor.dtype);
  }
  return tensor.strides[3] == 1 && offsets % 16 == 0;
}

// What the tensor repeats, its copy repeats too.
void align_rows(const Queue& queue, Tensor& tensor) {
  if (has_rows_on_16_bytes(tensor)) return;
  Tensor distinct = tensor;
  for (int d = 0; d < 3; ++d) {
    if (tensor.strides[d] == 0) distinct.sizes[d] = 1;
  }
  Dims padded = distinct.sizes;
  padded[3] = round_up(padded[3], 16 / size_of(tensor.dtype));
  const Tensor aligned = Tensor::empty(queue, tensor.dtype, padded).narrowed(3, 0, tensor.sizes[3]);
  copy(queue, aligned, distinct);
  tensor = aligned.expanded(tensor.sizes);
}

Heads heads_of(const Tensor& x) {
  return {{x.data, x.sizes[2], x.sizes[3], x.strides[2], x.strides[3], x.dtype},
          x.strides[0],
          x.strides[1]};
}

// In decoding each head has one query. Those that share their keys become the rows of one head, so
// that the keys are read once. No query's number changes.
void stack_single_queries(AttentionPass& pass) {
  const int sharing = pass.sharing();
  if (pass.queries() > 1 || pass.causal) return;
  for (Heads* heads :
       {&pass.query, &pass.bias, &pass.output, &pass.output_gradient, &pass.query_gradient}) {
    heads->first.rows = sharing;
    heads->first.row_stride = heads->inner_stride;
    heads->inner_stride *= sharing;
  }
  pass.heads = pass.key_heads;
}

AttentionPass attention_pass_of(const Attention& task) {
  AttentionPass pass{.batch = static_cast<int>(task.query.sizes[0]),
                     .heads = static_cast<int>(task.query.sizes[1]),
                     .key_heads = static_cast<int>(task.key.sizes[1]),
                     .query = heads_of(task.query),
                     .key = heads_of(task.key),
                     .value = heads_of(task.value),
                     .bias = task.bias ? heads_of(*task.bias) : Heads{},
                     .output = heads_of(task.output),
                     .log_totals = task.log_totals.view<float>(),
                     .scale = static_cast<float>(task.scale),
                     .causal = task.causal};
  if (task.dropout > 0) {
    pass.dropout = {task.seed.view<const u64>(), static_cast<u32>(std::ldexp(task.dropout, 32)),
                    static_cast<float>(1 / (1 - task.dropout))};
  }
  if (task.gradients) {
    pass.output_gradient = heads_of(task.gradients->output);
    pass.query_gradient = heads_of(task.gradients->query);
    pass.key_gradient = heads_of(task.gradients->key);
    pass.value_gradient = heads_of(task.gradients->value);
  }
  stack_single_queries(pass);
  return pass;
}

void attend_portably(const Queue& queue, const AttentionPass& pass, int side) {
  const DeviceInfo& device = queue.device().info();
  const Buffer<QueryFacts> facts(queue, pass.is_backward() ? pass.log_totals.size() : 0);
  const auto launch = [&](AttentionPhase phase) {
    const TiledAttention kernel{pass, phase, side, facts.view()};
    const i64 groups = i64{device.compute_units} * device.throughput.groups_per_unit;
    queue.launch(kernel, {.groups = std::min(kernel.tasks(), groups),
                          .scratch_bytes = TiledAttention::scratch_bytes(side, pass.features(),
                                                                         pass.value_features())});
  };
  if (!pass.is_backward()) return launch(AttentionPhase::forward);
  launch(AttentionPhase::queries);
  launch(AttentionPhase::keys);
}

}  // namespace

// A device's tuned products outrun the portable kernel, while their scores fit with ease.
bool should_fuse(Device device, const AttentionKind& kind, i64 scores) {
  constexpr i64 kShareOfMemory = 32;
  if (!has_attention_types(kind)) return false;
  if (tuned_attention_for(device, kind) != nullptr) return true;
  const auto* const tuned = device.tuned<TunedTensors>();
  return attention_tile_side(device.info(), kind) > 0 &&
         (tuned == nullptr || !tuned->multiplies(device, kind.dtype) ||
          scores > device.info().memory_bytes / kShareOfMemory / i64{sizeof(float)});
}

void attend(const Queue& queue, const Attention& attention) {
  constexpr i64 kRowsOfASmallBias = 64;
  check_attention(attention);
  Attention task = attention;
  const Dims& query = task.query.sizes;
  if (task.bias) task.bias = task.bias->expanded({query[0], query[1], query[2], task.key.sizes[2]});
  const AttentionKind kind{.dtype = task.query.dtype,
                           .features = query[3],
                           .value_features = task.value.sizes[3],
                           .bias = task.bias ? std::optional(task.bias->dtype) : std::nullopt,
                           .drops = task.dropout > 0,
                           .has_positive_scale = static_cast<float>(task.scale) > 0,
                           .trains = task.trains || task.gradients};
  const Device device = queue.device();
  const int side = attention_tile_side(device.info(), kind);
  TunedAttention* const tuned = tuned_attention_for(device, kind);
  if (!has_attention_types(kind) || (tuned == nullptr && side == 0)) {
    throw std::invalid_argument(concat(device.name(), " has no fused attention for ", kind.dtype,
                                       " of shape ", query,
                                       "; choose SDPBackend.MATH with sdpa_kernel"));
  }
  if (tuned == nullptr) return attend_portably(queue, attention_pass_of(task), side);
  if (tuned->needs_aligned_rows()) {
    for (Tensor* given : {&task.query, &task.key, &task.value}) align_rows(queue, *given);
    if (task.bias && query[2] > kRowsOfASmallBias) align_rows(queue, *task.bias);
    if (task.gradients) {
      align_rows(queue, task.output);
      align_rows(queue, task.gradients->output);
    }
  }
  tuned->attend(queue, kind, attention_pass_of(task));
}

}  // namespace smalt::tensor
