// Scores some rows again, to list their survivors one by one.
//
// A shortlist can name only two runs of each part. If more survive, every run's centres become
// candidates, though few of them are survivors. By then the row's threshold is known, so a second
// GEMM needs no minima, and can just compare each score with it. Its scores round differently, but
// the bound holds for them too.
#pragma once

#include "backends/cuda/kmeans/epilogue.cuh"

namespace smalt::cuda {

// A block gathers 32 rows into shared memory, and its warps take the centres in turns, 32 at a
// time, straight from global memory. Then a team resolves each row.
template <class T>
struct RescoreRows : RescoreArguments<T> {
  using Base = RescoreArguments<T>;
  using Base::blocks, Base::centres, Base::centres_per_tile, Base::crowd, Base::kPitch, Base::kRows,
      Base::pass, Base::rows, Base::rows_per_tile, Base::thresholds, Base::wanted;
  using Shared = typename Base::Shared;
  using Team = Lanes<kSearchThreads / kRows>;

  SMALT_INLINE void operator()(Group& group) const {
    if (!kmeans::is_running(pass.progress)) return;
    const kmeans::Spans tasks{wanted.count[0], kRows};
    if (group.index() >= tasks.count()) return;
    Shared& shared = group.scratch<Shared>(1)[0];
    const View<kmeans::HalfBlock> staged = group.scratch<kmeans::HalfBlock>(blocks * kPitch);
    kmeans::LabelWriter<T> writer(group, pass);
    const int slot = group.rank() / Team::kSize;
    for (const i64 task : group.tasks(tasks.count())) {
      const u32 row = wanted.rows[tasks.first(task) + min(i64{slot}, tasks.size(task) - 1)];
      for (const int block : kmeans::team_columns<Team>(blocks)) {
        staged[block * kPitch + slot] = rows[tile_block(row, block, blocks, rows_per_tile)];
      }
      if (Team::rank() == 0) {
        shared.thresholds[slot] = thresholds[row];
        shared.counts[slot] = 0;
      }
      group.barrier();
      const int places = round_up(pass.centres.count, kPermutedCentres);
      for (const int first : Range(group.rank() / 32 * kStep, places, kSearchWarps * kStep)) {
        list_survivors(group, staged, first, shared);
      }
      group.barrier();
      const Listed survivors{shared.survivors[slot], shared.counts[slot]};
      const bool is_real = slot < tasks.size(task);
      if (is_real && survivors.size > Base::kMostSurvivors) {
        if (Team::rank() == 0) crowd.add(group, row);
      } else if (is_real) {
        const int label = kmeans::nearest<Team>(pass.data, row, pass.centres, survivors);
        writer.template assign<Team>(row, label);
      }
      group.barrier();
    }
    writer.finish();
  }

 private:
  static constexpr int kStep = 32;

  struct Listed {
    const i32* centres;
    int size;

    template <class Visit>
    SMALT_INLINE void for_each(int /*count*/, const Visit& visit) const {
#pragma unroll 1
      for (int i = 0; i < size; ++i) visit(centres[i]);
    }
  };

  struct alignas(16) Words {
    u32 of[4];
  };

  // For the centres at kStep places of their copy. The order along K does not matter if both
  // operands share it, so a lane loads 8 adjacent columns at once, and uses them in two MMAs.
  SMALT_INLINE void list_survivors(const Group& group, View<const kmeans::HalfBlock> staged,
                                   int first, Shared& shared) const {
    const int line = lane() / 4;
    const auto* left = reinterpret_cast<const Words*>(staged.data()) + line;
    const auto* right = reinterpret_cast<const Words*>(
        &centres[tile_block(first + line, 0, blocks, centres_per_tile)]);
    float scores[kRows / 16][kStep / 8][4] = {};
#pragma unroll 2
    for (int start = 0; start < blocks; start += 4) {
      const int block = min(start + lane() % 4, blocks - 1);
      Words a[kRows / 8];
      SMALT_UNROLL
      for (int i = 0; i < kRows / 8; ++i) {
        a[i] = start + lane() % 4 < blocks ? left[block * kPitch + 8 * i] : Words{};
      }
      SMALT_UNROLL
      for (int n = 0; n < kStep / 8; ++n) {
        const Words b = right[block * centres_per_tile + 8 * n];
        SMALT_UNROLL
        for (int m = 0; m < kRows / 16; ++m) {
          SMALT_UNROLL
          for (int w = 0; w < 4; w += 2) {
            const u32 fragment[4] = {a[2 * m].of[w], a[2 * m + 1].of[w], a[2 * m].of[w + 1],
                                     a[2 * m + 1].of[w + 1]};
            mma_m16n8k16<Half>(scores[m][n], fragment, b.of + w);
          }
        }
      }
    }
    SMALT_UNROLL
    for (int i = 0; i < kRows / 8; ++i) {
      const int slot = 8 * i + line;
      const float threshold = shared.thresholds[slot];
      u32 found = 0;
      SMALT_UNROLL
      for (int j = 0; j < kStep / 4; ++j) {
        found |= u32{!(scores[i / 2][j / 2][i % 2 * 2 + j % 2] > threshold)} << j;
      }
      for (; found != 0; found &= found - 1) {
        const int j = __ffs(found) - 1;
        const int centre = centre_at(first + j / 2 * 8 + lane() % 4 * 2 + j % 2);
        if (centre >= pass.centres.count) continue;
        const int at = group.atomic_add(View<i32>{shared.counts, kRows}, slot, 1);
        if (at >= Base::kMostSurvivors) break;
        shared.survivors[slot][at] = centre;
      }
    }
  }
};

}  // namespace smalt::cuda
