// Plans and launches the CPU's assignment step.
#pragma once

#include <numeric>
#include <optional>

#include "backends/cpu/kmeans/copies.hpp"
#include "backends/cpu/kmeans/movers.hpp"
#include "kmeans/algorithm/regions.hpp"
#include "smalt/backend/tuned_kmeans.hpp"
#include "smalt/graph.hpp"

namespace smalt::cpu {

// The quickest way for ordinary values.
template <class T>
Scoring usual_scoring(const DeviceInfo& device, i64 rows, i64 columns, i64 clusters) {
  const bool rounds = IntegerScorer::repays(columns, clusters * (is_same<T, double> ? 2 : 1));
  // Packing a centre costs what direct differences add to this many rows.
  const i64 rows_per_packing = !rounds ? 96 : is_same<T, double> ? 12 : 24;
  const bool is_few = rows <= rows_per_packing || has_few_long_centres<T>(columns, clusters);
  if (is_few && DirectScorer<T>::reads_in_place(columns)) return Scoring::direct;
  // A replay would not read the centres' extremes again.
  constexpr i64 kFewestTiled = 64;
  if (clusters >= kFewestTiled && !Recorder::current() && TileScorer::serves(device, columns))
    return Scoring::tiles;
  return rounds ? Scoring::integer : Scoring::native;
}

template <class T>
class VectorAssigner final : public kmeans::Assigner<T> {
 public:
  SMALT_PLANNING explicit VectorAssigner(const kmeans::Job<T>& job)
      : job_(job),
        scoring_(
            usual_scoring<T>(job.device(), job.data.rows.rows, job.data.columns(), job.clusters)),
        narrows_(job.data.columns() > IntegerScorer::kMostColumns &&
                 job.clusters >= kFewestNarrowed),
        gaps_(Buffer<T>::zeros(job.queue, job.data.rows.rows)),
        drifts_(Buffer<T>::zeros(job.queue, job.clusters + 1)),
        slicer_(kmeans::row_slicer(job, i64{1} << 33, kCaution)),
        direct_slicer_(slicer_),
        move_slicer_(slicer_) {}

  static kmeans::Workspace workspace(int columns, int clusters) {
    // The centres of the last two passes, their packed copy, and a few numbers for each.
    const i64 values = i64{round_up(clusters, kTileSide)} * (3 * i64{columns} + 16);
    // A row has a gap, a region, its former label, and up to two moves.
    return {values * i64{sizeof(T)}, sizeof(T) + 1 + 3 * sizeof(i32)};
  }

  SMALT_PLANNING void assign(const kmeans::Pass<T>& pass) override {
    touched_.clear();
    if (!prefers_move_rows(pass)) return search(pass);
    const Buffer<i32> previous(job_.queue, pass.labels.size());
    job_.queue.copy(previous.data(), pass.labels.data(), previous.bytes());
    search({pass.data, pass.centres, pass.labels, {}, pass.progress});
    touched_.resize(job_.clusters);
    move_slicer_.run(job_.queue, job_.poll, previous.size(), [&](i64 first, i64 count) {
      move_rows(pass.slice(first, count), previous.view().slice(first, count));
    });
  }

  View<const u8> touched() const override { return {touched_.data(), std::ssize(touched_)}; }

 private:
  using Search = SearchArguments<T>;

  struct Notes {
    Buffer<kmeans::FramedSquare<T>> squares;
    Buffer<u32> duplicates;
    Buffer<typename ExactScores<T>::Score> exact_norms;
  };

  // Every row moves in the first pass, and shorter slices would not repay gathering their sums.
  static constexpr i64 kCaution = 2;
  static constexpr int kDirectPasses = 12;
  static constexpr int kFewestNarrowed = 16;  // Clusters that repay narrowing a row.
  static constexpr i64 kMostGathered = 32 << 20;

  // Each group clears and publishes a table of sums in every launch, which takes many rows to
  // repay. Looking for a row's move costs about what publishing one sum does.
  bool prefers_move_rows(const kmeans::Pass<T>& pass) const {
    constexpr i64 kRowsPerCluster = 64;
    constexpr int kFewestColumns = 32;
    // The tables cannot take such products, and the portable sums are slow.
    if (has_long_products(pass.data))
      return job_.data.columns() >= kFewestColumns / 4 && sums_suit_doubles(pass);
    const i64 tables = job_.device().compute_units * region_count();
    return job_.data.columns() >= kFewestColumns && sums_suit_doubles(pass) &&
           (pass.data.rows.rows <
                job_.clusters * std::max<i64>(kRowsPerCluster * tables, job_.data.columns()) ||
            SumsUpdater<T>::scratch_bytes(pass) > kMostGathered);
  }

