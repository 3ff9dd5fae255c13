// A second search, for the rows whose shortlists ruled out little. Those are rows that tie with
// many centres, or that lie far from the frame's origin.
//
// It measures every centre by direct differences, whose errors are relative to the distances
// themselves, and is register-blocked like a GEMM. Only centres that are within those errors of the
// best go on to kmeans::nearest.
#pragma once

#include "backends/cuda/kmeans/warp.cuh"

namespace smalt::cuda {

// A block has 16 teams of 16 lanes. A team takes 4 rows, and each lane a part of the centres: 4 out
// of every 64.
template <class T>
struct SettleCrowd : CrowdArguments<T> {
  using Base = CrowdArguments<T>;
  using Base::crowd, Base::frame, Base::kQuad, Base::kSide, Base::notes, Base::pass;
  using Team = Lanes<kSide>;
  using Quad = typename Base::Quad;
  using Shared = typename Base::Shared;
  using Minima = typename Base::Minima;

  SMALT_INLINE void operator()(Group& group) const {
    if (!kmeans::is_running(pass.progress)) return;
    const i64 count = crowd.count[0];
    if (count == 0) return;
    Shared& shared = group.scratch<Shared>(1)[0];
    kmeans::LabelWriter<T> writer(group, pass);
    // A tile takes long however empty it is, so a few rows get a block each.
    const bool is_few = count <= kMostSingleRows * group.count();
    const kmeans::Spans tasks{count, is_few ? 1 : kTile};
    for (const i64 task : group.tasks(tasks.count())) {
      const auto row_at = [&](int slot) -> u32 {
        return crowd.rows[tasks.first(task) + min(i64{slot}, tasks.size(task) - 1)];
      };
      // Phase 1: sparse rows need no more than their own few columns.
      u32 open = 0;
#pragma unroll 1
      for (int r = 0; r < kQuad && team() * kQuad + r < tasks.size(task); ++r) {
        const u32 row = row_at(team() * kQuad + r);
        const int label = label_if_sparse(row, shared.columns[team()]);
        if (label >= 0) writer.template assign<Team>(row, label);
        open |= u32{label < 0} << r;
      }
      if (group.max(open) == 0) continue;

      // Phase 2: each lane finds the two least distances in its part.
      if (is_few) {
        measure_row(group, row_at(0), shared);
      } else {
        measure_tile(group, row_at, shared);
      }

      // Phase 3: the exact choice.
      for (; open != 0; open &= open - 1) {
        const int r = __ffs(open) - 1;
        const u32 row = row_at(team() * kQuad + r);
        writer.template assign<Team>(row, choose(row, shared.minima[r][threadIdx.x]));
      }
    }
    writer.finish();
  }

 private:
  static constexpr int kTile = kSide * kQuad;
  static constexpr int kMostSingleRows = 4;

  static SMALT_INLINE int team() { return threadIdx.x / kSide; }
  static SMALT_INLINE u32 team_mask() { return 0xffffU << (threadIdx.x & kSide); }

  // The centres of one part, duplicates aside.
  struct Part {
    int part;
    View<const u32> duplicates;

    template <class Visit>
    SMALT_INLINE void for_each(int count, const Visit& visit) const {
#pragma unroll 1
      for (int index = 0;; ++index) {
        const int centre = index / kQuad * kTile + part * kQuad + index % kQuad;
        if (centre >= count) return;
        if (duplicates[centre] == 0) visit(centre);
      }
    }
  };

  // Each lane holds what survives of its part: nothing, its best centre, or else all of it.
  struct Survivors {
    static constexpr int kNone = -1;
    static constexpr int kAll = -2;

    int own;
    View<const u32> duplicates;

    template <class Visit>
    SMALT_INLINE void for_each(int count, const Visit& visit) const {
#pragma unroll 1
      for (int part = 0; part < kSide; ++part) {
        const int found = __shfl_sync(team_mask(), own, part, kSide);
        if (found == kNone) continue;
        Part{part, duplicates}.for_each(found == kAll ? count : found + 1, [&](int centre) {
          if (found == kAll || centre == found) visit(centre);
        });
      }
    }
  };

  // The label, or -1 if the row is not sparse enough.
  SMALT_INLINE int label_if_sparse(u32 row, i32* columns) const {
    using Sparse = kmeans::SparseRow<T>;
    const int width = pass.data.columns();
    const int most = Sparse::most_columns(width);
    int count = 0;
    __syncwarp(team_mask());
    for (int first = 0; first < width; first += kSide) {
      const int column = first + Team::rank();
      const bool differs =
          column < width && kmeans::element<T>(pass.data.rows, row, column) != frame.origin[column];
      const u32 votes = __ballot_sync(team_mask(), differs) & team_mask();
      if (count + __popc(votes) > most) return -1;
      if (differs) columns[count + ballot_rank(votes, threadIdx.x % 32)] = column;
      count += __popc(votes);
    }
    __syncwarp(team_mask());
    const Sparse sparse{pass, frame, row, {columns, count}};
    const auto best =
        Team::reduce(sparse.best_of(Part{Team::rank(), notes.duplicates}, notes.squares),
                     [&](auto a, auto b) { return sparse.nearer(a, b); });
    return sparse.is_settled_by(best) ? best.label : -1;
  }

