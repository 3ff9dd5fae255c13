// The loss of connectionist temporal classification, and its gradient.
#include "idioms.hpp"
#include "tensor/losses.hpp"

namespace smalt::shim {
namespace {

std::vector<i64> lengths_in(const Call& call, std::string_view name) {
  if (!call[name].isTensor()) return call[name].toIntVector();
  const at::Tensor lengths = call.tensor(name).to(at::kCPU, at::kLong).contiguous();
  return {lengths.const_data_ptr<i64>(), lengths.const_data_ptr<i64>() + lengths.numel()};
}

Tensor uploaded(const Call& call, const std::vector<i64>& values, const Dims& sizes) {
  Tensor made = temporary(call, DType::int64, sizes);
  call.queue().upload(made.data, values.data(), made.count() * i64{sizeof(i64)});
  return made;
}

// Checks the arguments, and gives all of the task but its paths and losses.
CtcTask describe_ctc(const Call& call, const Tensor& scores) {
  const i64 samples = scores.sizes[0];
  const i64 blank = call.integer("blank");
  const std::vector<i64> steps = lengths_in(call, "input_lengths");
  const std::vector<i64> counts = lengths_in(call, "target_lengths");
  const at::Tensor targets = call.tensor("targets").to(call.device());
  TORCH_CHECK(blank >= 0 && blank < scores.sizes[2], "blank must be one of ", scores.sizes[2],
              " labels, but is ", blank);
  TORCH_CHECK(std::ssize(steps) == samples && std::ssize(counts) == samples,
              "input_lengths and target_lengths must be of size batch_size, ", samples);
  TORCH_CHECK(std::ranges::min(steps) >= 0 && std::ranges::min(counts) >= 0 &&
                  std::ranges::max(steps) <= scores.sizes[1],
              "lengths must not be negative, nor input_lengths above the ", scores.sizes[1],
              " steps given");
  const i64 most = std::ranges::max(counts);
  const bool is_joined = targets.dim() == 1;
  TORCH_CHECK(
      is_joined
          ? most <= targets.numel() && std::reduce(counts.begin(), counts.end()) == targets.numel()
          : targets.dim() == 2 && targets.size(0) == samples && most <= targets.size(1),
      "target_lengths do not suit targets of ", targets.sizes());
  std::vector<i64> places(samples * most, -1);
  for (i64 sample = 0, first = 0; sample < samples; ++sample) {
    std::iota(places.begin() + sample * most, places.begin() + sample * most + counts[sample],
              first);
    first += is_joined ? counts[sample] : targets.size(1);
  }
  CtcTask task{.labels = filled(call, DType::int64, {samples, 2 * most + 1}, blank),
               .sample_steps = uploaded(call, steps, {samples}),
               .sample_labels = uploaded(call, counts, {samples})};
  Tensor between_blanks = task.labels.narrowed(1, 1, most);
  between_blanks.strides[1] = 2;
  copy(call.queue(), between_blanks,
       gathered(call, as_vector(call, call.view(targets)).with_unit(0),
                {{{uploaded(call, places, {samples, most}), 1}}}));
  return task;
}

void ctc_loss(Call& call) {
  const Queue& queue = call.queue();
  const at::Tensor& given = call.tensor("log_probs");
  TORCH_CHECK_NOT_IMPLEMENTED(given.dtype() == at::kFloat || given.dtype() == at::kDouble,
                              "ctc_loss is not implemented for ", given.scalar_type());
  TORCH_CHECK(given.dim() == 3 && given.numel() > 0,
              "log_probs must be [steps, batch, labels] and not empty, but are ", given.sizes());
  const Tensor scores = call.view(given).transposed(0, 1);
  CtcTask task = describe_ctc(call, scores);
  const Indices by_label = checked_indices(call, {{task.labels.with_unit(1), 2}});
  const Dims sizes{scores.sizes[0], scores.sizes[1], task.labels.sizes[1]};
  task.backward = call.has("grad");
  if (!task.backward) {
    task.losses = call.view(call.result({sizes[0]}, given.scalar_type()));
    task.paths = call.view(call.result(sizes, given.scalar_type()));
    gather(queue, task.paths, scores, by_label);
    return sum_ctc_paths(queue, task);
  }
  const Tensor own_scores = gathered(call, scores, by_label);
  task.losses = temporary(call, scores.dtype, {sizes[0]});
  task.paths = filled(call, scores.dtype, sizes, own_scores);
  sum_ctc_paths(queue, task);
  // The share of all paths that pass each state. Both recursions hold its own score.
  const Tensor losses = with_rank(call.input("neg_log_likelihood"), 3);
  const Tensor& shares = task.paths;
  map<Maximum>(queue, own_scores, own_scores, std::numeric_limits<float>::lowest());
  map<Add>(queue, own_scores, own_scores, losses, -1);
  map<Add>(queue, shares, shares, call.input("log_alpha"), 1);
  map<Add>(queue, shares, shares, own_scores, -1);
  map<Exp>(queue, shares, shares);
  map<Negate>(queue, shares, shares);
  // PyTorch's gradient is with respect to scores that log_softmax has yet to normalise.
  const Tensor result =
      call.view(call.result(dims_of(given.sizes()), given.scalar_type())).transposed(0, 1);
  map<Exp>(queue, result, scores);
  scatter(queue, result, shares, by_label, Fold::sum);
  map<Multiply>(queue, result, result, with_rank(call.input("grad"), 3));
  const Tensor counts =
      mapped<Less>(call, DType::boolean, counting(sizes[1], 1), with_rank(task.sample_steps, 3));
  if (call.flag("zero_infinity")) {
    map<LogicalAnd>(queue, counts, counts,
                    mapped<NotEqual>(call, DType::boolean, losses, infinity<double>()));
  }
  map<Where>(queue, result, counts, result, 0);
}

const Operators kCtcOperators{{"_ctc_loss _ctc_loss_backward", ctc_loss}};

}  // namespace
}  // namespace smalt::shim
