// Gathers and scatters: moving elements between a plain tensor and the places in another that
// tensors of indices pick.
#pragma once

#include "kernels/tensor/alarm.hpp"
#include "kernels/tensor/fold.hpp"
#include "kernels/tensor/lanes.hpp"

namespace smalt::tensor {

enum class Transfer : u8 { gather, assign, fold, add_atomically };

inline constexpr i64 kNoIndex = -0x7fffffffffffffff - 1;

// The operands are the indexed tensor, the plain one and then the indices.
struct Indexing {
  static constexpr int kMostIndices = kOperands - 2;
  static constexpr int kSharers = 32;
  static constexpr int kMostEach = 4;   // The elements that a GPU's member moves at once.
  static constexpr int kShortRow = 16;  // A CPU takes a stack of such rows column by column.

  // A dimension that an index runs along.
  struct Bound {
    i64 size;
    i64 stride;
    i64 dim;  // For the alarm.
  };

  Walk walk;
  Bound bounds[kMostIndices];
  int run;
  int lanes;  // The members that share a run: 1 or kSharers.
  // If positive, a member takes all runs of a far element in order, so a scatter whose collisions
  // are all near needs no atomics. This many members do so, and each keeps its own first indices.
  i64 owners;
  Transfer transfer;
  Fold fold;
  bool wraps;   // Negative indices count from the end.
  i64 ignored;  // This index, like a bad one, gathers zero and scatters nothing.
  Alarm alarm;
};

// T is any type of the right size, except for arithmetic.
template <class T>
struct Indexed {
  static constexpr const char* kHeader = "kernels/tensor/indexed.hpp";

  Indexing task;

  void operator()(Group& group) const {
    const Walk& walk = task.walk;
    const i64 runs = walk.runs(task.run);
    const bool ordered = task.owners > 0;
    const int lanes = kSerial ? 1 : task.lanes;
    for (const i64 item :
         ordered ? long_items(group, walk.far_count * task.owners) : group.items(runs * lanes)) {
      Cursor far = walk.start(walk.layout);
      if (ordered) walk.enter_far(walk.layout, far, item / task.owners);
      const i64 first = ordered ? 0 : lanes == 1 ? item : item / Indexing::kSharers;
      for (i64 run = first; run < (ordered ? runs : first + 1); ++run) {
        Cursor cursor = far;
        const int count = walk.enter_run(walk.layout, cursor, run, task.run);
        const i64 owner = task.owners > 1 ? item % task.owners : -1;
        if constexpr (kSerial) {
          transfer_stack(group, cursor, count, owner);
        } else {
          transfer_run(group, cursor, 0, static_cast<int>(item & (lanes - 1)), lanes, count, owner);
        }
      }
    }
  }

 private:
  static constexpr bool kSerial = target::Member::kSerial;
  static constexpr int kMostEach = kSerial ? kSerialRun : Indexing::kMostEach;
  static constexpr i64 kNowhere = -(i64{1} << 59);  // Stays negative as offsets are added.

  template <class Element>
  SMALT_INLINE View<Element> view(int k) const {
    return {static_cast<Element*>(task.walk.operands[k].data), task.walk.operands[k].extent};
  }

  // Adds to each place the offset that one of operand k's indices stands for.
  template <int N>
  SMALT_INLINE void locate(const Group& group, int k, i64 at, i64 step, int count, i64 owner,
                           i64 (&places)[N]) const {
    const i64 size = task.bounds[k - 2].size;
    const i64 stride = task.bounds[k - 2].stride;
    const View<const i64> indices = view<const i64>(k);
    const i64 ignored = task.ignored;
    const auto is_usual = [=](i64 index) {
      return (static_cast<u64>(index) < static_cast<u64>(size)) & (index != ignored);
    };
    bool all_usual = true;
    for_lanes<N>(count, [&](int i) {
      const i64 index = indices[at + i * step];
      all_usual &= is_usual(index);
      places[i] += is_usual(index) ? index * stride : 0;
    });
    const bool is_shared = kSerial && k == 2 && owner >= 0;
    for_lanes<N>(all_usual && !is_shared ? 0 : count, [&](int i) {
      const i64 given = indices[at + i * step];
      const i64 index = given < 0 && task.wraps ? given + size : given;
      const bool is_bad = static_cast<u64>(index) >= static_cast<u64>(size);
      if (is_bad && given != ignored) task.alarm.raise(group, given, size, task.bounds[k - 2].dim);
      if (is_bad || given == ignored || (is_shared && index % task.owners != owner)) {
        places[i] += kNowhere;
      } else if (given < 0) {
        places[i] += index * stride;
      }
    });
  }

