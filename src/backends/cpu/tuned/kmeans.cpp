// Offers the CPU's tuned KMeans kernels.
#include "backends/cpu/kernel_table.hpp"
#include "backends/cpu/tuned/kmeans_assign.hpp"
#include "kernels/kmeans/seeding.hpp"
#include "kmeans/tuned.hpp"

namespace smalt::cpu {
namespace {

using kmeans::Job;
using kmeans::Substitute;

template <class T>
class VectorAssigner final : public kmeans::Assigner<T> {
 public:
  using Search = FilterAndAssign<T>;

  explicit VectorAssigner(const Job<T>& job)
      : job_(job), filter_(job, Search::kCentres, Search::kCentres, job.data.columns() + 1) {}

  void assign(const kmeans::Pass<T>& pass) override {
    constexpr i64 kMostGathered = 32 << 20;
    const kmeans::NativeSearch<T> whole = filter_.prepare(pass);
    kmeans::in_slices(job_, i64{1} << 33, [&](i64 first, i64 count) {
      Search part{whole};
      part.pass = pass.slice(first, count);
      part.leads.of_rows = whole.leads.of_rows.slice(first, count);
      LaunchShape shape =
          kmeans::shape_for_tasks(job_.device(), ceil_div(count, Search::kRows),
                                  count * (pass.centres.values.size() / kLanes<T> + 8));
      shape.scratch_bytes = Search::scratch_bytes(pass.centres.columns, pass.centres.count);
      shape.scratch_bytes += kmeans::settler_bytes(
          part.pass, shape.groups,
          std::min(kMostGathered, job_.device().scratchpad_bytes - shape.scratch_bytes));
      job_.queue.launch(part, shape);
    });
  }

 private:
  const Job<T>& job_;
  kmeans::NativeFilter<T> filter_;
};

template <class T>
class TunedKMeans final : public kmeans::Tuned<T> {
 public:
  std::unique_ptr<kmeans::Assigner<T>> assigner(const Job<T>& job) const override {
    using Search = FilterAndAssign<T>;
    if (job.clusters > Search::kMostClusters ||
        !kmeans::FilterBound<T>::native(job.data.columns()).is_usable() ||
        Search::scratch_bytes(job.data.columns(), job.clusters) > job.device().scratchpad_bytes) {
      return nullptr;
    }
    return std::make_unique<VectorAssigner<T>>(job);
  }

  Substitute substitute(kmeans::Step step, const Job<T>& job) const override {
    const i64 bytes = PanelTile<T>::scratch_bytes(job.data.columns());
    if (bytes > job.device().scratchpad_bytes) return {};
    switch (step) {
      case kmeans::Step::try_seeds: return {&kernel_of<kmeans::TrySeeds<T, PanelTile<T>>>(), bytes};
      case kmeans::Step::transform:
        return {&kernel_of<kmeans::Transform<T, PanelTile<T>>>(), bytes};
      default: return {};
    }
  }
};

template <class T>
struct Offer {
  RegisterKernels<KernelList<FilterAndAssign<T>, kmeans::TrySeeds<T, PanelTile<T>>,
                             kmeans::Transform<T, PanelTile<T>>>>
      kernels;
  backend::RegisterExtension<kmeans::Tuned<T>, TunedKMeans<T>> extension;
};

const Offer<float> kFloat32;
const Offer<double> kFloat64;

}  // namespace
}  // namespace smalt::cpu
