// Embeddings, embedding bags, and their gradients.
#include "idioms.hpp"
#include "tensor/order.hpp"

namespace smalt::shim {
namespace {

// A vector, as a column.
Tensor column_of(const Call& call, std::string_view name) {
  return as_vector(call, call.input(name)).with_unit(1);
}

Tensor table_of(const Call& call, std::string_view name = "weight") {
  TORCH_CHECK(call.tensor(name).dim() == 2, "'weight' must be 2-D, but is ",
              call.tensor(name).sizes());
  return call.input(name);
}

void embed(Call& call) {
  refuse_sparse_gradients(call, "sparse", call.tensor("weight"));
  const Tensor table = table_of(call);
  const Tensor index = column_of(call, "indices");
  Dims sizes = dims_of(call.tensor("indices").sizes());
  sizes.push_back(table.sizes[1]);
  const Tensor result = call.view(call.result(sizes, call.tensor("weight").scalar_type()));
  if (table.sizes[1] == 0)
    require_within(call, index, 0, 0, table.sizes[0] - 1, "index out of range in self");
  gather(call.queue(), result.viewed({index.count(), table.sizes[1]}), table,
         checked_indices(call, {{index, 0}}));
}

// The gradient of a table, summed in float32 at least.
class TableGradient {
 public:
  TableGradient(Call& call, const at::Tensor& gradient)
      : call_(call),
        index_(column_of(call, "indices")),
        result_(call.view(
            call.result({call.integer("num_weights"), gradient.size(-1)}, gradient.scalar_type()))),
        sums_(result_.dtype == compute_type(result_.dtype)
                  ? result_
                  : temporary(call, compute_type(result_.dtype), result_.sizes)) {
    copy(call.queue(), sums_, 0);
  }

  const Tensor& index() const { return index_; }

  void add(const Tensor& rows, const Tensor& index) const {
    Indices indices = unchecked_indices({{index, 0}});  // The forward pass has checked.
    indices.ignored = call_.integer("padding_idx");
    scatter(call_.queue(), sums_,
            rows.dtype == sums_.dtype ? rows : densely(call_.queue(), rows, sums_.dtype), indices,
            Fold::sum);
  }

  void finish() const {
    if (!call_.flag("scale_grad_by_freq")) {
      if (sums_.data != result_.data) copy(call_.queue(), result_, sums_);
      return;
    }
    const Tensor counts = filled(call_, DType::int64, {result_.sizes[0], 1}, 0);
    scatter(call_.queue(), counts, filled(call_, DType::int64, index_.sizes, 1), {{{index_, 0}}},
            Fold::sum);
    map<Divide>(call_.queue(), result_, sums_, mapped<Maximum>(call_, DType::int64, counts, 1));
  }

