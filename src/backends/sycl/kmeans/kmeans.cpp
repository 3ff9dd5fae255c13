// Plans and launches the KMeans search.
#include "backends/sycl/kmeans/half_copies.hpp"
#include "backends/sycl/kmeans/search.hpp"
#include "smalt/backend/registry.hpp"

namespace smalt::intel {
namespace {

using kmeans::Job;
using kmeans::Pass;

template <class T>
class TiledAssigner final : public kmeans::Assigner<T> {
 public:
  explicit TiledAssigner(const Job<T>& job)
      : job_(job),
        copies_(job, job.clusters),
        lengths_(job.queue, copies_.groups()),
        entries_(job.queue, round_up(job.data.rows.rows, lengths_.size() * HalfOperands::kRows) *
                                Shortlist::kWords),
        slicer_(kmeans::row_slicer(job, i64{1} << 32)) {}

  void reload() override { copies_.round_rows(); }

  void assign(const Pass<T>& pass) override {
    copies_.round_centres(pass.centres);
    slicer_.run(job_.queue, job_.poll, pass.data.rows.rows,
                [&](i64 first, i64 count) { search(pass.slice(first, count), first); });
  }

 private:
  static constexpr int kColumnsWorthASubGroup = 16;

  // For a slice of the pass that begins at row `first`.
  void search(const Pass<T>& pass, i64 first) const {
    const i64 groups = lengths_.size();
    const kmeans::Shortlists lists{entries_.view(), lengths_.view(), entries_.size() / groups};
    job_.queue.launch(
        copies_.unit().template kernel<Search>(),
        SearchArguments{copies_.operands(first, pass.data.rows.rows), copies_.extremes(),
                        copies_.bound(), lists, pass.labels, pass.progress},
        {groups, HalfOperands::kRows, HalfOperands::kScratchBytes});

    const LaunchShape shape{.groups = groups,
                            .scratch_bytes = kmeans::local_sums_bytes(
                                pass, groups, job_.device().scratchpad_bytes / 2)};
    if (job_.data.columns() >= kColumnsWorthASubGroup) {
      job_.queue.launch(Resolve<T, SubGroup>{pass, lists}, shape);
    } else {
      job_.queue.launch(Resolve<T, kmeans::Solo>{pass, lists}, shape);
    }
  }

  const Job<T>& job_;
  HalfCopies<T> copies_;
  Buffer<u32> lengths_;
  Buffer<u32> entries_;
  kmeans::Slicer slicer_;
};

template <class T>
class TiledKMeans final : public kmeans::Tuned<T> {
 public:
  std::unique_ptr<kmeans::Assigner<T>> assigner(const Job<T>& job) const override {
    return is_filtered(job.data.columns()) ? std::make_unique<TiledAssigner<T>>(job) : nullptr;
  }

  kmeans::Workspace workspace(const DeviceInfo& /*device*/, int columns,
                              int clusters) const override {
    if (!is_filtered(columns)) return {};
    // The lists have equal room, which can be up to twice what their rows could need.
    constexpr i64 kListed = sizeof(u32) * 2 * Shortlist::kWords + 1;
    const kmeans::Workspace copies = HalfCopies<T>::workspace(columns, clusters);
    return {copies.fixed + HalfOperands::kRows * kListed, copies.per_row + kListed};
  }
};

const backend::RegisterExtension<kmeans::Tuned<float>, TiledKMeans<float>> kFloat32;
const backend::RegisterExtension<kmeans::Tuned<double>, TiledKMeans<double>> kFloat64;

}  // namespace
}  // namespace smalt::intel
