// Functions of a float's bits. They take them as signed words of the same width, and have no
// branch.
#pragma once

#include <limits>

#include "backends/cpu/tensor/narrow.hpp"

namespace smalt::cpu {

template <class T>
inline constexpr T kSignBit = std::numeric_limits<T>::min();

struct NegateWord {
  template <class T>
  static SMALT_INLINE T at(T x) {
    return x ^ kSignBit<T>;
  }
};

struct AbsWord {
  template <class T>
  static SMALT_INLINE T at(T x) {
    return x & ~kSignBit<T>;
  }
};

struct CopySignWord {
  template <class T>
  static SMALT_INLINE T at(T x, T sign) {
    return AbsWord::at(x) | (sign & kSignBit<T>);
  }
};

struct NextAfterWord {
  template <class T>
  static SMALT_INLINE T at(T x, T toward, T /*sign*/, T infinite) {
    const auto choose = [](bool first, T one, T other) -> T {
      return other ^ ((one ^ other) & -static_cast<T>(first));
    };
    const T size = AbsWord::at(x);
    const T target = AbsWord::at(toward);
    const bool shrinks = (size > target) | ((x ^ toward) < 0);
    const auto stepped = static_cast<T>(static_cast<std::make_unsigned_t<T>>(x) + 1 - 2 * shrinks);
    const T moved = choose(size == 0, CopySignWord::at<T>(1, toward), stepped);
    const bool arrives = (target > infinite) | (x == toward) | ((size | target) == 0);
    return choose(size > infinite, x, choose(arrives, toward, moved));
  }
};

// float32 to int32. It wraps as Map's conversion does, which goes by way of i64 and so is scalar.
struct TruncateWord {
  template <class T>
  static SMALT_INLINE T at(T word) {
    const auto x = bit_cast<float>(word);
    const float wrapped = x - 0x1p32F * rint(x * 0x1p-32F);
    return static_cast<T>(wrapped < 0x1p31F ? wrapped : is_finite(x) ? -0x1p31F : 0);
  }
};

// A plan for Map that has one function.
template <class Function, class Range>
struct WordPlan : tensor::InterpretedWithin<Range> {
  template <class T>
  static void evaluate(const tensor::Expression& expression, const tensor::Cursor& cursor,
                       int count, T (&runs)[tensor::kMaxInputs][Range::kRun], u32 wanted) {
    WordPlan::load(expression.walk, cursor, count, runs, wanted);
    tensor::apply<Function>(runs, count);
  }
};

template <class T, class Function>
using WordMap = tensor::Map<
    T,
    WordPlan<Function, std::conditional_t<is_same<T, i64>, tensor::Everything, NarrowFunctions>>>;
using WordMaps =
    KernelList<WordMap<i16, NegateWord>, WordMap<i16, AbsWord>, WordMap<i16, CopySignWord>,
               WordMap<i16, NextAfterWord>, WordMap<i32, NextAfterWord>,
               WordMap<i64, NextAfterWord>, WordMap<i32, TruncateWord>>;

template <class T, class Function>
bool launch_words_in(const Queue& queue, tensor::Expression expression) {
  tensor::Walk& walk = expression.walk;
  for (tensor::Format& format : walk.layout.formats) format.dtype = dtype_of<T>;
  const int run = is_same<T, i64> ? tensor::kSerialRun : NarrowFunctions::kRun;
  tensor::stack_rows(walk, run);
  queue.launch(WordMap<T, Function>{expression},
               tensor::shape_for_runs(queue, walk.runs(run), walk.sizes[0] * walk.rows / 2));
  return true;
}

inline bool launch_words(const Queue& queue, const tensor::Expression& expression) {
  using tensor::kFunction;
  const tensor::Layout& layout = expression.walk.layout;
  const int function = expression.function;
  const DType stored = layout.formats[0].dtype;
  const auto reads = [&](int k, DType dtype) {
    return layout.formats[k].source == tensor::Source::memory && layout.formats[k].dtype == dtype;
  };
  if (function == kFunction<tensor::Copy>.number) {
    return stored == DType::int32 && reads(1, DType::float32) &&
           launch_words_in<i32, TruncateWord>(queue, expression);
  }
  if (!reads(1, stored)) return false;
  if (function == kFunction<tensor::NextAfter>.number && reads(2, stored)) {
    return size_of(stored) == 2 ? launch_words_in<i16, NextAfterWord>(queue, expression)
           : size_of(stored) == 4
               ? launch_words_in<i32, NextAfterWord>(queue, expression)
               : size_of(stored) == 8 && launch_words_in<i64, NextAfterWord>(queue, expression);
  }
  if (stored != DType::float16 && stored != DType::bfloat16) return false;
  if (function == kFunction<tensor::Negate>.number)
    return launch_words_in<i16, NegateWord>(queue, expression);
  if (function == kFunction<tensor::Abs>.number)
    return launch_words_in<i16, AbsWord>(queue, expression);
  return function == kFunction<tensor::CopySign>.number && reads(2, stored) &&
         launch_words_in<i16, CopySignWord>(queue, expression);
}

}  // namespace smalt::cpu
