// Elementwise functions of strided complex tensors. The function and the layout are arguments, so
// each precision is compiled once.
#pragma once

#include "kernels/tensor/complex_functions.hpp"

namespace smalt::tensor {

// Of the inputs a, b and c, and a factor f. Most have PyTorch's names.
enum class ComplexFunction : u8 {
  add,          // a + f b
  multiply,     // a b
  add_product,  // a + f b c
  abs,
  divide,        // a / b
  add_quotient,  // a + f b / c
  lerp,
  pow,
  angle,
  sgn,
  polar,
  complex,
  conj,
  neg,
  reciprocal,
  sqrt,
  rsqrt,
  exp,
  exp2,
  expm1,
  log,
  log2,
  log10,
  log1p,
  logaddexp,
  sigmoid,
  sigmoid_backward,
  tanh_backward,
  sinc,
  sin,
  cos,
  tan,
  sinh,
  cosh,
  tanh,
  asin,
  acos,
  atan,
  asinh,
  acosh,
  atanh,
};

template <class T>
Complex<T> evaluate(ComplexFunction function, Complex<T> a, Complex<T> b, Complex<T> c,
                    Complex<T> f) {
  namespace e = elementary;
  using F = ComplexFunction;
  const Complex<T> one = T{1};
  constexpr auto kLog2 = static_cast<T>(0.693147180559945309417);
  constexpr auto kLog10 = static_cast<T>(2.302585092994045684018);
  switch (function) {
    case F::add: return a + (f.im == 0 ? b * f.re : b * f);  // Keeps an infinity in its part.
    case F::multiply: return a * b;
    case F::add_product: return a + f * b * c;
    case F::abs: return modulus(a);
    case F::divide: return a / b;
    case F::add_quotient: return a + f * b / c;
    case F::lerp: return modulus(c) < T{1} / 2 ? a + c * (b - a) : b - (b - a) * (one - c);
    case F::pow: return e::pow(a, b);
    case F::angle: return smalt::atan2(a.im, a.re);
    case F::sgn: return a == T{0} ? Complex<T>{0} : a / modulus(a);
    case F::polar: return {a.re * smalt::cos(b.re), a.re * smalt::sin(b.re)};
    case F::complex: return {a.re, b.re};
    case F::conj: return conjugate(a);
    case F::neg: return -a;
    case F::reciprocal: return one / a;
    case F::sqrt: return e::sqrt(a);
    case F::rsqrt: return one / e::sqrt(a);
    case F::exp: return e::exp(a);
    case F::exp2: return e::exp(a * kLog2);
    case F::expm1: return e::expm1(a);
    case F::log: return e::log(a);
    case F::log2: return e::log(a) / kLog2;
    case F::log10: return e::log(a) / kLog10;
    case F::log1p: return e::log1p(a);
    case F::logaddexp: return (a.re < b.re ? b : a) + e::log1p(e::exp(a.re < b.re ? a - b : b - a));
    case F::sigmoid: return one / (one + e::exp(-a));
    case F::sigmoid_backward: return a * conjugate((one - b) * b);
    case F::tanh_backward: return a * conjugate(one - b * b);
    case F::sinc: return a == T{0} ? one : e::sinh(e::times_i(a * kPi<T>)) / e::times_i(a * kPi<T>);
    case F::sin: return e::over_i(e::sinh(e::times_i(a)));
    case F::cos: return e::cosh(e::times_i(a));
    case F::tan: return e::over_i(e::tanh(e::times_i(a)));
    case F::sinh: return e::sinh(a);
    case F::cosh: return e::cosh(a);
    case F::tanh: return e::tanh(a);
    case F::asin: return e::asin(a);
    case F::acos: return e::acos(a);
    case F::atan: return e::over_i(e::atanh(e::times_i(a)));
    case F::asinh: return e::over_i(e::asin(e::times_i(a)));
    case F::acosh: return e::acosh(a);
    case F::atanh: return e::atanh(a);
  }
  return a;
}

template <class T>
struct ComplexMap {
  static constexpr const char* kHeader = "kernels/tensor/complex_map.hpp";
  static constexpr int kRank = 8;
  static constexpr int kInputs = 3;

  // Strides count real values. An input without values is its constant.
  struct Operand {
    View<T> values;
    i64 strides[kRank];
    Complex<T> constant;
    bool is_complex;
  };

  Operand result;
  Operand inputs[kInputs];
  i64 sizes[kRank];  // The innermost first.
  int rank;
  i64 run;  // How many neighbours along the innermost dimension make an item.
  i64 items;
  Complex<T> factor;
  ComplexFunction function;

  void operator()(Group& group) const {
    const i64 runs = ceil_div(sizes[0], run);
    for (const i64 item : group.items(items)) {
      i64 rest = rank > 1 ? item / runs : 0;
      const i64 first = (item - rest * runs) * run;
      i64 starts[1 + kInputs] = {};
      for (int d = 0; d < rank; ++d) {
        const i64 outer = d > 0 && d + 1 < rank ? rest / sizes[d] : 0;
        const i64 place = d == 0 ? first : rest - outer * sizes[d];
        rest = d == 0 ? rest : outer;
        starts[kInputs] += place * result.strides[d];
        SMALT_UNROLL
        for (int i = 0; i < kInputs; ++i) starts[i] += place * inputs[i].strides[d];
      }
      compute(starts, min(run, sizes[0] - first));
    }
  }

 private:
  static Complex<T> load(const Operand& input, i64 start, i64 step) {
    if (input.values.empty()) return input.constant;
    const i64 at = start + step * input.strides[0];
    return {input.values[at], input.is_complex ? static_cast<T>(input.values[at + 1]) : T{0}};
  }

  void compute(const i64* starts, i64 count) const {
    if constexpr (target::Member::kSerial) {
      if (compute_adjacent(starts, count)) return;
    }
    for (i64 i = 0; i < count; ++i) {
      const Complex<T> z =
          evaluate(function, load(inputs[0], starts[0], i), load(inputs[1], starts[1], i),
                   load(inputs[2], starts[2], i), factor);
      const i64 at = starts[kInputs] + i * result.strides[0];
      result.values[at] = z.re;
      if (result.is_complex) result.values[at + 1] = z.im;
    }
  }

  // Sums and products of adjacent numbers wait for nothing but memory, once they are vectorised.
  bool compute_adjacent(const i64* starts, i64 count) const {
    const auto adjacent = [&](const Operand& operand, i64 start) {
      const bool is = operand.is_complex && !operand.values.empty() && operand.strides[0] == 2;
      return operand.values.slice(start, is ? 2 * count : 0).template as<Complex<T>>();
    };
    const View<Complex<T>> z = adjacent(result, starts[kInputs]);
    const View<Complex<T>> a = adjacent(inputs[0], starts[0]);
    const View<Complex<T>> b = adjacent(inputs[1], starts[1]);
    if (z.empty() || a.empty()) return false;
    if (function == ComplexFunction::multiply && inputs[1].values.empty()) {
      for (i64 i = 0; i < count; ++i) z[i] = a[i] * inputs[1].constant;
      return true;
    }
    if (b.empty()) return false;
    if (function == ComplexFunction::add && factor.im == 0) {
      for (i64 i = 0; i < count; ++i) z[i] = a[i] + b[i] * factor.re;
      return true;
    }
    if (function != ComplexFunction::multiply) return false;
    for (i64 i = 0; i < count; ++i) z[i] = a[i] * b[i];
    return true;
  }
};

}  // namespace smalt::tensor
