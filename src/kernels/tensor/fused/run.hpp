// A run of elements in a fused kernel: its place, and its loads and stores. Each element is a lane.
#pragma once

#include "kernels/tensor/fused/plan.hpp"
#include "kernels/tensor/random.hpp"

namespace smalt::tensor::fused {

template <bool IsHuge>
struct Counting {
  using Index = int;
};
template <>
struct Counting<true> {
  using Index = i64;
};

// Lanes in registers.
template <class S, int N>
struct alignas(sizeof(S) * N < 16 ? sizeof(S) * N : 16) Pack {
  S lanes[N];

  SMALT_INLINE S operator[](int i) const { return lanes[i]; }
};

// Lanes in memory.
template <class S, class Index>
struct Cells {
  View<S> view;
  Index first;
  Index stride;

  SMALT_INLINE decltype(auto) operator[](int i) const { return view[first + i * stride]; }
};

// Lanes that count, or with no stride repeat one value.
template <class Index>
struct Progression {
  Index first;
  Index stride;

  SMALT_INLINE i64 operator[](int i) const { return first + i * stride; }
};

template <class S>
struct Repeated {
  S value;

  SMALT_INLINE S operator[](int /*i*/) const { return value; }
};

template <Plan P, int N = P.run>
class Run {
 public:
  using Index = typename Counting<P.is_huge>::Index;
  using Operand = Strided<P.rank()>;

  // Moves to the place that is number `place` within axes First up to End.
  template <int First, int End>
  SMALT_INLINE void enter(const Arguments<P>& arguments, Index place) {
    SMALT_UNROLL
    for (int d = First; d < End; ++d) {
      const auto size = static_cast<Index>(arguments.sizes[d]);
      const Index rest = d + 1 < End ? quotient(place, size) : 0;
      index_[d] = place - rest * size;
      place = rest;
    }
  }

  // The same for the run that is number `run` within the axes from the run axis up to End.
  template <int End>
  SMALT_INLINE void enter_run(const Arguments<P>& arguments, Index run) {
    const auto size = static_cast<Index>(arguments.sizes[kAxis]);
    const auto row_runs = static_cast<Index>(arguments.schedule.row_runs);
    const Index row = kAxis + 1 < End ? quotient(run, row_runs) : 0;
    const Index within = run - row * row_runs;
    enter<kAxis + 1, End>(arguments, row);
    if constexpr (P.spacing == Spacing::interleaved) {
      index_[kAxis] = within;
      step_ = row_runs;
      count_ = static_cast<int>(quotient(size - within + row_runs - 1, row_runs));
    } else {
      index_[kAxis] = within * N;
      count_ = static_cast<int>(min(size - within * N, Index{N}));
    }
  }

  template <class Body>
  SMALT_INLINE void for_each_lane(const Body& body) const {
    if constexpr (kInPlace) {
      // A result shares memory with an input only element for element.
#if defined(__clang__)
#pragma clang loop vectorize(assume_safety)
#elif defined(__GNUC__)
#pragma GCC ivdep
#endif
      for (int i = 0; i < count_; ++i) body(i);
    } else {
      for_lanes<N>(P.spacing == Spacing::packed ? N : count_, body);
    }
  }

  template <class S, Access A>
  SMALT_INLINE auto load(const Operand& operand) const {
    const Cells<const S, Index> from = cells<const S, A>(operand);
    if constexpr (A == Access::repeated) {
      return Repeated<S>{from[0]};
    } else if constexpr (kInPlace) {
      return from;
    } else if constexpr (kPacks<A>) {
      const Pack<S, N> pack =
          from.view.template as<const Pack<S, N>>()[quotient(from.first, Index{N})];
      return pack;
    } else {
      Pack<S, N> pack;
      for_each_lane([&](int i) { pack.lanes[i] = from[i]; });
      return pack;
    }
  }

