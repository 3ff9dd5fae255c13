// One launch over many dense vectors, as an optimizer needs for its parameters.
#pragma once

#include "kernels/tensor/map.hpp"

namespace smalt::tensor {

// Each group takes some runs of one part. Only specialised plans are launched so.
struct VectorList {
  static constexpr int kMostInputs = 5;
  static constexpr int kMostParts = 60;  // Kernel arguments have 4 KiB.
  static constexpr i64 kRunsPerGroup = 1024;

  struct Part {
    int first_group;
    bool packed;
    i64 size;
    i64 operands[kMostInputs + 1];  // An address, or a constant's bits.

    template <class Plan, class Body>
    SMALT_INLINE void for_each_run(const Group& group, const Body& body) const {
      Expression expression{};
      Walk& walk = expression.walk;
      walk.layout.packed = packed;
      walk.sizes[0] = size;
      for_indices<kMostInputs + 1>(0, kMostInputs + 1, [&](int k) {
        walk.operands[k] = {bit_cast<void*>(operands[k]), size, operands[k], {1}};
      });
      const i64 first = (group.index() - first_group) * kRunsPerGroup;
      SMALT_ROLLED
      for (const i64 run : group.each(min(ceil_div(size, Plan::kRun) - first, +kRunsPerGroup))) {
        Cursor cursor{};
        const int count = Plan::enter_row(walk, cursor, first + run);
        body(expression, cursor, count);
      }
    }
  };

  int count = 0;
  Part parts[kMostParts];

  SMALT_INLINE const Part& part_of(const Group& group) const {
    static_assert(kMostParts <= 64);
    int at = 0;
    for (int step = 32; step > 0; step /= 2) {
      if (at + step < count && parts[at + step].first_group <= group.index()) at += step;
    }
    return parts[at];
  }
};

template <class T, class Plan>
struct MapEach {
  VectorList list;

  SMALT_INLINE void operator()(Group& group) const {
    list.part_of(group).for_each_run<Plan>(
        group, [](const Expression& expression, const Cursor& cursor, int count) {
          T runs[kMaxInputs][Plan::kRun];
          Plan::evaluate(expression, cursor, count, runs);
          Plan::template put<0>(expression.walk, cursor, count, runs[0]);
        });
  }
};

}  // namespace smalt::tensor
