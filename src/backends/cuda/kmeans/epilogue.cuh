// The epilogue of the tensor-core searches. It reduces the GEMM's accumulators to a few minima in
// registers, so no score is ever stored. A row whose only surviving centre is its present one needs
// nothing more. Any other is appended to a list for ResolveRows.
//
// kmeans::Shortlist explains slots, runs and parts. Here a part is one of the four lanes that share
// a row of the accumulator, and a run is the 16 scores which that lane holds among 64 centres.
#pragma once

#include "backends/cuda/kmeans/warp.cuh"
#include "backends/cuda/ptx/warpgroup.cuh"

namespace smalt::cuda {

// The float16 copies lie in global memory just as the GEMM reads them from shared memory:
// [tile][block of 8 columns][point]. Any range of a tile's columns is then contiguous, so a 1-D TMA
// copy loads it, with no tensor map.
SMALT_INLINE i64 tile_block(i64 point, int block, int blocks, int points_per_tile) {
  return (point / points_per_tile * blocks + block) * points_per_tile + point % points_per_tile;
}

template <int Points>
struct TileLayout {
  static SMALT_INLINE i64 block(i64 point, int block, int blocks) {
    return tile_block(point, block, blocks, Points);
  }
};

// Loads a warp's A fragments from a copy in TileLayout<16>. Each 8 x 8 core matrix is one word for
// each lane, and they lie in the order of the registers, so every load is coalesced.
template <int Columns>
SMALT_INLINE Fragment<Columns> load_fragments(View<const kmeans::HalfBlock> rows, u32 first_row) {
  const u32* words = reinterpret_cast<const u32*>(rows.data() + i64{first_row} * (Columns / 8));
  Fragment<Columns> packed;
  SMALT_UNROLL
  for (int core = 0; core < Columns / 4; ++core) packed.pair[core] = words[32 * core + lane()];
  return packed;
}

// An accumulator fragment gives a lane two adjacent centres out of every eight. So centres are
// permuted within each 64, such that a lane's 16 scores belong to 16 consecutive centres.
inline constexpr int kPermutedCentres = 64;

template <int Points>
struct CentreLayout {
  static SMALT_INLINE i64 block(i64 centre, int block, int blocks) {
    const i64 place = centre / 64 * 64 + centre % 16 / 2 * 8 + centre % 64 / 16 * 2 + centre % 2;
    return TileLayout<Points>::block(place, block, blocks);
  }
};

// The inverse of that permutation.
SMALT_INLINE int centre_at(int place) {
  return place / 64 * 64 + place % 8 / 2 * 16 + place % 64 / 8 * 2 + place % 2;
}

// What one lane keeps of one row's scores: the minimum of each slot, and the three least minima of
// runs.
//
// Scores are kept as keys. A key is the bits of score + FilterBound::score_offset, which is
// positive, so keys order as integers, and Hopper takes the minimum of three integers in one
// instruction. The low bits of a run's key are replaced by the run's number, so the minimum brings
// its index with it.
template <int RunCount>
class KeyMinima {
 public:
  using Entry = TensorArguments::Entry;
  static constexpr int kSlots = TensorArguments::kSlots;

  SMALT_INLINE explicit KeyMinima(float offset) : offset_(offset) {
    for (i32& least : slots_) least = kNoKey;
    for (i32& least : runs_) least = kNoKey;
  }

  // Takes in the next `Runs` runs, which are one or two. score(run, slot) counts runs from 0.
  template <int Runs, class Score>
  SMALT_INLINE void add_runs(int first_run, const Score& score) {
    i32 least[2] = {kNoKey, kNoKey};
    SMALT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      SMALT_UNROLL
      for (int run = 0; run < Runs; ++run) {
        const i32 key = key_of(score(run, slot));
        slots_[slot] = ::min(slots_[slot], key);
        least[run] = ::min(least[run], key);
      }
    }
    SMALT_UNROLL
    for (int run = 0; run < Runs; ++run)
      least[run] = (least[run] & ~kNumberBits) | (first_run + run);
    // Merge the two new keys into the sorted three, without branches.
    const i32 lower = ::min(least[0], least[1]);
    const i32 higher = ::max(least[0], least[1]);
    runs_[2] = ::min(::min(runs_[2], ::max(runs_[1], lower)), ::max(runs_[0], higher));
    runs_[1] = ::min(::min(runs_[1], higher), ::max(runs_[0], lower));
    runs_[0] = ::min(runs_[0], lower);
  }

