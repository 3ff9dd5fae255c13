// The two kernels under most operators: an elementwise function, and a reduction of one.
#pragma once

#include "kernels/tensor/fold.hpp"

namespace smalt::tensor {

struct Expression {
  int function;
  Walk walk;
};

// A reduction's near dimensions are the reduced ones if it runs `along` them, else the kept ones.
struct Reduction {
  Fold fold = Fold::sum;
  bool along = true;
};

// Replaces the first input's run with the function's.
template <class Function, class T, int N>
SMALT_INLINE void apply(T (&runs)[kMaxInputs][N], int count) {
  constexpr int kInputs = kArity<Function>;
  for_lanes<N>(count, [&](int i) {
    const auto with = [&](auto... inputs) { runs[0][i] = Function::at(runs[inputs][i]...); };
    if constexpr (kInputs == 1) with(0);
    if constexpr (kInputs == 2) with(0, 1);
    if constexpr (kInputs == 3) with(0, 1, 2);
    if constexpr (kInputs == 4) with(0, 1, 2, 3);
    if constexpr (kInputs == 5) with(0, 1, 2, 3, 4);
    if constexpr (kInputs == 6) with(0, 1, 2, 3, 4, 5);
    if constexpr (kInputs == 7) with(0, 1, 2, 3, 4, 5, 6);
  });
}

// Reads the function and the layout from the arguments, so one compiled kernel serves them all.
struct Interpreted {
  static constexpr int kRun = kPortableRun;
  static constexpr bool kWholeRuns = false;

  static SMALT_INLINE Layout layout(const Walk& walk) { return walk.layout; }
  static SMALT_INLINE Reduction reduction(Reduction given) { return given; }

  // These are large, so the kernels share one copy of each.
  template <class T>
  static __attribute__((noinline)) void load(const Walk& walk, const Cursor& cursor, int count,
                                             T (&runs)[kMaxInputs][kRun]) {
    for (int k = 1; k <= walk.layout.inputs; ++k) {
      load_run<kStorable<T>>(walk.operands[k], walk.layout.formats[k], cursor.at[k], count,
                             runs[k - 1]);
    }
  }

  template <class T>
  static __attribute__((noinline)) void evaluate(const Expression& expression, const Cursor& cursor,
                                                 int count, T (&runs)[kMaxInputs][kRun]) {
    load(expression.walk, cursor, count, runs);
    choose<0, kLastLine>(expression.function, runs, count);
  }

  template <class T>
  static __attribute__((noinline)) void store(const Walk& walk, i64 at, int count, T (&run)[kRun],
                                              int operand = 0) {
    store_run<kStorable<T>>(walk.operands[operand], walk.layout.formats[operand], at, count, run);
  }

 private:
  template <int First, int End, class T>
  static SMALT_INLINE void choose(int function, T (&runs)[kMaxInputs][kRun], int count) {
    constexpr int kMiddle = (First + End) / 2;
    if constexpr (kDefinedIn<First, End> == 0) {
      return;
    } else if constexpr (First + 1 < End) {
      constexpr int kEarlier = kDefinedIn<First, kMiddle>;
      function < kEarlier ? choose<First, kMiddle>(function, runs, count)
                          : choose<kMiddle, End>(function - kEarlier, runs, count);
    } else if constexpr (kTakes<DefinedAt<First>, T>) {
      apply<DefinedAt<First>>(runs, count);
    }
  }
};

// For back ends that compile at run time: everything but the sizes and strides is a constant.
template <class Function, int Run, bool WholeRuns, Layout Known, Reduction KnownReduction>
struct Specialised {
  static constexpr int kRun = Run;
  static constexpr bool kWholeRuns = WholeRuns;

  static SMALT_INLINE Layout layout(const Walk& /*walk*/) {
    constexpr Layout kKnown = Known;
    return kKnown;
  }
  static SMALT_INLINE Reduction reduction(Reduction /*given*/) {
    constexpr Reduction kKnown = KnownReduction;
    return kKnown;
  }

  template <int K = 1, class T>
  static SMALT_INLINE void evaluate(const Expression& expression, const Cursor& cursor, int count,
                                    T (&runs)[kMaxInputs][kRun]) {
    if constexpr (K <= Known.inputs) {
      constexpr Format kFormat = Known.formats[K];
      load_run<kFormat.source == Source::memory ? only(kFormat.dtype) : 0>(
          expression.walk.operands[K], kFormat, cursor.at[K], count, runs[K - 1]);
      evaluate<K + 1>(expression, cursor, count, runs);
    } else {
      apply<Function>(runs, count);
    }
  }

  template <class T>
  static SMALT_INLINE void store(const Walk& walk, i64 at, int count, T (&run)[kRun]) {
    constexpr Format kFormat = Known.formats[0];
    store_run<only(kFormat.dtype)>(walk.operands[0], kFormat, at, count, run);
  }
};

template <class Plan>
SMALT_INLINE int enter_run(const Walk& walk, const Layout& layout, Cursor& cursor, i64 run) {
  const int count = walk.enter_run(layout, cursor, run, Plan::kRun);
  return Plan::kWholeRuns ? Plan::kRun : count;
}

template <class T, class Plan = Interpreted>
struct Map {
  static constexpr const char* kHeader = "kernels/tensor/map.hpp";

  Expression expression;