  template <Access A>
  SMALT_INLINE Progression<Index> positions(const Operand& operand) const {
    auto first = static_cast<Index>(operand.start);
    SMALT_UNROLL
    for (int d = 0; d < P.rank(); ++d) {
      const bool is_known = d == kAxis && A != Access::strided;
      first +=
          index_[d] * (is_known ? A == Access::adjacent : static_cast<Index>(operand.strides[d]));
    }
    const Index stride =
        A == Access::strided ? static_cast<Index>(operand.strides[kAxis]) : A == Access::adjacent;
    return {first, P.spacing == Spacing::interleaved ? stride * step_ : stride};
  }

  // The words at these positions in the stream that the operand marks, as Random would draw them.
  template <Access A>
  SMALT_INLINE Pack<u32, N> draw(const Operand& operand) const {
    const RandomStream stream =
        View<const RandomStream>(static_cast<RandomStream*>(operand.data), 1)[0];
    const Progression<Index> at = positions<A>(operand);
    const auto block_at = [&](int i) {
      return PhiloxBlock(stream.seed, stream.first_block + static_cast<u64>(at[i]) / 4);
    };
    Pack<u32, N> words;
    if (N % 4 == 0 && at.stride == 1 && at.first % 4 == 0) {
      for (int i = 0; i + 4 <= N && (!kInPlace || i < count_); i += 4) {
        const PhiloxBlock block = block_at(i);
        for_lanes<4>(4, [&](int k) { words.lanes[i + k] = block.word[k]; });
      }
      return words;
    }
    for_each_lane([&](int i) {
      const PhiloxBlock block = block_at(i);
      for_lanes<4>(4, [&](int k) {  // Indexing would move the words out of registers.
        if (k == 0 || at[i] % 4 == k) words.lanes[i] = block.word[k];
      });
    });
    return words;
  }

  // Takes each lane's result, and has stored them all after store().
  template <class S, Access A>
  class Output {
   public:
    SMALT_INLINE Output(const Run& run, const Operand& operand)
        : run_(run), to_(run.template cells<S, A>(operand)) {}

    SMALT_INLINE decltype(auto) operator[](int i) {
      if constexpr (kInPlace) {
        return to_[i];
      } else {
        return (pack_.lanes[i]);
      }
    }

    SMALT_INLINE void store() const {
      if constexpr (kPacks<A>) {
        to_.view.template as<Pack<S, N>>()[quotient(to_.first, Index{N})] = pack_;
      } else if constexpr (!kInPlace) {
        run_.for_each_lane([&](int i) { to_[i] = pack_[i]; });
      }
    }

   private:
    const Run& run_;
    Cells<S, Index> to_;
    Pack<S, P.spacing == Spacing::consecutive ? 1 : N> pack_;
  };

  template <class S, Access A>
  SMALT_INLINE Output<S, A> output(const Operand& operand) const {
    return {*this, operand};
  }

 private:
  static constexpr int kAxis = P.run_axis();
  static constexpr bool kInPlace = P.spacing == Spacing::consecutive;
  template <Access A>
  static constexpr bool kPacks = P.spacing == Spacing::packed && A == Access::adjacent;

  template <class S, Access A>
  SMALT_INLINE Cells<S, Index> cells(const Operand& operand) const {
    const Progression<Index> at = positions<A>(operand);
    return {{static_cast<S*>(operand.data), operand.extent}, at.first, at.stride};
  }

  Index index_[P.rank()] = {};  // Of the first lane.
  Index step_ = 1;
  int count_ = 1;
};

// Calls visit(run) for this member's part of a map.
template <Plan P, class Visit>
SMALT_INLINE void for_each_run(const Group& group, const Arguments<P>& arguments,
                               const Visit& visit) {
  SMALT_ROLLED
  for (const i64 number : group.items(arguments.schedule.division.units)) {
    Run<P> run;
    run.template enter_run<P.rank()>(arguments, static_cast<typename Run<P>::Index>(number));
    visit(run);
  }
}

}  // namespace smalt::tensor::fused
