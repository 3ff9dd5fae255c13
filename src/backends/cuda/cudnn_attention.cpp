// Attention through cuDNN. The library fuses only graphs whose form it recognises, so each step
// here must stay as it is, even where it could be simplified.
#include <limits>

#include "backends/cuda/cudnn.hpp"
#include "backends/cuda/libraries.hpp"
#include "backends/cuda/tensors.hpp"

namespace smalt::cuda {
namespace {

using cudnn::Node;
using cudnn::Type;
using tensor::Attention;
using tensor::Dims;
using tensor::Tensor;

enum class Pointwise : u16 {
  add = 0,
  multiply = 1,
  divide = 6,
  subtract = 9,
  exp = 13,
  log = 15,
  identity = 21,
  at_least = 303,
  position = 501,
  select = 601,
};
enum class Reduction : u8 { sum = 0, maximum = 3 };

// Each step's result is an imagined float32 tensor, unless `to` is given.
class AttentionGraph {
 public:
  explicit AttentionGraph(const Attention& task) : task_(task) {
    task.gradients ? backward(*task.gradients) : forward();
  }

  cudnn::Graph& graph() { return graph_; }

 private:
  using Target = std::optional<Node>;
  using enum Pointwise;

  void forward() {
    const Node scores = masked(biased(product(query_, keys_across_)));
    const Node largest = reduce(Reduction::maximum, scores, imagined(per_query_));
    const Node powers = apply(exp, apply(subtract, scores, largest));
    const Node total = reduce(Reduction::sum, powers, imagined(per_query_));
    apply(add, largest, apply(log, total), log_totals_);
    const Node narrow = imagined(scores.sizes, task_.query.dtype);
    if (drops()) {
      const Node kept = apply(multiply, apply(divide, powers, total), draw_mask());
      apply(multiply, kept, graph_.number(1 / kept_share()), narrow);
    } else {
      apply(divide, powers, total, narrow);
    }
    product(narrow, graph_.stored(task_.value), output_);
  }

  void backward(const Attention::Gradients& gradients) {
    const Target mask = drops() ? Target(draw_mask()) : std::nullopt;
    const Node upstream = graph_.stored(gradients.output);
    const Node dots = apply(
        multiply, reduce(Reduction::sum, apply(multiply, upstream, output_), imagined(per_query_)),
        graph_.number(kept_share()), graph_.scratch(DType::float32, per_query_));
    const Node weights =
        apply(exp, masked(apply(subtract, biased(product(query_, keys_across_)), log_totals_)));
    const Target boost = drops() ? Target(graph_.number(1 / kept_share())) : std::nullopt;
    const auto times = [&](const Node& x, const Target& factor) {
      return factor ? apply(multiply, x, factor) : x;
    };
    sum_over_queries(times(times(weights, mask), boost), upstream, gradients.value);

    const Node of_weights = product(upstream, graph_.stored(task_.value.transposed(2, 3)));
    const Node of_scores = apply(
        multiply,
        times(apply(multiply, apply(subtract, times(of_weights, mask), dots), weights), boost),
        scale_);
    sum_over_queries(of_scores, query_, gradients.key);
    const Node sums = product(of_scores, reshape(keys_across_, task_.key),
                              graph_.scratch(DType::float32, query_.sizes));
    apply(identity, sums, graph_.stored(gradients.query));
  }

  // result = transpose(left) * right, summed over the heads that share a key.
  void sum_over_queries(const Node& left, const Node& right, const Tensor& result) {
    const Node turned =
        reshape(left, Tensor::dense(nullptr, result.dtype, left.sizes).transposed(2, 3));
    Dims sizes = result.sizes;
    sizes[1] = left.sizes[1];
    if (sizes == result.sizes) {
      product(turned, right, graph_.stored(result));
    } else {
      reduce(Reduction::sum, product(turned, right, imagined(sizes, result.dtype)),
             graph_.stored(result));
    }
  }

  Node biased(const Node& products) {
    const Node scaled = apply(multiply, products, scale_);
    return task_.bias ? apply(add, scaled, graph_.stored(*task_.bias)) : scaled;
  }

  Node masked(const Node& scores) {
    constexpr int kAxis = 9;
    constexpr int kCondition = 758;
    if (!task_.causal) return scores;
    const auto positions = [&](i64 axis) {
      const Node result = imagined(scores.sizes, DType::int32);
      operate({mode(position), precision(DType::float32), {kAxis, Type::int64, {axis}}}, scores,
              result);
      return result;
    };
    const Node rows = positions(2);
    const Node columns = positions(3);
    const Node visible = imagined(scores.sizes, DType::boolean);
    operate({mode(at_least), precision(DType::boolean)}, rows, visible, link(kSecond, columns));
    const Node result = imagined(scores.sizes);
    operate({mode(select), precision(DType::float32)}, scores, result,
            link(kSecond, graph_.number(-std::numeric_limits<float>::infinity())),
            link(kCondition, visible));
    return result;
  }

  bool drops() const { return task_.dropout > 0; }
  float kept_share() const { return static_cast<float>(1 - task_.dropout); }

  Node draw_mask() {
    constexpr int kGenerator = 32;
    constexpr int kDraw = 33;
    constexpr int kDistribution = 2300;
    constexpr int kProbability = 2305;
    constexpr int kResult = 2310;
    constexpr int kSeed = 2311;
    constexpr int kGeneratorOfDraw = 2312;
    constexpr int kOffset = 2313;
    constexpr i64 kBernoulli = 0;
    const auto word = [&](const Tensor& scalar) {
      return graph_.stored(scalar.viewed({1, 1, 1, 1}));
    };
    Dims sizes = per_query_;
    sizes[3] = task_.key.sizes[2];
    const Node mask = imagined(sizes);
    const i64 generator = graph_.describe(
        kGenerator, {{kDistribution, Type::distribution, {kBernoulli}},
                     {kProbability, Type::float64, {bit_cast<i64>(double{kept_share()})}}});
    graph_.operate(kDraw, {link(kResult, mask), link(kGeneratorOfDraw, {generator}),
                           link(kSeed, word(task_.seed)), link(kOffset, word(task_.offset))});
    return mask;
  }

