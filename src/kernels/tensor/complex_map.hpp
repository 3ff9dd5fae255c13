// Elementwise functions of strided complex tensors. The function and the layout are arguments, so
// each precision is compiled once.
#pragma once

#include "kernels/tensor/complex_functions.hpp"

namespace smalt::tensor {

// Of the inputs a, b and c, and a factor f. Most have PyTorch's names.
enum class ComplexFunction : u8 {
  add,           // a + f b
  multiply,      // a b
  add_product,   // a + f b c
  divide,        // a / b
  add_quotient,  // a + f b / c
  lerp,
  differ,  // 1 or 0
  abs,
  angle,
  sgn,
  polar,
  complex,
  conj,
  neg,
  reciprocal,
  exp,  // The last that vectorises.
  pow,
  sqrt,
  rsqrt,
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
SMALT_INLINE Complex<T> evaluate_inline(ComplexFunction function, Complex<T> a, Complex<T> b,
                                        Complex<T> c, Complex<T> f) {
  using F = ComplexFunction;
  switch (function) {
    case F::add: {  // A real factor keeps an infinity in its part.
      const Complex<T> term = b * f;
      return a + Complex<T>{f.im == 0 ? b.re * f.re : term.re, f.im == 0 ? b.im * f.re : term.im};
    }
    case F::multiply: return a * b;
    case F::add_product: return a + f * b * c;
    case F::divide: return a / b;
    case F::add_quotient: return a + f * b / c;
    case F::lerp: {
      const bool is_near = squared_modulus(c) < T{1} / 4;
      return Complex<T>{is_near ? a.re : b.re, is_near ? a.im : b.im} +
             Complex<T>{is_near ? c.re : c.re - 1, c.im} * (b - a);
    }
    case F::differ: return static_cast<T>((a.re != b.re) | (a.im != b.im));
    case F::abs: return modulus(a);
    case F::angle: return angle_of(a.im, a.re);
    case F::sgn: {
      const T size = modulus(a);
      return {size == 0 ? 0 : a.re / size, size == 0 ? 0 : a.im / size};
    }
    case F::polar: return {a.re * cosine(b.re), a.re * sine(b.re)};
    case F::complex: return {a.re, b.re};
    case F::conj: return conjugate(a);
    case F::neg: return -a;
    case F::reciprocal: return Complex<T>{1} / a;
    default: return elementary::exp(a);
  }
}

template <class T>
Complex<T> evaluate(ComplexFunction function, Complex<T> a, Complex<T> b, Complex<T> c,
                    Complex<T> f) {
  namespace e = elementary;
  using F = ComplexFunction;
  const Complex<T> one = T{1};
  constexpr auto kLog2 = static_cast<T>(0.693147180559945309417);
  constexpr auto kLog10 = static_cast<T>(2.302585092994045684018);
  switch (function) {
    case F::pow: return e::pow(a, b);
    case F::sqrt: return e::sqrt(a);
    case F::rsqrt: return one / e::sqrt(a);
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
    default: return evaluate_inline(function, a, b, c, f);
  }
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
  int arity;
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
      if (function <= ComplexFunction::exp) return compute_in_planes(starts, count);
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

  // With the real parts apart from the imaginary ones, each step is a loop that vectorises.
  using Planes = T[kInputs][2][kSerialRun];

  void compute_in_planes(const i64* starts, i64 total) const {
    alignas(64) Planes planes;
    for (i64 first = 0; first < total; first += kSerialRun) {
      const i64 count = min(total - first, i64{kSerialRun});
      for (int k = 0; k < arity; ++k) {
        const Operand& input = inputs[k];
        T* const re = planes[k][0];
        T* const im = planes[k][1];
        for (i64 i = 0; i < count && input.values.empty(); ++i) re[i] = input.constant.re;
        for (i64 i = 0; i < count && input.values.empty(); ++i) im[i] = input.constant.im;
        if (input.values.empty()) continue;
        for (i64 i = 0; i < count && !input.is_complex; ++i) im[i] = 0;
        move_parts(input, starts[k] + first * input.strides[0], count, planes[k],
                   [](const T& stored, T& part) { part = stored; });
      }
      apply_in_planes<ComplexFunction::add>(planes, count);
      move_parts(result, starts[kInputs] + first * result.strides[0], count, planes[0],
                 [](T& stored, const T& part) { stored = part; });
    }
  }

  template <class Move>
  static SMALT_INLINE void move_parts(const Operand& operand, i64 start, i64 count,
                                      T (&parts)[2][kSerialRun], const Move& move) {
    T* __restrict const stored = operand.values.data() + start;
    const auto both = [&](i64 stride) SMALT_LOOP_BODY {
      for (i64 i = 0; i < count; ++i) {
        move(stored[i * stride], parts[0][i]);
        move(stored[i * stride + 1], parts[1][i]);
      }
    };
    const i64 stride = operand.strides[0];
    if (operand.is_complex) return stride == 2 ? both(2) : both(stride);
    for (i64 i = 0; i < count; ++i) move(stored[i * stride], parts[0][i]);
  }

  // Of the function, which is `Least` or a later one.
  template <ComplexFunction Least>
  __attribute__((noinline)) void apply_in_planes(Planes& planes, i64 count) const {
    if constexpr (Least < ComplexFunction::exp) {
      constexpr auto kNext = static_cast<ComplexFunction>(static_cast<int>(Least) + 1);
      if (function != Least) return apply_in_planes<kNext>(planes, count);
    }
    const Complex<T> f = factor;
    for (i64 i = 0; i < count; ++i) {
      const auto input = [&](int k) SMALT_LOOP_BODY {
        return Complex<T>{planes[k][0][i], planes[k][1][i]};
      };
      const Complex<T> z = evaluate_inline(Least, input(0), input(1), input(2), f);
      planes[0][0][i] = z.re;
      planes[0][1][i] = z.im;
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
