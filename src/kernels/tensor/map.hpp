// The kernel of elementwise functions, and the plan by which it reads and writes its tensors.
#pragma once

#include "kernels/tensor/fold.hpp"
#include "kernels/tensor/function_list.hpp"
#include "kernels/tensor/moderate.hpp"

namespace smalt::tensor {

struct Expression {
  int function;
  Walk walk;

  // Whether the values are those of the first input, which has them adjacent and as T.
  template <class T>
  SMALT_INLINE bool is_stored_as() const {
    constexpr DType kOwn = is_same<T, float>    ? DType::float32
                           : is_same<T, double> ? DType::float64
                                                : DType::int64;
    const Format format = walk.layout.formats[1];
    return function == AllFunctions::number_of<Copy>() && format.dtype == kOwn &&
           format.source == Source::memory && format.access == Access::adjacent;
  }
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

// Every function, and every stored type that a computation can take.
struct Everything {
  static constexpr int kRun = kPortableRun;
  template <class T>
  static constexpr DTypes kTypes = kStorable<T>;
  template <class Function, class T>
  static constexpr bool kHas = kTakes<Function, T>;
};

// A plan that reads the function and the types from the arguments, so that one compiled kernel
// serves all that `Range` has. Specialised is the other kind.
template <class Range>
struct InterpretedWithin {
  static constexpr int kRun = Range::kRun;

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
      if constexpr (kRun >= kSerialRun) {
        if (walk.has_gaps(k, count)) {
          load_rows<kTypes<T>>(walk.operands[k], walk.layout.formats[k], cursor.at[k],
                               walk.sizes[0], count, runs[k - 1]);
          continue;
        }
      }
      load_run<kTypes<T>>(walk.operands[k], walk.layout.formats[k], cursor.at[k], count,
                          runs[k - 1]);
    }
  }

  template <class T>
  static __attribute__((noinline)) void evaluate(const Expression& expression, const Cursor& cursor,
                                                 int count, T (&runs)[kMaxInputs][kRun],
                                                 u32 wanted = ~0U) {
    load(expression.walk, cursor, count, runs, wanted);
    AllFunctions::with_function(expression.function, [&]<class Function>(Function) SMALT_LOOP_BODY {
      if constexpr (Range::template kHas<Function, T>) apply_alone<Function>(runs, count);
    });
  }

  template <class T>
  static __attribute__((noinline)) void store(const Walk& walk, i64 at, int count, T (&run)[kRun],
                                              int operand = 0) {
    if constexpr (kRun >= kSerialRun) {
      if (walk.has_gaps(operand, count)) {
        return store_rows<kTypes<T>>(walk.operands[operand], walk.layout.formats[operand], at,
                                     walk.sizes[0], count, run);
      }
    }
    store_run<kTypes<T>>(walk.operands[operand], walk.layout.formats[operand], at, count, run);
  }

  // Does nothing if the operand is a constant.
  template <int K, class T>
  static SMALT_INLINE void put(const Walk& walk, const Cursor& cursor, int count, T (&run)[kRun]) {
    if (walk.layout.formats[K].source == Source::memory) store(walk, cursor.at[K], count, run, K);
  }

 private:
  template <class T>
  static constexpr DTypes kTypes = Range::template kTypes<T>;

  // Many small functions compile sooner than one huge one, and their loops vectorise.
  template <class Function, class T>
  static SMALT_SHARED_ON_A_CPU void apply_alone(T (&runs)[kMaxInputs][kRun], int count) {
    if (!apply_if_moderate<Function>(runs, count)) apply<Function>(runs, count);
  }
};

struct Interpreted : InterpretedWithin<Everything> {};

template <class T, class Plan = Interpreted>
struct Map {
  static constexpr const char* kHeader = "kernels/tensor/map.hpp";

  Expression expression;

  SMALT_INLINE void operator()(Group& group) const {
    const Walk& walk = expression.walk;
    alignas(64) T runs[kMaxInputs][Plan::kRun];
    [[maybe_unused]] Reloads reloads;
    SMALT_ROLLED
    for (const i64 run : group.items(walk.runs(Plan::kRun))) {
      Cursor cursor = walk.start(Plan::layout(walk));
      const int count = Plan::enter_run(walk, cursor, run);
      if constexpr (target::Member::kSerial) {  // The result replaces the first input.
        Plan::evaluate(expression, cursor, count, runs, reloads.next(walk, count) | 1);
      } else {
        Plan::evaluate(expression, cursor, count, runs);
      }
      Plan::template put<0>(walk, cursor, count, runs[0]);
    }
  }
};

}  // namespace smalt::tensor