  // Each team measures a part, and the first team gets the results.
  SMALT_INLINE void measure_row(const Group& group, u32 row, Shared& shared) const {
    const kmeans::Data<T> data{pass.data.rows, {}, frame.scale, 1};
    Minima minima = Minima::none();
    Part{team(), notes.duplicates}.for_each(pass.centres.count, [&](int centre) {
      minima.add(centre, kmeans::distance<Team>(data, row, pass.centres[centre]));
    });
    if (Team::rank() == 0) shared.minima[0][team()] = minima;
    group.barrier();
  }

  template <class RowAt>
  SMALT_INLINE void measure_tile(const Group& group, const RowAt& row_at, Shared& shared) const {
    const int columns = pass.data.columns();
    const int clusters = pass.centres.count;
    u32 rows[kQuad];
    SMALT_UNROLL
    for (int r = 0; r < kQuad; ++r) {
      rows[r] = row_at(team() * kQuad + r);
      shared.minima[r][threadIdx.x] = Minima::none();
    }
    for (int first = 0; first < clusters; first += kTile) {
      // A team stages its own 4 rows and 4 of the centres, with a column in each lane.
      Quad staged[2];
      const auto fetch = [&](int start) {
        const int column = min(start + Team::rank(), columns - 1);
        SMALT_UNROLL
        for (int i = 0; i < kQuad; ++i) {
          staged[0].values[i] = kmeans::element<T>(pass.data.rows, rows[i], column);
          staged[1].values[i] = pass.centres[min(first + team() * kQuad + i, clusters - 1)](column);
        }
      };
      T totals[kQuad][kQuad] = {};
      fetch(0);
#pragma unroll 1
      for (int start = 0; start < columns; start += kSide) {
        group.barrier();
        SMALT_UNROLL
        for (int side = 0; side < 2; ++side) {
          for (T& value : staged[side].values) {
            value = start + Team::rank() < columns ? value * frame.scale : 0;
          }
          shared.tiles[side][Team::rank()][team()] = staged[side];
        }
        group.barrier();
        fetch(start + kSide);
        add_squares(shared, totals);
      }
      SMALT_UNROLL
      for (int c = 0; c < kQuad; ++c) {
        const int centre = first + Team::rank() * kQuad + c;
        if (centre >= clusters || notes.duplicates[centre] != 0) continue;
        SMALT_UNROLL
        for (int r = 0; r < kQuad; ++r) shared.minima[r][threadIdx.x].add(centre, totals[r][c]);
      }
    }
  }

  static SMALT_INLINE void add_squares(const Shared& shared, T (&totals)[kQuad][kQuad]) {
    T sums[kQuad][kQuad] = {};
#pragma unroll 4
    for (int column = 0; column < kSide; ++column) {
      const Quad row = shared.tiles[0][column][team()];
      const Quad centre = shared.tiles[1][column][Team::rank()];
      SMALT_UNROLL
      for (int i = 0; i < kQuad * kQuad; ++i) {
        const T difference = row.values[i / kQuad] - centre.values[i % kQuad];
        sums[i / kQuad][i % kQuad] = fma(difference, difference, sums[i / kQuad][i % kQuad]);
      }
    }
    SMALT_UNROLL
    for (int i = 0; i < kQuad * kQuad; ++i)
      totals[i / kQuad][i % kQuad] += sums[i / kQuad][i % kQuad];
  }

  SMALT_INLINE int choose(u32 row, Minima minima) const {
    const int columns = pass.data.columns();
    const T best = Team::reduce(minima.best, [](T a, T b) { return min(a, b); });
    // A square meets kSide roundings in its block of columns, and one more for each block.
    const T error = kmeans::kDistanceError<T> + columns / kSide * kmeans::Real<T>::kEpsilon;
    const T limit = best * (1 + 2 * error) + kmeans::least_reliable_square<T>(columns);
    const int own = minima.second <= limit ? Survivors::kAll
                    : minima.best <= limit ? minima.label
                                           : Survivors::kNone;
    const int votes = kmeans::team_sum<Team>(own == Survivors::kAll ? 2 : int{own >= 0});
    if (votes == 1) return kmeans::team_max<Team>(own);
    return kmeans::nearest<Team>(pass.data, row, pass.centres, Survivors{own, notes.duplicates});
  }
};

}  // namespace smalt::cuda
