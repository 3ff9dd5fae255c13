// The plan of a tensor kernel that is compiled for one function and one type of each operand. No
// size, rank or alignment is part of it, so a new shape never costs a compile.
#pragma once

#include "kernels/tensor/map.hpp"

namespace smalt::tensor {

// Where a run's elements lie: the first's offset, and the distance to each next.
template <class Index>
struct Places {
  Index first;
  Index pitch;
};

// An operand in memory. Unless it `Moves`, one element stands for a whole run.
template <class S, bool Moves>
struct Stored {
  static constexpr bool kMoves = Moves;

  template <int N>
  struct alignas(sizeof(S) * N) Pack {
    S element[N];
  };

  template <bool Packed, class Index, class T, int N>
  static void load(const Operand& operand, Places<Index> places, int count, T (&to)[N]) {
    const S* from = static_cast<const S*>(operand.data);
    if constexpr (!Moves) {
      const T value = static_cast<T>(from[places.first]);
      SMALT_UNROLL
      for (int i = 0; i < N; ++i) to[i] = value;
    } else if constexpr (Packed) {
      const auto pack = *reinterpret_cast<const Pack<N>*>(from + places.first);
      SMALT_UNROLL
      for (int i = 0; i < N; ++i) to[i] = static_cast<T>(pack.element[i]);
    } else {
      SMALT_UNROLL
      for (int i = 0; i < N; ++i)
        to[i] = i < count ? static_cast<T>(from[places.first + i * places.pitch]) : 0;
    }
  }

  template <class Index, class T, int N>
  static void store(const Operand& operand, Places<Index> places, int count, bool packed,
                    const T (&from)[N]) {
    Pack<N> pack;
    SMALT_UNROLL
    for (int i = 0; i < N; ++i) {
      if constexpr (is_same<S, bool>) {
        pack.element[i] = from[i] != 0;
      } else {
        pack.element[i] = narrowed<S>(from[i]);
      }
    }
    S* to = static_cast<S*>(operand.data) + places.first;
    if constexpr (!Moves) {
      *to = pack.element[0];
    } else if (!packed) {
      SMALT_UNROLL
      for (int i = 0; i < N; ++i) {
        if (i < count) to[i * places.pitch] = pack.element[i];
      }
    } else if constexpr (sizeof pack ==
                         16) {  // NVRTC would split an assignment into narrower ones.
      __stwb(reinterpret_cast<uint4*>(to), bit_cast<uint4>(pack));
    } else if constexpr (sizeof pack == 8) {
      __stwb(reinterpret_cast<uint2*>(to), bit_cast<uint2>(pack));
    } else {
      *reinterpret_cast<Pack<N>*>(to) = pack;
    }
  }
};

// Positions if it `Moves`, and else a constant.
template <bool Moves>
struct Computed {
  static constexpr bool kMoves = Moves;

  template <bool Packed, class Index, class T, int N>
  static void load(const Operand& operand, Places<Index> places, int /*count*/, T (&to)[N]) {
    SMALT_UNROLL
    for (int i = 0; i < N; ++i) {
      to[i] =
          Moves ? static_cast<T>(places.first + i * places.pitch) : constant_from<T>(operand.start);
    }
  }

  template <class... Arguments>
  static void store(const Arguments&... /*unused*/) {}
};

template <class S>
using Varying = Stored<S, true>;
template <class S>
using Repeated = Stored<S, false>;
using Constant = Computed<false>;
using Positions = Computed<true>;

template <int K, class First, class... Rest>
struct Pick : Pick<K - 1, Rest...> {};
template <class First, class... Rest>
struct Pick<0, First, Rest...> {
  using Type = First;
};

// If the walk is packed, a run is `Run` neighbours, moved in one access. If not, neighbouring runs
// interleave, so that a warp's accesses still coalesce. `Index` is int wherever that holds every
// count and offset, which halves the arithmetic.
template <class Function, class Index, int Run, class Result, class... Inputs>
struct Specialised {
  static constexpr int kRun = Run;