  SMALT_INLINE void operator()(Group& group) const {
    const Walk& walk = expression.walk;
    const Layout layout = Plan::layout(walk);
    alignas(64) T runs[kMaxInputs][Plan::kRun];
    for (const i64 run : group.items(walk.runs(Plan::kRun))) {
      Cursor cursor = walk.start(layout);
      const int count = enter_run<Plan>(walk, layout, cursor, run);
      Plan::evaluate(expression, cursor, count, runs);
      Plan::store(walk, cursor.at[0], count, runs[0]);
    }
  }
};

// Many maps of one specialised plan, over vectors that are adjacent in memory.
template <class T, class Plan = Interpreted>
struct MapEach {
  static constexpr int kMostInputs = 4;
  static constexpr int kMostParts = 64;  // Kernel arguments have 4 KiB.
  static constexpr i64 kRunsPerGroup = 1024;

  struct Part {
    i64 first_group;
    i64 size;
    i64 operands[kMostInputs + 1];  // An address, or a constant's bits.
  };

  int count = 0;
  Part parts[kMostParts];

  SMALT_INLINE void operator()(Group& group) const {
    int at = 0;
    for (int step = kMostParts / 2; step > 0; step /= 2) {
      if (at + step < count && parts[at + step].first_group <= group.index()) at += step;
    }
    const Part& part = parts[at];
    Expression expression{};
    const Layout layout = Plan::layout(expression.walk);
    for_indices<kMostInputs + 1>(0, layout.inputs + 1, [&](int k) {
      expression.walk.operands[k] = {bit_cast<void*>(part.operands[k]), part.size,
                                     part.operands[k]};
    });
    const i64 first = (group.index() - part.first_group) * kRunsPerGroup;
    alignas(64) T runs[kMaxInputs][Plan::kRun];
    for (const i64 run : group.each(min(part.size / Plan::kRun - first, i64{kRunsPerGroup}))) {
      Cursor cursor{};
      for_operands(layout, [&](int k) { cursor.at[k] = (first + run) * Plan::kRun; });
      Plan::evaluate(expression, cursor, Plan::kRun, runs);
      Plan::store(expression.walk, cursor.at[0], Plan::kRun, runs[0]);
    }
  }
};

// A reduction of many elements is split, and a second launch reduces the parts.
struct Splits {
  i64 count = 1;
  i64 stride = 0;   // Between the parts in the output.
  i64 divisor = 1;  // Of the results, for a mean.
};

template <class T, class Plan = Interpreted>
struct Reduce {
  static constexpr const char* kHeader = "kernels/tensor/map.hpp";
  static constexpr int kRun = Plan::kRun;
  static_assert(kRun <= 1 << 8);

  Expression expression;
  Reduction reduction;
  Splits splits;

  SMALT_INLINE void operator()(Group& group) const {
    const Walk& walk = expression.walk;
    const Layout layout = Plan::layout(walk);
    const Reduction known = Plan::reduction(reduction);
    const i64 runs = walk.runs(kRun);
    alignas(64) T lanes[kRun];
    if (known.along) {
      // A group takes an output, and its members take runs.
      const i64 share = ceil_div(runs, splits.count);
      const int width = kRun == kSerialRun ? static_cast<int>(min(walk.sizes[0], i64{kRun})) : kRun;
      for (const i64 task : group.tasks(walk.far_count * splits.count)) {
        const i64 split = task % splits.count;
        Cursor output = walk.start(layout);
        walk.enter_far(layout, output, task / splits.count);
        for_lanes<kRun>(width, [&](int i) { lanes[i] = identity<T>(known.fold); });
        for (const i64 run : group.each(min(share, runs - split * share))) {
          Cursor cursor = output;
          accumulate(known.fold, cursor, enter_run<Plan>(walk, layout, cursor, split * share + run),
                     lanes);
        }
        fold_lanes(known.fold, width, lanes);
        lanes[0] = group.reduce(lanes[0], [&](T a, T b) { return folded(known.fold, a, b); });
        if (group.rank() == 0) finish(output, split, 1, lanes);
      }
    } else {
      // A member takes a run of outputs.
      const i64 share = ceil_div(walk.far_count, splits.count);
      for (const i64 item : long_items(group, runs * splits.count)) {
        const i64 split = item / runs;
        Cursor output = walk.start(layout);
        const int count = enter_run<Plan>(walk, layout, output, item % runs);
        for_lanes<kRun>(count, [&](int i) { lanes[i] = identity<T>(known.fold); });
        for (i64 far = split * share; far < min((split + 1) * share, walk.far_count); ++far) {
          Cursor cursor = output;
          walk.enter_far(layout, cursor, far);
          accumulate(known.fold, cursor, count, lanes);
        }
        finish(output, split, count, lanes);
      }
    }
  }

 private:
  SMALT_INLINE void accumulate(Fold fold, const Cursor& cursor, int count, T (&lanes)[kRun]) const {
    alignas(64) T runs[kMaxInputs][kRun];
    Plan::evaluate(expression, cursor, count, runs);
    with_fold<T>(fold, [&](auto combine) {
      for_lanes<kRun>(count, [&](int i) { lanes[i] = combine(lanes[i], runs[0][i]); });
    });
  }

  // Leaves the result in the first lane.
  static SMALT_INLINE void fold_lanes(Fold fold, int width, T (&lanes)[kRun]) {
    with_fold<T>(fold, [&](auto combine) {
      for_indices<8>(0, 8, [&](int level) {
        const int half = kRun >> (level + 1);
        for_lanes<kRun>(min(width - half, half),
                        [&](int i) { lanes[i] = combine(lanes[i], lanes[i + half]); });
      });
    });
  }

  SMALT_INLINE void finish(const Cursor& output, i64 split, int count, T (&lanes)[kRun]) const {
    if constexpr (is_real<T>) {
      for_lanes<kRun>(count, [&](int i) { lanes[i] /= static_cast<T>(splits.divisor); });
    }
    Plan::store(expression.walk, output.at[0] + split * splits.stride, count, lanes);
  }
};

}  // namespace smalt::tensor
