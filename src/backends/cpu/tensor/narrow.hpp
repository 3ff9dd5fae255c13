// The commonest functions of masks and small integers, computed in their own type. In an i64 a
// vector would hold as little as an eighth as many.
#pragma once

#include <utility>

#include "smalt/kernel/list.hpp"
#include "tensor/choice.hpp"

namespace smalt::cpu {

template <class... Functions>
struct NarrowFunctionsOf {
  static constexpr int kRun = 4 * tensor::kSerialRun;
  template <class T>
  static constexpr tensor::DTypes kTypes =
      tensor::only(DType::boolean) | tensor::only(is_same<T, u8>    ? DType::uint8
                                                  : is_same<T, i8>  ? DType::int8
                                                  : is_same<T, i16> ? DType::int16
                                                                    : DType::int32);
  template <class Function, class T>
  static constexpr bool kHas = (is_same<Function, Functions> || ...);

  static bool has(int number) { return ((number == tensor::kFunction<Functions>.number) || ...); }
};

// Their low bits depend on no higher ones, or else they only compare and choose.
using NarrowFunctions =
    NarrowFunctionsOf<tensor::Copy, tensor::Add, tensor::Subtract, tensor::Multiply, tensor::Negate,
                      tensor::Sign, tensor::Product3, tensor::Maximum, tensor::Minimum,
                      tensor::Clamp, tensor::Where, tensor::Relu, tensor::Equal, tensor::NotEqual,
                      tensor::Less, tensor::LessEqual, tensor::Greater, tensor::GreaterEqual,
                      tensor::IsNonzero, tensor::IsNan, tensor::MaximumNumber,
                      tensor::MinimumNumber, tensor::Abs, tensor::WhereAtMost, tensor::LogicalNot,
                      tensor::LogicalAnd, tensor::LogicalOr, tensor::LogicalXor, tensor::BitwiseNot,
                      tensor::BitwiseAnd, tensor::BitwiseOr, tensor::BitwiseXor>;

template <class T>
using NarrowMap = tensor::Map<T, tensor::InterpretedWithin<NarrowFunctions>>;
using NarrowMaps = KernelList<NarrowMap<u8>, NarrowMap<i8>, NarrowMap<i16>, NarrowMap<i32>>;

template <class T>
bool launch_narrow_in(const Queue& queue, const tensor::Expression& expression) {
  const tensor::Walk& walk = expression.walk;
  for (int k = 0; k <= walk.layout.inputs; ++k) {
    const tensor::Format format = walk.layout.formats[k];
    const bool fits = format.source == tensor::Source::constant
                          ? std::in_range<T>(walk.operands[k].start)
                          : format.source == tensor::Source::memory &&
                                (tensor::only(format.dtype) & NarrowFunctions::kTypes<T>) != 0;
    if (!fits) return false;
  }
  NarrowMap<T> kernel{expression};
  tensor::stack_rows(kernel.expression.walk, NarrowFunctions::kRun);
  const i64 runs = kernel.expression.walk.runs(NarrowFunctions::kRun);
  queue.launch(kernel, tensor::shape_for_runs(queue, runs, walk.sizes[0] * walk.rows / 4));
  return true;
}

inline bool launch_narrow(const Queue& queue, const tensor::Expression& expression) {
  return NarrowFunctions::has(expression.function) &&
         (launch_narrow_in<u8>(queue, expression) || launch_narrow_in<i32>(queue, expression) ||
          launch_narrow_in<i16>(queue, expression) || launch_narrow_in<i8>(queue, expression));
}

}  // namespace smalt::cpu