  static Layout layout(const Walk& /*walk*/) {
    Layout known;
    known.inputs = kInputs;
    return known;
  }

  static void advance(const Walk& walk, Cursor& cursor, i64 index, int first, int last) {
    walk.advance<Index>(layout(walk), cursor, index, first, last);
  }

  static int enter_run(const Walk& walk, Cursor& cursor, i64 run) {
    if (walk.layout.near > 1) {
      const Index row = quotient(static_cast<Index>(run), row_runs(walk));
      run = static_cast<Index>(run) - row * row_runs(walk);
      advance(walk, cursor, row, 1, walk.layout.near);
    }
    return enter_row(walk, cursor, run);
  }

  static int enter_row(const Walk& walk, Cursor& cursor, i64 run) {
    const Index first = static_cast<Index>(run) * (walk.layout.packed ? Run : 1);
    const auto move = [&](int k, bool moves) {
      if (moves) cursor.at[k] = static_cast<Index>(cursor.at[k]) + first * stride(walk, k);
    };
    int k = 0;
    move(0, Result::kMoves);
    (move(++k, Inputs::kMoves), ...);
    const Index left = static_cast<Index>(walk.sizes[0]) - first;
    if (left > (Run - 1) * spacing(walk)) return Run;
    int count = 1;
    SMALT_UNROLL
    for (int i = 1; i < Run - 1; ++i) count += left > i * spacing(walk);
    return count;
  }

  // One branch holds the loads of all that move, so that they are under way together. The compiler
  // drops those that are not wanted.
  template <class T>
  static void load(const Walk& walk, const Cursor& cursor, int count, T (&runs)[kMaxInputs][Run],
                   u32 /*wanted*/ = 0) {
    load_those<false, false>(walk, cursor, count, runs);
    is_packed(walk, count) ? load_those<true, true>(walk, cursor, count, runs)
                           : load_those<true, false>(walk, cursor, count, runs);
  }

  template <class T>
  static void evaluate(const Expression& expression, const Cursor& cursor, int count,
                       T (&runs)[kMaxInputs][Run]) {
    load(expression.walk, cursor, count, runs);
    apply<Function>(runs, Run);
  }

  template <int K, class T>
  static void put(const Walk& walk, const Cursor& cursor, int count, const T (&run)[Run]) {
    Pick<K, Result, Inputs...>::Type::store(walk.operands[K], places(walk, cursor, K), count,
                                            is_packed(walk, count), run);
  }

 private:
  static constexpr int kInputs = sizeof...(Inputs);

  template <bool Moving, bool Packed, int K = 1, class T>
  static void load_those(const Walk& walk, const Cursor& cursor, int count,
                         T (&runs)[kMaxInputs][Run]) {
    using Input = typename Pick<K, Result, Inputs...>::Type;
    if constexpr (Input::kMoves == Moving) {
      Input::template load<Packed>(walk.operands[K], places(walk, cursor, K), count, runs[K - 1]);
    }
    if constexpr (K < kInputs) load_those<Moving, Packed, K + 1>(walk, cursor, count, runs);
  }

  static Index row_runs(const Walk& walk) {
    return static_cast<Index>(ceil_div<u64>(walk.sizes[0], Run));
  }
  static Index spacing(const Walk& walk) { return walk.layout.packed ? 1 : row_runs(walk); }
  static Index stride(const Walk& walk, int k) {
    return static_cast<Index>(walk.operands[k].strides[0]);
  }
  static Places<Index> places(const Walk& walk, const Cursor& cursor, int k) {
    return {static_cast<Index>(cursor.at[k]), spacing(walk) * stride(walk, k)};
  }
  static bool is_packed(const Walk& walk, int count) { return walk.layout.packed && count == Run; }
};

}  // namespace smalt::tensor
