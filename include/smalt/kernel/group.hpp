// What a running kernel sees: its place in the launch, a scratchpad, collectives and atomics.
#pragma once

#include "smalt/kernel/view.hpp"

namespace smalt {

// The integers first, first + step, ... below last.
template <class Integer>
class Range {
 public:
  struct Cursor {
    Integer value;
    Integer step;
    SMALT_INLINE Integer operator*() const { return value; }
    SMALT_INLINE void operator++() { value += step; }
    SMALT_INLINE bool operator!=(const Cursor& end) const { return value < end.value; }
  };

  SMALT_INLINE Range(Integer first, Integer last, Integer step)
      : first_(first), last_(last), step_(step) {}
  SMALT_INLINE Cursor begin() const { return {first_, step_}; }
  SMALT_INLINE Cursor end() const { return {last_, step_}; }

 private:
  Integer first_;
  Integer last_;
  Integer step_;
};

class Group {
 public:
  // Every scratch array starts on a multiple of this many bytes.
  static constexpr i64 kScratchAlignment = 16;

  explicit Group(target::Member member)
      : member_(member), index_(member.group()), count_(member.groups()) {}

  // This member's number within its group, and how many members a group has.
  int rank() const { return member_.rank(); }
  int size() const { return member_.size(); }
  // This group's number within the launch, and how many groups the launch has.
  i64 index() const { return index_; }
  i64 count() const { return count_; }

  // This group as number `index` of `count`, so that a kernel can run another on part of its
  // launch, or alone. What the copy takes of the scratchpad is free again after it, once the
  // members have met at a barrier.
  Group as_part(i64 index, i64 count) const {
    Group part = *this;
    part.index_ = index;
    part.count_ = count;
    return part;
  }

  // This member's part of `total` items that the whole launch divides.
  SMALT_INLINE Range<i64> items(i64 total) const {
    if constexpr (target::Member::kSerial) {
      const i64 share = round_up(ceil_div(total, count()), 16);  // Whole cache lines of floats.
      const i64 first = index() * share;
      return {first, first + share < total ? first + share : total, 1};
    } else {
      return {index() * size() + rank(), total, count() * size()};
    }
  }

  // The same, but a group's members all take equally many, so the last few may be `total` or more.
  SMALT_INLINE Range<i64> padded_items(i64 total) const { return items(round_up(total, size())); }

  // This group's part of `total` tasks; all its members see the same ones.
  SMALT_INLINE Range<i64> tasks(i64 total) const { return {index(), total, count()}; }

  // This member's part of `total` items that its own group divides.
  template <class Integer>
  SMALT_INLINE Range<ValueOf<Integer>> each(Integer total) const {
    return {static_cast<ValueOf<Integer>>(rank()), total, static_cast<ValueOf<Integer>>(size())};
  }

  // The next `length` values of the group's scratchpad, uninitialised. All members must ask for
  // the same arrays in the same order.
  template <class T>
  View<T> scratch(i64 length, Site site = Site::here()) {
    const i64 bytes = length * i64{sizeof(T)};
    u8* start = member_.scratchpad(scratch_used_, bytes, site);
    scratch_used_ += round_up(bytes, kScratchAlignment);
    return {reinterpret_cast<T*>(start), length};
  }

  // How many values the next scratch array could hold.
  template <class T>
  i64 scratch_capacity() const {
    const i64 left = member_.scratchpad_bytes() - scratch_used_;
    return left > 0 ? left / i64{sizeof(T)} : 0;
  }

  // Waits for every member of this group, and orders their accesses. Other groups run on.
  void barrier(Site site = Site::here()) const { member_.barrier(site); }

  // Collectives. Every member must call them, and each is also a barrier. Values combine in an
  // order that depends on the group's size alone.
  template <class T, class Combine>
  ValueOf<T> reduce(T value, Combine combine, Site site = Site::here()) const {
    static_assert(sizeof(ValueOf<T>) <= 32, "reduce takes values of at most 32 bytes");
    return member_.reduce<ValueOf<T>>(value, combine, site);
  }
  template <class T>
  ValueOf<T> sum(T value, Site site = Site::here()) const {
    return reduce(value, [](ValueOf<T> a, ValueOf<T> b) { return a + b; }, site);
  }
  template <class T>
  ValueOf<T> max(T value, Site site = Site::here()) const {
    return reduce(value, [](ValueOf<T> a, ValueOf<T> b) { return a < b ? b : a; }, site);
  }
  template <class T>
  ValueOf<T> min(T value, Site site = Site::here()) const {
    return reduce(value, [](ValueOf<T> a, ValueOf<T> b) { return b < a ? b : a; }, site);
  }
  // The sum over the members of lower rank.
  template <class T>
  ValueOf<T> exclusive_sum(T value, Site site = Site::here()) const {
    return member_.exclusive_sum<ValueOf<T>>(value, site);
  }

  // A team is the members that evaluate a Network together: a warp on CUDA, the group on the
  // emulator, and elsewhere one member. All of a team must call these, and they order no access.
  template <class Member = target::Member>
  SMALT_INLINE bool team_any(bool condition, Site site = Site::here()) const {
    if constexpr (requires { &Member::team_any; }) return Member::team_any(condition, site);
    return condition;
  }
  // Lets the emulator report members that are missing. It does nothing on hardware.
  template <class Member = target::Member>
  SMALT_INLINE void check_team(Site site) const {
    if constexpr (requires { &Member::check_team; }) Member::check_team(site);
  }

  // Atomics return the previous value and order no other access. All take 32- and 64-bit
  // integers; atomic_add takes float and double too.
  template <class T>
  T atomic_add(View<T> view, Subscript at, Plain<T> value) const {
    return member_.atomic_add(view.data(), view.size(), at.value, value, at.site);
  }
  template <class T>
  T atomic_max(View<T> view, Subscript at, Plain<T> value) const {
    return member_.atomic_max(view.data(), view.size(), at.value, value, at.site);
  }
  template <class T>
  T atomic_min(View<T> view, Subscript at, Plain<T> value) const {
    return member_.atomic_min(view.data(), view.size(), at.value, value, at.site);
  }
  template <class T>
  T atomic_compare_exchange(View<T> view, Subscript at, Plain<T> expected, Plain<T> desired) const {
    return member_.atomic_compare_exchange(view.data(), view.size(), at.value, expected, desired,
                                           at.site);
  }

 private:
  target::Member member_;
  i64 index_;
  i64 count_;
  i64 scratch_used_ = 0;
};

}  // namespace smalt
