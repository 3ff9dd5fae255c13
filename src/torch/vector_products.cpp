// Products with vectors, and sums of products.
#include <ATen/native/TypeProperties.h>

#include "idioms.hpp"

namespace smalt::shim {
namespace {

// The argument "alpha" or "beta", which must fit in an integer type.
Input factor_of(const Call& call, std::string_view name, ScalarType dtype) {
  const at::Scalar value = call[name].toScalar();
  return constant(c10::isFloatingType(dtype) ? value : converted(value, dtype));
}

void dot(Call& call) {
  const at::Tensor& one = call.tensor();
  const at::Tensor& other = call.arguments()[1].toTensor();
  TORCH_CHECK(one.dim() == 1 && one.sizes() == other.sizes(), call.schema().name(),
              ": 1D tensors of one size expected, but got ", one.sizes(), " and ", other.sizes());
  require_same_dtype(call, one, other);
  TORCH_CHECK_NOT_IMPLEMENTED(one.dtype() != at::kBool, "dot is not implemented for 'Bool'");
  reduce<Multiply>(call.queue(), Fold::sum, call.view(call.result({}, one.scalar_type())),
                   call.view(one), call.view(other));
}

// Gives beta * self + alpha * left * right.
void add_product(Call& call, const Dims& sizes, const Tensor& left, const Tensor& right) {
  const ScalarType dtype = call.tensor().scalar_type();
  const auto as_matrices = [&](const Tensor& tensor) {
    return with_rank(tensor.expanded(sizes), 2).with_unit(0);
  };
  multiply(call.queue(),
           {as_matrices(call.view(call.result(sizes, dtype))), left.with_unit(0),
            right.with_unit(0), as_matrices(call.input()), factor_of(call, "alpha", dtype).real,
            factor_of(call, "beta", dtype).real});
}

void refuse_bool(const Call& call, const Tensor& left, const Tensor& right) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      left.dtype != DType::boolean || left.count() == 0 || right.count() == 0, call.schema().name(),
      " is not implemented for 'Bool'");
}

void add_matrix_vector(Call& call) {
  const Tensor matrix = call.input("mat");
  const Tensor vector = call.input("vec");
  TORCH_CHECK(matrix.rank() == 2 && vector.rank() == 1, "vector + matrix @ vector expected, got ",
              matrix.sizes, " and ", vector.sizes);
  refuse_bool(call, matrix, vector);
  add_product(call, {matrix.sizes[0]}, matrix, vector.with_unit(1));
}

void add_batch(Call& call) {
  const Tensor left = call.input("batch1");
  const Tensor right = call.input("batch2");
  TORCH_CHECK(left.rank() == 3 && right.rank() == 3 && left.sizes[0] == right.sizes[0] &&
                  left.sizes[2] == right.sizes[1],
              "addbmm cannot multiply batches of ", left.sizes, " and ", right.sizes);
  refuse_bool(call, left, right);
  const i64 depth = right.sizes.product(0, 2);
  add_product(call, {left.sizes[1], right.sizes[2]},
              reshaped(call, left.transposed(0, 1), {left.sizes[1], depth}),
              reshaped(call, right, {depth, right.sizes[2]}));
}

void add_outer(Call& call) {
  const Tensor column = call.input("vec1");
  const Tensor row = call.input("vec2");
  TORCH_CHECK(column.rank() == 1 && row.rank() == 1, "addr: expected vectors, but got ",
              column.sizes, " and ", row.sizes);
  const ScalarType dtype = at::native::result_type(
      at::TensorList{call.tensor(), call.tensor("vec1"), call.tensor("vec2")});
  for (const char* name : {"alpha", "beta"}) {
    const at::Scalar value = call[name].toScalar();
    TORCH_CHECK(value.isBoolean() ? dtype == at::kBool
                                  : c10::isFloatingType(dtype) || value.isIntegral(false),
                "addr: ", name, "=", value.toDouble(), " does not suit tensors of ", dtype);
  }
  const Tensor result = call.view(call.castable_result({column.count(), row.count()}, dtype));
  const Input beta = factor_of(call, "beta", dtype);
  const Tensor addend = call.input().expanded(result.sizes);
  const Tensor scaled = mapped<Multiply>(call, compute_type(result.dtype), column.with_unit(1),
                                         factor_of(call, "alpha", dtype));
  map<Combine>(call.queue(), result, beta.real == 0 ? Input(0) : Input(addend), beta, scaled, row);
}

void cross(Call& call) {
  const at::Tensor& x = call.tensor();
  require_same_dtype(call, x, call.tensor("other"));
  const int dim = call.dim(x);
  const Tensor a = call.input();
  const Tensor b = call.input("other");
  TORCH_CHECK(a.rank() > 0 && a.rank() == b.rank() && a.sizes[dim] == 3 && b.sizes[dim] == 3,
              "linalg.cross: dimension ", dim, " must have length 3, but got ", a.sizes, " and ",
              b.sizes);
  const at::Tensor result = call.result(broadcast(a.sizes, b.sizes), x.scalar_type());
  for (const char* name : {"self", "other"}) at::assert_no_overlap(result, call.tensor(name));
  for (int k = 0; k < 3; ++k) {
    const auto part = [&](const Tensor& whole, int ahead) {
      return whole.selected(dim, (k + ahead) % 3);
    };
    const Tensor first = mapped<Multiply>(call, compute_type(a.dtype), part(a, 1), part(b, 2));
    map<AddProduct>(call.queue(), part(call.view(result), 0), first, part(a, 2), part(b, 1), -1);
  }
}

const Operators kVectorProductOperators{
    {"dot. vdot.", dot},           {"addmv", add_matrix_vector}, {"addbmm", add_batch},
    {"addr. addr.out", add_outer}, {"linalg_cross", cross},
};

}  // namespace
}  // namespace smalt::shim
