// Offers the CPU's tuned KMeans kernels.
#include "backends/cpu/kmeans/assigner.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "kernels/kmeans/seeding/rounds.hpp"

namespace smalt::cpu {
namespace {

using kmeans::Job;
using kmeans::Substitute;

template <class T>
class TunedKMeans final : public kmeans::Tuned<T> {
 public:
  std::unique_ptr<kmeans::Assigner<T>> assigner(const Job<T>& job) const override {
    return serves(job) ? std::make_unique<VectorAssigner<T>>(job) : nullptr;
  }

  kmeans::Workspace workspace(const DeviceInfo& /*device*/, int columns,
                              int clusters) const override {
    return VectorAssigner<T>::workspace(columns, clusters);
  }

  bool flags_nonfinite(const Job<T>& job) const override { return serves(job); }

  Substitute substitute(kmeans::Step step, const Job<T>& job) const override {
    const i64 bytes = PanelTile<T>::scratch_bytes(job.data.columns());
    if (step != kmeans::Step::try_seeds || bytes > job.device().scratchpad_bytes) return {};
    return {&kernel_of<kmeans::TrySeeds<T, PanelTile<T>>>(), bytes};
  }

 private:
  static bool serves(const Job<T>& job) {
    using Search = FilterAndAssign<T, float>;
    // Fewer would leave most of a panel's lanes idle.
    const i64 fewest_rows = DirectScorer<T>::reads_in_place(job.data.columns()) ? 1 : 4;
    return job.data.rows.rows >= fewest_rows && job.clusters <= Search::kMostClusters &&
           DirectScorer<T>::bound(job.data.columns()).is_usable() &&
           Search::scratch_bytes(job.data.columns(), job.clusters) <= job.device().scratchpad_bytes;
  }
};

template <class T>
struct Offer {
  RegisterKernels<KernelList<FilterAndAssign<T>, PackCentres<T>, MeasureMoves<T>, RenewGaps<T>,
                             kmeans::FindRegions<T>, MoveRows<T>, kmeans::DescribeCentres<T>,
                             kmeans::TrySeeds<T, PanelTile<T>>>>
      kernels;
  backend::RegisterExtension<kmeans::Tuned<T>, TunedKMeans<T>> extension;
};

const RegisterKernels<KernelList<FilterAndAssign<double, float>>> kNarrowedSearch;
const Offer<float> kFloat32;
const Offer<double> kFloat64;

}  // namespace
}  // namespace smalt::cpu