  // Sorts the moves by cluster, and launches MoveRows.
  void move_rows(const kmeans::Pass<T>& pass, View<const i32> previous) {
    const auto for_each_move = [&](const auto& visit) {
      for (i32 row = 0; row < previous.size(); ++row) {
        if (previous[row] == pass.labels[row]) continue;
        visit(pass.labels[row], row);
        if (previous[row] >= 0) visit(previous[row], ~row);
      }
    };
    std::vector<i64> ends(job_.clusters);
    for_each_move([&](int cluster, i32 /*move*/) { ++ends[cluster]; });
    i64 total = 0;
    for (int cluster = 0; cluster < job_.clusters; ++cluster) {
      if (ends[cluster] > 0) touched_[cluster] = 1;
      total += std::exchange(ends[cluster], total);
    }
    const Buffer<i32> moves(job_.queue, total);
    for_each_move([&](int cluster, i32 move) { moves.data()[ends[cluster]++] = move; });
    const MoveRows<T> kernel{pass, moves.view(), {ends.data(), job_.clusters}};
    job_.queue.launch(kernel, kmeans::shape_for_tasks(job_.device(), kernel.task_count(),
                                                      total * job_.data.columns()));
  }

  SMALT_PLANNING void search(const kmeans::Pass<T>& pass) {
    constexpr i64 kFewestValues = 1 << 15;  // Of the rows, that repay a look at each centre.
    if (job_.earlier_copies.empty() && gaps_.size() * job_.data.columns() >= kFewestValues)
      copies_ = Recorder::current() ? Copies() : Copies::among(pass.centres);
    if (!std::exchange(has_probed_, true)) probe(pass);
    const Search search{pass, job_.frame, {gaps_.view(), drifts_.view()}, job_.nonfinite_flag};
    update_drifts(search);
    search_in_stages(search);
    if (copies_.is_copied.empty() || !kmeans::is_running(pass.progress)) return;
    // A copy is as near as its original, which the gaps do not know, and the two may part.
    for (i64 row = 0; row < gaps_.size(); ++row) {
      if (copies_.is_copied[pass.labels[row]] != 0) gaps_.data()[row] = 0;
    }
  }

  // Nonzero for the centres that the filters leave out, or empty.
  View<const i32> excluded() const {
    if (copies_.is_copy.empty()) return job_.earlier_copies;
    return {copies_.is_copy.data(), job_.clusters};
  }

  // Searches a few of the rows and drops their labels, so that the pass knows what suits them.
  SMALT_PLANNING void probe(kmeans::Pass<T> pass) {
    constexpr i64 kProbed = 48;
    constexpr i64 kRowsPerUnit = 2000;  // Beside which that is little.
    const Queue& queue = job_.queue;
    if (gaps_.size() < kRowsPerUnit * job_.device().compute_units || Recorder::current()) return;
    Matrix few = pass.data.rows;
    few.row_stride *= (few.rows / kProbed - 1) | 1;
    few.rows = kProbed;
    const auto labels = Buffer<i32>::zeros(queue, kProbed);
    const auto gaps = Buffer<T>::zeros(queue, kProbed);
    const auto progress = Buffer<i32>::zeros(queue, kmeans::kProgressWords);
    pass = {{few, {}, pass.data.scale, 1}, pass.centres, labels.view(), {}, progress.view()};
    search_in_stages({pass, job_.frame, {gaps.view(), drifts_.view()}});
  }

