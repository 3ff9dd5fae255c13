// What the searches on tensor cores do with their scores: rows that are in doubt or have changed
// cluster go on a list for kmeans::SettleShortlists.
#pragma once

#include "backends/cuda/kernels/kmeans_warp.hpp"
#include "backends/cuda/kernels/warpgroup.hpp"

namespace smalt::cuda {

// The copies lie in global memory as the products want them, so that any run of a tile's columns is
// contiguous: [tile][block of 8 columns][point].
template <int Points>
struct TileLayout {
  static SMALT_INLINE i64 block(i64 point, int block, int blocks) {
    return (point / Points * blocks + block) * Points + point % Points;
  }
};

// Centres are also shuffled within each 64, so that a thread's scores are of 16 consecutive ones.
template <int Points>
struct CentreLayout {
  static SMALT_INLINE i64 block(i64 centre, int block, int blocks) {
    const i64 place = centre / 64 * 64 + centre % 16 / 2 * 8 + centre % 64 / 16 * 2 + centre % 2;
    return TileLayout<Points>::block(place, block, blocks);
  }
};

// One thread's knowledge of one row's scores: the least in each slot, and the three least runs. A
// score near the best lies in both such a slot and such a run.
//
// A score's key is the bits of its sum with the row's FilterBound::lift. Keys order as integers,
// of which Hopper takes the least of three in one instruction. A run's key ends in its number.
template <int RunCount>
class RowSieve {
 public:
  using Entry = TensorArguments::Entry;
  static constexpr int kSlots = TensorArguments::kSlots;

  SMALT_INLINE explicit RowSieve(float lift) : lift_(lift) {
    for (i32& least : slots_) least = kNoKey;
    for (i32& least : runs_) least = kNoKey;
  }

  // Takes score(0 or 1, slot) for the next `Runs` runs, which are one or two.
  template <int Runs, class Score>
  SMALT_INLINE void see(int first_run, const Score& score) {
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
    const i32 lower = ::min(least[0], least[1]);
    const i32 higher = ::max(least[0], least[1]);
    runs_[2] = ::min(::min(runs_[2], ::max(runs_[1], lower)), ::max(runs_[0], higher));
    runs_[1] = ::min(::min(runs_[1], higher), ::max(runs_[0], lower));
    runs_[0] = ::min(runs_[0], lower);
  }

  SMALT_INLINE i32 best_run() const { return runs_[0]; }

  // No less than the best score in that run.
  static SMALT_INLINE float ceiling_of(i32 run, float lift) {
    return __fsub_ru(bit_cast<float>((run | kNumberBits) + 1), lift);
  }
  // Rounding keeps the order, so a score whose key is above this one's is above `score`.
  SMALT_INLINE i32 key_of(float score) const { return bit_cast<i32>(score + lift_); }

  // A bit for each slot that holds a survivor.
  SMALT_INLINE u32 surviving_slots(i32 limit) const {
    float slots[kSlots];
    SMALT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) slots[slot] = bit_cast<float>(slots_[slot]);
    return slots_within(slots, bit_cast<float>(limit));
  }

  // Whether this part has a survivor other than `label`.
  SMALT_INLINE bool disputes(u32 label, int part, u32 slots, i32 limit) const {
    const u32 named = number_of(0) * TensorArguments::kParts + part;
    const bool holds_label = (label / kSlots == named) & !survives(1, limit);
    return (slots & ~(u32{holds_label} << label % kSlots)) != 0;
  }

  SMALT_INLINE u32 word(u32 slots, i32 limit) const {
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

  float lift_;
  i32 slots_[kSlots];
  i32 runs_[3];
};

// Sifts a warp's 16 rows at a time, for centres in tiles of `Centres`. Four lanes share an upper
// row and the lower one 8 on, and odd lanes find the lower's threshold.
template <int Centres, int CentreTiles>
class Sieve {
 public:
  struct RowFacts {
    kmeans::RowRounding rounding;
    i32 labels[2];
  };

