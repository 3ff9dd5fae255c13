// The SYCL target: a group is a one-dimensional work-group of whole sub-groups.
#pragma once

#include <sycl/sycl.hpp>

#include "smalt/kernel/target/unchecked.hpp"

namespace smalt::target {

namespace math = sycl;

// What member `source` of this sub-group gives. All its members must call.
template <class T>
SMALT_INLINE T from_lane(T value, int source) {
  const sycl::sub_group lanes = sycl::ext::oneapi::this_work_item::get_sub_group();
  u32 words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  for (u32& word : words) word = sycl::select_from_group(lanes, word, source);
  __builtin_memcpy(static_cast<void*>(&value), words, sizeof(T));
  return value;
}

class Member {
 public:
  static constexpr bool kSerial = false;
  // Local memory before the scratchpad: 32 bytes for each of at most 64 sub-groups.
  static constexpr int kCollectiveBytes = 2048;

  Member(sycl::nd_item<1> item, int lanes, u8* local_memory, i64 scratchpad_bytes)
      : item_(item), lanes_(lanes), local_(local_memory), bytes_(scratchpad_bytes) {}

  int rank() const { return static_cast<int>(item_.get_local_id(0)); }
  int size() const { return static_cast<int>(item_.get_local_range(0)); }
  i64 group() const { return static_cast<i64>(item_.get_group(0)); }
  i64 groups() const { return static_cast<i64>(item_.get_group_range(0)); }

  i64 scratchpad_bytes() const { return bytes_; }
  u8* scratchpad(i64 offset, i64 /*bytes*/, Site /*site*/) const {
    return local_ + kCollectiveBytes + offset;
  }

  SMALT_INLINE void barrier(Site /*site*/) const { sycl::group_barrier(item_.get_group()); }

  template <class T, class Combine>
  SMALT_INLINE T reduce(T value, Combine combine, Site site) const {
    for (int distance = 1; distance < lanes_; distance *= 2) {
      value = combine(value, from_lane(value, (rank() + distance) % lanes_));
    }
    const T* of_sub_group = share(value, 0);
    T total = of_sub_group[0];
    for (int other = 1; other < size() / lanes_; ++other) {
      total = combine(total, of_sub_group[other]);
    }
    barrier(site);
    return total;
  }

  template <class T>
  SMALT_INLINE T exclusive_sum(T value, Site site) const {
    for (int distance = 1; distance < lanes_; distance *= 2) {
      const T lower = from_lane(value, (rank() + lanes_ - distance) % lanes_);
      if (lane() >= distance) value += lower;
    }
    const T previous = from_lane(value, (rank() + lanes_ - 1) % lanes_);
    const T* of_sub_group = share(value, lanes_ - 1);
    T before{};
    for (int other = 0; other < rank() / lanes_; ++other) before += of_sub_group[other];
    barrier(site);
    return lane() == 0 ? before : before + previous;
  }

  template <class T>
  static T atomic_add(T* data, i64 /*size*/, i64 index, T value, Site /*site*/) {
    return Atomic<T>(data[index]).fetch_add(value);
  }

  template <class T>
  static T atomic_compare_exchange(T* data, i64 /*size*/, i64 index, T expected, T desired,
                                   Site /*site*/) {
    Atomic<T>(data[index]).compare_exchange_strong(expected, desired);
    return expected;
  }

  template <class T>
  static T atomic_max(T* data, i64 /*size*/, i64 index, T value, Site /*site*/) {
    return Atomic<T>(data[index]).fetch_max(value);
  }

  template <class T>
  static T atomic_min(T* data, i64 /*size*/, i64 index, T value, Site /*site*/) {
    return Atomic<T>(data[index]).fetch_min(value);
  }

 private:
  template <class T>
  using Atomic = sycl::atomic_ref<T, sycl::memory_order::relaxed, sycl::memory_scope::device>;

  int lane() const { return rank() % lanes_; }

  template <class T>
  SMALT_INLINE const T* share(T value, int owner_lane) const {
    T* slots = reinterpret_cast<T*>(local_);
    if (lane() == owner_lane) slots[rank() / lanes_] = value;
    barrier({});
    return slots;
  }

  sycl::nd_item<1> item_;
  int lanes_;
  u8* local_;
  i64 bytes_;
};

}  // namespace smalt::target
