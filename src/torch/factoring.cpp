// torch.linalg's factorisations and solvers. PyTorch's own front ends check the arguments, lay out
// the results and report failures, for any device, and then call LAPACK-like stubs. These are ours.
#include "tensor/factoring.hpp"

#include <ATen/TensorIterator.h>
#include <ATen/native/BatchLinearAlgebra.h>
#include <ATen/native/TransposeType.h>

#include <chrono>

#include "complex.hpp"
#include "idioms.hpp"
#include "smalt/graph.hpp"
#include "smalt/settings.hpp"

namespace smalt::shim {
namespace {

namespace native = at::native;
using native::TransposeType;

// The front ends account for a tensor's lazy conjugation and negation themselves.
at::Tensor as_stored(const at::Tensor& tensor) {
  if (!tensor.is_conj() && !tensor.is_neg()) return tensor;
  at::Tensor alias = tensor.alias();
  alias._set_conj(false);
  alias._set_neg(false);
  return alias;
}

// Views through PyTorch would take longer than a small factoring does, so the stubs make their own.
Tensor transposed_parts(const at::Tensor& matrices) {
  const int rank = static_cast<int>(matrices.dim());
  return parts_of(matrices).transposed(rank - 2, rank - 1);
}

MatrixBatch describe_matrices(const at::Tensor& dense) {
  const Tensor parts = parts_of(dense);
  return {parts.data,         parts.dtype,
          dense.is_complex(), parts.sizes.product(0, static_cast<int>(dense.dim()) - 2),
          dense.size(-2),     dense.size(-1)};
}

// With the first `count` dimensions as one, of a copy if they cannot be merged.
Tensor as_one_batch(const Queue& queue, Tensor tensor, int count) {
  if (count == 0) return tensor.with_unit(0);
  for (int d = 1; d < count; ++d) {
    if (tensor.strides[d - 1] != tensor.sizes[d] * tensor.strides[d]) {
      tensor = densely(queue, tensor, tensor.dtype);
    }
  }
  for (; count > 1; --count) {
    if (tensor.sizes[1] == 1) tensor.strides[1] = tensor.strides[0];
    tensor.sizes[1] *= tensor.sizes[0];
    tensor = tensor.selected(0, 0);
  }
  return tensor;
}

void make_identity(const at::Tensor& matrices) {
  const Queue queue = current_queue(matrices.device());
  Tensor real = parts_of(matrices);
  if (matrices.is_complex()) {
    copy(queue, real, 0);
    real = real.selected(real.rank() - 1, 0);
  }
  map<Equal>(queue, real, counting(matrices.size(-2), 1), counting(matrices.size(-1)));
}

at::Tensor column_major_copy(const at::Tensor& matrices) {
  return matrices.mT().clone(at::MemoryFormat::Contiguous).mT();
}

// Matrices as the kernels want them, which are a copy if they must be.
class ColumnMajor {
 public:
  explicit ColumnMajor(const at::Tensor& given)
      : given_(given),
        dense_(transposed_parts(given).is_dense() && !given.is_conj() ? given
                                                                      : column_major_copy(given)) {}

  MatrixBatch operator*() const { return describe_matrices(dense_); }
  void write_back() const {
    if (!dense_.is_same(given_)) given_.copy_(dense_);
  }

 private:
  at::Tensor given_;
  at::Tensor dense_;
};

// The front ends make the vectors beside a batch contiguous.
template <class T = void>
T* array_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_privateuseone() && tensor.is_contiguous(),
              "pivots, taus and the like must be contiguous, and on the device");
  if (Recorder* recorder = Recorder::current()) recorder->hold_buffer(tensor.const_data_ptr());
  return static_cast<T*>(const_cast<void*>(tensor.const_data_ptr()));
}

using Kind = Factoring::Kind;

// `task` lacks only the matrices.
void factor_in_place(const at::Tensor& matrices, Factoring task) {
  const ColumnMajor dense(matrices);
  task.matrices = *dense;
  factor(current_queue(matrices.device()), task);
  dense.write_back();
}

void getrf(const at::Tensor& a, const at::Tensor& pivots, const at::Tensor& failures, bool pivot) {
  factor_in_place(as_stored(a), {.kind = pivot ? Kind::lu : Kind::lu_without_pivoting,
                                 .failures = array_of<i32>(failures),
                                 .pivots = array_of<i32>(pivots)});
}

