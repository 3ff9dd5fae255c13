#include "backends/cuda/kmeans/tensor_assigner.hpp"

#include "backends/cuda/kmeans/arguments.cuh"
#include "backends/cuda/kmeans/half_frame.hpp"
#include "smalt/backend/backend.hpp"
#include "smalt/graph.hpp"

namespace smalt::cuda {
namespace {

using kmeans::Job;
using kmeans::Pass;

// A short pass is not worth more launches, nor a short fit a wait for a sample. These are the least
// sizes that get each remedy, in values of the rows or in products of a pass.
constexpr i64 kValuesForSorting = i64{1} << 22;
constexpr double kProductsForCrowd = 0x1p26;
constexpr double kProductsForRegions = 0x1p34;

// How many centres each of these kernels gets through while ResolveRows measures one.
constexpr int kRescoreSpeedUp = 64;
constexpr int kSettleSpeedUp = 8;

constexpr int kWidestUnsorted = 32;  // Columns. A warp would mostly idle in SumMoves.
constexpr i64 kWantedBuckets = 4096;
constexpr i64 kMostPairs = 16384;

template <class T>
double products_of(const Job<T>& job, int clusters) {
  return static_cast<double>(job.data.rows.rows) * job.data.columns() * clusters;
}

template <class T>
bool minds_crowds(const Job<T>& job) {
  return job.clusters > Crowd::kFewestCandidates &&
         products_of(job, job.clusters) >= kProductsForCrowd;
}

// Without its sizes, and with how many of them it needs: zero if a LabelWriter is to move the rows.
template <class T>
std::pair<MoveBuckets, i64> plan_buckets(const Job<T>& job) {
  constexpr i64 kRowsPerKey = 128;
  const i64 rows = job.data.rows.rows;
  const i64 pairs = i64{job.clusters} * (job.clusters + 1);
  const MoveBuckets buckets{
      {}, static_cast<u32>(job.clusters), pairs <= std::min(kMostPairs, rows / kRowsPerKey)};
  const bool is_exact_in_doubles = is_same<T, float> || !job.data.weighted();
  if (!is_exact_in_doubles || job.data.columns() <= kWidestUnsorted ||
      rows * job.data.columns() < kValuesForSorting) {
    return {buckets, 0};
  }
  const i64 sets = std::min(kWantedBuckets, rows / kRowsPerKey) / buckets.keys();
  return {buckets, std::max<i64>(sets, 1) * buckets.keys()};
}

// Launches the kernels of moves.cuh.
template <class T>
class MoveSorter {
 public:
  MoveSorter(const Job<T>& job, const MoveBuckets& buckets, int depth)
      : job_(job),
        buckets_(buckets),
        depth_(depth),
        plan_(plan_moves(shape_of(job), depth)),
        place_(shared_kernel(plan_.place)),
        sort_(shared_kernel(plan_.sort)),
        sum_(shared_kernel(plan_.sum)),
        cursors_(job.queue, buckets.sizes.size() + 1),
        sorted_(job.queue, job.data.rows.rows * (buckets.are_pairs ? 1 : 2)) {}

  int depth() const { return depth_; }

  void update_sums(const Pass<T>& pass, const kmeans::Shortlists& lists) const {
    const i64 count = buckets_.sizes.size();
    const MoveArguments moves{pass.progress,
                              pass.labels,
                              lists,
                              buckets_,
                              cursors_.view().slice(0, count),
                              cursors_.view().slice(count, 1),
                              sorted_.view()};
    job_.queue.launch(place_, moves, {1, plan_.place.group_size});
    job_.queue.launch(sort_, moves, {lists.lengths.size(), plan_.sort.group_size});
    job_.queue.launch(
        sum_, SumArguments<T>{pass, moves},
        {i64{job_.device().compute_units} * plan_.sum.groups_per_unit, plan_.sum.group_size});
  }