 private:
  const Call& call_;
  Tensor index_;
  Tensor result_;
  Tensor sums_;
};

void embedding_backward(Call& call) {
  const at::Tensor& gradient = call.tensor("grad_output");
  const TableGradient table(call, gradient);
  table.add(reshaped(call, call.view(gradient), {table.index().count(), gradient.size(-1)}),
            table.index());
  table.finish();
}

void limit_rows(Call& call) {
  const Tensor table = table_of(call, "self");
  Indices indices = checked_indices(call, {{column_of(call, "indices"), 0}});
  indices.wraps = true;
  const Tensor rows = gathered(call, table, indices);
  limit_norms(call, rows, rows, {rows.sizes[0], 1}, call.real("norm_type"), call.real("max_norm"));
  scatter(call.queue(), table, rows, indices, std::nullopt);
  call.give(call.tensor());
}

BagMode bag_mode(const Call& call) {
  const i64 mode = call.integer("mode");
  TORCH_CHECK(mode >= 0 && mode <= 2, "embedding_bag: mode must be 0, 1 or 2, but is ", mode);
  return static_cast<BagMode>(mode);
}

void embedding_bag(Call& call) {
  refuse_sparse_gradients(call, "sparse", call.tensor("weight"));
  const at::Tensor& weight = call.tensor("weight");
  require_floating(call, weight);
  Bagging task{.table = table_of(call),
               .indices = as_vector(call, call.input("indices")),
               .offsets = call.input("offsets"),
               .ignored = call.integer("padding_idx"),
               .mode = bag_mode(call),
               .caller = call.schema().name().c_str()};
  for (const DType dtype : {task.indices.dtype, task.offsets.dtype}) {
    TORCH_CHECK(dtype == DType::int64 || dtype == DType::int32,
                "embedding_bag: indices and offsets must be int64 or int32, not ", dtype);
  }
  const i64 bags = task.offsets.count() - int{call.flag("include_last_offset")};
  TORCH_CHECK(task.offsets.rank() == 1 && bags >= 0,
              "embedding_bag: offsets must be a vector, and with include_last_offset not an empty "
              "one, but are ",
              task.offsets.sizes);
  if (call.has("per_sample_weights")) {
    require_same_dtype(call, weight, call.tensor("per_sample_weights"));
    task.weights = as_vector(call, call.input("per_sample_weights"));
    TORCH_CHECK(task.mode == BagMode::sum && task.weights->count() == task.indices.count(),
                "embedding_bag: per_sample_weights need mode='sum', and the shape of the indices");
  }
  const Dims sizes{bags, task.table.sizes[1]};
  task.output = call.view(call.result(sizes, weight.scalar_type()));
  // Only a backward pass needs each index's bag.
  const i64 count = name_has(call, "forward_only") ? 0 : task.indices.count();
  const Tensor bag_of = call.view(call.result({count}, at::kLong));
  if (count > 0 && bags == 0) copy(call.queue(), bag_of, 0);
  if (count > 0 && bags > 0) {
    search(call.queue(), bag_of, task.offsets.narrowed(0, 1, task.offsets.count() - 1),
           filled(call, DType::int64, {count}, counting(count)), true);
  }
  task.sizes = call.view(call.result({bags}, at::kLong));
  task.winners = call.view(call.result(task.mode == BagMode::maximum ? sizes : Dims{0}, at::kLong));
  pool_bags(call.queue(), task);
}

// Calls body(first, count, rows) with the gradient's row for each index, a few at a time, since
// all of them may take far more memory than any operand.
template <class Body>
void for_rows_of_bags(const Call& call, const Tensor& gradient, const Body& body) {
  const Tensor bag_of = column_of(call, "offset2bag");
  TORCH_CHECK(gradient.rank() == 2 && bag_of.count() == call.tensor("indices").numel(),
              "embedding_bag: the gradient or offset2bag is not from this device's forward pass");
  const i64 chunk = ceil_div(call.queue().device().info().throughput.chunk_values / 16,
                             std::max<i64>(gradient.sizes[1], 1));
  for (i64 first = 0; first < bag_of.count(); first += chunk) {
    const i64 count = std::min(chunk, bag_of.count() - first);
    body(first, count, gathered(call, gradient, {{{bag_of.narrowed(0, first, count), 0}}}));
  }
}

void embedding_bag_backward(Call& call) {
  const TableGradient table(call, call.tensor("grad"));
  Tensor gradient = call.input("grad");
  const DType type = compute_type(gradient.dtype);
  if (bag_mode(call) == BagMode::maximum) {
    table.add(gradient, call.input("maximum_indices"));
    return table.finish();
  }
  gradient =
      bag_mode(call) == BagMode::mean
          ? mapped<Divide>(call, type, gradient,
                           mapped<Maximum>(call, DType::int64, column_of(call, "bag_size"), 1))
          : densely(call.queue(), gradient, type);
  const std::optional<Tensor> weights = call.has("per_sample_weights")
                                            ? std::optional(column_of(call, "per_sample_weights"))
                                            : std::nullopt;
  for_rows_of_bags(call, gradient, [&](i64 first, i64 count, const Tensor& rows) {
    if (weights) map<Multiply>(call.queue(), rows, rows, weights->narrowed(0, first, count));
    table.add(rows, table.index().narrowed(0, first, count));
  });
  table.finish();
}

void sample_weights_backward(Call& call) {
  const Tensor index = column_of(call, "indices");
  const Tensor result =
      call.view(call.result({index.count()}, call.tensor("grad").scalar_type())).with_unit(1);
  for_rows_of_bags(call, call.input("grad"), [&](i64 first, i64 count, const Tensor& rows) {
    Indices indices{{{index.narrowed(0, first, count), 0}}};
    indices.ignored = call.integer("padding_idx");
    reduce<Multiply>(call.queue(), Fold::sum, result.narrowed(0, first, count), rows,
                     gathered(call, table_of(call), indices));
  });
}

const Operators kEmbeddingOperators{
    {"embedding.", embed, Takes::words},
    {"embedding_dense_backward.", embedding_backward},
    {"embedding_renorm_.", limit_rows},
    {"_embedding_bag. _embedding_bag_forward_only.", embedding_bag},
    {"_embedding_bag_backward. _embedding_bag_dense_backward.", embedding_bag_backward},
    {"_embedding_bag_per_sample_weights_backward.", sample_weights_backward},
};

}  // namespace
}  // namespace smalt::shim
