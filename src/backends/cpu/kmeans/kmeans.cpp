// Offers the CPU's tuned KMeans kernels.
#include "backends/cpu/kmeans/assign.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "kernels/kmeans/seeding/rounds.hpp"
#include "smalt/backend/tuned_kmeans.hpp"
#include "smalt/graph.hpp"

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
        slicer_(kmeans::row_slicer(job, i64{1} << 33, kCaution)),
        direct_slicer_(slicer_),
        move_slicer_(slicer_) {}

  static kmeans::Workspace workspace(int columns, int clusters) {
    auto needs =
        kmeans::NativeFilter<T>::workspace(columns, clusters, Search::kCentres, columns + 1);
    // Two more copies of the centres, and their notes.
    needs.fixed +=
        i64{round_up(clusters, Search::kCentres)} * (2 * i64{columns} + 10) * i64{sizeof(T)};
    needs.per_row += sizeof(i32);
    return needs;
  }

  void assign(const kmeans::Pass<T>& pass) override {
    if (!prefers_move_rows(pass)) return search(pass);
    const Buffer<i32> previous(job_.queue, pass.labels.size());
    job_.queue.copy(previous.data(), pass.labels.data(), previous.bytes());
    search({pass.data, pass.centres, pass.labels, {}, pass.progress});
    move_slicer_.run(job_.queue, job_.poll, previous.size(), [&](i64 first, i64 count) {
      MoveRows<T> move{pass.slice(first, count), previous.view().slice(first, count), 1};
      move.shares = std::min<i64>(ceil_div(job_.device().compute_units, move.strips().count()),
                                  job_.clusters);
      job_.queue.launch(move,
                        kmeans::shape_for_tasks(job_.device(), move.strips().count() * move.shares,
                                                count * job_.data.columns()));
    });
  }

 private:
  using Tally = std::vector<i64>;

  // Every row moves in the first pass, and shorter slices would not repay gathering their sums.
  static constexpr i64 kCaution = 2;
  static constexpr int kDirectPasses = 12;
  static constexpr i64 kMostGathered = 32 << 20;

  // Each group clears and publishes a table of sums in every pass, which takes many rows to repay.
  bool prefers_move_rows(const kmeans::Pass<T>& pass) const {
    constexpr i64 kRowsPerCluster = 64;
    constexpr int kFewestColumns = 32;
    const DeviceInfo& device = job_.device();
    return job_.data.columns() >= kFewestColumns && sums_suit_doubles(pass) &&
           (pass.data.rows.rows < kRowsPerCluster * job_.clusters * device.compute_units ||
            SumsUpdater<T>::scratch_bytes(pass) > kMostGathered);
  }

  void search(const kmeans::Pass<T>& pass) {
    kmeans::NativeSearch<T> whole = filter_.prepare(pass);
    const i64 rows = pass.data.rows.rows;
    if (direct_passes_ > 0 || !whole.bound.is_usable()) {
      direct_passes_ = std::max(direct_passes_ - 1, 0);
      search_directly(whole, rows, false);
      return;
    }
    if constexpr (is_same<Scorer, IntegerScorer>) round_centres(whole);
    const Tally first = launch(Search{whole, job_.nonfinite_flag}, rows, slicer_);
    if (first[kCrowdedRows] == 0) return;
    const Tally second = search_directly(whole, first[kCrowdedRows], true);
    // If the first search was mostly in vain, skip it for a while. Ties do not count, since they
    // seldom outlast the initial centres.
    if (2 * (first[kCrowdedRows] - second[kCrowdedRows]) > first[kSearchedRows])
      direct_passes_ = kDirectPasses;
  }

  // At most `due` of the rows will be searched.
  template <class Arguments>
  Tally launch(const Arguments& whole, i64 due, kmeans::Slicer& slicer) const {
    const kmeans::Pass<T>& pass = whole.pass;
    // A replay could not decide on a second search, so a recorded first one leaves it no rows.
    const auto tally = Buffer<i64>::zeros(job_.queue, Recorder::current() ? 0 : kTallyWords);
    slicer.run(job_.queue, job_.poll, pass.data.rows.rows, [&](i64 first, i64 count) {
      const Arguments part{whole.slice(first, count), whole.nonfinite_flag, tally.view(),
                           whole.notes, whole.takes_only_crowded};
      const i64 searched = std::min(count, due);
      LaunchShape shape =
          kmeans::shape_for_tasks(job_.device(), ceil_div(searched, Search::kRows),
                                  searched * (pass.centres.values.size() / kLanes<T> + 8));
      shape.scratch_bytes = Search::scratch_bytes(pass.centres.columns, pass.centres.count);
      const i64 room =
          std::min(kMostGathered, job_.device().scratchpad_bytes - shape.scratch_bytes);
      if (kmeans::local_sums_bytes(part.pass.slice(0, searched), shape.groups, room) > 0) {
        shape.scratch_bytes += std::min(SumsUpdater<T>::scratch_bytes(part.pass), room);
      }
      job_.queue.launch(part, shape);
    });
    return tally.size() == 0 ? Tally(kTallyWords) : tally.to_host();
  }

  Tally search_directly(kmeans::NativeSearch<T> whole, i64 due, bool only_crowded) {
    const Queue& queue = job_.queue;
    const kmeans::Centres<T>& centres = whole.pass.centres;
    const i64 size = centres.values.size();
    const Buffer<T> padded(queue, i64{round_up(centres.count, Search::kCentres)} * centres.columns);
    const std::vector<T> padding(padded.size() - size, infinity<T>());
    queue.copy(padded.data(), centres.values.data(), size * i64{sizeof(T)});
    queue.upload(padded.data() + size, padding.data(), std::ssize(padding) * i64{sizeof(T)});
    whole.framed = padded.view();
    whole.bound = DirectScorer<T>::bound(centres.columns);

    using Describe = kmeans::DescribeCentres<T>;
    const Buffer<kmeans::Wide<T>> squares(queue, centres.count);
    const auto duplicates = Buffer<u32>::zeros(queue, centres.count);
    const auto table = Buffer<u32>::zeros(queue, Describe::table_size(centres.count));
    const kmeans::CentreNotes<T> notes{squares.view(), duplicates.view()};
    queue.launch(Describe{whole.pass.progress, padded.matrix(centres.count, centres.columns),
                          job_.frame, notes, table.view()},
                 kmeans::shape_for_tasks(job_.device(), centres.count, 4 * size));
    return launch(FilterAndAssign<T, DirectScorer<T>>{whole, {}, {}, notes, only_crowded}, due,
                  direct_slicer_);
  }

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
  kmeans::Slicer direct_slicer_;
  kmeans::Slicer move_slicer_;
  Buffer<float> rounded_;
  int direct_passes_ = 0;  // That are still to skip the first search.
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

  kmeans::Workspace workspace(const DeviceInfo& /*device*/, int columns,
                              int clusters) const override {
    return VectorAssigner<T, NativeScorer<T>>::workspace(columns, clusters);
  }

  bool flags_nonfinite(const Job<T>& job) const override {
    return serves(job) && kmeans::FilterBound<T>::native(job.data.columns()).is_usable();
  }

  Substitute substitute(kmeans::Step step, const Job<T>& job) const override {
    const i64 bytes = PanelTile<T>::scratch_bytes(job.data.columns());
    if (step != kmeans::Step::try_seeds || bytes > job.device().scratchpad_bytes) return {};
    return {&kernel_of<kmeans::TrySeeds<T, PanelTile<T>>>(), bytes};
  }

 private:
  static bool serves(const Job<T>& job) {
    using Search = FilterAndAssign<T, NativeScorer<T>>;
    constexpr i64 kFewestRows = 17;  // That repay copying the centres for a filter.
    return job.data.rows.rows >= kFewestRows && job.clusters <= Search::kMostClusters &&
           DirectScorer<T>::bound(job.data.columns()).is_usable() &&
           Search::scratch_bytes(job.data.columns(), job.clusters) <= job.device().scratchpad_bytes;
  }
};

template <class T>
struct Offer {
  RegisterKernels<
      KernelList<FilterAndAssign<T, NativeScorer<T>>, FilterAndAssign<T, DirectScorer<T>>,
                 MoveRows<T>, kmeans::DescribeCentres<T>, kmeans::TrySeeds<T, PanelTile<T>>>>
      kernels;
  backend::RegisterExtension<kmeans::Tuned<T>, TunedKMeans<T>> extension;
};

const RegisterKernels<KernelList<RoundCentres, FilterAndAssign<float, IntegerScorer>>>
    kIntegerKernels;
const Offer<float> kFloat32;
const Offer<double> kFloat64;

}  // namespace
}  // namespace smalt::cpu
