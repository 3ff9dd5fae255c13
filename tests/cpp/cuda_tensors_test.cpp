// Specialised tensor kernels compile for every GPU, and keep their runs in registers.
#include "backends/cuda/tensor/tensors.hpp"
#include "cuda_support.hpp"
#include "tensor/fusion/source.hpp"

namespace smalt::testing {
namespace {

using namespace tensor;
using TensorsOnCuda = CompileTest;
SMALT_FOR_EVERY_GPU(TensorsOnCuda);

using Form = Specialisation::Form;

constexpr Format kVarying{DType::bfloat16, Source::memory};
constexpr Format kWide{DType::float32, Source::memory};
constexpr Format kRepeated{DType::float32, Source::memory, Access::repeated};
constexpr Format kPositions{DType::float32, Source::position};

TEST_P(TensorsOnCuda, SpecialisedKernelsNeedNoStack) {
  constexpr DType kFloat = DType::float32;
  constexpr Function kCopy = kFunction<Copy>;
  for (const Specialisation& plan : {
           Specialisation{Form::map,
                          kFunction<Where>,
                          kFloat,
                          8,
                          3,
                          {kVarying, kVarying, kRepeated, kPositions}},
           Specialisation{
               Form::map_each, kFunction<Add>, kFloat, 8, 3, {kVarying, kVarying, kVarying}},
           Specialisation{
               Form::step_each, kCopy, kFloat, 4, 5, {kWide, kWide, kWide, kWide, kWide}},
           Specialisation{Form::reduce,
                          kCopy,
                          DType::float64,
                          4,
                          1,
                          {kWide, kVarying},
                          {Statistic::fold, Fold::maximum, false}},
           Specialisation{
               Form::reduce, kCopy, kFloat, 8, 1, {kVarying, kVarying}, {Statistic::softmax}},
           Specialisation{Form::reduce,
                          kCopy,
                          kFloat,
                          8,
                          7,
                          {kVarying, kVarying, kRepeated, {}, kRepeated, kRepeated, kRepeated},
                          {Statistic::normalize}},
           Specialisation{Form::reduce,
                          kCopy,
                          kFloat,
                          4,
                          7,
                          {kVarying, kVarying, kWide, kVarying, kWide, kWide, kWide, kWide},
                          {Statistic::batch_gradient, Fold::sum, false}},
       }) {
    const std::string log = compile(cuda::specialised_source(plan)).log;
    EXPECT_NE(log.find(" 0 bytes stack frame"), std::string::npos) << log;
  }
}

TEST_P(TensorsOnCuda, DepthwiseTilesStayInRegisters) {
  using enum Convolution::Unknown;
  for (const Convolution::Unknown unknown : {output, image, weight}) {
    const Slide slide{.taps = 7, .stride = 2};
    const std::string log = compile(cuda::depthwise_source(DType::bfloat16, unknown, slide)).log;
    EXPECT_NE(log.find(" 0 bytes stack frame"), std::string::npos) << log;
  }
}

TEST_P(TensorsOnCuda, TheLongestFunctionCompiles) {
  const Format format{DType::float64, Source::memory};
  const Specialisation plan{Form::map, kFunction<LowerGamma>,   DType::float64, 2,
                            2,         {format, format, format}};
  EXPECT_FALSE(compile(cuda::specialised_source(plan)).cubin.empty());
}

// A dropout, a position and a centring: every kind of node, in each way that a GPU sweeps them.
TEST_P(TensorsOnCuda, FusedKernelsCompileWithoutSpills) {
  using fused::Spacing;
  using fused::Sweep;
  for (const auto& [sweep, spacing] : {std::pair{Sweep::map, Spacing::packed},
                                       {Sweep::along, Spacing::interleaved},
                                       {Sweep::across, Spacing::packed}}) {
    const bool reduces = sweep != Sweep::map;
    ExpressionGraph graph;
    const int kept = graph.apply(kFunction<Less>, DType::boolean, {graph.draw(), graph.position()});
    const int x = graph.apply(kFunction<Product3>, DType::bfloat16,
                              {graph.load(DType::bfloat16), kept, graph.number(DType::float32)});
    const int total = reduces ? graph.reduce(Fold::sum, x) : x;
    graph.store(graph.apply(kFunction<Subtract>, DType::float16,
                            {x, total, graph.literal(DType::float32, 2)}));
    if (reduces) graph.store_line(total);
    std::vector accesses(graph.operands().size(), Access::adjacent);
    if (reduces) accesses.back() = sweep == Sweep::along ? Access::repeated : Access::strided;
    const fused::Plan plan{.sweep = sweep,
                           .spacing = spacing,
                           .run = 4,
                           .kept_rank = 2,
                           .reduced_rank = reduces ? 1 : 0,
                           .operands = static_cast<int>(accesses.size()),
                           .numbers = 1};
    EXPECT_EQ(spilled_bytes(compile(fused_source(graph, plan, accesses))), 0);
  }
}

}  // namespace
}  // namespace smalt::testing