  SMALT_INLINE explicit Sieve(const TensorArguments& arguments)
      : given_(arguments), most_{arguments.extremes[0], arguments.extremes[1]} {}

  SMALT_INLINE RowFacts facts(u32 first_row) const {
    const u32 row = first_row + lane() / 4;
    const auto last = static_cast<u32>(given_.labels.size() - 1);
    return {given_.roundings[row + lane() % 2 * 8],
            {given_.labels[min(row, last)], given_.labels[min(row + 8, last)]}};
  }

  // Calls score(sums, tile) for each tile of centres in turn.
  template <class Score>
  SMALT_INLINE void sift(u32 first_row, const RowFacts& facts, const Score& score) {
    const float lift = given_.bound.lift(facts.rounding.norm);
    const float other = __shfl_xor_sync(~0U, lift, 1);
    Row rows[2] = {Row(is_odd() ? other : lift), Row(is_odd() ? lift : other)};
#pragma unroll 1
    for (int tile = 0; tile < CentreTiles; ++tile) {
      Accumulator<Centres> scores;
      score(scores, tile);
      SMALT_UNROLL
      for (int first = 0; first < kRuns; first += 2) {
        SMALT_UNROLL
        for (int half = 0; half < 2; ++half) {
          rows[half].template see<min(kRuns, 2)>(tile * kRuns + first, [&](int run, int slot) {
            return scores.value[((first + run) * 8 + slot / 2) * 4 + 2 * half + slot % 2];
          });
        }
      }
    }
    list_open_rows(first_row + lane() / 4, facts, lift, rows);
  }

  SMALT_INLINE void finish() const {
    if (lane() == 0) given_.lists.lengths[list()] = listed_;
  }

 private:
  using Entry = TensorArguments::Entry;
  static constexpr int kParts = TensorArguments::kParts;
  static constexpr int kRuns = Centres / (TensorArguments::kSlots * kParts);
  using Row = RowSieve<kRuns * CentreTiles>;

  static SMALT_INLINE bool is_odd() { return lane() % 2 != 0; }
  static SMALT_INLINE i64 list() { return (blockIdx.x * blockDim.x + threadIdx.x) / 32; }

  SMALT_INLINE void list_open_rows(u32 upper, const RowFacts& facts, float lift,
                                   const Row (&rows)[2]) {
    i32 best = is_odd() ? rows[1].best_run() : rows[0].best_run();
    best = min(best, __shfl_xor_sync(~0U, is_odd() ? rows[0].best_run() : rows[1].best_run(), 1));
    best = min(best, __shfl_xor_sync(~0U, best, 2));
    const float own = given_.bound.threshold(Row::ceiling_of(best, lift), facts.rounding.norm,
                                             facts.rounding.residual, most_);
    const float other = __shfl_xor_sync(~0U, own, 1);

    const int part = lane() % kParts;
    SMALT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 row = upper + 8 * half;
      const i32 limit = rows[half].key_of(is_odd() == (half == 1) ? own : other);
      const u32 slots = rows[half].surviving_slots(limit);
      const bool disputed = rows[half].disputes(facts.labels[half], part, slots, limit);
      u32 open = __ballot_sync(~0U, (row < static_cast<u32>(given_.labels.size())) & disputed);
      if (open == 0) continue;
      open = (open | open >> 1 | open >> 2 | open >> 3) & 0x11111111U;  // A bit for each row.
      if ((open >> (lane() - part) & 1) != 0) {
        u32* entry = entries_ + i64{listed_ + votes_before(open, lane() - part)} * Entry::kWords;
        if (part == 0) entry[0] = row;
        entry[1 + part] = rows[half].word(slots, limit);
      }
      listed_ += __popc(open);
    }
  }

  const TensorArguments& given_;
  kmeans::CentreExtremes<float> most_;
  u32* entries_ = given_.lists.words.data() + list() * given_.lists.capacity;
  int listed_ = 0;
};

}  // namespace smalt::cuda
