// The emulator's target: a member is a tile, and every access goes through the machine's checks.
#pragma once

#include <cmath>
#include <cstdio>

#include "smalt/kernel/target/emu_machine.hpp"
#include "smalt/kernel/target/emu_reference.hpp"

// Each access is a call, so unrolling would only lengthen the build.
#undef SMALT_UNROLL
#define SMALT_UNROLL

namespace smalt::target {

namespace math = std;

template <class T>
T element(const T* data, i64 size, i64 index, Site site) {
  machine->load(data, size, index, layout_of<T>, site);
  return read_value(data + index);
}

// The result is const so that uses which a Reference cannot imitate fail to compile.
template <class T>
const Reference<T> element(T* data, i64 size, i64 index, Site site) {
  machine->refer(data, size, index, layout_of<T>, site);
  return {data + index, site};
}

template <class T>
constexpr void check_slice(T* data, i64 size, i64 first, i64 count, Site site) {
  if (count > 0 && (first < 0 || first > size - count)) {
    machine->refuse_slice(data, size, first, count, layout_of<T>, site);
  }
}

inline void check_axes(const void* data, const i64* sizes, int rank, const i64* index, int count,
                       Site site) {
  for (int axis = 0; axis < count; ++axis) {
    if (index[axis] < 0 || index[axis] >= sizes[axis]) {
      machine->refuse_index(data, sizes, rank, index, count, site);
    }
  }
}

class Member {
 public:
  static constexpr bool kSerial = false;

  explicit Member(const Place& place) : place_(place) {}

  int rank() const { return place_.rank; }
  int size() const { return place_.size; }
  i64 group() const { return place_.group; }
  i64 groups() const { return place_.groups; }

  i64 scratchpad_bytes() const { return place_.scratchpad_bytes; }
  static u8* scratchpad(i64 offset, i64 bytes, Site site) {
    return machine->scratch(offset, bytes, site);
  }

  static void barrier(Site site) { machine->meet({site}, nullptr); }

  static void check_team(Site site) { machine->meet({.site = site, .of_team = true}, nullptr); }

  static bool team_any(bool condition, Site site) {
    const auto any = [](void* const* values, int count, void* /*context*/) {
      bool found = false;
      for (int rank = 0; rank < count; ++rank) found |= *static_cast<bool*>(values[rank]);
      for (int rank = 0; rank < count; ++rank) *static_cast<bool*>(values[rank]) = found;
    };
    machine->meet({.site = site, .fold = any, .of_team = true}, &condition);
    return condition;
  }

  template <class T, class Combine>
  static T reduce(T value, Combine combine, Site site) {
    const auto pairwise = [](void* const* values, int count, void* context) {
      const auto of = [values](int rank) -> T& { return *static_cast<T*>(values[rank]); };
      for (int distance = 1; distance < count; distance *= 2) {
        for (int rank = 0; rank + distance < count; rank += 2 * distance) {
          of(rank) = (*static_cast<Combine*>(context))(of(rank), of(rank + distance));
        }
      }
      for (int rank = 1; rank < count; ++rank) of(rank) = of(0);
    };
    machine->meet({site, pairwise, &combine}, &value);
    return value;
  }

  template <class T>
  static T exclusive_sum(T value, Site site) {
    const auto scan = [](void* const* values, int count, void* /*context*/) {
      T before{};
      for (int rank = 0; rank < count; ++rank) {
        const T own = *static_cast<T*>(values[rank]);
        *static_cast<T*>(values[rank]) = before;
        before += own;
      }
    };
    machine->meet({site, scan}, &value);
    return value;
  }

  template <class T>
  static T atomic_add(T* data, i64 size, i64 index, T value, Site site) {
    return update(data, size, index, site, [value](T held) {
      if constexpr (std::is_integral_v<T>) {  // Wraps, as hardware does.
        return static_cast<T>(static_cast<u64>(held) + static_cast<u64>(value));
      } else {
        return held + value;
      }
    });
  }

  template <class T>
  static T atomic_compare_exchange(T* data, i64 size, i64 index, T expected, T desired, Site site) {
    return update(data, size, index, site,
                  [=](T held) { return held == expected ? desired : held; });
  }

  template <class T>
  static T atomic_max(T* data, i64 size, i64 index, T value, Site site) {
    return update(data, size, index, site, [value](T held) { return held < value ? value : held; });
  }

  template <class T>
  static T atomic_min(T* data, i64 size, i64 index, T value, Site site) {
    return update(data, size, index, site, [value](T held) { return value < held ? value : held; });
  }

 private:
  template <class T, class Change>
  static T update(T* data, i64 size, i64 index, Site site, Change change) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8, "atomics take 32- and 64-bit values");
    machine->atomic(data, size, index, layout_of<T>, site);
    const T held = read_value(data + index);
    write_value(data + index, change(held));
    return held;
  }

  Place place_;
};

}  // namespace smalt::target
