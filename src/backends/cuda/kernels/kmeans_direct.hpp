// The search for few columns: each thread keeps some rows in registers and scores every centre.
#pragma once

#include "backends/cuda/kernels/kmeans_warp.hpp"

namespace smalt::cuda {

// What is known of one row's scores, at two instructions a score: the least in each slot, and the
// two least runs. A score near the best lies in both such a slot and such a run.
template <class T>
class Contenders {
 public:
  using Entry = typename DirectArguments<T>::Entry;
  static constexpr int kSlots = DirectArguments<T>::kSlots;

  SMALT_INLINE Contenders() {
    for (T& least : slots_) least = infinity<T>();
  }

  // A run's slots come in order.
  SMALT_INLINE void see(int slot, T score) {
    slots_[slot] = ::fmin(slots_[slot], score);
    open_run_ = slot == 0 ? score : ::fmin(open_run_, score);
  }

  SMALT_INLINE void end_run(int run) {
    second_run_ = ::fmin(second_run_, ::fmax(best_, open_run_));
    if (open_run_ < best_) number_ = run;
    best_ = ::fmin(best_, open_run_);
  }

  SMALT_INLINE T best() const { return best_; }

  // The least score but one, provided that only one survives.
  SMALT_INLINE T second(T limit) const {
    T least = second_run_;
    for (const T slot : slots_) {
      if (slot > limit) least = ::fmin(least, slot);
    }
    return least;
  }

  SMALT_INLINE u32 surviving_slots(T limit) const { return slots_within(slots_, limit); }

  SMALT_INLINE bool is_alone(u32 slots, T limit) const {
    return (__popc(slots) == 1) & (second_run_ > limit);
  }

  // Whether there is a survivor other than `label`.
  SMALT_INLINE bool disputes(u32 label, u32 slots, T limit) const {
    const bool holds_label = (label / kSlots == number_) & (second_run_ > limit);
    return (slots & ~(u32{holds_label} << label % kSlots)) != 0;
  }

  SMALT_INLINE u32 word(u32 slots, T limit) const {
    const u32 run = second_run_ > limit ? number_ % Entry::kRunNames : Entry::kEveryRun;
    return Entry::part_word(slots, run, Entry::kNoRun);
  }

 private:
  T slots_[kSlots];
  T best_ = infinity<T>();
  T second_run_ = infinity<T>();
  u32 number_ = 0;  // Of the best run.
  T open_run_;
};

template <class T, int Columns, int Rows, bool CentresFit>
struct DirectSearch : DirectArguments<T> {
  using Base = DirectArguments<T>;
  using Base::bound, Base::frame, Base::framed, Base::kScannedPerThread, Base::kSlots, Base::leads,
      Base::pass;
  using Entry = typename Base::Entry;
  using Row = Contenders<T>;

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
    kmeans::Settler<T> settler(group, pass);

    // Each stage passes few rows to the next, so a warp saves them up until every lane has work.
    Stack<1> due{words};
    Stack<Entry::kWords> open{words + Base::due_words(Rows)};
    const i64 stride = group.count() * kSearchThreads * kScannedPerThread;
    for (i64 first = (group.index() * kSearchWarps + warp) * 32 * kScannedPerThread;;
         __syncwarp()) {
      const bool ending = first >= pass.data.rows.rows;
      if (open.size >= (ending && due.size == 0 ? 1 : 32)) {
        if (lane() < open.size) {
          const Entry entry{{open.from_top(lane()), Entry::kWords}};
          entry.template settle<kmeans::Solo>(pass, settler);
        }
        open.pop(32);
      } else if (due.size >= (ending ? 1 : 32 * Rows)) {
        search(centres.template as<const Centre>(), due, open);
      } else if (!ending) {
        scan(static_cast<u32>(first), due);
        first += stride;
      } else {
        break;
      }
    }
    settler.finish();
  }

 private:
  static SMALT_INLINE int lane() { return threadIdx.x % 32; }

  // A warp's, in shared memory.
  template <int Words>
  struct Stack {
    u32* words;
    int size = 0;

    // Every lane calls this, and those that push fill the place that it returns.
    SMALT_INLINE u32* push_if(bool pushes) {
      const u32 ballot = __ballot_sync(~0U, pushes);
      u32* place = words + (size + votes_before(ballot, lane())) * Words;
      size += __popc(ballot);
      return place;
    }
    SMALT_INLINE const u32* from_top(int depth) const {
      return words + max(size - 1 - depth, 0) * Words;
    }
    SMALT_INLINE void pop(int count) { size = max(size - count, 0); }
  };

  SMALT_INLINE void scan(u32 first, Stack<1>& due) const {
    const auto rows = static_cast<u32>(pass.data.rows.rows);
    T left[kScannedPerThread];
    SMALT_UNROLL
    for (int r = 0; r < kScannedPerThread; ++r) {
      const u32 row = min(first + 32 * r + lane(), rows - 1);
      left[r] = leads.after_pass(leads.of_rows[row], pass.labels[row]);
    }
    SMALT_UNROLL
    for (int r = 0; r < kScannedPerThread; ++r) {
      const u32 row = first + 32 * r + lane();
      if (row < rows) leads.of_rows[row] = left[r];
      const bool is_due = (row < rows) & !(left[r] > 0);
      u32* place = due.push_if(is_due);
      if (is_due) *place = row;
    }
  }

  SMALT_INLINE void search(View<const Centre> centres, Stack<1>& due,
                           Stack<Entry::kWords>& open) const {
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

    Row contenders[Rows];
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
          contenders[r].see(slot, score);
        }
      }
      SMALT_UNROLL
      for (int r = 0; r < Rows; ++r) contenders[r].end_run(run);
    }

    SMALT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      T square = 0;
      SMALT_UNROLL
      for (int c = 0; c < Columns; ++c) square = fma(values[r][c], values[r][c], square);
      const T norm = sqrt(square);
      const Row& found = contenders[r];
      const T limit = bound.threshold(found.best(), norm);
      const u32 slots = found.surviving_slots(limit);
      const u32 row = *due.from_top(32 * r + lane());
      const bool real = 32 * r + lane() < due.size;
      const T lead = bound.lead(found.best(), found.second(limit), norm);
      if (real) leads.of_rows[row] = found.is_alone(slots, limit) ? lead : 0;
      const bool is_open = real & found.disputes(labels[r], slots, limit);
      u32* entry = open.push_if(is_open);
      if (is_open) {
        entry[0] = row;
        entry[1] = found.word(slots, limit);
      }
    }
    due.pop(32 * Rows);
  }
};

}  // namespace smalt::cuda