  SMALT_INLINE i32 best_run() const { return runs_[0]; }

  // Turns a run's key back into a score. Its low bits were lost to the number, so this rounds up: a
  // threshold from too high a score is only looser.
  static SMALT_INLINE float upper_bound_of(i32 run, float offset) {
    return __fsub_ru(bit_cast<float>((run | kNumberBits) + 1), offset);
  }
  // Rounding is monotonic, so a score whose key exceeds key_of(limit) itself exceeds the limit.
  SMALT_INLINE i32 key_of(float score) const { return bit_cast<i32>(score + offset_); }

  // A bit for each slot that holds a survivor.
  SMALT_INLINE u32 surviving_slots(i32 limit) const {
    float slots[kSlots];
    SMALT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) slots[slot] = bit_cast<float>(slots_[slot]);
    return slots_within(slots, bit_cast<float>(limit));
  }

  // Whether this part has a survivor other than `label`.
  SMALT_INLINE bool may_change(u32 label, int part, u32 slots, i32 limit) const {
    const u32 named = number_of(0) * TensorArguments::kParts + part;
    const bool holds_label = (label / kSlots == named) & !survives(1, limit);
    return (slots & ~(u32{holds_label} << label % kSlots)) != 0;
  }

  // Names the one or two surviving runs. If the third survives too, any run may.
  SMALT_INLINE u32 shortlist_word(u32 slots, i32 limit) const {
    if (survives(2, limit)) return Entry::part_word(slots, Entry::kEveryRun, Entry::kNoRun);
    return Entry::part_word(slots, name_of(0), survives(1, limit) ? name_of(1) : Entry::kNoRun);
  }

 private:
  static constexpr i32 kNoKey = 0x7fffffff;
  static constexpr i32 kNumberBits = [] {
    i32 bits = 0;
    while (bits < RunCount - 1) bits = 2 * bits + 1;
    return bits;
  }();

  SMALT_INLINE u32 number_of(int place) const { return runs_[place] & kNumberBits; }
  SMALT_INLINE u32 name_of(int place) const { return number_of(place) % Entry::kRunNames; }
  SMALT_INLINE bool survives(int place, i32 limit) const {
    return place < RunCount && runs_[place] <= (limit | kNumberBits);
  }

  float offset_;
  i32 slots_[kSlots];
  i32 runs_[3];
};

// Filters a warp's 16 rows at a time, against `CentreTiles` tiles of `Centres` centres. As in the
// accumulator, lanes 4r to 4r + 3 share row r, the upper, and row r + 8, the lower. Even lanes
// compute the upper row's offset and threshold, odd lanes the lower's, and they swap them by
// shuffles. With `Narrow` rows this epilogue takes longer than the GEMM, and every operation
// counts.
template <int Centres, int CentreTiles, bool Narrow = false>
class FilterEpilogue {
 public:
  struct RowInputs {
    kmeans::RowRounding rounding;
    i32 labels[2];
  };

  SMALT_INLINE FilterEpilogue(const Group& group, const TensorArguments& arguments)
      : arguments_(arguments),
        extremes_{arguments.extremes[0], arguments.extremes[1]},
        list_(list_of(group)),
        entries_(&arguments.lists.words[list_ * arguments.lists.capacity]) {}

  // This lane's loads from global memory. Callers issue them a tile ahead, to hide their latency.
  SMALT_INLINE RowInputs inputs(u32 first_row) const {
    const u32 row = first_row + lane() / 4;
    const auto last = static_cast<u32>(arguments_.labels.size() - 1);
    return {arguments_.roundings[row + lane() % 2 * 8],
            {arguments_.labels[min(row, last)], arguments_.labels[min(row + 8, last)]}};
  }

