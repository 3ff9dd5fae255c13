// Offers the CPU's tuned KMeans kernels.
#include "backends/cpu/kmeans/assign.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "kernels/kmeans/seeding/rounds.hpp"
#include "smalt/backend/tuned_kmeans.hpp"

namespace smalt::cpu {
namespace {

using kmeans::Job;
using kmeans::Substitute;

template <class T, class Scorer>
class VectorAssigner final : public kmeans::Assigner<T> {
 public:
  using Search = FilterAndAssign<T, Scorer>;

  explicit VectorAssigner(const Job<T>& job)
      : job_(job),
        filter_(job, Search::kCentres, Search::kCentres, job.data.columns() + 1),
        slicer_(kmeans::row_slicer(job, i64{1} << 33, kCaution)) {}

  void assign(const kmeans::Pass<T>& pass) override {
    constexpr i64 kMostGathered = 32 << 20;
    kmeans::NativeSearch<T> whole = filter_.prepare(pass);
    if constexpr (is_same<Scorer, IntegerScorer>) round_centres(whole);
    slicer_.run(job_.queue, job_.poll, pass.data.rows.rows, [&](i64 first, i64 count) {
      const Search part{whole.slice(first, count), job_.nonfinite_flag};
      LaunchShape shape =
          kmeans::shape_for_tasks(job_.device(), ceil_div(count, Search::kRows),
                                  count * (pass.centres.values.size() / kLanes<T> + 8));
      shape.scratch_bytes = Search::scratch_bytes(pass.centres.columns, pass.centres.count);
      const i64 room =
          std::min(kMostGathered, job_.device().scratchpad_bytes - shape.scratch_bytes);
      if (kmeans::local_sums_bytes(part.pass, shape.groups, room) > 0) {
        shape.scratch_bytes += std::min(SumsUpdater<T>::scratch_bytes(part.pass), room);
      }
      job_.queue.launch(part, shape);
    });
  }

 private:
  // Every row moves in the first pass, and shorter slices would not repay gathering their sums.
  static constexpr i64 kCaution = 2;

  void round_centres(kmeans::NativeSearch<float>& search) {
    const i64 columns = job_.data.columns();
    const i64 runs = ceil_div(job_.clusters, Scorer::kCentres);
    if (rounded_.size() == 0)
      rounded_ = Buffer<float>(job_.queue, runs * Scorer::run_size(columns));
    job_.queue.launch(RoundCentres{search.pass.progress, columns, search.framed, rounded_.view()},
                      shape_for_items(job_.device(), runs, Scorer::run_size(columns)));
    search.framed = rounded_.view();
    search.bound = Scorer::bound(columns);
  }

  const Job<T>& job_;
  kmeans::NativeFilter<T> filter_;
  kmeans::Slicer slicer_;
  Buffer<float> rounded_;
};

template <class T>
class TunedKMeans final : public kmeans::Tuned<T> {
 public:
  std::unique_ptr<kmeans::Assigner<T>> assigner(const Job<T>& job) const override {
    if (!serves(job)) return nullptr;
    if constexpr (is_same<T, float>) {
      if (IntegerScorer::repays(job.data.columns(), job.clusters)) {
        return std::make_unique<VectorAssigner<T, IntegerScorer>>(job);
      }
    }
    return std::make_unique<VectorAssigner<T, NativeScorer<T>>>(job);
  }

  bool flags_nonfinite(const Job<T>& job) const override { return serves(job); }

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

 private:
  static bool serves(const Job<T>& job) {
    using Search = FilterAndAssign<T, NativeScorer<T>>;
    return job.clusters <= Search::kMostClusters &&
           kmeans::FilterBound<T>::native(job.data.columns()).is_usable() &&
           Search::scratch_bytes(job.data.columns(), job.clusters) <= job.device().scratchpad_bytes;
  }
};

template <class T>
struct Offer {
  RegisterKernels<KernelList<FilterAndAssign<T, NativeScorer<T>>, kmeans::TrySeeds<T, PanelTile<T>>,
                             kmeans::Transform<T, PanelTile<T>>>>
      kernels;
  backend::RegisterExtension<kmeans::Tuned<T>, TunedKMeans<T>> extension;
};

const RegisterKernels<KernelList<RoundCentres, FilterAndAssign<float, IntegerScorer>>>
    kIntegerKernels;
const Offer<float> kFloat32;
const Offer<double> kFloat64;

}  // namespace
}  // namespace smalt::cpu
