// What the host tells a fused kernel, at compile time and at each launch.
#pragma once

#include "kernels/tensor/division.hpp"

namespace smalt::tensor::fused {

// Without reductions a kernel is a map. For the other two, see Division.
enum class Sweep : u8 { map, along, across };

// Which elements of a row make one run.
enum class Spacing : u8 {
  consecutive,  // Up to a run's length of them, in a loop that a CPU's compiler vectorises.
  packed,       // A whole run of them, aligned, so that one instruction moves it.
  interleaved,  // Every so many, so that neighbouring members still touch neighbouring memory.
};

// It holds no size, so a new shape usually finds its kernel compiled.
struct Plan {
  Sweep sweep = Sweep::map;
  Spacing spacing = Spacing::consecutive;
  int run = 1;  // The elements that a member takes at a time.
  // The kept axes come first. Within each kind, the first is the one that is adjacent in memory.
  int kept_rank = 1;
  int reduced_rank = 0;
  bool is_huge = false;  // Whether a count or an offset may need more than 30 bits.
  int operands = 0;
  int numbers = 0;

  constexpr int rank() const { return kept_rank + reduced_rank; }
  constexpr int run_axis() const { return sweep == Sweep::along ? kept_rank : 0; }
};

struct Schedule {
  Division division;  // Of a map, only `units` counts: its runs.
  i64 row_runs = 1;   // In the run axis.
  // Split lines take a launch for each pass. Launch `phase` reads the parts of all earlier passes.
  i64 phase = 0;
};

// An element's offset is `start` plus each index times its stride.
template <int Rank>
struct Strided {
  void* data;
  i64 extent;
  i64 start;
  i64 strides[Rank];
};

// All of it is 8-byte words, which the host writes in this order.
template <Plan P>
struct Arguments {
  Schedule schedule;
  i64 sizes[P.rank()];
  Strided<P.rank()> operands[P.operands];
  i64 numbers[P.numbers + 1];  // Their bits. An array may not be empty.
};

}  // namespace smalt::tensor::fused