  // Whether the first pick's indices are all within its dimension, and none is ignored.
  bool are_usual(View<const i64> indices, i64 at, i64 step, int count) const {
    const i64 last = task.bounds[0].size - 1;
    const i64 ignored = task.ignored;
    u64 signs = 0;
    for (i64 i = 0; i < count; ++i) {
      const auto index = static_cast<u64>(indices[at + i * step]);
      signs |= index | (last - index) | -static_cast<u64>(index == static_cast<u64>(ignored));
    }
    return signs >> 63 == 0;
  }

  // A CPU's run, which may be several whole rows.
  void transfer_stack(const Group& group, Cursor cursor, int count, i64 owner) const {
    const Walk& walk = task.walk;
    const int width = walk.is_stacked() ? static_cast<int>(walk.sizes[0]) : count;
    const int rows = quotient(count, width);
    if (rows > 1 && transfer_picked_rows(cursor, rows, width, owner)) return;
    const int along = width <= Indexing::kShortRow && width < rows ? 1 : 0;
    for (int line = 0; line < (along == 0 ? rows : width); ++line) {
      transfer_run(group, cursor, along, 0, 1, along == 0 ? width : rows, owner);
      for_operands(walk.layout,
                   [&](int k) { cursor.at[k] += walk.operands[k].strides[1 - along]; });
    }
  }

  // If one good index picks each row, and transfer_row has a loop for them.
  bool transfer_picked_rows(const Cursor& cursor, int rows, int width, i64 owner) const {
    const Operand* operands = task.walk.operands;
    if (task.walk.layout.inputs != 2 || operands[2].strides[0] != 0 || !moves_rows(0)) return false;
    const View<const i64> indices = view<const i64>(2);
    const i64 step = operands[2].strides[1];
    if (!are_usual(indices, cursor.at[2], step, rows)) return false;
    T* const indexed = view<T>(0).data() + cursor.at[0];
    T* const plain = view<T>(1).data() + cursor.at[1];
    for (i64 row = 0; row < rows; ++row) {
      const i64 index = indices[cursor.at[2] + row * step];
      if (owner >= 0 && index % task.owners != owner) continue;
      transfer_row(indexed + row * operands[0].strides[1] + index * task.bounds[0].stride,
                   plain + row * operands[1].strides[1], width);
    }
    return true;
  }

  // Of the `length` elements along a dimension, this member takes every `lanes`th from `lane` on.
  SMALT_INLINE void transfer_run(const Group& group, const Cursor& cursor, int along, int lane,
                                 int lanes, int length, i64 owner) const {
    const Operand* operands = task.walk.operands;
    const int end = task.walk.layout.inputs + 1;
    const int count = lanes == 1 ? length : ceil_div(length - lane, Indexing::kSharers);
    const i64 stride = operands[0].strides[along];
    const i64 plain_stride = operands[1].strides[along];
    // An index that stays the same along the run is looked up once.
    i64 start[1] = {cursor.at[0]};
    bool varies = false;
    for_indices<kOperands>(2, end, [&](int k) {
      const bool stays = operands[k].strides[along] == 0;
      if (stays) locate(group, k, cursor.at[k], 0, 1, owner, start);
      varies |= !stays;
    });
    if (!varies && start[0] < 0 && task.transfer != Transfer::gather) return;
    if constexpr (kSerial) {
      if (!varies && start[0] >= 0 && moves_rows(along))
        return transfer_row(view<T>(0).data() + start[0], view<T>(1).data() + cursor.at[1], count);
    }
    for (int done = 0; done < count; done += kMostEach) {
      const int batch = min(count - done, int{kMostEach});
      const int first = lane + done * lanes;
      const i64 plain = cursor.at[1] + first * plain_stride;
      if constexpr (kSerial) {  // One good index for each element needs no table of places.
        const i64 step = operands[2].strides[along];
        const View<const i64> indices = view<const i64>(2);
        const i64 at = cursor.at[2] + first * step;
        if (end == 3 && varies && owner < 0 && are_usual(indices, at, step, batch)) {
          const auto place = [=, base = start[0] + first * stride,
                              spacing = task.bounds[0].stride](int i) {
            return base + i * stride + indices[at + i * step] * spacing;
          };
          transfer_each(group, place, plain, plain_stride, batch);
          continue;
        }
      }
      i64 places[kMostEach];
      for_lanes<kMostEach>(batch,
                           [&](int i) { places[i] = start[0] + (first + i * lanes) * stride; });
      for_indices<kOperands>(2, varies ? end : 0, [&](int k) {
        const i64 step = operands[k].strides[along];
        if (step != 0)
          locate(group, k, cursor.at[k] + first * step, lanes * step, batch, owner, places);
      });
      transfer_each(group, [&](int i) { return places[i]; }, plain, lanes * plain_stride, batch);
    }
  }

