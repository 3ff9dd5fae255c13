// The search for few columns, on the CUDA cores. One kernel does the whole assignment step, in
// three phases that each warp runs by itself:
//
// 1. Scan: update each row's Hamerly gap, and queue the rows whose gap is used up.
// 2. Search: each thread holds a few queued rows in registers and scores every centre. A row with a
//    survivor other than its label is queued as a shortlist.
// 3. Resolve: each thread finds one shortlist's exact label, and updates the sums.
//
// Each phase passes only a few of its rows to the next. The queues compact them, so that every
// phase runs with a full warp.
#pragma once

#include "backends/cuda/kmeans/warp.cuh"

namespace smalt::cuda {

// What a thread keeps of one row's scores, at two instructions a score: the minimum of each slot,
// and the two least minima of runs. kmeans::Shortlist explains slots and runs.
template <class T>
class ScoreMinima {
 public:
  using Entry = typename DirectArguments<T>::Entry;
  static constexpr int kSlots = DirectArguments<T>::kSlots;

  SMALT_INLINE ScoreMinima() {
    for (T& least : slots_) least = infinity<T>();
  }

  // Call for each slot of a run in order, and then call end_run.
  SMALT_INLINE void add(int slot, T score) {
    slots_[slot] = ::fmin(slots_[slot], score);
    current_run_ = slot == 0 ? score : ::fmin(current_run_, score);
  }

  SMALT_INLINE void end_run(int run) {
    second_run_ = ::fmin(second_run_, ::fmax(best_, current_run_));
    if (current_run_ < best_) number_ = run;
    best_ = ::fmin(best_, current_run_);
  }

  SMALT_INLINE T best() const { return best_; }

  // The second least score, provided that is_alone(). Every other centre differs from the best one
  // in its slot or in its run, so one of those minima has it.
  SMALT_INLINE T second(T limit) const {
    T least = second_run_;
    for (const T slot : slots_) {
      if (slot > limit) least = ::fmin(least, slot);
    }
    return least;
  }

  SMALT_INLINE u32 surviving_slots(T limit) const { return slots_within(slots_, limit); }

  // Whether exactly one centre survives.
  SMALT_INLINE bool is_alone(u32 slots, T limit) const {
    return (__popc(slots) == 1) & (second_run_ > limit);
  }

  // Whether there is a survivor other than `label`.
  SMALT_INLINE bool may_change(u32 label, u32 slots, T limit) const {
    const bool holds_label = (label / kSlots == number_) & (second_run_ > limit);
    return (slots & ~(u32{holds_label} << label % kSlots)) != 0;
  }

  SMALT_INLINE u32 shortlist_word(u32 slots, T limit) const {
    const u32 run = second_run_ > limit ? number_ % Entry::kRunNames : Entry::kEveryRun;
    return Entry::part_word(slots, run, Entry::kNoRun);
  }

 private:
  T slots_[kSlots];
  T best_ = infinity<T>();
  T second_run_ = infinity<T>();
  u32 number_ = 0;  // Of the best run.
  T current_run_;
};

// A thread searches `Rows` rows at once, so that each centre it loads serves them all. If
// `CentresFit`, the centres are first copied to shared memory.
template <class T, int Columns, int Rows, bool CentresFit>
struct DirectSearch : DirectArguments<T> {
  using Base = DirectArguments<T>;
  using Base::bound, Base::frame, Base::framed, Base::kScannedPerThread, Base::kSlots,
      Base::hamerly, Base::pass;
  using Entry = typename Base::Entry;
  using Row = ScoreMinima<T>;

  struct alignas(16) Centre {
    T values[Base::pitch(Columns)];
  };

  SMALT_INLINE void operator()(Group& group) const {
    if (!kmeans::is_running(pass.progress)) return;
    View<const T> centres = framed;
    if constexpr (CentresFit) {
      const View<T> copy = group.scratch<T>(framed.size());
      for (const int at : group.each(static_cast<int>(copy.size()))) copy[at] = framed[at];
      centres = copy;
    }
    constexpr int kQueueWords = Base::queue_words(Rows);
    const int warp = group.rank() / 32;
    u32* const words = group.scratch<u32>(kSearchWarps * kQueueWords).data() + warp * kQueueWords;
    kmeans::LabelWriter<T> writer(group, pass);

    // Run the latest phase that has a full batch. When no rows are left to scan, drain the queues.
    Stack<1> due{words};
    Stack<Entry::kWords> listed{words + Base::due_words(Rows)};
    const i64 stride = group.count() * kSearchThreads * kScannedPerThread;
    for (i64 first = (group.index() * kSearchWarps + warp) * 32 * kScannedPerThread;;
         __syncwarp()) {
      const bool ending = first >= pass.data.rows.rows;
      if (listed.size >= (ending && due.size == 0 ? 1 : 32)) {
        if (lane() < listed.size) {
          const Entry entry{{listed.from_top(lane()), Entry::kWords}};
          entry.template resolve<kmeans::Solo>(pass, writer);
        }
        listed.pop(32);
      } else if (due.size >= (ending ? 1 : 32 * Rows)) {
        search(centres.template as<const Centre>(), due, listed);
      } else if (!ending) {
        scan(static_cast<u32>(first), due);
        first += stride;
      } else {
        break;
      }
    }
    writer.finish();
  }