 private:
  const Job<T>& job_;
  MoveBuckets buckets_;
  int depth_;
  MovePlan plan_;
  const Kernel& place_;
  const Kernel& sort_;
  const Kernel& sum_;
  Buffer<u32> cursors_;  // And their total.
  Buffer<SortedMove> sorted_;
};

template <class T>
class TensorAssigner final : public kmeans::Assigner<T> {
 public:
  TensorAssigner(const Job<T>& job, TensorPlan plan,
                 const std::optional<kmeans::Regions<T>>& regions)
      : job_(job),
        plan_(std::move(plan)),
        round_rows_(shared_kernel(plan_.round_rows)),
        round_centres_(shared_kernel(plan_.round_centres)),
        describe_(shared_kernel(plan_.describe)),
        search_(shared_kernel(plan_.search)),
        resolve_(shared_kernel(plan_.resolve)),
        settle_(shared_kernel(plan_.settle)),
        frame_(job.queue, job.frame, plan_.bound, regions),
        row_tiles_(ceil_div(job.data.rows.rows, TensorArguments::kRowsPerTile)),
        groups_(std::min<i64>(ceil_div(warp_tiles(), warps()),
                              job.device().compute_units * plan_.search.groups_per_unit)),
        roundings_(job.queue, row_tiles_ * TensorArguments::kRowsPerTile),
        rows_(job.queue, roundings_.size() * blocks_per_point()),
        centres_(job.queue,
                 round_up(i64{job.clusters}, plan_.centres_per_tile) * blocks_per_point()),
        lengths_(job.queue, groups_ * warps()),
        entries_(job.queue, round_up(warp_tiles(), lengths_.size()) *
                                TensorArguments::kRowsPerWarp * TensorArguments::Entry::kWords),
        slicer_(kmeans::row_slicer(job, i64{1} << 37)) {
    if (minds_crowds(job)) {
      crowded_ = Buffer<u32>(job.queue, job.data.rows.rows);
      squares_ = Buffer<kmeans::FramedSquare<T>>(job.queue, job.clusters);
      if (plan_.rescore) {
        rescore_ = &shared_kernel(*plan_.rescore);
        rescored_ = Buffer<u32>(job.queue, job.data.rows.rows);
        thresholds_ = Buffer<float>(job.queue, job.data.rows.rows);
      }
    }
    allocate_counters();
    reload();
  }

  void reload() override {
    frame_.round(job_.queue, round_rows_, plan_.row_lanes,
                 {.points = job_.data.rows,
                  .count = roundings_.size(),
                  .blocks = rows_.view(),
                  .roundings = roundings_.view(),
                  .nonfinite_flag = job_.nonfinite_flag});
  }

  void assign(const Pass<T>& pass) override {
    const Queue& queue = job_.queue;
    const Matrix centres =
        Matrix::row_major(pass.centres.values.data(), pass.centres.count, pass.centres.columns);
    queue.fill(counters_.data(), 0, counters_.bytes());
    if (crowded_.size() > 0) {
      queue.launch(describe_,
                   kmeans::DescribeCentres<T>{pass.progress, centres, job_.frame, notes(), table_},
                   shape_for_items(job_.device(), centres.rows * plan_.centre_lanes));
    }
    frame_.round(queue, round_centres_, plan_.centre_lanes,
                 {.points = centres,
                  .count = centres_.size() / blocks_per_point(),
                  .blocks = centres_.view(),
                  .extremes = extremes_,
                  .omitted = duplicates_});
    slicer_.run(queue, job_.poll, pass.data.rows.rows, [&](i64 first, i64 count) {
      if (first > 0)
        queue.fill(crowd_counts_.data(), 0, (2 + buckets_.sizes.size()) * i64{sizeof(u32)});
      const Pass<T> part = pass.slice(first, count);
      resolve(part, search(part, first));
      if (rescore_) rescore(part, first);
      if (crowded_.size() > 0) settle(part);
    });
  }

 private:
  // All that a pass needs zeroed lies in one buffer, and last what each of its slices does.
  void allocate_counters() {
    const i64 described = squares_.size();
    const i64 table = kmeans::DescribeCentres<T>::table_size(described);
    const auto [buckets, sizes] = plan_buckets(job_);
    counters_ = Buffer<u32>(job_.queue, 2 + described + table + 2 + sizes);
    auto next = [&, used = i64{0}](i64 length) mutable {
      return counters_.view().slice(std::exchange(used, used + length), length);
    };
    extremes_ = next(2);
    duplicates_ = next(described);
    table_ = next(table);
    crowd_counts_ = next(2);
    buckets_ = buckets;
    buckets_.sizes = next(sizes);
  }

