// Walking strided tensors of any element type together, a run of elements at a time.
#pragma once

#include "smalt/kernel.hpp"

// For a lambda that is a loop's body. In a large unit GCC would call it, and so not vectorise.
#ifdef __CUDACC__
#define SMALT_LOOP_BODY
#else
#define SMALT_LOOP_BODY __attribute__((always_inline))
#endif

// For a function of whole runs. A CPU's are long enough to repay a call, which spares the build.
#if defined(__CUDACC__) || defined(__SYCL_DEVICE_ONLY__)
#define SMALT_SHARED_ON_A_CPU SMALT_INLINE
#else
#define SMALT_SHARED_ON_A_CPU __attribute__((noinline))
#endif

namespace smalt::tensor {

inline constexpr int kMaxRank = 8;  // After adjacent dimensions have been merged.
inline constexpr int kMaxInputs = 7;
inline constexpr int kOperands = kMaxInputs + 1;  // The output comes first.

enum class Source : u8 {
  memory,
  constant,
  position,  // An element's value is its offset.
};

// How the elements along dimension 0 lie in memory.
enum class Access : u8 { strided, repeated, adjacent };

struct Format {
  DType dtype = DType::float32;
  Source source = Source::constant;
  Access access = Access::strided;
};

// The shape of a walk, without its sizes.
struct Layout {
  int inputs = 0;
  int rank = 1;
  // Runs lie along dimension 0. Dimensions below `near` are divided among the members, and a
  // kernel treats the rest, the far ones, in its own way.
  int near = 1;
  Format formats[kOperands] = {};
  bool packed = false;  // For specialised kernels: each whole run is adjacent and aligned.
  u8 steady = 0;  // On a CPU: a bit for each input that is the same in all of a member's runs.
  // On a CPU, the short rows that one run takes whole, which are neighbours along dimension 1.
  i16 stack = 1;
};

struct Operand {
  void* data;  // The lowest address.
  i64 extent;
  i64 start;  // The first element's offset, or a constant's bits in the type of the computation.
  i64 strides[kMaxRank];
};

// For NVRTC this loop has a fixed length, so that the arrays that it indexes stay in registers.
template <int Most, class Body>
SMALT_INLINE void for_indices(int first, int end, const Body& body) {
#ifdef __CUDACC__
  SMALT_UNROLL
  for (int i = 0; i < Most; ++i) {
    if (first <= i && i < end) body(i);
  }
#else
  for (int i = first; i < end; ++i) body(i);
#endif
}

template <class Body>
SMALT_INLINE void for_operands(const Layout& layout, const Body& body) {
  for_indices<kOperands>(0, layout.inputs + 1, body);
}

// Of numbers that are not negative. GPUs divide 32-bit ones several times as fast.
SMALT_INLINE int quotient(int a, int b) {
  return static_cast<int>(static_cast<u32>(a) / static_cast<u32>(b));
}
SMALT_INLINE i64 quotient(i64 a, i64 b) {
  return (a | b) >> 32 == 0 ? static_cast<u32>(a) / static_cast<u32>(b) : a / b;
}

// Each operand's offset.
struct Cursor {
  i64 at[kOperands];
};

struct Walk {
  Layout layout;
  i64 sizes[kMaxRank];
  i64 rows;  // The product of the other near sizes.
  i64 far_count;
  Operand operands[kOperands];

  SMALT_INLINE bool is_stacked() const { return target::Member::kSerial && layout.stack > 1; }
  SMALT_INLINE i64 runs(int length) const {
    return is_stacked() ? ceil_div(sizes[1], layout.stack) * (rows / sizes[1])
                        : ceil_div(sizes[0], length) * rows;
  }
  SMALT_INLINE i64 longest_run(int length) const {
    return min(sizes[0] * layout.stack, i64{length});
  }

  // The methods take the layout from their caller, who may know it at compile time.
  SMALT_INLINE Cursor start(const Layout& known) const {
    Cursor cursor{};
    for_operands(known, [&](int k) { cursor.at[k] = operands[k].start; });
    return cursor;
  }

  // Moves to a run of at most `length` elements, and returns how many it has.
  SMALT_INLINE int enter_run(const Layout& known, Cursor& cursor, i64 run, int length) const {
    if (is_stacked()) return enter_stack(cursor, run);
    const i64 row_runs = ceil_div(sizes[0], length);
    const i64 row = known.near > 1 ? quotient(run, row_runs) : 0;
    const i64 first = (run - row * row_runs) * length;
    for_operands(known, [&](int k) { cursor.at[k] += first * run_stride(known, k); });
    advance(known, cursor, row, 1, known.near);
    return static_cast<int>(min(sizes[0] - first, i64{length}));
  }

  SMALT_INLINE int enter_stack(Cursor& cursor, i64 run) const {
    const i64 plane_runs = quotient(sizes[1] - 1, i64{layout.stack}) + 1;
    const i64 plane = quotient(run, plane_runs);
    const i64 first = (run - plane * plane_runs) * layout.stack;
    for_operands(layout, [&](int k) { cursor.at[k] += first * operands[k].strides[1]; });
    advance(layout, cursor, plane, 2, layout.near);
    return static_cast<int>(min(sizes[1] - first, i64{layout.stack}) * sizes[0]);
  }

  // Whether operand k's part of a run of `count` is several rows that do not continue each other.
  SMALT_INLINE bool has_gaps(int k, i64 count) const {
    return is_stacked() && count > sizes[0] &&
           operands[k].strides[1] != operands[k].strides[0] * sizes[0];
  }

  SMALT_INLINE void enter_far(const Layout& known, Cursor& cursor, i64 index) const {
    advance(known, cursor, index, known.near, known.rank);
  }

  SMALT_INLINE i64 run_stride(const Layout& known, int k) const {
    const Access access = known.formats[k].access;
    return access == Access::strided ? operands[k].strides[0] : access == Access::repeated ? 0 : 1;
  }

  // Adds the place that is number `index` within dimensions `first` up to `last`.
  template <class Index = i64>
  SMALT_INLINE void advance(const Layout& known, Cursor& cursor, Plain<Index> index, int first,
                            int last) const {
    SMALT_ROLLED
    for (int d = first; d < last; ++d) {
      const auto size = static_cast<Index>(sizes[d]);
      const Index rest = d + 1 < last ? quotient(index, size) : 0;
      const Index coordinate = index - rest * size;
      for_operands(known, [&](int k) {
        cursor.at[k] = static_cast<Index>(cursor.at[k]) +
                       coordinate * static_cast<Index>(operands[k].strides[d]);
      });
      index = rest;
    }
  }
};

// Chooses the inputs to load into a buffer that a member keeps from run to run.
class Reloads {
 public:
  // Of those that are wanted.
  SMALT_INLINE u32 next(const Walk& walk, int count, u32 wanted = ~0U) {
    if (!target::Member::kSerial) return wanted;
    if (count <= filled_) return wanted & ~u32{walk.layout.steady};
    filled_ = count;
    return wanted;
  }

 private:
  int filled_ = 0;
};

// Like Group::items, for items so long that neighbours should go to different CPU threads.
SMALT_INLINE Range<i64> long_items(const Group& group, i64 total) {
  return {group.index() * group.size() + group.rank(), total, group.count() * group.size()};
}

}  // namespace smalt::tensor
