// Checks fused attention, which only back ends implement.
#include "smalt/backend/tuned_tensors.hpp"
#include "tensor/planning.hpp"

namespace smalt::tensor {
namespace {

bool offer(const Queue& queue, const Attention& task, bool only_plan) {
  const Dims& query = task.query.sizes;
  const Dims& key = task.key.sizes;
  require_shape(key, {query[0], key[1], key[2], query[3]}, "the key");
  require_shape(task.value.sizes, {key[0], key[1], key[2], task.value.sizes[3]}, "the value");
  require_shape(task.output.sizes, {query[0], query[1], query[2], task.value.sizes[3]},
                "the output");
  require_shape(task.log_totals.sizes, {query[0], query[1], query[2]}, "logsumexp");
  const DType dtype = task.query.dtype;
  if (task.bias) task.bias->expanded({query[0], query[1], query[2], key[2]});
  if (task.gradients) require_shape(task.gradients->output.sizes, task.output.sizes, "a gradient");
  auto* tuned = queue.device().tuned<TunedTensors>();
  return tuned != nullptr && task.key.count() > 0 && task.output.count() > 0 &&
         query[1] % key[1] == 0 && task.key.dtype == dtype && task.value.dtype == dtype &&
         (!task.bias || task.bias->dtype == dtype) && task.dropout >= 0 && task.dropout < 1 &&
         tuned->attend(queue, task, only_plan);
}

}  // namespace

bool can_attend(const Queue& queue, const Attention& attention) {
  return offer(queue, attention, true);
}

void attend(const Queue& queue, const Attention& attention) {
  if (offer(queue, attention, false)) return;
  throw std::invalid_argument(concat(queue.device().name(), " has no fused attention for ",
                                     attention.query.dtype, " of shape ", attention.query.sizes,
                                     "; choose SDPBackend.MATH with sdpa_kernel"));
}

}  // namespace smalt::tensor