  // Each stage leaves its crowded rows to the next, and what they find shapes the next pass.
  SMALT_PLANNING void search_in_stages(Search search) {
    const i64 rows = search.pass.labels.size();
    const Filter<T> direct = Filter<T>::direct(search.pass.centres, excluded());
    const Scoring used = scoring_;
    const bool is_direct = used == Scoring::direct || direct_passes_ > 0;
    direct_passes_ = std::max(direct_passes_ - 1, 0);
    const View<const T> values = search.pass.centres.values;
    search.has_whole_centres = are_whole<T>(Matrix::row_major(values.data(), 1, values.size()), 0);
    Notes notes;
    search.has_sparse_centres = origins_.empty() && seem_sparse(search.pass.centres);
    has_ties_ = has_ties_ || search.has_sparse_centres;
    if (has_ties_) search.notes = describe(search.pass, notes);
    constexpr i64 kRowsPerSparseLook = 32;  // That repay another look at such centres.
    constexpr i64 kRowsPerLook = 1000;
    const bool may_tie = search.has_sparse_centres
                             ? rows >= kRowsPerSparseLook
                             : rows >= kRowsPerLook && !search.has_whole_centres;
    if (may_tie && !Recorder::current()) {
      notes.exact_norms = {job_.queue, job_.clusters};
      search.exact_scores = {search.pass.centres, job_.frame.origin.data(),
                             notes.exact_norms.view()};
    }
    const SearchTally first =
        is_direct ? launch(search, direct, rows, direct_slicer_) : filter(search);
    if (!is_direct && used == Scoring::tiles && !repays_tiles(first)) scoring_ = Scoring::integer;
    const bool is_crowded = 4 * first.crowded > first.searched;
    if (std::exchange(has_ties_, has_ties_ && is_crowded) || first.crowded == 0) return;

    search.takes_only_crowded = true;
    i64 left = first.crowded;
    if (!is_direct && is_crowded && adopt_regions()) {
      if (rows < gaps_.size()) return;  // The probe's rows have no regions, and need no labels.
      left = filter(search).crowded;
      if (left == 0) return;
    }
    // Only ties need the notes, which cost as much as a direct search of some hundred rows. And a
    // few crowded rows seldom tie.
    constexpr i64 kRowsPerNotes = 400;
    i64 tied = left;
    if (!is_direct && left <= std::max(first.searched / 16, kRowsPerNotes))
      tied = launch(search, direct, left, direct_slicer_).crowded;
    if (tied > 0) {
      search.notes = describe(search.pass, notes);
      tied = launch(search, direct, tied, direct_slicer_).crowded;
    }
    has_ties_ = 4 * tied > first.searched && 8 * (left - tied) < tied && origins_.empty();
    if (is_direct || (used == Scoring::tiles ? 12 : 3) * (left - tied) <= first.searched) return;
    // So many second searches cost more than the filter saves.
    if (used == Scoring::tiles) {
      scoring_ = Scoring::integer;
    } else if (is_same<T, double> && has_float_scores()) {
      scoring_ = Scoring::native;
      narrows_ = false;
    } else {
      direct_passes_ = kDirectPasses;
    }
  }

  // Whether measuring the candidates took less time than integers would have added to the scores.
  bool repays_tiles(const SearchTally& tally) const {
    constexpr double kSlowdown = 14;   // Of a distance, against what is saved on a score.
    constexpr double kOverhead = 200;  // Of a distance, in columns.
    const double columns = job_.data.columns();
    return kSlowdown * (columns + kOverhead) * static_cast<double>(tally.measured) <=
           columns * job_.clusters * static_cast<double>(tally.searched);
  }

  bool has_float_scores() const {
    return scoring_ != Scoring::direct &&
           (scoring_ != Scoring::native || is_same<T, float> || narrows_);
  }

  // Fills the drifts. If it renews the gaps too, nothing is left for the search to subtract.
  SMALT_PLANNING void update_drifts(const Search& search) {
    constexpr i64 kFewestClusters = 64;
    constexpr double kLeastProducts = 0x1p25;
    const Queue& queue = job_.queue;
    const kmeans::Centres<T>& centres = search.pass.centres;
    if (!kmeans::is_running(search.pass.progress)) return;
    // With so few rows the drifts would cost more than they save.
    if (gaps_.size() < kFewestRowsWithGaps) return queue.fill(gaps_.data(), 0, gaps_.bytes());
    const Buffer<T> before = std::exchange(previous_, Buffer<T>(queue, centres.values.size()));
    if (before.size() == 0)
      return queue.copy(previous_.data(), centres.values.data(), previous_.bytes());
    const Buffer<T> moves(queue, centres.count);
    const kmeans::Data<T> previous{
        before.matrix(centres.count, centres.columns), {}, job_.frame.scale, 1};
    queue.launch(MeasureMoves<T>{centres, previous, moves.view(), previous_.view()},
                 kmeans::shape_for_tasks(job_.device(), centres.count, centres.values.size()));
    queue.launch(
        kmeans::MeasureDrift<T>{
            .pass = search.pass, .drifts = drifts_.view(), .moves = moves.view()},
        {});

    const bool may_renew =
        centres.count >= kFewestClusters && search.pass.labels[0] >= 0 &&
        static_cast<double>(gaps_.size()) * centres.values.size() >= kLeastProducts &&
        has_float_scores() && direct_passes_ == 0 && origins_.empty() && !Recorder::current();
    if (may_renew)
      renew_gaps(search, {before.view(), centres.count, centres.columns}, moves.view());
  }