  // Whether transfer_row, whose loops vectorise, can do the task along that dimension.
  bool moves_rows(int along) const {
    const bool adds = sizeof(T) >= 4 && task.transfer == Transfer::fold && task.fold == Fold::sum;
    return task.walk.operands[0].strides[along] == 1 && task.walk.operands[1].strides[along] == 1 &&
           (adds || task.transfer == Transfer::gather || task.transfer == Transfer::assign);
  }

  SMALT_INLINE void transfer_row(T* indexed, T* plain, int count) const {
    if (task.transfer == Transfer::fold) {
      for (int i = 0; i < count; ++i) indexed[i] += plain[i];
      return;
    }
    const bool gathers = task.transfer == Transfer::gather;
    __builtin_memmove(gathers ? plain : indexed, gathers ? indexed : plain, count * sizeof(T));
  }

  // Element i goes with place_of(i) in the indexed tensor, unless that is negative.
  template <class Places>
  SMALT_INLINE void transfer_each(const Group& group, const Places& place_of, i64 first, i64 step,
                                  int count) const {
    const View<T> indexed = view<T>(0);
    const View<T> plain = view<T>(1);
    const auto put = [&](const auto& how) {
      for_lanes<kMostEach>(count, [&](int i) {
        if (const i64 place = place_of(i); place >= 0)
          how(place, static_cast<T>(plain[first + i * step]));
      });
    };
    if (task.transfer == Transfer::gather) {
      T values[kMostEach];  // All loads come first, so that a GPU's overlap.
      for_lanes<kMostEach>(count, [&](int i) {
        const i64 place = place_of(i);
        values[i] = place < 0 ? T{} : static_cast<T>(indexed[place]);
      });
      for_lanes<kMostEach>(count, [&](int i) { plain[first + i * step] = values[i]; });
    } else if (task.transfer == Transfer::assign) {
      put([&](i64 place, T value) { indexed[place] = value; });
    } else if constexpr (sizeof(T) >= 4) {
      if (task.transfer == Transfer::add_atomically) {
        put([&](i64 place, T value) { group.atomic_add(indexed, place, value); });
      } else if (task.fold == Fold::sum) {
        put([&](i64 place, T value) { indexed[place] += value; });
      } else {
        put([&](i64 place, T value) {
          indexed[place] = folded<T>(task.fold, indexed[place], value);
        });
      }
    }
  }
};

// The coordinates of the flags that are set, in order. A first launch counts those in each group's
// tile, and a second writes them.
struct Compact {
  static constexpr const char* kHeader = "kernels/tensor/indexed.hpp";
  static constexpr int kMostRank = 16;

  View<const u8> flags;
  View<i64> counts;
  View<i64> coordinates;  // [rank, capacity]
  i64 capacity;
  i64 sizes[kMostRank];
  int rank;  // Zero in the first launch.
  Alarm overflow;

  void operator()(Group& group) const {
    const i64 tile = ceil_div(flags.size(), group.count());
    const i64 end = min((group.index() + 1) * tile, flags.size());
    const i64 share = target::Member::kSerial ? tile : 8;
    i64 found = 0;
    if (rank > 0) {
      for (const i64 earlier : group.each(group.index())) found += counts[earlier];
      found = group.sum(found);
    }
    for (i64 step = group.index() * tile; step < end; step += share * group.size()) {
      const i64 first = step + group.rank() * share;
      i64 own = 0;
      for (i64 i = first; i < min(first + share, end); ++i) own += flags[i] != 0;
      if (rank > 0) {
        const i64 at = found + group.exclusive_sum(own);
        write(first, at, min(at + own, capacity));
        own = group.sum(own);
      }
      found += own;
    }
    if (rank == 0) found = group.sum(found);
    if (group.rank() != 0) return;
    if (rank == 0) counts[group.index()] = found;
    if (rank > 0 && found > capacity) overflow.raise(group, found, capacity);
  }

 private:
  void write(i64 flag, i64 first, i64 end) const {
    // Without a branch, a place is written until it is that of a set flag.
    for (i64 at = first; at < end; at += flags[flag++] != 0) coordinates[at] = flag;
    for (int d = rank - 1; d > 0; --d) {
      for (i64 at = first; at < end; ++at) {
        i64 rest = coordinates[at];
        coordinates[d * capacity + at] = take_digit(rest, sizes[d]);
        coordinates[at] = rest;
      }
    }
  }
};

}  // namespace smalt::tensor
