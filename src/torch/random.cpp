// Random numbers and dropout.
#include "idioms.hpp"
#include "tensor/order.hpp"

namespace smalt::shim {
namespace {

void draw_into(const Call& call, const Tensor& values, u64 parameter) {
  with_random_stream(call["generator"], call.device(),
                     [&](RandomStream& stream) { draw(call.queue(), stream, values, parameter); });
}

Tensor drawn(const Call& call, DType dtype, const Dims& sizes, u64 parameter) {
  Tensor values = temporary(call, dtype, sizes);
  draw_into(call, values, parameter);
  return values;
}

constexpr u64 kUniformDraws = 0;
constexpr u64 kNormalDraws = 1;

// The numbers from which a result is made, in its own memory if that suits them.
Tensor drawn_for(const Call& call, const Tensor& result, u64 parameter) {
  const DType type = result.dtype == DType::float64 ? result.dtype : DType::float32;
  if (result.dtype != type || !result.is_dense()) return drawn(call, type, result.sizes, parameter);
  draw_into(call, result, parameter);
  return result;
}

u64 threshold_for(double probability) {
  TORCH_CHECK(probability >= 0 && probability <= 1, "a probability must be in [0, 1], but got ",
              probability);
  return static_cast<u64>(probability * 0x1p32);
}

Tensor real_result(Call& call) {
  require_floating(call, call.tensor());
  return call.view(call.result_like(call.tensor()));
}

// The least number that a 16-bit type rounds to `end` or above.
double rounding_start(double end, DType dtype) {
  if (size_of(dtype) > 2) return end;
  const double rounded = round_to(dtype, static_cast<float>(end));
  const bool is_half = dtype == DType::float16;
  const int exponent =
      rounded == 0 ? -126 : std::ilogb(std::nextafter(rounded, -infinity<double>()));
  return rounded - std::ldexp(1, std::max(exponent, is_half ? -14 : -126) - (is_half ? 11 : 8));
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
  const Tensor values = drawn_for(call, result, kUniformDraws);
  if (low == 0 && high == 1 && values.data == result.data) return;
  map<Uniform>(call.queue(), result, values, low, high - low, rounding_start(high, result.dtype));
}

void normal(Call& call) {
  const bool is_logarithmic = name_has(call, "log");
  const double deviation = call.real("std");
  TORCH_CHECK(is_logarithmic ? deviation > 0 : deviation >= 0, call.schema().name(),
              " expects std ", is_logarithmic ? ">" : ">=", " 0.0, but found std ", deviation);
  const Tensor result = real_result(call);
  const Tensor values = drawn_for(call, result, kNormalDraws);
  if (deviation != 1 || call.real("mean") != 0 || values.data != result.data) {
    map<Add>(call.queue(), is_logarithmic ? values : result, call.real("mean"), values, deviation);
  }
  if (is_logarithmic) map<Exp>(call.queue(), result, values);
}

void normal_of_tensors(Call& call) {
  const auto parameter = [&](const char* name) {
    return call[name].isTensor() ? Input(call.input(name)) : Input(call.real(name));
  };
  const Input mean = parameter("mean");
  const Input deviation = parameter("std");
  const char* text = "normal expects all elements of std >= 0.0";
  TORCH_CHECK(deviation.real >= 0, text);
  if (call["std"].isTensor())
    require_within(call, deviation.tensor, 0, 0, infinity<double>(), text);
  const at::Tensor& like = call.tensor(call["mean"].isTensor() ? "mean" : "std");
  require_floating(call, like);
  const Tensor result = call.view(
      call.result(broadcast(mean.tensor.sizes, deviation.tensor.sizes), like.scalar_type()));
  map<Add>(call.queue(), result, mean,
           drawn(call, compute_type(result.dtype), result.sizes, kNormalDraws), deviation);
}

void exponential_waits(Call& call) {
  const double rate = call.real("lambd");
  TORCH_CHECK(rate > 0, "exponential_ expects lambda > 0.0, but found lambda=", rate);
  const Tensor result = real_result(call);
  map<Wait>(call.queue(), result, drawn_for(call, result, kUniformDraws), 1 / rate);
}

void geometric(Call& call) {
  const double p = call.real("p");
  TORCH_CHECK(p > 0 && p < 1, "geometric_ expects p to be in (0, 1), but got p=", p);
  const Tensor result = call.view(call.result_like(call.tensor()));
  const Tensor values = drawn_for(call, result, kUniformDraws);
  map<Wait>(call.queue(), values, values, -1 / std::log1p(-p));
  map<Ceil>(call.queue(), result, values);
}

void cauchy(Call& call) {
  TORCH_CHECK(call.real("sigma") > 0,
              "cauchy_ expects sigma > 0.0, but found sigma=", call.real("sigma"));
  const Tensor result = real_result(call);
  const Tensor values = drawn_for(call, result, kUniformDraws);
  map<Multiply>(call.queue(), values, values, kPi<double>);
  map<Tan>(call.queue(), values, values);
  map<Add>(call.queue(), result, call.real("median"), values, call.real("sigma"));
}

void bernoulli(Call& call) {
  const Tensor result = call.view(call.result_like(call.tensor()));
  if (!call["p"].isTensor()) {
    return copy(call.queue(), result,
                drawn(call, DType::boolean, result.sizes, threshold_for(call.real("p"))));
  }
  const at::Tensor p = call.tensor("p").to(call.device());
  require_floating(call, p);
  require_within(call, call.view(p), 0, 0, 1, "probabilities must be in [0, 1]");
  map<Less>(call.queue(), result,
            drawn(call, compute_type(call.view(p).dtype), result.sizes, kUniformDraws),
            call.view(p));
}

// PyTorch's own kernel only resizes the result and calls bernoulli_.
void bernoulli_into(Call& call) { call.run_cpu_kernel(); }

void multinomial(Call& call) {
  const Queue& queue = call.queue();
  const at::Tensor& given = call.tensor();
  const i64 count = call.integer("num_samples");
  const bool replaces = call.flag("replacement");
  TORCH_CHECK(given.is_floating_point() && (given.dim() == 1 || given.dim() == 2),
              "multinomial takes a floating-point vector or matrix, but got ", given.sizes(),
              " of ", given.scalar_type());
  TORCH_CHECK(count > 0 && given.size(-1) > 0 && (replaces || count <= given.size(-1)),
              "cannot draw ", count, " of ", given.size(-1),
              " categories with replacement=", replaces);
  const Tensor weights = call.input();
  const DType type = compute_type(weights.dtype);
  const int last = weights.rank() - 1;
  Dims sizes = weights.sizes;
  sizes[last] = 1;
  const Tensor totals = temporary(call, type, sizes);
  // A row's sum of roots is positive and finite if and only if the row is a distribution.
  reduce<Sqrt>(queue, Fold::sum, totals, weights);
  require_within(call, totals, 1, type == DType::float64 ? 1e-300 : 1e-30,
                 type == DType::float64 ? 1e300 : 1e38,
                 "probability tensor contains either `inf`, `nan` or element < 0, or sums to 0");
  sizes[last] = count;
  const Tensor result = call.view(call.result(sizes, at::kLong));
  if (count == 1 || !replaces) {  // The first arrivals in a race of exponential waits.
    const Tensor speeds = drawn(call, type, weights.sizes, kUniformDraws);
    map<Wait>(queue, speeds, speeds, 1);
    map<Divide>(queue, speeds, weights, speeds);
    return sort(queue, result, speeds, last, true);
  }
  // Sums in parallel round differently, so make sure that an empty category stays empty.
  const Tensor bounds = temporary(call, type, weights.sizes);
  scan(queue, Fold::sum, bounds, weights, last);
  map<Where>(queue, bounds, weights, bounds, 0);
  scan(queue, Fold::maximum, bounds, bounds, last);
  const Tensor draws = drawn(call, type, sizes, kUniformDraws);
  map<Subtract>(queue, draws, 1, draws, 1);
  map<Multiply>(queue, draws, draws, bounds.narrowed(last, weights.sizes[last] - 1, 1));
  search(queue, result, bounds, draws, false);
  map<Minimum>(queue, result, result, weights.sizes[last] - 1);  // Even if the weights were bad.
}

void permutation(Call& call) {
  const i64 count = call.integer("n");
  const ScalarType dtype = call.destination()->scalar_type();
  TORCH_CHECK(count >= 0, "n must be non-negative, got ", count);
  TORCH_CHECK_NOT_IMPLEMENTED(dtype != at::kBool, "randperm is not implemented for 'Bool'");
  const i64 most = whole_numbers(call.view(*call.destination()).dtype).second;
  TORCH_CHECK(count - 1 <= most, "n cannot be greater than ", static_cast<u64>(most) + 1, " for ",
              dtype);
  const Tensor result = call.view(call.result({count}, dtype));
  sort(call.queue(), result, drawn(call, DType::int64, {count}, 0), 0, false);
}

void randomized_relu(Call& call) {
  const Tensor result = real_result(call);
  const double low = call.real("lower");
  const double high = call.real("upper");
  if (!call.flag("training"))
    return map<LeakyRelu>(call.queue(), result, call.input(), (low + high) / 2);
  const Tensor noise = call.input("noise");
  const Tensor slopes = drawn(call, compute_type(result.dtype), result.sizes, kUniformDraws);
  map<Add>(call.queue(), slopes, low, slopes, high - low);
  map<Where>(call.queue(), noise, mapped<LessEqual>(call, DType::boolean, call.input(), 0), slopes,
             1);
  map<Multiply>(call.queue(), result, call.input(), noise);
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
      drawn(call, DType::int64, result.sizes, static_cast<u64>(last) - static_cast<u64>(low) + 1);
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
  const Tensor mask = call.view(call.result(result.sizes, at::kBool, &x));
  draw_into(call, Tensor::dense(mask.data, mask.dtype, {mask.count()}), threshold_for(kept));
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
    {"normal_. log_normal_.", normal},
    {"normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor normal.Tensor_float_out "
     "normal.float_Tensor_out normal.Tensor_Tensor_out",
     normal_of_tensors},
    {"exponential_.", exponential_waits},
    {"geometric_.", geometric},
    {"cauchy_.", cauchy},
    {"bernoulli_.float bernoulli_.Tensor", bernoulli},
    {"bernoulli.out", bernoulli_into},
    {"multinomial", multinomial},
    {"randperm.generator_out", permutation},
    {"rrelu_with_noise", randomized_relu},
    {"random_. random_.from random_.to", integers, Takes::words},
    {"native_dropout.", dropout, Takes::anything},
    {"native_dropout_backward.", dropout_backward},
};

}  // namespace
}  // namespace smalt::shim