  SMALT_PLANNING void renew_gaps(const Search& search, const kmeans::Centres<T>& before,
                                 View<const T> moves) {
    const kmeans::Pass<T>& pass = search.pass;
    std::vector<T> sorted(moves.data(), moves.data() + moves.size());
    std::sort(sorted.begin(), sorted.end());
    const std::optional<T> calm_move = best_calm_move(search, sorted);
    if (!calm_move) return;
    std::vector<i32> movers;
    std::vector<i32> places(moves.size(), -1);
    for (i32 centre = 0; centre < moves.size(); ++centre) {
      if (moves[centre] <= *calm_move) continue;
      places[centre] = static_cast<i32>(movers.size());
      movers.push_back(centre);
    }
    if (movers.empty()) return;

    const auto packed = PackedCentres<float>::of(job_.queue, scoring_, pass.centres, job_.frame,
                                                 {movers.data(), std::ssize(movers)});
    slicer_.run(job_.queue, job_.poll, gaps_.size(), [&](i64 first, i64 count) {
      const Search part = search.slice(first, count);
      LaunchShape shape = shape_for_rows(count, packed.values.size());
      shape.scratch_bytes = RenewGaps<T>::scratch_bytes(before.columns, packed.filter.count);
      job_.queue.launch(kernel_for<RenewGaps<T>>(scoring_),
                        RenewGaps<T>{part.pass.data,
                                     part.pass.labels,
                                     part.hamerly,
                                     job_.frame,
                                     pass.centres,
                                     before,
                                     moves,
                                     {places.data(), moves.size()},
                                     packed.filter,
                                     *calm_move},
                        shape);
    });
    job_.queue.fill(drifts_.data() + 1, 0, moves.size() * i64{sizeof(T)});
  }

  // Judges from a sample of the gaps which of the sorted moves should be the longest that is calm.
  // Fewer movers are quicker to score, but the others then use up more of each gap.
  std::optional<T> best_calm_move(const Search& search, const std::vector<T>& moves) const {
    constexpr i64 kSample = 256;
    std::vector<T> due;
    for (i64 i = 0; i < kSample; ++i) {
      const i64 row = i * gaps_.size() / kSample;
      const T gap = search.hamerly.gaps[row];
      if (gap > 0 && !(search.hamerly.after_pass(gap, search.pass.labels[row]) > 0))
        due.push_back(gap);
    }
    // In scores for one row: the two distances, and packing the rows whose gaps are not renewed.
    const i64 overhead = (scoring_ == Scoring::tiles ? 4 : 1) * (32 + 1024 / job_.data.columns());
    const i64 worthwhile = std::ssize(moves) * 4 / 5 - overhead;
    std::optional<T> best;
    T most_saved = 0;
    for (i64 movers = Filter<float>::kCentres; movers < worthwhile; movers += movers / 4) {
      const T calm_move = moves[moves.size() - 1 - movers];
      T left = 0;
      for (const T gap : due) left += std::max(1 - calm_move / gap, T{0});
      if (left * (worthwhile - movers) <= most_saved) continue;
      most_saved = left * (worthwhile - movers);
      best = calm_move;
    }
    return best;
  }

  // Gives an origin each to groups of rows that lie far apart, if there are such. It looks once.
  SMALT_PLANNING bool adopt_regions() {
    constexpr i64 kRowsPerRegion = 64;  // That repay packing the centres for it.
    const i64 rows = gaps_.size();
    constexpr int kFewestClusters = 48;    // With fewer, direct differences are as quick.
    constexpr i64 kFewestPairs = 100'000;  // That repay the distances among a sample.
    if (std::exchange(has_sought_regions_, true) || rows < 4 * kRowsPerRegion ||
        rows * job_.clusters < kFewestPairs || job_.clusters < kFewestClusters)
      return false;
    std::optional<kmeans::Regions<T>> found = kmeans::find_regions(job_);
    if (!found || rows * job_.data.columns() < kRowsPerRegion * std::ssize(found->origins))
      return false;
    origins_ = std::move(found->origins);
    regions_ = Buffer<u8>(job_.queue, rows);
    job_.queue.launch(kmeans::FindRegions<T>{job_.data.rows,
                                             {origins_.data(), std::ssize(origins_)},
                                             found->scale,
                                             found->reach(),
                                             regions_.view()},
                      shape_for_items(job_.device(), rows, job_.data.columns()));
    return true;
  }
  i64 region_count() const { return std::max<i64>(std::ssize(origins_) / job_.data.columns(), 1); }

