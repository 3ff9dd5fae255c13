// PyTorch's rules for the types and shapes of elementwise operators.
#pragma once

#include <ATen/native/TypeProperties.h>

#include "call.hpp"

namespace smalt::shim {

// What becomes of an argument.
enum class Role : u8 {
  operand,  // It affects the result's type. A number wraps around to that, if it is integral.
  limit,    // It affects the result's type, in which a number must fit.
  factor,   // Such as alpha. A number must fit in the result's type.
};

// A function's arguments, gathered from a call.
class Operands {
 public:
  // Takes the first `count` tensors and numbers.
  Operands(Call& call, int count);

  void add(const c10::IValue& value, Role role = Role::factor);
  ScalarType common_type() const { return at::native::result_type(types_); }
  // Gives the call its next result. If the function `divides`, integers may not divide by zero.
  void apply(const Function& function, bool divides = false);

 private:
  struct Value {
    c10::IValue value;
    Role role;
  };

  Input input_for(c10::IValue& value, Role role, ScalarType common, const Function& function) const;

  Call& call_;
  c10::SmallVector<Value, kMaxInputs> values_;
  at::native::ResultTypeState types_;
};

template <class F>
void elementwise(Call& call) {
  Operands(call, kArity<F>).apply(kFunction<F>);
}

}  // namespace smalt::shim
