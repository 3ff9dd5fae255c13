// The distributions that the others are made from, and dropout.
#include "call.hpp"

namespace smalt::shim {
namespace {

void draw_into(const Call& call, const Tensor& values, u64 parameter) {
  with_random_stream(call["generator"], call.device(),
                     [&](RandomStream& stream) { draw(call.queue(), stream, values, parameter); });
}

Tensor drawn(const Call& call, DType dtype, u64 parameter) {
  Tensor values = Tensor::empty(call.queue(), dtype, call.input().sizes);
  draw_into(call, values, parameter);
  return values;
}

u64 threshold_for(double probability) {
  TORCH_CHECK(probability >= 0 && probability <= 1, "a probability must be in [0, 1], but got ",
              probability);
  return static_cast<u64>(probability * 0x1p32);
}

Tensor real_result(Call& call) {
  TORCH_CHECK_NOT_IMPLEMENTED(call.tensor().is_floating_point(), call.schema().name(),
                              " is not implemented for ", call.tensor().dtype());
  return call.view(call.result_like(call.tensor()));
}

void uniform(Call& call) {
  const double low = call.real("from");
  const double high = call.real("to");
  TORCH_CHECK(low <= high, "uniform_ expects to return a [from, to) range, but found from=", low,
              " > to=", high);
  const Tensor result = real_result(call);
  TORCH_CHECK(std::isfinite(high - low), "uniform_ needs a finite range, but found from=", low,
              " and to=", high);
  for (const double bound : {low, high, high - low}) converted(bound, call.tensor().scalar_type());
  map<Add>(call.queue(), result, low, drawn(call, compute_type(result.dtype), 0), high - low);
  // What rounded up to the open end wraps around.
  call.tensor().masked_fill_(call.tensor().ge(high), low);
}

void normal(Call& call) {
  TORCH_CHECK(call.real("std") >= 0, "normal expects std >= 0.0, but found std ", call.real("std"));
  const Tensor result = real_result(call);
  map<Add>(call.queue(), result, call.real("mean"), drawn(call, compute_type(result.dtype), 1),
           call.real("std"));
}

void bernoulli(Call& call) {
  const Tensor mask = drawn(call, DType::boolean, threshold_for(call.real("p")));
  copy(call.queue(), call.view(call.result_like(call.tensor())), mask);
}

void integers(Call& call) {
  const Tensor result = call.view(call.result_like(call.tensor()));
  const auto [least, most] = whole_numbers(result.dtype);
  const i64 low = call.has("from") ? call.integer("from") : 0;
  TORCH_CHECK(!call.has("to") || low < call.integer("to"),
              "random_ expects 'from' to be less than 'to', but got from=", low,
              " >= to=", call.integer("to"));
  const i64 last = call.has("to") ? call.integer("to") - 1 : most;
  TORCH_CHECK(is_floating(result.dtype) || (least <= low && last <= most), "from=", low,
              " or to - 1=", last, " is out of bounds for ", result.dtype);
  if (is_floating(result.dtype)) {
    for (const i64 bound : {low, last}) converted(bound, call.tensor().scalar_type());
  }
  const Tensor values =
      drawn(call, DType::int64, static_cast<u64>(last) - static_cast<u64>(low) + 1);
  map<Add>(call.queue(), values, values, low, 1);
  copy(call.queue(), result, values);
}

void dropout(Call& call) {
  const at::Tensor& x = call.tensor("input");
  const double kept = call.has("train") && !call.flag("train") ? 1 : 1 - call.real("p");
  if (!dtype_for(x.scalar_type())) {  // The fallback would draw from the CPU's generator.
    const at::Tensor mask = empty_on(call.device(), dims_of(x.sizes()), at::kBool);
    draw_into(call, call.view(mask), threshold_for(kept));
    call.give(x.mul(mask).mul_(kept == 0 ? 0 : 1 / kept));
    return call.give(mask);
  }
  const Tensor result = call.view(call.result_like(x));
  const Tensor mask = call.view(call.result(result.sizes, at::kBool));
  draw_into(call, mask, threshold_for(kept));
  map<Product3>(call.queue(), result, call.view(x), mask, kept == 0 ? 0 : 1 / kept);
}

void dropout_backward(Call& call) {
  const at::Tensor& gradient = call.tensor("grad_output");
  const Dims sizes = broadcast(dims_of(gradient.sizes()), call.input("mask").sizes);
  map<Product3>(call.queue(), call.view(call.result(sizes, gradient.scalar_type(), &gradient)),
                call.view(gradient), call.input("mask"), call.real("scale"));
}

const Operators kRandomOperators{
    {"uniform_.", uniform},
    {"normal_.", normal},
    {"bernoulli_.float", bernoulli},
    {"random_. random_.from random_.to", integers, Takes::words},
    {"native_dropout.", dropout, Takes::anything},
    {"native_dropout_backward.", dropout_backward},
};

}  // namespace
}  // namespace smalt::shim
