// What a fused kernel computes, apart from any size or layout. See docs/internals/compiler.md.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "tensor/tensor.hpp"

namespace smalt::tensor {

// By its name in kernels/tensor/functions.hpp.
SMALT_API std::optional<Function> find_function(std::string_view name);

// Values for each element of a domain, some of whose axes may be reduced. The elements that differ
// only along those are a line. Every value is rounded to its type, as if it were stored and loaded
// again, so that a fused kernel gives what its operators would one by one.
//
// Loads, positions, draws and stores each take the next operand of a launch, whose strides make any
// view or broadcast. Methods throw std::invalid_argument for a graph that makes no sense.
class SMALT_API ExpressionGraph {
 public:
  using Value = int;

  enum class Kind : u8 { load, position, draw, number, literal, apply, reduce, store, store_line };

  struct Node {
    Kind kind;
    DType dtype;
    // The number of its operand, number, function or fold, or a literal's value.
    int detail;
    std::vector<Value> arguments;
    // The passes over a line that must have ended before this value is known.
    int pass = 0;

    auto operator<=>(const Node&) const = default;
  };

  Value load(DType dtype);
  // The operand's offset, as an int64.
  Value position();
  // The uint32 at the operand's offset, in the stream that its data marks. See reserve_draws().
  Value draw();
  // Takes the next number of a launch.
  Value number(DType dtype);
  // A whole number that the compiler sees. It can only be a function's argument.
  Value literal(DType dtype, int value);
  // Computes in the widest compute_type() of the result and the arguments. Copy makes a cast.
  Value apply(const Function& function, DType dtype, std::vector<Value> arguments);
  // Over each line, in the value's compute_type().
  Value reduce(Fold fold, Value value);
  Value store(Value value);
  // Of a value that is the same all along a line.
  Value store_line(Value value);

  const std::vector<Node>& nodes() const { return nodes_; }
  // The nodes that take operands and numbers, in their order.
  const std::vector<Value>& operands() const { return operands_; }
  const std::vector<Value>& numbers() const { return numbers_; }
  int reductions() const { return reductions_; }
  // That end in reductions. One more may follow them, to store elements.
  int reducing_passes() const { return reducing_passes_; }
  bool stores_after_reductions() const;

  static Function function_of(const Node& node);
  DType computed_in(const Node& node) const;

  bool operator<(const ExpressionGraph& other) const { return nodes_ < other.nodes_; }

 private:
  const Node& at(Value value) const;
  Value add(Node node);
  Value add_operand(Kind kind, DType dtype, std::vector<Value> arguments = {});

  std::vector<Node> nodes_;
  std::vector<Value> operands_;
  std::vector<Value> numbers_;
  int reductions_ = 0;
  int reducing_passes_ = 0;
};

}  // namespace smalt::tensor
