#include "tensor/fusion/source.hpp"

#include <set>

namespace smalt::tensor {
namespace {

constexpr std::array kFoldNames{"sum", "product", "maximum", "minimum"};

class FusedPrinter {
  using Kind = ExpressionGraph::Kind;
  using Node = ExpressionGraph::Node;
  using Value = ExpressionGraph::Value;

 public:
  FusedPrinter(const ExpressionGraph& graph, std::span<const Access> accesses)
      : graph_(graph), nodes_(graph.nodes()), accesses_(accesses) {}

  std::string print(const fused::Plan& plan) && {
    for (const Node& node : nodes_) is_uniform_.push_back(is_uniform(node, plan));
    constexpr std::array kSweeps{"map", "along", "across"};
    constexpr std::array kSpacings{"consecutive", "packed", "interleaved"};
    line("#include \"kernels/tensor/fused/task.hpp\"\n\nnamespace smalt::tensor::fused {\n");
    line(concat("constexpr Plan kPlan{.sweep = Sweep::", kSweeps.at(static_cast<int>(plan.sweep)),
                ", .spacing = Spacing::", kSpacings.at(static_cast<int>(plan.spacing)),
                ", .run = ", plan.run, ","));
    line(concat("                     .kept_rank = ", plan.kept_rank, ", .reduced_rank = ",
                plan.reduced_rank, ", .is_huge = ", plan.is_huge ? "true" : "false",
                ", .operands = ", plan.operands, ", .numbers = ", plan.numbers, "};\n"));
    open("struct Generated : Arguments<kPlan> {");
    open("void operator()(Group& group) const {");
    for (const Value value : graph_.numbers()) {
      const Node& node = nodes_[value];
      const DType type = compute_type(node.dtype);
      define(value, type,
             concat("constant_from<", element_source(type), ">(numbers[", node.detail, "])"));
    }
    if (plan.sweep == fused::Sweep::map) {
      open("for_each_run(group, *this, [&](const Run<kPlan>& run) SMALT_LOOP_BODY {");
      print_run(goals_of(0));
      close("});");
    } else {
      print_passes();
    }
    close("}");
    close("};\n\n}  // namespace smalt::tensor::fused");
    return std::move(text_);
  }

 private:
  // Whether all the lanes of a run have the same value.
  bool is_uniform(const Node& node, const fused::Plan& plan) const {
    if (node.kind == Kind::apply)
      return std::ranges::all_of(node.arguments, [&](Value each) { return is_uniform_[each]; });
    if (node.kind == Kind::load || node.kind == Kind::position)
      return accesses_[node.detail] == Access::repeated;
    if (node.kind == Kind::reduce) return plan.sweep == fused::Sweep::along;
    return node.kind == Kind::number || node.kind == Kind::literal;
  }

  void print_passes() {
    open("for (const i64 number : Seat::tasks_of(group, schedule.division)) {");
    line("const Task<kPlan> task(group, *this, number);");
    int count = 0;
    for (int pass = 0; pass < graph_.reducing_passes(); ++pass) {
      const std::vector<Value> goals = goals_of(pass);
      std::string totals;
      for (const Value goal : goals) {
        const Node& node = nodes_[goal];
        if (node.kind != Kind::reduce) continue;
        line(concat("Total<kPlan, ", count++, ", ", element_source(node.dtype),
                    ", Fold::", kFoldNames.at(node.detail), "> total", goal, ";"));
        totals += concat(", total", goal);
      }
      open(concat("const auto pass", pass, " = [&](const Run<kPlan>& run) SMALT_LOOP_BODY {"));
      print_run(goals);
      close("};");
      line(concat("if (!task.reduce(", pass, ", pass", pass, totals, ")) continue;"));
    }
    if (graph_.stores_after_reductions()) {
      open("task.for_each_run([&](const Run<kPlan>& run) SMALT_LOOP_BODY {");
      print_run(goals_of(graph_.reducing_passes()));
      close("});");
    }
    if (const auto goals = those([](const Node& node) { return node.kind == Kind::store_line; });
        !goals.empty()) {
      open("task.for_lines([&](const Task<kPlan>::Lines& run) SMALT_LOOP_BODY {");
      print_run(goals);
      close("});");
    }
    close("}");
  }

  // An element is stored in the first pass that knows it.
  std::vector<Value> goals_of(int pass) const {
    return those([&](const Node& node) {
      return node.kind == Kind::store ? node.pass == pass
                                      : node.kind == Kind::reduce && node.pass == pass + 1;
    });
  }

  template <class Predicate>
  std::vector<Value> those(const Predicate& predicate) const {
    std::vector<Value> found;
    for (Value value = 0; value < std::ssize(nodes_); ++value) {
      if (predicate(nodes_[value])) found.push_back(value);
    }
    return found;
  }

  // Each pass computes all that it needs again, back to the loads and the earlier totals.
  std::set<Value> needed_by(const std::vector<Value>& goals) const {
    if (goals.empty()) throw std::invalid_argument("a fused kernel must store something");
    std::set<Value> needed;
    for (const Value goal : goals) needed.insert(nodes_[goal].arguments[0]);
    for (Value value = goals.back(); value >= 0; --value) {  // Arguments come earlier.
      const Node& node = nodes_[value];
      if (node.kind == Kind::apply && needed.contains(value))
        needed.insert(node.arguments.begin(), node.arguments.end());
    }
    return needed;
  }

