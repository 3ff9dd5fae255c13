#include "tensor/factoring.hpp"

#include "kernels/tensor/factoring/jacobi.hpp"
#include "kernels/tensor/factoring/triangular.hpp"
#include "smalt/backend/tuned_scientific.hpp"
#include "tensor/planning.hpp"

namespace smalt::tensor {
namespace {

template <class Body>
void with_number_type(const Queue& queue, DType dtype, bool is_complex, const Body& body) {
  with_real_type(queue, dtype, [&]<class T>(T) { is_complex ? body(Complex<T>{}) : body(T{}); });
}

template <class Number>
Columns<Number> columns_of(const MatrixBatch& batch) {
  return {{static_cast<Number*>(batch.data), batch.count * batch.rows * batch.columns},
          batch.rows,
          batch.columns};
}

i64 factored_at_once(const Queue& queue, const MatrixBatch& matrices) {
  return std::min<i64>(matrices.count, queue.device().info().compute_units);
}

// Past this, cuSOLVER and LAPACK are faster, though they take one matrix after another.
bool is_too_large_for_groups(const Queue& queue, const MatrixBatch& matrices) {
  return matrices.rows * matrices.columns > i64{32} * 32 * factored_at_once(queue, matrices);
}

// A group for each task, with a member for each few of its values.
LaunchShape shape_for_tasks(const Queue& queue, i64 tasks, i64 values) {
  const DeviceInfo& device = queue.device().info();
  const i64 least_tasks = std::max<i64>(device.throughput.least_group_work / (16 * values), 1);
  return {std::min(ceil_div(tasks, least_tasks),
                   i64{device.compute_units} * device.throughput.groups_per_unit),
          static_cast<int>(std::min<i64>(round_up(ceil_div(values, 8), 32), 256))};
}

template <class Number>
void factor_portably(const Queue& queue, const Factoring& task) {
  using Kind = Factoring::Kind;
  const MatrixBatch& batch = task.matrices;
  const Columns<Number> matrices = columns_of<Number>(batch);
  const i64 steps = batch.count * batch.steps();
  const View<i32> failures{task.failures, batch.count};
  LaunchShape shape = shape_for_tasks(queue, batch.count, batch.rows * batch.columns);
  if (task.kind == Kind::qr) {
    return queue.launch(Triangularise<Number>{matrices, {static_cast<Number*>(task.values), steps}},
                        shape);
  }
  if (task.kind != Kind::eigen && task.kind != Kind::singular) {
    const Elimination kind = task.kind == Kind::cholesky ? Elimination::cholesky
                             : task.kind == Kind::lu     ? Elimination::lu
                                                         : Elimination::lu_without_pivoting;
    const View<i32> pivots{task.pivots, task.pivots != nullptr ? steps : 0};
    return queue.launch(Eliminate<Number>{matrices, pivots, failures, kind}, shape);
  }
  const View<RealOf<Number>> values{static_cast<RealOf<Number>*>(task.values), steps};
  const Buffer<Number> workspaces(
      queue, shape.groups * jacobi::Workspace<Number>::size_for(batch.columns));
  if (task.kind == Kind::eigen) {
    queue.launch(Diagonalise<Number>{matrices, values, failures, workspaces.view(), task.upper},
                 shape);
  } else {
    queue.launch(
        SingularValues<Number>{matrices, columns_of<Number>(task.left),
                               columns_of<Number>(task.right), values, failures, workspaces.view()},
        shape);
  }
}

// A library may claim to have found the singular values of a matrix that is not finite.
bool factor_with(TunedFactoring& tuned, const Queue& queue, const Factoring& task) {
  if (task.kind != Factoring::Kind::singular) return tuned.factor(queue, task);
  const MatrixBatch& batch = task.matrices;
  const i64 parts = batch.rows * batch.columns * (batch.is_complex ? 2 : 1);
  const Tensor zeros_or_nans = Tensor::empty(queue, batch.dtype, {batch.count, 1});
  reduce<Multiply>(queue, Fold::sum, zeros_or_nans,
                   Tensor::dense(batch.data, batch.dtype, {batch.count, parts}), 0);
  if (!tuned.factor(queue, task)) return false;
  const Tensor failures = Tensor::dense(task.failures, DType::int32, {batch.count, 1});
  map<LogicalOr>(queue, failures, failures, zeros_or_nans);
  return true;
}

template <class Number>
typename Substitute<Number>::Strided strided_numbers(const Tensor& batch) {
  constexpr i64 kParts = is_same<Number, RealOf<Number>> ? 1 : 2;
  return {extent_of<RealOf<Number>>(batch).template as<Number>(),
          {batch.strides[0] / kParts, batch.strides[1] / kParts, batch.strides[2] / kParts}};
}

}  // namespace

bool factors_slowly(const Queue& queue, const MatrixBatch& matrices, bool is_spectral) {
  // Jacobi's sweeps are level with LAPACK at this order, and fall behind in proportion to it. That
  // decides where LAPACK needs no transfer.
  constexpr i64 kLevelOrder = 6;
  const bool sweeps_slowly = is_spectral && queue.device().info().uses_host_memory &&
                             matrices.steps() > kLevelOrder * factored_at_once(queue, matrices);
  return (sweeps_slowly || is_too_large_for_groups(queue, matrices)) &&
         queue.device().tuned<TunedFactoring>() == nullptr;
}

void factor(const Queue& queue, const Factoring& task) {
  const MatrixBatch& matrices = task.matrices;
  with_number_type(queue, matrices.dtype, matrices.is_complex, [&]<class Number>(Number) {
    if (matrices.count * matrices.steps() == 0) {
      if (task.failures != nullptr) queue.fill(task.failures, 0, matrices.count * i64{sizeof(i32)});
      return;
    }
    auto* tuned = queue.device().tuned<TunedFactoring>();
    if (tuned == nullptr || !is_too_large_for_groups(queue, matrices) ||
        !factor_with(*tuned, queue, task)) {
      factor_portably<Number>(queue, task);
    }
  });
}

void apply_reflections(const Queue& queue, const MatrixBatch& matrices, const MatrixBatch& vectors,
                       void* taus, i64 steps, bool adjoint) {
  if (matrices.count * matrices.columns * steps == 0) return;
  with_number_type(queue, matrices.dtype, matrices.is_complex, [&]<class Number>(Number) {
    queue.launch(Reflect<Number>{columns_of<Number>(vectors),
                                 {static_cast<Number*>(taus), matrices.count * steps},
                                 columns_of<Number>(matrices),
                                 steps,
                                 adjoint},
                 shape_for_tasks(queue, matrices.count * matrices.columns, matrices.rows));
  });
}

void swap_rows(const Queue& queue, const MatrixBatch& matrices, const i32* pivots, i64 steps,
               bool undoes) {
  const i64 columns = matrices.count * matrices.columns;
  const i64 words = matrices.element_bytes() / i64{sizeof(u32)};
  if (columns * steps == 0) return;
  launch_items(queue,
               SwapRows{{static_cast<u32*>(matrices.data), columns * matrices.rows * words},
                        {pivots, matrices.count * steps},
                        steps,
                        matrices.rows,
                        matrices.columns,
                        words,
                        undoes},
               columns, 4 * steps);
}

// By halves, which leaves nearly all of a large problem to matrix products.
// NOLINTNEXTLINE(misc-no-recursion): its depth is the logarithm of the size.
void substitute(const Queue& queue, const Tensor& triangles, const Tensor& right, bool upper,
                bool unit_diagonal) {
  constexpr i64 kMostRows = 32;
  const i64 batch = right.sizes[0];
  const i64 rows = right.sizes[1];
  const bool is_complex = right.rank() == 4;
  if (right.count() == 0) return;
  if (rows <= kMostRows) {
    return with_number_type(queue, right.dtype, is_complex, [&]<class Number>(Number) {
      launch_items(
          queue,
          Substitute<Number>{strided_numbers<Number>(triangles), strided_numbers<Number>(right),
                             batch, rows, right.sizes[2], upper, unit_diagonal},
          batch * right.sizes[2], rows * rows);
    });
  }
  const i64 split = round_up(rows / 2, kMostRows);
  // The half that depends on nothing comes first.
  const auto half = [&](const Tensor& tensor, int dim, bool first) {
    return first != upper ? tensor.narrowed(dim, 0, split)
                          : tensor.narrowed(dim, split, rows - split);
  };
  const Tensor known = half(right, 1, true);
  const Tensor rest = half(right, 1, false);
  substitute(queue, half(half(triangles, 1, true), 2, true), known, upper, unit_diagonal);
  const Tensor coupling = half(half(triangles, 1, false), 2, true);
  const Tensor product = Tensor::empty(queue, rest.dtype, rest.sizes);
  is_complex ? multiply_complex(queue, product, coupling, known, false)
             : multiply(queue, {product, coupling, known});
  map<Add>(queue, rest, rest, product, -1);
  substitute(queue, half(half(triangles, 1, false), 2, false), rest, upper, unit_diagonal);
}

}  // namespace smalt::tensor
