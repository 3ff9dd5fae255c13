// Plans and launches the KMeans search.
#include "backends/sycl/kmeans/search.hpp"
#include "backends/sycl/linalg/matrix_unit.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_kmeans.hpp"

namespace smalt::intel {
namespace {

using kmeans::Job;
using kmeans::Pass;

constexpr int kRows = SearchArguments::kRows;

template <class T>
class TiledAssigner final : public kmeans::Assigner<T> {
 public:
  explicit TiledAssigner(const Job<T>& job)
      : job_(job),
        search_(MatrixUnit::of(job.queue.device()).template kernel<Search>()),
        bound_(kmeans::half_bound(job.data.columns())),
        depth_(kmeans::half_columns(job.data.columns())),
        tiles_(ceil_div(job.data.rows.rows, kRows)),
        roundings_(job.queue, tiles_ * kRows),
        rows_(job.queue, roundings_.size() * blocks_per_point()),
        centres_(job.queue, padded_clusters() * blocks_per_point()),
        pairs_(job.queue, padded_clusters() * depth_),
        extremes_(job.queue, 2),
        lengths_(job.queue, std::min<i64>(tiles_, job.device().compute_units * kGroupsPerCore)),
        entries_(job.queue, round_up(tiles_, lengths_.size()) * kRows * Shortlist::kWords),
        slicer_(kmeans::row_slicer(job, i64{1} << 32)) {
    reload();
  }

  void reload() override {
    job_.queue.launch(RoundPoints<T>{job_.data.rows, roundings_.size(), job_.frame, bound_.range,
                                     rows_.view(), roundings_.view()},
                      shape_for_items(job_.device(), roundings_.size(), depth_));
  }

  void assign(const Pass<T>& pass) override {
    round_centres(pass.centres);
    slicer_.run(job_.queue, job_.poll, pass.data.rows.rows,
                [&](i64 first, i64 count) { search(pass.slice(first, count), first); });
  }

 private:
  static constexpr int kGroupsPerCore = 4;
  static constexpr int kColumnsWorthASubGroup = 16;

  // For a slice of the pass that begins at row `first`.
  void search(const Pass<T>& pass, i64 first) const {
    const i64 groups = lengths_.size();
    const i64 padded = round_up(pass.data.rows.rows, kRows);
    const kmeans::Shortlists lists{entries_.view(), lengths_.view(), entries_.size() / groups};
    job_.queue.launch(
        search_,
        SearchArguments{
            rows_.view().template as<u16>().slice(first * depth_, padded * depth_), pairs_.view(),
            depth_, job_.clusters, roundings_.view().slice(first, padded),
            extremes_.view().template as<const float>(), pass.labels, pass.progress, bound_, lists},
        {groups, kRows, SearchArguments::kScratchBytes});

    const LaunchShape shape{.groups = groups,
                            .scratch_bytes = kmeans::local_sums_bytes(
                                pass, groups, job_.device().scratchpad_bytes / 2)};
    if (job_.data.columns() >= kColumnsWorthASubGroup) {
      job_.queue.launch(Resolve<T, SubGroup>{pass, lists}, shape);
    } else {
      job_.queue.launch(Resolve<T, kmeans::Solo>{pass, lists}, shape);
    }
  }

  i64 blocks_per_point() const { return depth_ / kmeans::HalfBlock::kColumns; }
  i64 padded_clusters() const { return round_up(i64{job_.clusters}, kRows); }

  void round_centres(const kmeans::Centres<T>& centres) const {
    const Matrix points = Matrix::row_major(centres.values.data(), centres.count, centres.columns);
    job_.queue.fill(extremes_.data(), 0, extremes_.bytes());
    job_.queue.launch(RoundPoints<T>{points,
                                     padded_clusters(),
                                     job_.frame,
                                     bound_.range,
                                     centres_.view(),
                                     {},
                                     extremes_.view()},
                      shape_for_items(job_.device(), padded_clusters(), depth_));
    job_.queue.launch(PairCentres{centres_.view(), pairs_.view(), depth_},
                      shape_for_items(job_.device(), centres_.size(), 8));
  }

  const Job<T>& job_;
  const Kernel& search_;
  kmeans::FilterBound<float> bound_;
  int depth_;
  i64 tiles_;
  Buffer<kmeans::RowRounding> roundings_;
  Buffer<kmeans::HalfBlock> rows_;
  Buffer<kmeans::HalfBlock> centres_;
  Buffer<u16> pairs_;
  Buffer<u32> extremes_;
  Buffer<u32> lengths_;
  Buffer<u32> entries_;
  kmeans::Slicer slicer_;
};

template <class T>
class TiledKMeans final : public kmeans::Tuned<T> {
 public:
  std::unique_ptr<kmeans::Assigner<T>> assigner(const Job<T>& job) const override {
    return serves(job.data.columns()) ? std::make_unique<TiledAssigner<T>>(job) : nullptr;
  }

  kmeans::Workspace workspace(const DeviceInfo& /*device*/, int columns,
                              int clusters) const override {
    if (!serves(columns)) return {};
    const i64 copy = kmeans::half_columns(columns) * i64{sizeof(Half)};
    // The lists have equal room, which can be up to twice what their rows could need.
    const i64 per_row =
        copy + i64{sizeof(kmeans::RowRounding) + sizeof(u32) * 2 * Shortlist::kWords} + 1;
    return {2 * round_up(i64{clusters}, kRows) * copy + kRows * per_row, per_row};
  }

 private:
  // A copy of few columns would be larger than the rows, and few products do not repay it.
  static bool serves(int columns) {
    constexpr int kFewestColumns = 8;
    return columns >= kFewestColumns && kmeans::half_bound(columns).is_usable();
  }
};

const backend::RegisterExtension<kmeans::Tuned<float>, TiledKMeans<float>> kFloat32;
const backend::RegisterExtension<kmeans::Tuned<double>, TiledKMeans<double>> kFloat64;

}  // namespace
}  // namespace smalt::intel
