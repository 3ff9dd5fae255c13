// Tensors that are made from numbers alone.
#include "idioms.hpp"

namespace smalt::shim {
namespace {

void require_sizes(i64 rows, i64 columns) {
  TORCH_CHECK(rows >= 0 && columns >= 0, "sizes must not be negative, but are ", rows, " and ",
              columns);
}

void identity_matrix(Call& call) {
  const i64 rows = call.integer("n");
  const i64 columns = call.has("m") ? call.integer("m") : rows;
  require_sizes(rows, columns);
  const Tensor result = call.view(call.result({rows, columns}, call.destination()->scalar_type()));
  copy(call.queue(), result, 0);
  copy(call.queue(), diagonal_of(result), 1);
}

void spaced(Call& call) {
  const i64 count = call.integer("steps");
  const ScalarType dtype = call.destination()->scalar_type();
  TORCH_CHECK(count >= 0, "number of steps must be non-negative");
  const auto end = [&](const char* name) {
    const at::Scalar given = call[name].toScalar();
    return (c10::isFloatingType(dtype) ? given : converted(given, dtype)).toDouble();
  };
  const Tensor values = evenly_spaced(call, end("start"), end("end"), count);
  const Tensor result = call.view(call.result({count}, dtype));
  if (!call.has("base")) return copy(call.queue(), result, values);
  const double base = call.real("base");
  const Tensor powers = mapped<Power>(call, values.dtype, base, values);
  if (base == std::floor(base)) {  // A GPU's pow can fall just short of a whole power.
    const Tensor is_whole =
        mapped<Equal>(call, DType::boolean, values,
                      mapped<Abs>(call, values.dtype, mapped<Floor>(call, values.dtype, values)));
    map<Where>(call.queue(), powers, is_whole, mapped<Round>(call, values.dtype, powers), powers);
  }
  copy(call.queue(), result, powers);
}

void triangle_indices(Call& call) {
  const i64 rows = call.integer("row");
  const i64 columns = call.integer("col");
  require_sizes(rows, columns);
  const i64 sign = name_has(call, "tril") ? 1 : -1;
  const i64 offset = std::clamp(call.integer("offset"), -rows, columns);
  i64 count = 0;
  for (i64 row = 0; row < rows; ++row) {
    count += std::clamp<i64>(sign > 0 ? row + offset + 1 : columns - row - offset, 0, columns);
  }
  const Tensor places = temporary(call, DType::int64, {2, count});
  Nonzeros(call.queue(),
           mapped<LessEqual>(call, DType::boolean, Input::positions({rows, columns}, {-sign, sign}),
                             sign * offset))
      .locate(places, {rows, columns});
  give_copy(call, places, places.sizes, call["dtype"].toOptional<ScalarType>().value_or(at::kLong));
}

void make_zeros(Call& call) {
  const ScalarType dtype = c10::dtype_or_default(call["dtype"].toOptional<ScalarType>());
  call.result(dims_of(call["size"].toDimVector()), dtype).zero_();
}

const Operators kFactoryOperators{
    {"eye.out eye.m_out", identity_matrix, Takes::words},
    {"linspace.out logspace.out", spaced},
    {"tril_indices. triu_indices.", triangle_indices},
    {"_efficientzerotensor.", make_zeros},
};

}  // namespace

// Each half counts from its own end, so that both ends are exact.
Tensor evenly_spaced(const Call& call, double first, double last, i64 count) {
  Tensor values = temporary(
      call, call.queue().device().info().has_float64 ? DType::float64 : DType::float32, {count});
  const double step = (last - first) / static_cast<double>(std::max<i64>(count - 1, 1));
  const i64 half = count == 1 ? 1 : count / 2;
  map<Add>(call.queue(), values.narrowed(0, 0, half), first, counting(half), step);
  map<Add>(call.queue(), values.flipped(0).narrowed(0, 0, count - half), last,
           counting(count - half), -step);
  return values;
}

}  // namespace smalt::shim