void potrf(const at::Tensor& a, const at::Tensor& failures, bool upper) {
  factor_in_place(upper ? a.mH() : a,
                  {.kind = Kind::cholesky, .failures = array_of<i32>(failures)});
}

void geqrf(const at::Tensor& a, const at::Tensor& taus) {
  factor_in_place(a, {.kind = Kind::qr, .values = array_of(taus)});
}

void syevd(const at::Tensor& values, const at::Tensor& a, const at::Tensor& failures, bool upper,
           bool wants_vectors) {
  factor_in_place(a, {.kind = Kind::eigen,
                      .failures = array_of<i32>(failures),
                      .values = array_of(values),
                      .upper = upper,
                      .wants_vectors = wants_vectors});
}

// A wide matrix's factors are those of its adjoint, exchanged.
void gesvd(const at::Tensor& a, bool full, bool wants_vectors,
           const std::optional<std::string_view>& /*driver*/, const at::Tensor& u,
           const at::Tensor& values, const at::Tensor& vh, const at::Tensor& failures) {
  const bool is_wide = a.size(-2) < a.size(-1);
  const at::Tensor tall = column_major_copy(is_wide ? a.mH() : a);
  const auto matrices = [&](i64 rows, i64 columns) {
    at::DimVector sizes(a.sizes());
    sizes.end()[-2] = columns;
    sizes.back() = rows;
    return a.new_empty(sizes).mT();
  };
  const at::Tensor left = matrices(tall.size(-2), wants_vectors ? tall.size(full ? -2 : -1) : 0);
  const at::Tensor right = matrices(tall.size(-1), tall.size(-1));
  factor_in_place(tall, {.kind = Kind::singular,
                         .failures = array_of<i32>(failures),
                         .values = array_of(values),
                         .wants_vectors = wants_vectors,
                         .left = describe_matrices(left),
                         .right = describe_matrices(right)});
  if (!wants_vectors) return;
  u.copy_(is_wide ? right : left);
  vh.copy_((is_wide ? left : right).mH());
}

// From the right, C Q is the adjoint of Q^H C^H.
void unmqr(const at::Tensor& vectors, const at::Tensor& taus, const at::Tensor& other, bool left,
           bool adjoint) {
  const ColumnMajor dense(left ? other : other.mH());
  apply_reflections(current_queue(other.device()), *dense, *ColumnMajor(vectors), array_of(taus),
                    taus.size(-1), adjoint == left);
  dense.write_back();
}

at::Tensor& ungqr(at::Tensor& vectors, const at::Tensor& taus) {
  const Queue queue = current_queue(vectors.device());
  const i64 steps = taus.size(-1);
  const Tensor given =
      transposed_parts(vectors).narrowed(static_cast<int>(vectors.dim()) - 2, 0, steps);
  const Tensor kept = Tensor::empty(queue, given.dtype, given.sizes);
  copy(queue, kept, given);
  make_identity(vectors);
  const ColumnMajor dense(vectors);
  MatrixBatch reflections = *dense;
  reflections.data = kept.data;
  reflections.columns = steps;
  apply_reflections(queue, *dense, reflections, array_of(taus), steps, false);
  dense.write_back();
  return vectors;
}

// From the right, X A = B is A^T X^T = B^T.
void trsm(const at::Tensor& a, const at::Tensor& b, bool left, bool upper, TransposeType transpose,
          bool unit_diagonal) {
  if (b.numel() == 0) return;
  const bool turns = (transpose != TransposeType::NoTranspose) == left;
  const bool conjugates = transpose == TransposeType::ConjTranspose;
  const at::Tensor values = conjugates ? as_stored(a).conj().resolve_conj() : a;
  const Queue queue = current_queue(b.device());
  const Tensor right = left ? parts_of(b) : transposed_parts(b);
  const int batch = static_cast<int>(b.dim()) - 2;
  const int own = static_cast<int>(a.dim()) - 2;
  Dims sizes = right.sizes;
  const i64 rows = sizes[batch + 1] = sizes[batch];
  const Tensor triangles = (turns ? transposed_parts(values) : parts_of(values))
                               .narrowed(own, 0, rows)
                               .narrowed(own + 1, 0, rows)
                               .expanded(sizes);
  const Tensor solution = as_one_batch(queue, right, batch);
  substitute(queue, as_one_batch(queue, triangles, batch), solution, upper != turns, unit_diagonal);
  if (solution.data != right.data) copy(queue, right, solution.viewed(right.sizes));
}

