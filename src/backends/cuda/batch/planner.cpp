#include "backends/cuda/batch/planner.hpp"

namespace smalt::cuda {
namespace {

const char* work_of(const KMeansShape& shape) {
  return shape.work == DType::float64 ? "double" : "float";
}

}  // namespace

KernelSource iterate_directly(const KMeansShape& shape, const DirectPlan& search) {
  KernelSource kernel = search.search;
  kernel.name = "kmeans::IterateFits";
  kernel.source += "#include \"kernels/kmeans/batch/iterate.hpp\"\n";
  kernel.type =
      concat("smalt::kmeans::IterateFits<", work_of(shape), ", smalt::kmeans::NativeSteps<",
             work_of(shape), ", ", search.search.type, ">>");
  return kernel;
}

}  // namespace smalt::cuda
