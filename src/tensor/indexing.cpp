// Plans gathers and scatters.
#include "kernels/tensor/indexed.hpp"
#include "smalt/graph.hpp"
#include "tensor/planning.hpp"

namespace smalt::tensor {
namespace {

[[noreturn]] void refuse(i64 index, int dim, i64 size) {
  throw std::out_of_range(
      concat("index ", index, " is out of bounds for dimension ", dim, " with size ", size));
}

void check(const Tensor& indexed, const Tensor& plain, const Indices& indices) {
  bool fits = indexed.rank() == plain.rank();
  for (int d = 0; fits && d < plain.rank(); ++d) {
    fits = d == indices.dim || plain.sizes[d] <= indexed.sizes[d];
  }
  if (!fits) {
    throw std::invalid_argument(concat("elements of shape ", plain.sizes, " do not fit in ",
                                       indexed.sizes, " apart from dimension ", indices.dim));
  }
  if (indexed.dtype != plain.dtype) {
    throw TypeError(concat("cannot move elements between ", indexed.dtype, " and ", plain.dtype));
  }
  if (indices.index.dtype != DType::int64 && indices.index.dtype != DType::int32) {
    throw TypeError(concat("indices must be int64 or int32, not ", indices.index.dtype));
  }
  if (plain.count() > 0 && indexed.sizes[indices.dim] == 0) refuse(0, indices.dim, 0);
}

// Unless `ordered`, elements that collide race.
void transfer(const Queue& queue, const Tensor& indexed, const Tensor& plain,
              const Indices& indices, Transfer kind, Fold fold, bool ordered) {
  const int dim = indices.dim;
  const Tensor index = indices.index.dtype == DType::int64
                           ? indices.index
                           : densely(queue, indices.index, DType::int64);
  Tensor unmoved = indexed;
  unmoved.sizes = plain.sizes;
  unmoved.strides[dim] = 0;
  const std::array inputs{Input(plain), Input(index.expanded(plain.sizes))};
  Indexing task{
      .walk = Axes(plain.sizes, unmoved, inputs, ordered ? 1U << dim : 0).walk(DType::int64),
      .run = 1,
      .transfer = kind,
      .fold = fold,
      .limit = indexed.sizes[dim],
      .step = indexed.strides[dim]};
  task.walk.operands[0].extent += (task.limit - 1) * task.step;
  if (is_serial(queue) && (!ordered || abs(task.walk.operands[1].strides[0]) <= 1)) {
    task.run = kSerialRun;
  }
  auto fault = Buffer<i64>::zeros(queue, indices.trusted ? 0 : 1);
  task.fault = fault.view();

  const i64 runs = task.walk.runs(task.run);
  const auto launch = [&]<class T>(T) {
    launch_items(queue, Indexed<T>{task}, runs, 4 * plain.count() / runs);
  };
  if (kind == Transfer::fold || kind == Transfer::add_atomically) {
    with_compute_type(plain.dtype, launch);
  } else if (const int bytes = size_of(plain.dtype); bytes >= 4) {
    bytes == 4 ? launch(float{}) : launch(i64{});
  } else {
    bytes == 1 ? launch(u8{}) : launch(u16{});
  }
  if (indices.trusted) return;
  const auto report = [flag = std::make_shared<Buffer<i64>>(std::move(fault)), dim,
                       limit = task.limit](const Queue& /*queue*/) {
    const Recorder::Pause pause;
    if (const i64 bad = flag->to_host()[0]; bad != 0) refuse(bad, dim, limit);
  };
  report(queue);
  if (Recorder* recorder = Recorder::current()) recorder->after_each_replay(report);
}

}  // namespace

void gather(const Queue& queue, const Tensor& plain, const Tensor& indexed,
            const Indices& indices) {
  check(indexed, plain, indices);
  if (plain.count() > 0) transfer(queue, indexed, plain, indices, Transfer::gather, {}, false);
}

void scatter(const Queue& queue, const Tensor& indexed, const Tensor& plain, const Indices& indices,
             std::optional<Fold> fold) {
  check(indexed, plain, indices);
  if (plain.count() == 0) return;
  const Throughput& throughput = queue.device().info().throughput;
  if (!fold) {
    const bool ordered = indices.deterministic || !throughput.needs_many_members();
    return transfer(queue, indexed, plain, indices, Transfer::assign, {}, ordered);
  }
  const DType type = compute_type(plain.dtype);
  require_type(queue, type);
  const auto widened = [&](const Tensor& tensor) {
    return tensor.dtype == type ? tensor : densely(queue, tensor, type);
  };
  const Tensor wide = widened(indexed);
  const bool atomic = fold == Fold::sum && !indices.deterministic && throughput.has_quick_atomics;
  transfer(queue, wide, widened(plain), indices, atomic ? Transfer::add_atomically : Transfer::fold,
           *fold, !atomic);
  if (wide.data != indexed.data) copy(queue, indexed, wide);
}

}  // namespace smalt::tensor
