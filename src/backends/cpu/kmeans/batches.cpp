// Offers the CPU's tuned kernels for batches. A thread takes a whole fit, with the vector kernels
// of a single one.
#include "backends/cpu/kmeans/assign.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "smalt/backend/tuned_batches.hpp"

namespace smalt::cpu {
namespace {

template <class T>
using VectorSeeding = kmeans::SeedGreedily<T, kmeans::TrySeeds<T, PanelTile<T>>>;
template <class T>
struct NativeStep : kmeans::NativeSearch<T> {
  void operator()(Group& group) const {
    const Filter<T> filter{Scoring::native, this->bound, this->framed, this->pass.centres.count};
    FilterAndAssign<T>{{this->pass, this->frame, this->hamerly}, filter}(group);
  }
};
template <class T>
using VectorIteration = kmeans::IterateFits<T, kmeans::NativeSteps<T, NativeStep<T>>>;

template <class T>
class VectorBatches final : public kmeans::TunedBatches<T> {
 public:
  void improve(kmeans::BatchPlan<T>& plan, const DeviceInfo& /*device*/,
               const kmeans::BatchShape& shape) const override {
    using Search = FilterAndAssign<T>;
    // A larger problem hides what a fit of its own costs, and can use several threads.
    constexpr i64 kMostWork = 1 << 21;
    plan.most_work = kmeans::FilterBound<T>::native(shape.columns).is_usable() ? kMostWork : 0;
    plan.seed.kernel = &kernel_of<VectorSeeding<T>>();
    plan.seed.scratch_bytes = PanelTile<T>::scratch_bytes(shape.columns);
    plan.iterate.kernel = &kernel_of<VectorIteration<T>>();
    const kmeans::Pass<T> deepest{.data = {.rows = {.columns = shape.columns}},
                                  .centres = {.count = shape.clusters},
                                  .sums = {.depth = kmeans::Sums::kUsualDepth}};
    plan.iterate.scratch_bytes = Search::scratch_bytes(shape.columns, shape.clusters) +
                                 SumsUpdater<T>::scratch_bytes(deepest);
    plan.framing = {Search::kCentres, Search::kCentres, shape.columns + 1};
    plan.rows_per_task = shape.rows;
  }
};

template <class T>
struct BatchOffer {
  RegisterKernels<KernelList<VectorSeeding<T>, VectorIteration<T>>> kernels;
  backend::RegisterExtension<kmeans::TunedBatches<T>, VectorBatches<T>> extension;
};

const BatchOffer<float> kFloat32Batches;
const BatchOffer<double> kFloat64Batches;

}  // namespace
}  // namespace smalt::cpu
