// A batch of problems of one shape, as kernels see it.
//
// The kernels of this folder hold little arithmetic. They run the kernels of a single fit, for one
// problem each, on a part of their launch. See docs/internals/kmeans-batches.md.
#pragma once

#include "kernels/kmeans/data.hpp"

namespace smalt::kmeans {

// A matrix for each problem. They lie `stride` elements apart.
struct Stack {
  Matrix first;
  i64 stride;

  SMALT_INLINE Matrix operator[](i64 problem) const {
    Matrix matrix = first;
    matrix.data = static_cast<u8*>(first.data) + problem * stride * size_of(first.dtype);
    return matrix;
  }
};

template <class T>
struct PackStack {
  static constexpr const char* kHeader = "kernels/kmeans/batch/problems.hpp";

  Stack stack;
  View<T> packed;  // [problem][row][column], of fewer than 2^32 values.

  void operator()(Group& group) const {
    const auto columns = static_cast<u32>(stack.first.columns);
    const auto rows = static_cast<u32>(stack.first.rows);
    for (const i64 item : group.items(packed.size())) {
      const u32 row = static_cast<u32>(item) / columns;
      packed[item] = element<T>(stack[row / rows], row % rows, static_cast<u32>(item) % columns);
    }
  }
};

// What the survey settles for one problem.
template <class T>
struct ProblemUnits {
  T scale;  // These two are Data's.
  T weight_scale;
  T frame_scale;
  T tolerance;  // Of the centres' squared shift, times scale squared.
  int depth;    // Of its sums. Zero leaves the problem to an ordinary fit, and kernels skip it.
};

template <class T>
struct Problems {
  i64 rows;
  int columns;
  int clusters;
  Stack values;           // A row's values lie next to each other.
  View<const T> weights;  // [problem][row], or empty.
  View<ProblemUnits<T>> units;
  View<T> origins;    // [problem][column]: of the frame.
  View<i32> bottoms;  // [problem][column + 1]: of the sums.

  constexpr i64 centre_values() const { return i64{clusters} * columns; }

  SMALT_INLINE View<T> origin_of(i64 problem) const {
    return origins.slice(problem * columns, columns);
  }
  SMALT_INLINE View<i32> bottoms_of(i64 problem) const {
    return bottoms.slice(problem * (columns + 1), columns + 1);
  }
  // `copy` holds the problem's values, unless it is empty.
  SMALT_INLINE Data<T> data_of(i64 problem, const ProblemUnits<T>& in,
                               View<const T> copy = {}) const {
    Matrix matrix = copy.empty() ? values[problem] : Matrix::row_major(copy.data(), rows, columns);
    matrix.column_stride = 1;  // As it was, but the compiler now knows.
    const i64 weighted_rows = weights.empty() ? 0 : rows;
    return {matrix, Matrix::row_major(weights.data() + problem * weighted_rows, weighted_rows, 1),
            in.scale, in.weight_scale};
  }
  // Makes that copy, if it has room. A barrier must follow.
  SMALT_INLINE void stage(const Group& group, i64 problem, View<T> copy) const {
    const Matrix from = values[problem];
    for (const int at : group.each(static_cast<int>(copy.size())))
      copy[at] = element<T>(from, at / columns, at % columns);
  }
};

// A kernel here is a sequence of steps for each of its tasks, and this says which of them a launch
// takes. If one group has a task to itself, it can take them all. Several groups that share a task
// cannot wait for each other, so each of their steps is a launch. The results are the same.
struct Steps {
  static constexpr u32 kAll = ~0U;

  u32 mask = kAll;
  u32 parts = 1;  // The groups for each task.

  constexpr bool has(u32 step) const { return (mask & step) != 0; }
  SMALT_INLINE i64 task(const Group& group) const {
    return static_cast<u32>(group.index()) / parts;
  }
  // The group, as one of those that share its task.
  SMALT_INLINE Group part(const Group& group) const {
    return group.as_part(static_cast<u32>(group.index()) % parts, parts);
  }
};

// For a step that a kernel takes in several places, so that it is compiled once.
#define SMALT_STEP __attribute__((noinline))

// Runs a kernel as one step. The next can use its results, and its scratchpad.
template <class Kernel>
SMALT_INLINE void run_step(Group part, const Kernel& kernel) {
  kernel(part);
  part.barrier();
}

// The groups that share a task share this too.
template <class Value>
SMALT_INLINE void fill(const Group& part, View<Value> values, Plain<Value> value) {
  for (const i64 at : part.items(values.size())) values[at] = value;
}

// The place of an array in a task's working memory.
template <class Value>
struct Slot {
  u32 offset;
  u32 count;

  SMALT_INLINE View<Value> in(View<u8> memory) const {
    return {reinterpret_cast<Value*>(memory.data() + offset), count};
  }
};

// The tasks' working memory.
struct Arena {
  static constexpr i64 kAlignment = 32;

  View<u8> memory;  // If empty, each task's lies in the scratchpad, and lasts for one launch.
  i64 bytes = 0;    // For each task.

  // For the host, which lays it out.
  template <class Value>
  constexpr void add(Slot<Value>& slot, i64 count) {
    slot = {static_cast<u32>(bytes), static_cast<u32>(count)};
    bytes += round_up(count * i64{sizeof(Value)}, kAlignment);
  }

  SMALT_INLINE View<u8> stored(i64 task) const { return memory.slice(task * bytes, bytes); }
  SMALT_INLINE View<u8> take(Group& group, i64 task) const {
    return memory.empty() ? group.scratch<u8>(bytes) : stored(task);
  }
};

}  // namespace smalt::kmeans
