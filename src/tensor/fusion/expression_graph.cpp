#include "tensor/fusion/expression_graph.hpp"

#include <utility>

#include "tensor/choice.hpp"

namespace smalt::tensor {
namespace {

constexpr auto kAllFunctions = []<class... Functions>(FunctionList<Functions...>) {
  int number = 0;
  return std::array{Function{number++, kArity<Functions>, Functions::kDomain, Functions::kName}...};
}(AllFunctions{});

}  // namespace

std::optional<Function> find_function(std::string_view name) {
  for (const Function& function : kAllFunctions) {
    if (function.name == name) return function;
  }
  return std::nullopt;
}

using Value = ExpressionGraph::Value;

Value ExpressionGraph::load(DType dtype) { return add_operand(Kind::load, dtype); }
Value ExpressionGraph::position() { return add_operand(Kind::position, DType::int64); }
Value ExpressionGraph::draw() { return add_operand(Kind::draw, DType::uint32); }
Value ExpressionGraph::literal(DType dtype, int value) {
  return add({Kind::literal, dtype, value});
}
Value ExpressionGraph::store(Value value) {
  return add_operand(Kind::store, at(value).dtype, {value});
}
Value ExpressionGraph::store_line(Value value) {
  return add_operand(Kind::store_line, at(value).dtype, {value});
}

Value ExpressionGraph::number(DType dtype) {
  return numbers_.emplace_back(add({Kind::number, dtype, static_cast<int>(numbers_.size())}));
}

Value ExpressionGraph::apply(const Function& function, DType dtype, std::vector<Value> arguments) {
  if (std::ssize(arguments) != function.arity) {
    throw std::invalid_argument(concat(function.name, " takes ", function.arity, " arguments"));
  }
  Node node{Kind::apply, dtype, function.number, std::move(arguments)};
  const DType type = computed_in(node);
  const bool is_real = function.domain == Domain::real || function.domain == Domain::floating;
  if (is_floating(type) ? function.domain == Domain::integral : is_real) {
    throw std::invalid_argument(concat(function.name, " does not take ", type));
  }
  return add(std::move(node));
}

Value ExpressionGraph::reduce(Fold fold, Value value) {
  const Value total =
      add({Kind::reduce, compute_type(at(value).dtype), static_cast<int>(fold), {value}});
  reducing_passes_ = std::max(reducing_passes_, ++nodes_.back().pass);
  ++reductions_;
  return total;
}

bool ExpressionGraph::stores_after_reductions() const {
  return std::ranges::any_of(nodes_, [&](const Node& node) {
    return node.kind == Kind::store && node.pass == reducing_passes_;
  });
}

Function ExpressionGraph::function_of(const Node& node) { return kAllFunctions.at(node.detail); }

DType ExpressionGraph::computed_in(const Node& node) const {
  DType type = compute_type(node.dtype);
  for (const Value argument : node.arguments) type = wider(type, at(argument).dtype);
  return type;
}

const ExpressionGraph::Node& ExpressionGraph::at(Value value) const {
  if (value < 0 || value >= std::ssize(nodes_)) {
    throw std::invalid_argument(concat("the expression graph has no value ", value, " yet"));
  }
  return nodes_[value];
}

Value ExpressionGraph::add(Node node) {
  if (node.dtype == DType::uint64) throw std::invalid_argument("a fused kernel has no uint64");
  for (const Value argument : node.arguments) node.pass = std::max(node.pass, at(argument).pass);
  nodes_.push_back(std::move(node));
  return static_cast<Value>(nodes_.size() - 1);
}

Value ExpressionGraph::add_operand(Kind kind, DType dtype, std::vector<Value> arguments) {
  return operands_.emplace_back(
      add({kind, dtype, static_cast<int>(operands_.size()), std::move(arguments)}));
}

}  // namespace smalt::tensor
