// Warp-level pieces that the tuned KMeans kernels share.
#pragma once

#include "backends/cuda/kmeans/arguments.cuh"
#include "kernels/kmeans/seeding/rounds.hpp"

namespace smalt::cuda {

// A team of `Size` neighbouring lanes that work on one row. See kmeans::Solo.
template <int Size>
struct Lanes {
  static constexpr int kSize = Size;

  static SMALT_INLINE int rank() { return threadIdx.x % Size; }

  // A butterfly all-reduce. `combine` must be commutative, so that every lane gets the same bits.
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

// Wraps a kernel, and overwrites the rows' type and width in its arguments with constants. They are
// the same values, but the compiler can then unroll the loops over columns and drop the switch on
// the type. With zero `Columns` one compiled kernel serves every width. `Adjacent` promises that a
// row's values lie next to each other.
template <class Kernel, DType Type, int Columns, bool Adjacent = false>
struct Specialised {
  Kernel kernel;

  SMALT_INLINE void operator()(Group& group) const {
    Kernel known = kernel;
    if constexpr (requires { known.pass; }) {
      fix(known.pass.data.rows, known.pass.centres.columns);
    } else if constexpr (requires { known.distribution; }) {
      fix(known.distribution.data.rows, known.points.columns);
    } else if constexpr (requires { known.roundings; }) {
      fix(known.points);
    } else {
      fix(known.data.rows, known.centres.columns);
    }
    known(group);
  }

 private:
  static SMALT_INLINE void fix(Matrix& rows) {
    rows.dtype = Type;
    if (Columns != 0) rows.columns = Columns;
    if (Adjacent) rows.column_stride = 1;
  }
  static SMALT_INLINE void fix(Matrix& rows, int& other_columns) {
    fix(rows);
    other_columns = static_cast<int>(rows.columns);
  }
};

// A bit for each slot that is not above `limit`.
template <class T, int Slots>
SMALT_INLINE u32 slots_within(const T (&slots)[Slots], T limit) {
  u32 beaten = 0;
  SMALT_UNROLL
  for (int slot = Slots - 1; slot >= 0; --slot) {
    if constexpr (is_same<T, float>) {
      // The sign of limit - slot is the comparison. Shifting it in takes one instruction on the
      // integer pipe, which is the busy one. A NaN difference has a clear sign, so its slot
      // survives.
      beaten = __funnelshift_l(bit_cast<u32>(limit - slots[slot]), beaten, 1);
    } else {
      beaten = beaten << 1 | u32{slots[slot] > limit};
    }
  }
  return beaten ^ ((1U << Slots) - 1);
}

// How many of a ballot's bits belong to lanes below `lane`.
SMALT_INLINE int ballot_rank(u32 ballot, int lane) { return __popc(ballot & ((1U << lane) - 1)); }

// The warp's teams serve the lanes that have a request, a few at a time. Every member of a team
// calls work(request), and the lane gets what that returns. The whole warp must call this.
template <class Team, class Work>
SMALT_INLINE int take_turns(bool has_request, u64 request, const Work& work) {
  const int lane = threadIdx.x % 32;
  int answer = 0;
  for (u32 waiting; (waiting = __ballot_sync(~0U, has_request)) != 0;) {
    u32 later = waiting;
    for (int team = 0; team < lane / Team::kSize; ++team) later &= later - 1;
    const u64 served = __shfl_sync(~0U, request, __ffs(later) - 1);
    const int found = later != 0 ? work(served) : 0;
    const int server = ballot_rank(waiting, lane) * Team::kSize;
    const int returned = __shfl_sync(~0U, found, server);
    if (has_request && server < 32) answer = returned;
    has_request &= server >= 32;
  }
  return answer;
}

}  // namespace smalt::cuda