  // Searches the rows of each region in its own frame. All frames have one scale, as gaps need.
  SMALT_PLANNING SearchTally filter(Search search) {
    const int columns = job_.data.columns();
    search.regions = regions_.view();
    SearchTally total;
    for (; search.region < region_count(); ++search.region) {
      if (!origins_.empty())
        search.frame.origin = {&origins_[i64{search.region} * columns], columns};
      const auto in = [&]<class S>(S /*type*/) {
        const auto packed =
            PackedCentres<S>::of(job_.queue, scoring_, search.pass.centres, search.frame);
        packed.exclude(excluded(), columns);
        return launch(search, packed.filter, search.pass.labels.size(), slicer_);
      };
      total = total + (has_float_scores() ? in(float{}) : in(T{}));
    }
    return total;
  }

  SMALT_PLANNING kmeans::CentreNotes<T> describe(const kmeans::Pass<T>& pass, Notes& memory) const {
    using Describe = kmeans::DescribeCentres<T>;
    const Queue& queue = job_.queue;
    const kmeans::Centres<T>& centres = pass.centres;
    memory.squares = {queue, centres.count};
    memory.duplicates = Buffer<u32>::zeros(queue, centres.count);
    const auto table = Buffer<u32>::zeros(queue, Describe::table_size(centres.count));
    const kmeans::CentreNotes<T> notes{memory.squares.view(), memory.duplicates.view()};
    queue.launch(Describe{pass.progress,
                          Matrix::row_major(centres.values.data(), centres.count, centres.columns),
                          job_.frame, notes, table.view()},
                 kmeans::shape_for_tasks(job_.device(), centres.count, 4 * centres.values.size()));
    return notes;
  }

  // At most `due` of the rows will be searched.
  template <class S>
  SMALT_PLANNING SearchTally launch(const Search& whole, const Filter<S>& filter, i64 due,
                                    kmeans::Slicer& slicer) const {
    using Kernel = FilterAndAssign<T, S>;
    SearchTally total;
    slicer.run(job_.queue, job_.poll, whole.pass.labels.size(), [&](i64 first, i64 count) {
      Kernel part{whole.slice(first, count), filter};
      const i64 searched = std::min(count, due);
      LaunchShape shape = shape_for_rows(searched, whole.pass.centres.values.size());
      shape.scratch_bytes = Kernel::scratch_bytes(job_.data.columns(), job_.clusters);
      const i64 room =
          std::min(kMostGathered, job_.device().scratchpad_bytes - shape.scratch_bytes);
      if (kmeans::local_sums_bytes(part.pass.slice(0, searched), shape.groups, room) > 0) {
        shape.scratch_bytes += std::min(SumsUpdater<T>::scratch_bytes(part.pass), room);
      }
      // A replay could not decide on a second search, so a recorded first one leaves it no rows.
      std::vector<SearchTally> tallies(Recorder::current() ? 0 : shape.groups);
      part.tallies = {tallies.data(), std::ssize(tallies)};
      job_.queue.launch(kernel_for<Kernel>(filter.scoring), part, shape);
      total = std::reduce(tallies.begin(), tallies.end(), total);
    });
    return total;
  }

  // For rows that each meet so many of the centres' values.
  LaunchShape shape_for_rows(i64 rows, i64 values) const {
    return kmeans::shape_for_tasks(job_.device(), ceil_div(rows, ScorerShape<T>::kRows),
                                   rows * (values / kLanes<T> + 8));
  }

  static constexpr i64 kFewestRowsWithGaps = 64;

  const kmeans::Job<T>& job_;
  Scoring scoring_;
  bool narrows_;           // Whether native scores are in float32, whatever T is.
  int direct_passes_ = 0;  // That are still to skip the filter.
  Buffer<T> gaps_;
  Buffer<T> drifts_;
  Buffer<T> previous_;  // The last pass's centres.
  std::vector<u8> touched_;
  Copies copies_;  // Among this pass's centres.
  bool has_probed_ = false;
  bool has_ties_ = false;  // Whether so many rows tie that the first stage should settle them.
  bool has_sought_regions_ = false;
  std::vector<T> origins_;  // Of the regions, if there are several.
  Buffer<u8> regions_;      // Of the rows.
  kmeans::Slicer slicer_;
  kmeans::Slicer direct_slicer_;
  kmeans::Slicer move_slicer_;
};

}  // namespace smalt::cpu