  // In each lane all loads come before all stores, so a result may replace an input.
  void print_run(const std::vector<Value>& goals) {
    const std::set<Value> needed = needed_by(goals);
    for (const Value value : needed) print_operand(nodes_[value]);
    for (const Value goal : goals) print_operand(nodes_[goal]);
    // A compiler would leave those that branch in the loop, and then not vectorise it.
    for (const Value value : needed) {
      if (is_uniform_[value]) print_value(value, "[0]");
    }
    open("run.for_each_lane([&](int i) SMALT_LOOP_BODY {");
    for (const Value value : needed) {
      if (!is_uniform_[value]) print_value(value, "[i]");
    }
    for (const Value goal : goals) {
      const Node& node = nodes_[goal];
      const std::string given = name_of(node.arguments[0]);
      line(node.kind == Kind::reduce ? concat("total", goal, ".add(i, ", given, ");")
                                     : concat("out", node.detail, "[i] = ", given, ";"));
    }
    close("});");
    for (const Value goal : goals) {
      if (nodes_[goal].kind != Kind::reduce) line(concat("out", nodes_[goal].detail, ".store();"));
    }
  }

  void print_operand(const Node& node) {
    const auto declare = [&](const char* variable, const char* method, bool is_typed) {
      constexpr std::array kAccesses{"strided", "repeated", "adjacent"};
      // A loop that loads or stores `bool` does not vectorise.
      const char* type = element_source(node.dtype == DType::boolean ? DType::uint8 : node.dtype);
      line(concat(variable, node.detail, " = run.", method, "<", is_typed ? concat(type, ", ") : "",
                  "Access::", kAccesses.at(static_cast<int>(accesses_[node.detail])), ">(operands[",
                  node.detail, "]);"));
    };
    if (node.kind == Kind::load) declare("const auto in", "load", true);
    if (node.kind == Kind::position) declare("const auto in", "positions", false);
    if (node.kind == Kind::draw) declare("const auto in", "draw", false);
    if (node.kind == Kind::store || node.kind == Kind::store_line)
      declare("auto out", "output", true);
  }

  void print_value(Value value, const char* lane) {
    const Node& node = nodes_[value];
    if (node.kind == Kind::number || node.kind == Kind::literal) return;
    if (node.kind == Kind::reduce) return define(value, node.dtype, concat("total", value, lane));
    if (node.kind != Kind::apply) return define(value, node.dtype, concat("in", node.detail, lane));
    const DType type = graph_.computed_in(node);
    std::string arguments;
    for (const Value argument : node.arguments) {
      // GCC vectorises this choice, but not a conversion from `bool`.
      const bool chooses = nodes_[argument].dtype == DType::boolean && is_floating(type);
      arguments +=
          concat(arguments.empty() ? "" : ", ", name_of(argument), chooses ? " ? 1.0F : 0.0F" : "");
    }
    define(value, type,
           concat(ExpressionGraph::function_of(node).name, "::at<", element_source(type), ">(",
                  arguments, ")"));
  }

  void define(Value value, DType type, const std::string& expression) {
    const DType dtype = nodes_[value].dtype;
    const char* spelled = element_source(dtype);
    // GCC keeps a constant structure in memory, so no loop with a 16-bit float would vectorise.
    line(concat(spelled, " ", name_of(value), " = ",
                dtype == DType::boolean ? expression + " != 0"
                : dtype == type         ? expression
                                        : concat("narrowed<", spelled, ">(", expression, ")"),
                ";"));
  }

  std::string name_of(Value value) const {
    const Node& node = nodes_[value];
    return node.kind == Kind::literal ? std::to_string(node.detail) : concat("v", value);
  }

  void line(const std::string& text) { text_ += std::string(indent_, ' ') + text + '\n'; }
  void open(const std::string& text) {
    line(text);
    indent_ += 2;
  }
  void close(const std::string& text) {
    indent_ -= 2;
    line(text);
  }

  const ExpressionGraph& graph_;
  const std::vector<Node>& nodes_;
  std::span<const Access> accesses_;
  std::vector<bool> is_uniform_;
  std::string text_;
  int indent_ = 0;
};

// For profiles: its first few different steps.
std::string fused_name(const ExpressionGraph& graph) {
  constexpr std::size_t kMostSteps = 6;
  std::set<std::string_view> seen;
  std::string steps;
  for (const ExpressionGraph::Node& node : graph.nodes()) {
    const bool reduces = node.kind == ExpressionGraph::Kind::reduce;
    if (!reduces && node.kind != ExpressionGraph::Kind::apply) continue;
    const char* step =
        reduces ? kFoldNames.at(node.detail) : ExpressionGraph::function_of(node).name;
    if (!seen.insert(step).second || (seen.size() > kMostSteps && !reduces)) continue;
    steps += concat(steps.empty() ? "" : ", ", step);
  }
  return concat("Fused<", steps, ">");
}

}  // namespace

KernelSource fused_source(const ExpressionGraph& graph, const fused::Plan& plan,
                          std::span<const Access> accesses) {
  return {.name = fused_name(graph),
          .variant = "fused",
          .type = "smalt::tensor::fused::Generated",
          .source = FusedPrinter(graph, accesses).print(plan)};
}

}  // namespace smalt::tensor