  // For a slice of the pass that begins at row `first`.
  kmeans::Shortlists search(const Pass<T>& pass, i64 first) const {
    const i64 tiles = ceil_div(pass.data.rows.rows, TensorArguments::kRowsPerTile);
    const i64 padded = tiles * TensorArguments::kRowsPerTile;
    const i64 groups = std::min(groups_, ceil_div(tiles * kSearchWarps, warps()));
    const kmeans::Shortlists lists{entries_.view(), lengths_.view().slice(0, groups * warps()),
                                   entries_.size() / lengths_.size()};
    job_.queue.launch(
        search_,
        TensorArguments{rows_.view().slice(first * blocks_per_point(), padded * blocks_per_point()),
                        centres_.view(), roundings_.view().slice(first, padded),
                        extremes_.template as<const float>(), pass.labels, pass.progress,
                        frame_.bound(), lists, static_cast<int>(tiles), thresholds_.view()},
        {groups, plan_.search.group_size, plan_.scratch_bytes});
    return lists;
  }

  void resolve(const Pass<T>& pass, const kmeans::Shortlists& lists) {
    const bool sorts = !buckets_.sizes.empty() && !pass.sums.words.empty() &&
                       pass.sums.depth <= kmeans::Sums::kUsualDepth;
    ResolveArguments<T> arguments{pass, lists, rescore_ ? rescored() : crowd(), {}};
    if (sorts) {
      arguments.pass.sums = {};
      arguments.buckets = buckets_;
    }
    job_.queue.launch(
        resolve_, arguments,
        shape_with_local_sums(job_, arguments.pass, plan_.resolve, lists.lengths.size(), 0));
    if (!sorts) return;
    if (!sorter_ || sorter_->depth() != pass.sums.depth)
      sorter_.emplace(job_, buckets_, pass.sums.depth);
    sorter_->update_sums(pass, lists);
  }

  void rescore(const Pass<T>& pass, i64 first) const {
    const i64 skipped = first * blocks_per_point();
    job_.queue.launch(*rescore_,
                      RescoreArguments<T>{pass, rows_.view().slice(skipped, rows_.size() - skipped),
                                          centres_.view(), static_cast<int>(blocks_per_point()),
                                          plan_.rows_per_tile, plan_.centres_per_tile,
                                          thresholds_.view(), rescored(), crowd()},
                      {i64{job_.device().compute_units} * rescore_->source().groups_per_unit,
                       kSearchThreads, RescoreArguments<T>::scratch_bytes(blocks_per_point())});
  }

  void settle(const Pass<T>& pass) const {
    job_.queue.launch(settle_, CrowdArguments<T>{pass, job_.frame, notes(), crowd()},
                      {i64{job_.device().compute_units} * plan_.settle.groups_per_unit,
                       plan_.settle.group_size, sizeof(typename CrowdArguments<T>::Shared)});
  }

  kmeans::CentreNotes<T> notes() const { return {squares_.view(), duplicates_}; }
  Crowd crowd() const {
    return {crowded_.view(), crowd_counts_.slice(0, 1), most_kept(kSettleSpeedUp)};
  }
  Crowd rescored() const {
    return {rescored_.view(), crowd_counts_.slice(1, 1), most_kept(kRescoreSpeedUp)};
  }
  int most_kept(int speed_up) const {
    return std::max(Crowd::kFewestCandidates, job_.clusters / speed_up);
  }
  i64 warps() const { return plan_.search.group_size / 32; }
  i64 warp_tiles() const { return row_tiles_ * kSearchWarps; }
  i64 blocks_per_point() const { return plan_.half_columns / kmeans::HalfBlock::kColumns; }