  static constexpr int kSecond = 752;
  static cudnn::Setting link(int attribute, const Node& node) {
    return {attribute, Type::descriptor, {node.descriptor}};
  }
  static cudnn::Setting mode(Pointwise function) {
    return {0, Type::pointwise_mode, {static_cast<i64>(function)}};
  }
  static cudnn::Setting precision(DType dtype, int attribute = 1) {
    return {attribute, Type::data_type, {cudnn::data_type(dtype)}};
  }

  Node imagined(const Dims& sizes, DType dtype = DType::float32) {
    return graph_.imagined(Tensor::dense(nullptr, dtype, sizes));
  }

  template <class... Others>
  void operate(std::initializer_list<cudnn::Setting> function, const Node& first,
               const Node& result, const Others&... others) {
    constexpr int kPointwise = 0;
    constexpr int kOperation = 13;
    constexpr int kFunction = 750;
    constexpr int kFirst = 751;
    constexpr int kResult = 753;
    graph_.operate(kOperation, {link(kFunction, {graph_.describe(kPointwise, function)}),
                                link(kFirst, first), link(kResult, result), others...});
  }

  // For a function of one argument, `second` is where the result goes.
  Node apply(Pointwise function, const Node& first, const Target& second = {},
             const Target& to = {}) {
    const bool unary = function == exp || function == log || function == identity;
    const Target& given = unary ? second : to;
    const Node result = given ? *given : imagined(first.sizes);
    const auto described = {mode(function), precision(DType::float32)};
    second && !unary ? operate(described, first, result, link(kSecond, *second))
                     : operate(described, first, result);
    return result;
  }

  Node product(const Node& left, const Node& right, const Target& to = {}) {
    constexpr int kMatmul = 18;
    constexpr int kOperation = 19;
    constexpr int kComputeType = 1500;
    constexpr int kLeft = 1520;  // Then the right, the result and the description.
    Dims sizes = left.sizes;
    sizes[3] = right.sizes[3];
    const Node result = to ? *to : imagined(sizes);
    const i64 described = graph_.describe(kMatmul, {precision(DType::float32, kComputeType)});
    graph_.operate(kOperation, {link(kLeft, left), link(kLeft + 1, right), link(kLeft + 2, result),
                                link(kLeft + 3, {described})});
    return result;
  }

  Node reduce(Reduction how, const Node& x, const Node& result) {
    constexpr int kReduction = 21;
    constexpr int kOperation = 22;
    constexpr int kOperator = 1600;
    constexpr int kComputeType = 1601;
    constexpr int kInput = 1610;  // Then the result and the description.
    const i64 described =
        graph_.describe(kReduction, {{kOperator, Type::reduction, {static_cast<i64>(how)}},
                                     precision(DType::float32, kComputeType)});
    graph_.operate(kOperation,
                   {link(kInput, x), link(kInput + 1, result), link(kInput + 2, {described})});
    return result;
  }

  Node reshape(const Node& x, const Tensor& layout) {
    constexpr int kOperation = 31;
    constexpr int kInput = 2200;
    const Node result = graph_.imagined(layout);
    graph_.operate(kOperation, {link(kInput, x), link(kInput + 1, result)});
    return result;
  }

  const Attention& task_;
  cudnn::Graph graph_{{}};
  Dims per_query_{task_.query.sizes[0], task_.query.sizes[1], task_.query.sizes[2], 1};
  Node query_ = graph_.stored(task_.query);
  Node keys_across_ = graph_.stored(task_.key.transposed(2, 3));
  Node output_ = graph_.stored(task_.output);
  Node log_totals_ = graph_.stored(task_.log_totals.viewed(per_query_));
  Node scale_ = graph_.number(static_cast<float>(task_.scale));
};

}  // namespace

bool attend_with_cudnn(const Queue& queue, Attention task, bool only_plan) {
  static const Kernel kForward({"tensor::Attention", "cuDNN", LibraryCall::kType});
  static const Kernel kBackward({"tensor::AttentionGradient", "cuDNN", LibraryCall::kType});
  constexpr i64 kOldestVersion = 91600;  // Earlier ones get some lengths wrong.
  constexpr i64 kMostFeatures = 128;
  constexpr i64 kFewestPositions =
      16;  // Fewer, as in decoding, do not repay a plan for each shape.
  if (size_of(task.query.dtype) != 2 || cudnn::version() < kOldestVersion) return false;
  for (const Tensor* given : {&task.query, &task.key, &task.value}) {
    if (given->sizes[3] > kMostFeatures || given->sizes[3] % 8 != 0 ||
        given->sizes[2] < kFewestPositions) {
      return false;
    }
  }
  const auto align = [&](Tensor& tensor) {
    if (has_aligned_rows(tensor)) return;
    const Tensor given = tensor;
    tensor = with_aligned_rows(given, only_plan ? nullptr : &queue);
    if (!only_plan) copy(queue, tensor, given);
  };
  for (Tensor* given : {&task.query, &task.key, &task.value}) align(*given);
  if (task.bias) align(*task.bias);
  AttentionGraph built(task);
  return only_plan ? built.graph().can_run(queue)
                   : built.graph().run(queue, task.gradients ? kBackward : kForward);
}

}  // namespace smalt::cuda