  // Calls score(accumulator, tile) to run the GEMM for each tile of centres in turn.
  template <class Score>
  SMALT_INLINE void filter_rows(u32 first_row, const RowInputs& inputs, const Score& score) {
    const float offset = arguments_.bound.score_offset(inputs.rounding.norm);
    const float other = __shfl_xor_sync(~0U, offset, 1);
    Row rows[2] = {Row(is_odd() ? other : offset), Row(is_odd() ? offset : other)};
#pragma unroll 1
    for (int tile = 0; tile < CentreTiles; ++tile) {
      Accumulator<Centres> scores;
      score(scores, tile);
      // Each block of 8 centres has 4 accumulator registers: 2 of the upper row, 2 of the lower.
      SMALT_UNROLL
      for (int first = 0; first < kRuns; first += 2) {
        SMALT_UNROLL
        for (int half = 0; half < 2; ++half) {
          rows[half].template add_runs<min(kRuns, 2)>(tile * kRuns + first, [&](int run, int slot) {
            return scores.value[((first + run) * 8 + slot / 2) * 4 + 2 * half + slot % 2];
          });
        }
      }
    }
    append_shortlists(first_row + lane() / 4, inputs, offset, rows);
  }

  SMALT_INLINE void finish() const {
    if (lane() == 0) arguments_.lists.lengths[list_] = listed_;
  }

 private:
  using Entry = TensorArguments::Entry;
  static constexpr int kParts = TensorArguments::kParts;
  static constexpr int kRuns = Centres / (TensorArguments::kSlots * kParts);
  static constexpr bool kMayRescore = Centres * CentreTiles >= TensorArguments::kFewestRescored;
  using Row = KeyMinima<kRuns * CentreTiles>;

  // The shuffle tells the compiler that the warp agrees, which saves registers.
  static SMALT_INLINE u32 list_of(const Group& group) {
    return __shfl_sync(~0U, (static_cast<u32>(group.index()) * blockDim.x + threadIdx.x) / 32, 0);
  }
  static SMALT_INLINE bool is_odd() { return lane() % 2 != 0; }

  SMALT_INLINE void append_shortlists(u32 upper, const RowInputs& inputs, float offset,
                                      const Row (&rows)[2]) {
    // Phase 1: reduce each row's best key over its four lanes, and compute its threshold.
    i32 best = is_odd() ? rows[1].best_run() : rows[0].best_run();
    best = min(best, __shfl_xor_sync(~0U, is_odd() ? rows[0].best_run() : rows[1].best_run(), 1));
    best = min(best, __shfl_xor_sync(~0U, best, 2));
    const float own = arguments_.bound.template threshold<Narrow>(
        Row::upper_bound_of(best, offset), inputs.rounding.norm, inputs.rounding.residual,
        extremes_);
    const float other = __shfl_xor_sync(~0U, own, 1);

    const int part = lane() % kParts;
    SMALT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 row = upper + 8 * half;
      // Phase 2: vote on which rows have a survivor other than their label.
      const float threshold = is_odd() == (half == 1) ? own : other;
      const i32 limit = rows[half].key_of(threshold);
      const u32 slots = rows[half].surviving_slots(limit);
      const bool is_listed = rows[half].may_change(inputs.labels[half], part, slots, limit);
      u32 votes =
          __ballot_sync(~0U, (row < static_cast<u32>(arguments_.labels.size())) & is_listed);
      if (votes == 0) continue;
      // Phase 3: compact those rows into the warp's list. Each of four lanes writes its own word.
      votes = (votes | votes >> 1 | votes >> 2 | votes >> 3) & 0x11111111U;  // A bit for each row.
      if ((votes >> (lane() - part) & 1) != 0) {
        u32* entry = entries_ + i64{listed_ + ballot_rank(votes, lane() - part)} * Entry::kWords;
        if (part == 0) entry[0] = row;
        if (kMayRescore && part == 1 && !arguments_.thresholds.empty())
          arguments_.thresholds[row] = threshold;
        entry[1 + part] = rows[half].shortlist_word(slots, limit);
      }
      listed_ += __popc(votes);
    }
  }

  const TensorArguments& arguments_;
  kmeans::CentreExtremes<float> extremes_;
  u32 list_;
  u32* entries_;
  int listed_ = 0;
};

}  // namespace smalt::cuda
