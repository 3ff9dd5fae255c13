// Pieces that the tuned KMeans kernels share.
#pragma once

#include "backends/cuda/kernels/kmeans_arguments.hpp"
#include "kernels/kmeans/seeding.hpp"

namespace smalt::cuda {

// A team of neighbouring lanes. See kmeans::Solo.
template <int Size>
struct Lanes {
  static constexpr int kSize = Size;

  static SMALT_INLINE int rank() { return threadIdx.x % Size; }

  // `combine` must be commutative.
  template <class Value, class Combine>
  static SMALT_INLINE Value reduce(Value value, Combine combine) {
    struct Words {
      u32 of[sizeof(Value) / 4];
    };
    const u32 members = ~0U >> (32 - Size) << (threadIdx.x % 32 - rank());
    SMALT_UNROLL
    for (int distance = Size / 2; distance > 0; distance /= 2) {
      Words other = bit_cast<Words>(value);
      for (u32& word : other.of) word = __shfl_xor_sync(members, word, distance);
      value = combine(value, bit_cast<Value>(other));
    }
    return value;
  }
};

// A kernel, compiled for rows of one type and width.
template <class Kernel, DType Type, int Columns>
struct Specialised {
  Kernel kernel;

  SMALT_INLINE void operator()(Group& group) const {
    Kernel known = kernel;
    if constexpr (requires { known.pass; }) {
      fix(known.pass.data.rows, known.pass.centres.columns);
    } else if constexpr (requires { known.urn; }) {
      fix(known.urn.data.rows, known.points.columns);
    } else {
      fix(known.data.rows, known.centres.columns);
    }
    known(group);
  }

 private:
  static SMALT_INLINE void fix(Matrix& rows, int& other_columns) {
    rows.dtype = Type;
    rows.columns = other_columns = Columns;
  }
};

// One thread's knowledge of one row's scores, at two instructions a score: the least in each slot,
// and the `Runs` least runs. A score near the best lies in both such a slot and such a run.
template <class T, int Slots, int Parts, int Runs>
class Contenders {
 public:
  using Entry = kmeans::Shortlist<Slots, Parts>;

  SMALT_INLINE Contenders() {
    for (T& least : slots_) least = infinity<T>();
    for (T& least : runs_) least = infinity<T>();
  }

  // A run's slots come in order.
  SMALT_INLINE void see(int slot, T score) {
    slots_[slot] = ::fmin(slots_[slot], score);
    open_run_ = slot == 0 ? score : ::fmin(open_run_, score);
  }

  SMALT_INLINE void end_run(int run) {
    SMALT_UNROLL
    for (int place = Runs - 1; place > 0; --place) {
      if (place < Runs - 1 && open_run_ < runs_[place]) {
        numbers_[place] = open_run_ < runs_[place - 1] ? numbers_[place - 1] : run;
      }
      runs_[place] = ::fmin(runs_[place], ::fmax(runs_[place - 1], open_run_));
    }
    if (open_run_ < runs_[0]) numbers_[0] = run;
    runs_[0] = ::fmin(runs_[0], open_run_);
  }

  SMALT_INLINE T best() const { return runs_[0]; }

  // The least score but one, provided that only one survives.
  SMALT_INLINE T second(T limit) const {
    T least = runs_[1];
    for (const T slot : slots_) {
      if (slot > limit) least = ::fmin(least, slot);
    }
    return least;
  }

  // A bit for each slot that holds a survivor.
  SMALT_INLINE u32 surviving_slots(T limit) const {
    u32 beaten = 0;
    SMALT_UNROLL
    for (int slot = Slots - 1; slot >= 0; --slot) {
      if constexpr (is_same<T, float>) {
        // Shifting in a difference's sign spares the integer pipe. A float NaN comes out positive.
        beaten = __funnelshift_l(bit_cast<u32>(limit - slots_[slot]), beaten, 1);
      } else {
        beaten = beaten << 1 | u32{slots_[slot] > limit};
      }
    }
    return beaten ^ ((1U << Slots) - 1);
  }

  SMALT_INLINE bool is_alone(u32 slots, T limit) const {
    return (__popc(slots) == 1) & (runs_[1] > limit);
  }

  // Whether this part has a survivor other than `label`.
  SMALT_INLINE bool disputes(u32 label, int part, u32 slots, T limit) const {
    const bool holds_label = (label / Slots == numbers_[0] * Parts + part) & (runs_[1] > limit);
    return (slots & ~(u32{holds_label} << label % Slots)) != 0;
  }

  SMALT_INLINE u32 word(u32 slots, T limit) const {
    if (!(runs_[Runs - 1] > limit)) return Entry::part_word(slots, Entry::kEveryRun, Entry::kNoRun);
    const u32 second = runs_[1] > limit ? Entry::kNoRun : numbers_[Runs - 2] % Entry::kRunNames;
    return Entry::part_word(slots, numbers_[0] % Entry::kRunNames, second);
  }

 private:
  static_assert(Runs == 2 || Runs == 3);

  T slots_[Slots];
  T runs_[Runs];
  u32 numbers_[Runs - 1] = {};
  T open_run_;
};

// How many of a ballot's bits belong to lanes below `lane`.
SMALT_INLINE int votes_before(u32 ballot, int lane) { return __popc(ballot & ((1U << lane) - 1)); }

}  // namespace smalt::cuda
