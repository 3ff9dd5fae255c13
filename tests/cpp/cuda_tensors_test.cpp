// Specialised tensor kernels compile for every GPU, and keep their runs in registers.
#include "backends/cuda/tensor/tensors.hpp"
#include "cuda_support.hpp"

namespace smalt::testing {
namespace {

using namespace tensor;
using TensorsOnCuda = CompileTest;
SMALT_FOR_EVERY_GPU(TensorsOnCuda);

TEST_P(TensorsOnCuda, SpecialisedKernelsNeedNoStack) {
  const Format packed{DType::bfloat16, Source::memory, Access::packed};
  const Format strided{DType::int8, Source::memory, Access::strided};
  const Format repeated{DType::float32, Source::memory, Access::repeated};
  const Format position{DType::float32, Source::position, Access::adjacent};
  const Layout layout{5, 3, 3, {packed, packed, repeated, strided, position, {}}};
  const Layout along{5, 3, 2, {repeated, packed, repeated, strided, position, {}}};
  const Layout across{5, 2, 1, {strided, strided, repeated, strided, position, {}}};
  const Layout vectors{3, 1, 1, {packed, packed, packed, {.access = Access::repeated}}};
  const Function function = kFunction<Normalize>;
  for (const Specialisation& plan :
       {Specialisation{function, DType::float32, 8, true, layout},
        Specialisation{kFunction<Add>, DType::float32, 8, true, vectors, {}, true},
        Specialisation{function, DType::float32, 8, true, along, Reduction{Fold::sum, true}},
        Specialisation{function, DType::float64, 4, false, across,
                       Reduction{Fold::maximum, false}}}) {
    const std::string log = compile(cuda::specialised_source(plan)).log;
    EXPECT_NE(log.find(" 0 bytes stack frame"), std::string::npos) << log;
  }
}

TEST_P(TensorsOnCuda, TheLongestFunctionCompiles) {
  for (const DType type : {DType::float32, DType::float64}) {
    const Format format{type, Source::memory, Access::adjacent};
    const Specialisation plan{
        kFunction<LowerGamma>, type, 1, true, {2, 1, 1, {format, format, format}}};
    EXPECT_FALSE(compile(cuda::specialised_source(plan)).cubin.empty());
  }
}

}  // namespace
}  // namespace smalt::testing