// A front end describes the memory of a row-major `a` as LAPACK would read it, as its transpose.
void trsm_of_memory(const at::Tensor& a, const at::Tensor& b, bool left, bool upper,
                    TransposeType transpose, bool unit_diagonal) {
  trsm(a.stride(-2) == 1 ? a : a.mT(), b, left, upper, transpose, unit_diagonal);
}

// A device that would have to be waited for ignores a pivot that names no row.
void laswp(const at::Tensor& matrices, const at::Tensor& given, bool undoes) {
  const Queue queue = current_queue(matrices.device());
  at::DimVector sizes(matrices.sizes().slice(0, matrices.dim() - 1));
  sizes.back() = given.size(-1);
  const at::Tensor pivots = (given.sizes() == sizes ? given : given.expand(sizes)).contiguous();
  if (queue.device().info().uses_host_memory) {
    queue.synchronize();
    for (const i32 pivot : std::span(array_of<i32>(pivots), pivots.numel())) {
      TORCH_CHECK(pivot >= 1 && pivot <= matrices.size(-2), "pivots must be between 1 and ",
                  matrices.size(-2), ", as lu_factor gives them, but one is ", pivot);
    }
  }
  const ColumnMajor dense(matrices);
  swap_rows(queue, *dense, array_of<i32>(pivots), sizes.back(), undoes);
  dense.write_back();
}

void getrs(const at::Tensor& lu, const at::Tensor& pivots, const at::Tensor& b,
           TransposeType transpose) {
  const bool turns = transpose != TransposeType::NoTranspose;
  if (!turns) laswp(as_stored(b), pivots, false);
  trsm(lu, b, true, turns, transpose, !turns);
  trsm(lu, b, true, !turns, transpose, turns);
  if (turns) laswp(as_stored(b), pivots, true);
}

void unpack_pivots(at::TensorIterator& iterator, i64 /*steps*/, i64 /*rows*/) {
  laswp(iterator.output().unsqueeze(-1), iterator.input(), false);
}

void potrs(const at::Tensor& factor, const at::Tensor& b, bool upper) {
  for (const bool adjoint : {upper, !upper}) {
    trsm(factor, b, true, upper,
         adjoint ? TransposeType::ConjTranspose : TransposeType::NoTranspose, false);
  }
}

// Each line's place of one, counted from 1; or 0.
at::Tensor first_zeros(const at::Tensor& lines, at::IntArrayRef shape) {
  at::Tensor places = empty_on(lines.device(), dims_of(shape), at::kInt);
  const Queue queue = current_queue(lines.device());
  const at::Tensor magnitudes = lines.is_complex() ? lines.abs() : lines;
  const Tensor values = view_of(magnitudes);
  const i64 length = lines.size(-1);
  Dims sizes = values.sizes;
  sizes[sizes.size() - 1] = 1;
  const Tensor first = view_of(places).viewed(sizes);
  const std::array<Input, 3> choices{values, length, counting(length)};
  reduce(queue, Fold::minimum, kFunction<Where>, first, choices);
  map<Add>(queue, first, first, 1, 1);
  map<WhereAtMost>(queue, first, first, length, first);
  return places;
}

at::Tensor& potri(at::Tensor& a, at::Tensor& failures, bool upper) {
  const at::Tensor factor = a.clone();
  // This front end keeps its failures on the host.
  if (a.numel() > 0) failures.copy_(first_zeros(factor.diagonal(0, -2, -1), failures.sizes()));
  make_identity(a);
  potrs(factor, a, upper);
  return a;
}

void solve_with_cholesky(Call& call) {
  const at::Tensor solution = column_major_copy(call.tensor());
  potrs(call.tensor("A").resolve_conj(), solution, call.flag("upper"));
  call.give(solution);
}

