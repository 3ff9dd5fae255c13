// Gathers and scatters: moving elements between a plain tensor and places in another that an index
// tensor picks.
#pragma once

#include "kernels/tensor/fold.hpp"

namespace smalt::tensor {

enum class Transfer : u8 { gather, assign, fold, add_atomically };

// The operands are the indexed tensor, the plain one and the indices. One member takes all of a
// run's far elements in order, so a scatter whose collisions are all far needs no atomics.
struct Indexing {
  Walk walk;
  int run;
  Transfer transfer;
  Fold fold;
  i64 limit;
  i64 step;
  View<i64> fault;  // Takes an index that is out of range, which is then skipped. May be empty.
};

// T is any type of the right size, except for arithmetic.
template <class T>
struct Indexed {
  static constexpr const char* kHeader = "kernels/tensor/indexed.hpp";

  Indexing task;

  void operator()(Group& group) const {
    const Walk& walk = task.walk;
    for (const i64 run : long_items(group, walk.runs(task.run))) {
      Cursor first = walk.start(walk.layout);
      const int count = walk.enter_run(walk.layout, first, run, task.run);
      for (i64 far = 0; far < walk.far_count; ++far) {
        Cursor cursor = first;
        walk.enter_far(walk.layout, cursor, far);
        transfer_run(group, cursor, count);
      }
    }
  }

 private:
  template <class Element>
  View<Element> view(int k) const {
    return {static_cast<Element*>(task.walk.operands[k].data), task.walk.operands[k].extent};
  }

  void transfer_run(const Group& group, const Cursor& cursor, int count) const {
    const Operand* operands = task.walk.operands;
    const View<T> indexed = view<T>(0);
    for (int i = 0; i < count; ++i) {
      const i64 index = view<const i64>(2)[cursor.at[2] + i * operands[2].strides[0]];
      if (index < 0 || index >= task.limit) {
        if (!task.fault.empty()) group.atomic_compare_exchange(task.fault, 0, 0, index);
        continue;
      }
      const i64 place = cursor.at[0] + i * operands[0].strides[0] + index * task.step;
      const i64 own = cursor.at[1] + i * operands[1].strides[0];
      if (task.transfer == Transfer::gather) {
        view<T>(1)[own] = view<const T>(0)[place];
      } else if (task.transfer == Transfer::assign) {
        indexed[place] = view<const T>(1)[own];
      } else if constexpr (sizeof(T) >= 4) {
        const T value = view<const T>(1)[own];
        if (task.transfer == Transfer::fold) {
          indexed[place] = folded<T>(task.fold, indexed[place], value);
        } else {
          group.atomic_add(indexed, place, value);
        }
      }
    }
  }
};

}  // namespace smalt::tensor
