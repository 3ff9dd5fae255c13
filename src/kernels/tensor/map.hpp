// The kernel of elementwise functions, and the plan by which it reads and writes its tensors.
#pragma once

#include "kernels/tensor/fold.hpp"
#include "kernels/tensor/function_list.hpp"

namespace smalt::tensor {

struct Expression {
  int function;
  Walk walk;
};

// Replaces the first input's run with the function's.
template <class Function, class T, int N>
SMALT_INLINE void apply(T (&runs)[kMaxInputs][N], int count) {
  constexpr int kInputs = kArity<Function>;
  for_lanes<N>(count, [&](int i) SMALT_LOOP_BODY {
    const auto with = [&](auto... inputs)
                          SMALT_LOOP_BODY { runs[0][i] = Function::at(runs[inputs][i]...); };
    if constexpr (kInputs == 1) with(0);
    if constexpr (kInputs == 2) with(0, 1);
    if constexpr (kInputs == 3) with(0, 1, 2);
    if constexpr (kInputs == 4) with(0, 1, 2, 3);
    if constexpr (kInputs == 5) with(0, 1, 2, 3, 4);
    if constexpr (kInputs == 6) with(0, 1, 2, 3, 4, 5);
    if constexpr (kInputs == 7) with(0, 1, 2, 3, 4, 5, 6);
  });
}

// A plan that reads the function and the types from the arguments, so that one compiled kernel
// serves them all. Specialised is the other kind.
struct Interpreted {
  static constexpr int kRun = kPortableRun;

  static SMALT_INLINE const Layout& layout(const Walk& walk) { return walk.layout; }
  static SMALT_INLINE void advance(const Walk& walk, Cursor& cursor, i64 index, int first,
                                   int last) {
    walk.advance(walk.layout, cursor, index, first, last);
  }
  static SMALT_INLINE int enter_run(const Walk& walk, Cursor& cursor, i64 run) {
    return walk.enter_run(walk.layout, cursor, run, kRun);
  }

  // These are large, so the kernels share one copy of each. `wanted` has a bit for each input.
  template <class T>
  static __attribute__((noinline)) void load(const Walk& walk, const Cursor& cursor, int count,
                                             T (&runs)[kMaxInputs][kRun], u32 wanted = ~0U) {
    for (int k = 1; k <= walk.layout.inputs; ++k) {
      if ((wanted >> (k - 1) & 1) == 0) continue;
      load_run<kStorable<T>>(walk.operands[k], walk.layout.formats[k], cursor.at[k], count,
                             runs[k - 1]);
    }
  }

  template <class T>
  static __attribute__((noinline)) void evaluate(const Expression& expression, const Cursor& cursor,
                                                 int count, T (&runs)[kMaxInputs][kRun]) {
    load(expression.walk, cursor, count, runs);
    AllFunctions::with_function(expression.function, [&]<class Function>(Function) SMALT_LOOP_BODY {
      if constexpr (kTakes<Function, T>) apply_alone<Function>(runs, count);
    });
  }

  template <class T>
  static __attribute__((noinline)) void store(const Walk& walk, i64 at, int count, T (&run)[kRun],
                                              int operand = 0) {
    store_run<kStorable<T>>(walk.operands[operand], walk.layout.formats[operand], at, count, run);
  }

  // Does nothing if the operand is a constant.
  template <int K, class T>
  static SMALT_INLINE void put(const Walk& walk, const Cursor& cursor, int count, T (&run)[kRun]) {
    if (walk.layout.formats[K].source == Source::memory) store(walk, cursor.at[K], count, run, K);
  }

 private:
  // Many small functions compile sooner than one huge one, and their loops vectorise.
  template <class Function, class T>
  static SMALT_SHARED_ON_A_CPU void apply_alone(T (&runs)[kMaxInputs][kRun], int count) {
    apply<Function>(runs, count);
  }
};

template <class T, class Plan = Interpreted>
struct Map {
  static constexpr const char* kHeader = "kernels/tensor/map.hpp";

  Expression expression;

  SMALT_INLINE void operator()(Group& group) const {
    const Walk& walk = expression.walk;
    alignas(64) T runs[kMaxInputs][Plan::kRun];
    SMALT_ROLLED
    for (const i64 run : group.items(walk.runs(Plan::kRun))) {
      Cursor cursor = walk.start(Plan::layout(walk));
      const int count = Plan::enter_run(walk, cursor, run);
      Plan::evaluate(expression, cursor, count, runs);
      Plan::template put<0>(walk, cursor, count, runs[0]);
    }
  }
};

}  // namespace smalt::tensor
