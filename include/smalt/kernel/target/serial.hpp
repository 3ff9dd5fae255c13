// The CPU's target: groups of one member, so barriers vanish and loops vectorise.
#pragma once

#include <atomic>
#include <cmath>
#include <cstdio>

#include "smalt/kernel/target/unchecked.hpp"

namespace smalt::target {

namespace math = std;

class Member {
 public:
  // Whether a group is one thread, which then prefers consecutive items to strided ones.
  static constexpr bool kSerial = true;

  Member(i64 group, i64 groups, u8* scratchpad, i64 scratchpad_bytes)
      : group_(group), groups_(groups), scratchpad_(scratchpad), bytes_(scratchpad_bytes) {}

  static constexpr int rank() { return 0; }
  static constexpr int size() { return 1; }
  i64 group() const { return group_; }
  i64 groups() const { return groups_; }

  i64 scratchpad_bytes() const { return bytes_; }
  u8* scratchpad(i64 offset, i64 /*bytes*/, Site /*site*/) const { return scratchpad_ + offset; }

  static void barrier(Site /*site*/) {}

  template <class T, class Combine>
  static T reduce(T value, Combine /*combine*/, Site /*site*/) {
    return value;
  }

  template <class T>
  static T exclusive_sum(T /*value*/, Site /*site*/) {
    return T{};
  }

  template <class T>
  static T atomic_add(T* data, i64 /*size*/, i64 index, T value, Site /*site*/) {
    return std::atomic_ref(data[index]).fetch_add(value, std::memory_order_relaxed);
  }

  template <class T>
  static T atomic_compare_exchange(T* data, i64 /*size*/, i64 index, T expected, T desired,
                                   Site /*site*/) {
    std::atomic_ref(data[index])
        .compare_exchange_strong(expected, desired, std::memory_order_relaxed);
    return expected;
  }

  template <class T>
  static T atomic_max(T* data, i64 /*size*/, i64 index, T value, Site /*site*/) {
    return replace_while(data[index], value, [value](T held) { return held < value; });
  }

  template <class T>
  static T atomic_min(T* data, i64 /*size*/, i64 index, T value, Site /*site*/) {
    return replace_while(data[index], value, [value](T held) { return value < held; });
  }

 private:
  template <class T, class Predicate>
  static T replace_while(T& cell, T value, Predicate worse) {
    const std::atomic_ref shared(cell);
    T held = shared.load(std::memory_order_relaxed);
    while (worse(held) && !shared.compare_exchange_weak(held, value, std::memory_order_relaxed)) {
    }
    return held;
  }

  i64 group_;
  i64 groups_;
  u8* scratchpad_;
  i64 bytes_;
};

}  // namespace smalt::target