  const Job<T>& job_;
  TensorPlan plan_;
  const Kernel& round_rows_;
  const Kernel& round_centres_;
  const Kernel& describe_;
  const Kernel& search_;
  const Kernel& resolve_;
  const Kernel& settle_;
  HalfFrame<T> frame_;
  i64 row_tiles_;
  i64 groups_;
  Buffer<kmeans::RowRounding> roundings_;
  Buffer<kmeans::HalfBlock> rows_;
  Buffer<kmeans::HalfBlock> centres_;
  Buffer<u32> lengths_;
  Buffer<u32> entries_;
  kmeans::Slicer slicer_;
  Buffer<u32> crowded_;  // Empty if SettleCrowd is not used.
  Buffer<kmeans::FramedSquare<T>> squares_;
  const Kernel* rescore_ = nullptr;  // If it is used.
  Buffer<u32> rescored_;
  Buffer<float> thresholds_;
  Buffer<u32> counters_;
  View<u32> extremes_;
  View<u32> duplicates_;
  View<u32> table_;
  View<u32> crowd_counts_;
  MoveBuckets buckets_{};
  std::optional<MoveSorter<T>> sorter_;
};

template <class T>
std::unique_ptr<kmeans::Assigner<T>> assigner_for(
    const Job<T>& job, std::optional<TensorPlan> plan,
    const std::optional<kmeans::Regions<T>>& regions) {
  if (!plan || !is_within_quota(plan->search)) return nullptr;
  return std::make_unique<TensorAssigner<T>>(job, std::move(*plan), regions);
}

}  // namespace

template <class T>
std::unique_ptr<kmeans::Assigner<T>> tensor_assigner(const Job<T>& job) {
  // With fewer clusters than this, reading the rows takes longer than the products.
  constexpr int kClustersThatAreFree = 256;
  const bool is_long =
      products_of(job, std::max(job.clusters, kClustersThatAreFree)) >= kProductsForRegions;
  const bool may_wait = is_long && !Recorder::current() && !job.queue.backend().is_capturing();
  const Gpu gpu = Gpu::of(job.device());
  KMeansShape shape = shape_of(job);
  if (const auto regions = may_wait ? kmeans::find_regions(job) : std::nullopt) {
    shape.has_regions = true;
    if (auto assigner = assigner_for(job, plan_tensor(gpu, shape), regions)) return assigner;
  }
  return assigner_for(job, plan_tensor(gpu, shape_of(job)), {});
}

template std::unique_ptr<kmeans::Assigner<float>> tensor_assigner(const Job<float>&);
template std::unique_ptr<kmeans::Assigner<double>> tensor_assigner(const Job<double>&);

template <class T>
std::vector<const Kernel*> tensor_kernels(const Job<T>& job) {
  const auto plan = plan_tensor(Gpu::of(job.device()), shape_of(job));
  if (!plan || !is_within_quota(plan->search)) return {};
  std::vector<const Kernel*> kernels;
  const auto add = [&](const auto&... sources) {
    (kernels.push_back(&shared_kernel(sources)), ...);
  };
  if (minds_crowds(job)) add(plan->settle, plan->describe);
  if (minds_crowds(job) && plan->rescore) add(*plan->rescore);
  add(plan->resolve, plan->search, plan->round_rows, plan->round_centres);
  if (plan_buckets(job).second > 0) {
    const int usual_depth = is_same<T, float> && !job.data.weighted() ? 2 : 3;
    const MovePlan moves = plan_moves(shape_of(job), usual_depth);
    add(moves.sum, moves.sort, moves.place);
  }
  return kernels;
}

template std::vector<const Kernel*> tensor_kernels(const Job<float>&);
template std::vector<const Kernel*> tensor_kernels(const Job<double>&);

kmeans::Workspace tensor_workspace(const KMeansShape& shape) {
  constexpr i64 kWidestTile = 256;  // Of centres, or of a block's rows.
  constexpr i64 kWord = sizeof(u32);
  const i64 value = size_of(shape.work);
  const i64 copy = kmeans::half_columns(shape.columns + kmeans::kRegionColumns) * i64{sizeof(Half)};
  // The lists have equal room, which can be up to twice what their rows could need.
  const i64 lists = 2 * TensorArguments::Entry::kWords * kWord + 1;
  const i64 moves = shape.columns > kWidestUnsorted ? 2 * i64{sizeof(SortedMove)} + 1 : 0;
  const i64 per_row = copy + i64{sizeof(kmeans::RowRounding)} + lists + moves + 3 * kWord + 1;
  // A centre has a squared norm, a mark, a region, a share of the hash table, and two buckets.
  const i64 per_centre = copy + 2 * value + i64{sizeof(kmeans::Residue)} + 9 * kWord;
  return {(shape.clusters + kWidestTile) * per_centre + kWidestTile * per_row, per_row};
}

}  // namespace smalt::cuda