// Large matrices go to the LAPACK that comes with PyTorch, unless the device has a library of its
// own, or the program has asked for Smalt's kernels.
bool prefers_lapack(const Call& call) {
  const at::Tensor& first = call.arguments()[0].toTensor();
  const at::Tensor& matrices = call.has("A") ? call.tensor("A") : first;
  const bool pivots = !call.has("pivot") || call.flag("pivot");  // LAPACK always does.
  if (matrices.dim() < 2 || matrices.numel() == 0 || !pivots) return false;
  const MatrixBatch shape{.count = matrices.numel() / (matrices.size(-2) * matrices.size(-1)),
                          .rows = matrices.size(-2),
                          .columns = matrices.size(-1)};
  const bool is_spectral = name_has(call, "eigh") || name_has(call, "svd");
  return factors_slowly(call.queue(), shape, is_spectral) &&
         !call.queue().device().info().finds_races && !settings().strict.get() &&
         !settings().portable.get() && Recorder::current() == nullptr;
}

// A front end is registered as the CPU's kernel. It would replace an out= tensor of the wrong
// strides by one in the host's memory, so it gets new ones, unless it may lay them out itself or
// has.
void run_front_end(Call& call, bool on_host) {
  const std::string name = c10::toString(call.schema().operator_name());
  // Where the device is the host, LAPACK is its vendor's library, and no user need be told.
  if (on_host && !call.queue().device().info().uses_host_memory) announce_fallback(name);
  const auto start = std::chrono::steady_clock::now();
  const c10::Device place = on_host ? at::kCPU : call.device();
  torch::jit::Stack stack = call.arguments().vec();
  for (std::size_t i = 0; i < stack.size(); ++i) {
    if (!stack[i].isTensor()) continue;
    const at::Tensor& given = stack[i].toTensor();
    TORCH_CHECK(given.device() == call.device(),
                "Expected all tensors to be on the same device, but found at least two devices, ",
                call.device(), " and ", given.device(), "!");
    if (!call.schema().arguments()[i].is_out()) {
      if (on_host) stack[i] = given.cpu();
    } else if (on_host || !(call.was_laid_out() || given.sizes() == at::IntArrayRef{0})) {
      stack[i] = given.new_empty({0}, given.options().device(place));
    }
  }
  // A boxed call drops its arguments before it copies several results that refer to them.
  const torch::jit::Stack kept = stack;
  call.handle().redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  for (const c10::IValue& result : stack) {
    deliver(call, on_host ? result.toTensor().to(call.device()) : result.toTensor());
  }
  if (!on_host) return;
  count_fallback(name, call.queue().device(),
                 std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}

void factorisation(Call& call) { run_front_end(call, prefers_lapack(call)); }

// With the factors at hand the work is mostly matrix products, which any device does well.
void substitution(Call& call) { run_front_end(call, false); }

[[maybe_unused]] const bool kHasStubs = [] {
  native::lu_factor_stub.set_privateuse1_dispatch_ptr(getrf);
  native::lu_solve_stub.set_privateuse1_dispatch_ptr(getrs);
  native::unpack_pivots_stub.set_privateuse1_dispatch_ptr(unpack_pivots);
  native::cholesky_stub.set_privateuse1_dispatch_ptr(potrf);
  native::cholesky_inverse_stub.set_privateuse1_dispatch_ptr(potri);
  native::triangular_solve_stub.set_privateuse1_dispatch_ptr(trsm_of_memory);
  native::geqrf_stub.set_privateuse1_dispatch_ptr(geqrf);
  native::orgqr_stub.set_privateuse1_dispatch_ptr(ungqr);
  native::ormqr_stub.set_privateuse1_dispatch_ptr(unmqr);
  native::linalg_eigh_stub.set_privateuse1_dispatch_ptr(syevd);
  native::svd_stub.set_privateuse1_dispatch_ptr(gesvd);
  return true;
}();

const Operators kFactoringOperators{
    {"_linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd cholesky "
     "cholesky_inverse geqrf linalg_cholesky_ex linalg_householder_product linalg_inv_ex linalg_lu "
     "linalg_lu_factor_ex linalg_qr lu_unpack ormqr",
     factorisation, Takes::anything},
    {"linalg_lu_solve linalg_solve_triangular triangular_solve", substitution, Takes::anything},
    {"_cholesky_solve_helper.", solve_with_cholesky, Takes::anything},
};

}  // namespace
}  // namespace smalt::shim