 private:
  static SMALT_INLINE int lane() { return threadIdx.x % 32; }

  // A warp's queue in shared memory, with entries of `Words` words. Their order does not matter, so
  // it is a stack. Every lane keeps the same `size`.
  template <int Words>
  struct Stack {
    u32* words;
    int size = 0;

    // Every lane calls this, and those that push fill the place that it returns.
    SMALT_INLINE u32* push_if(bool pushes) {
      const u32 ballot = __ballot_sync(~0U, pushes);
      u32* place = words + (size + ballot_rank(ballot, lane())) * Words;
      size += __popc(ballot);
      return place;
    }
    SMALT_INLINE const u32* from_top(int depth) const {
      return words + max(size - 1 - depth, 0) * Words;
    }
    SMALT_INLINE void pop(int count) { size = max(size - count, 0); }
  };

  // Phase 1, for 32 * kScannedPerThread rows. All the loads are issued before the first store.
  SMALT_INLINE void scan(u32 first, Stack<1>& due) const {
    const auto rows = static_cast<u32>(pass.data.rows.rows);
    T gaps[kScannedPerThread];
    SMALT_UNROLL
    for (int r = 0; r < kScannedPerThread; ++r) {
      const u32 row = min(first + 32 * r + lane(), rows - 1);
      gaps[r] = hamerly.after_pass(hamerly.gaps[row], pass.labels[row]);
    }
    SMALT_UNROLL
    for (int r = 0; r < kScannedPerThread; ++r) {
      const u32 row = first + 32 * r + lane();
      if (row < rows) hamerly.gaps[row] = gaps[r];
      const bool is_due = (row < rows) & !(gaps[r] > 0);
      u32* place = due.push_if(is_due);
      if (is_due) *place = row;
    }
  }

  // Phase 2, for up to 32 * Rows rows from the top of `due`.
  SMALT_INLINE void search(View<const Centre> centres, Stack<1>& due,
                           Stack<Entry::kWords>& listed) const {
    // Load the rows, in the frame's coordinates.
    T values[Rows][Columns];
    i32 labels[Rows];
    SMALT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const u32 row = *due.from_top(32 * r + lane());
      labels[r] = pass.labels[row];
      SMALT_UNROLL
      for (int c = 0; c < Columns; ++c) {
        values[r][c] = frame(kmeans::element<T>(pass.data.rows, row, c), c);
      }
    }

    // Score every centre. All lanes read the same one, so its load is a broadcast.
    Row minima[Rows];
    const int runs = static_cast<int>(centres.size()) / kSlots;
#pragma unroll 1
    for (int run = 0; run < runs; ++run) {
      SMALT_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        const Centre centre = centres[run * kSlots + slot];
        SMALT_UNROLL
        for (int r = 0; r < Rows; ++r) {
          T score = centre.values[Columns];
          SMALT_UNROLL
          for (int c = 0; c < Columns; ++c) score = fma(values[r][c], centre.values[c], score);
          minima[r].add(slot, score);
        }
      }
      SMALT_UNROLL
      for (int r = 0; r < Rows; ++r) minima[r].end_run(run);
    }

    // Epilogue: find the survivors, renew the gap, and list the row if its label may change.
    SMALT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      T square = 0;
      SMALT_UNROLL
      for (int c = 0; c < Columns; ++c) square = fma(values[r][c], values[r][c], square);
      const T norm = sqrt(square);
      const Row& found = minima[r];
      const T limit = bound.threshold(found.best(), norm);
      const u32 slots = found.surviving_slots(limit);
      const u32 row = *due.from_top(32 * r + lane());
      const bool real = 32 * r + lane() < due.size;
      const T gap = bound.hamerly_gap(found.best(), found.second(limit), norm);
      if (real) hamerly.gaps[row] = found.is_alone(slots, limit) ? gap : 0;
      const bool is_listed = real & found.may_change(labels[r], slots, limit);
      u32* entry = listed.push_if(is_listed);
      if (is_listed) {
        entry[0] = row;
        entry[1] = found.shortlist_word(slots, limit);
      }
    }
    due.pop(32 * Rows);
  }
};

}  // namespace smalt::cuda
