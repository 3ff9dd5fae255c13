// The operators that torch.compile's programs call. See docs/internals/compiler.md.
#include <deque>

#include "call.hpp"
#include "tensor/fusion/fusion.hpp"

namespace smalt::shim {
namespace {

// Equal graphs are one fusion, whichever program they come from, and so share their kernels.
class Fusions {
 public:
  static Fusions& all() {
    static Fusions& fusions = *new Fusions;
    return fusions;
  }

  i64 number_of(const ExpressionGraph& graph) {
    const std::scoped_lock lock(mutex_);
    const auto [at, is_new] = numbers_.try_emplace(graph, std::ssize(fusions_));
    if (is_new) fusions_.emplace_back(graph);
    return at->second;
  }

  Fusion& of(const Call& call) {
    const std::scoped_lock lock(mutex_);
    return fusions_.at(call.integer("fusion"));
  }

 private:
  std::mutex mutex_;
  std::map<ExpressionGraph, i64> numbers_;
  std::deque<Fusion> fusions_;
};

DType dtype_named(const std::string& name) {
  for (int number = 0; number <= static_cast<int>(DType::boolean); ++number) {
    if (name_of(static_cast<DType>(number)) == name) return static_cast<DType>(number);
  }
  TORCH_CHECK(false, "a fused kernel has no ", name);
}

// An operation is the name of a method of the graph, of a fold or of an elementwise function.
void add_node(ExpressionGraph& graph, const std::string& operation, DType dtype,
              const std::vector<int>& arguments) {
  static const std::map<std::string, Fold> kFolds{{"sum", Fold::sum},
                                                  {"product", Fold::product},
                                                  {"maximum", Fold::maximum},
                                                  {"minimum", Fold::minimum}};
  if (const std::optional<Function> function = find_function(operation)) {
    graph.apply(*function, dtype, arguments);
  } else if (kFolds.contains(operation)) {
    graph.reduce(kFolds.at(operation), arguments.at(0));
  } else if (operation == "load") {
    graph.load(dtype);
  } else if (operation == "position") {
    graph.position();
  } else if (operation == "draw") {
    graph.draw();
  } else if (operation == "number") {
    graph.number(dtype);
  } else if (operation == "literal") {
    graph.literal(dtype, arguments.at(0));
  } else if (operation == "store") {
    graph.store(arguments.at(0));
  } else {
    TORCH_CHECK(operation == "store_line", "a fused kernel has no operation ", operation);
    graph.store_line(arguments.at(0));
  }
}

void define_fusion(Call& call) {
  const c10::ArrayRef<c10::IValue> operations = call["operations"].toListRef();
  ExpressionGraph graph;
  for (std::size_t i = 0; i < operations.size(); ++i) {
    const std::vector<i64> arguments = call["arguments"].toListRef().at(i).toIntVector();
    add_node(graph, operations[i].toStringRef(),
             dtype_named(call["dtypes"].toListRef().at(i).toStringRef()),
             {arguments.begin(), arguments.end()});
  }
  call.give(Fusions::all().number_of(graph));
}

// `layout` is the domain's rank, how many of its axes are reduced, its sizes, and
// FusedCall::places.
class FusedArguments {
 public:
  FusedArguments(const Call& call, const ExpressionGraph& graph)
      : data(graph.operands().size()),
        numbers(graph.numbers().size()),
        layout_(call["layout"].toIntVector()) {
    TORCH_CHECK(layout_.size() >= 2 && layout_[0] >= 0 &&
                    layout_.size() == 2 + layout_[0] + data.size() * (layout_[0] + 1),
                "a fused kernel's layout does not fit its operands");
  }

  FusedCall call() const {
    const std::span rest = std::span(layout_).subspan(2);
    return {rest.first(layout_[0]), static_cast<int>(layout_[1]), data, rest.subspan(layout_[0]),
            numbers};
  }

  // How far into its tensor an operand reaches.
  i64 end_of(std::size_t operand) const {
    const FusedCall whole = call();
    const std::span place = whole.places.subspan(operand * (whole.sizes.size() + 1));
    i64 last = place[0];
    for (std::size_t d = 0; d < whole.sizes.size(); ++d) {
      if (whole.sizes[d] == 0) return 0;
      last += (whole.sizes[d] - 1) * place[d + 1];
    }
    return last + 1;
  }

  std::vector<void*> data;
  std::vector<FusedCall::Number> numbers;

 private:
  std::vector<i64> layout_;
};

void prepare_fusion(Call& call) {
  Fusion& fusion = Fusions::all().of(call);
  fusion.prepare(device_at(call.device().index()), FusedArguments(call, fusion.graph()).call());
}

// `tensors` has one for each operand but the positions. A program was planned from what PyTorch
// foretold of its tensors, so each is checked.
void run_fusion(Call& call) {
  Fusion& fusion = Fusions::all().of(call);
  const ExpressionGraph& graph = fusion.graph();
  FusedArguments arguments(call, graph);
  const c10::ArrayRef<c10::IValue> tensors = call["tensors"].toListRef();
  for (std::size_t k = 0, taken = 0; k < arguments.data.size(); ++k) {
    const ExpressionGraph::Node& node = graph.nodes()[graph.operands()[k]];
    if (node.kind == ExpressionGraph::Kind::position) continue;
    const at::Tensor& tensor = tensors.at(taken++).toTensor();
    const bool is_mark = node.kind == ExpressionGraph::Kind::draw;
    const i64 end = tensor.storage_offset() + (is_mark ? 2 : arguments.end_of(k));
    TORCH_CHECK(tensor.device() == call.device() &&
                    dtype_for(tensor.scalar_type()) == (is_mark ? DType::int64 : node.dtype) &&
                    !tensor.is_neg() &&
                    (tensor.numel() == 0 || end * tensor.itemsize() <= tensor.storage().nbytes()),
                "a compiled graph got a ", tensor.scalar_type(), " tensor of shape ",
                tensor.sizes(), " on ", tensor.device(),
                ", which is not what it was traced with; if that comes from a custom operator, "
                "correct its fake implementation");
    arguments.data[k] = const_cast<void*>(tensor.const_data_ptr());
  }
  for (std::size_t k = 0; k < arguments.numbers.size(); ++k) {
    const at::Scalar number = call["numbers"].toListRef().at(k).toScalar();
    const DType dtype = graph.nodes()[graph.numbers()[k]].dtype;
    const bool takes_integer = !is_floating(dtype) && dtype != DType::boolean;
    arguments.numbers[k] = {number.toDouble(), takes_integer ? number.toLong() : 0};
  }
  fusion.launch(call.queue(), arguments.call());
}

void reserve_fused_draws(Call& call) {
  const Tensor mark = call.view(call.result({2}, at::kLong));
  with_random_stream({}, call.device(), [&](RandomStream& stream) {
    reserve_draws(call.queue(), stream, mark, call.integer("count"));
  });
}

const Operators kCompiledOperators{
    {"smalt_device::define_fusion", define_fusion},
    {"smalt_device::prepare_fusion", prepare_fusion},
    {"smalt_device::finish_preparing",
     [](Call& call) { Fusions::all().of(call).finish_preparing(); }},
    {"smalt_device::run_fusion", run_fusion, Takes::anything},
    {"smalt_device::reserve_draws", reserve_fused_draws},
};

}  // namespace
}  // namespace smalt::shim
