// Sorting and selection. Both order unsigned keys and then positions, so one kernel serves all
// types of a size, no two entries are equal, and every sort is stable.
#pragma once

#include "kernels/tensor/lanes.hpp"

namespace smalt::tensor {

// Key is u32 or u64.
template <class Key>
struct alignas(2 * sizeof(Key)) SortEntry {
  Key origin;
  Key key;

  // Pads a tile: it comes after every real entry.
  static SMALT_INLINE SortEntry last() { return {~Key{0}, ~Key{0}}; }

  SMALT_INLINE bool precedes(const SortEntry& other) const {
    if constexpr (sizeof(Key) == 4) {
      return (u64{key} << 32 | origin) < (u64{other.key} << 32 | other.origin);
    } else {
      return (key < other.key) | ((key == other.key) & (origin < other.origin));
    }
  }
};

// Dense lines of any type, as keys. NaN is the largest value, and the two zeros are equal.
template <class Key>
struct SortKeys {
  const void* data;
  i64 size;
  i64 length;
  int bytes;
  Key sign;      // The bit, if there is one.
  Key infinity;  // Its bits, if there is one.
  Key flip;      // All of the type's bits, for a descending order.

  SMALT_INLINE SortEntry<Key> entry(i64 line, i64 origin) const {
    const i64 at = line * length + origin;
    const Key word = bytes == sizeof(Key) || sizeof(Key) == 8 ? load<Key>(at)
                     : bytes == 1                             ? load<u8>(at)
                     : bytes == 2                             ? load<u16>(at)
                                                              : load<u32>(at);
    const Key magnitude = min(word & (sign - 1), infinity + 1);
    const Key negative = -static_cast<Key>((word >= sign) & (magnitude <= infinity));
    const Key key = infinity == 0 ? word ^ sign : sign + ((magnitude ^ negative) - negative);
    return {static_cast<Key>(origin), key ^ flip};
  }

 private:
  template <class Word>
  SMALT_INLINE Key load(i64 at) const {
    return View<const Word>(static_cast<const Word*>(data), size)[at];
  }
};

// A bitonic network over a tile of entries in the scratchpad. Between two barriers, a member takes
// a few entries through three of its stages in registers.
template <class Key>
class BitonicTile {
 public:
  using Entry = SortEntry<Key>;
  static constexpr int kHeld = 8;

  // The size is a power of two, and at least kHeld.
  SMALT_INLINE BitonicTile(Group& group, int size)
      : group_(group), entries_(group.scratch<Entry>(size)) {}

  // Swizzled, so that neighbouring members use different banks at every spacing.
  SMALT_INLINE decltype(auto) operator[](int place) const {
    return entries_[target::Member::kSerial ? place : place ^ (place >> 3 & 15)];
  }

  // Sorts each run of this length, which must be bitonic. If they alternate, every second one
  // descends, which makes each pair bitonic in turn.
  SMALT_INLINE void merge(int run, bool alternates) const {
    const int descending = alternates ? run : 0;
    for (int distance = run / 2; distance > 0; distance /= kHeld) {
      const int spacing = max(2 * distance / kHeld, 1);
      for (const int item : group_.each(static_cast<int>(entries_.size()) / kHeld)) {
        const int first = item * kHeld - (item & (spacing - 1)) * (kHeld - 1);
        Entry held[kHeld];
        for_lanes<kHeld>(kHeld, [&](int i) { held[i] = (*this)[first + i * spacing]; });
        SMALT_UNROLL
        for (int step = kHeld / 2; step > 0; step /= 2) {
          if (step * spacing > distance) continue;
          SMALT_UNROLL
          for (int i = 0; i < kHeld; ++i) {
            if ((i & step) != 0) continue;
            order(held[i], held[i | step], ((first + i * spacing) & descending) != 0);
          }
        }
        for_lanes<kHeld>(kHeld, [&](int i) { (*this)[first + i * spacing] = held[i]; });
      }
      group_.barrier();
    }
  }

 private:
  static SMALT_INLINE void order(Entry& one, Entry& other, bool descends) {
    const Key swaps = -static_cast<Key>(other.precedes(one) != descends);
    const Entry change{(one.origin ^ other.origin) & swaps, (one.key ^ other.key) & swaps};
    one = {one.origin ^ change.origin, one.key ^ change.key};
    other = {other.origin ^ change.origin, other.key ^ change.key};
  }

  Group& group_;
  View<Entry> entries_;
};

// Sorts each part of `width` entries in the scratchpad, by a bitonic network.
template <class Key>
struct SortParts {
  static constexpr const char* kHeader = "kernels/tensor/sort.hpp";
  using Entry = SortEntry<Key>;

  SortKeys<Key> keys;  // If it is empty, the entries are sorted in place.
  View<Entry> entries;
  i64 length;
  int width;  // A power of two, as is the tile.
  int tile;   // The entries that a group holds.

  void operator()(Group& group) const {
    const BitonicTile<Key> held(group, tile);
    const i64 parts = ceil_div(length, width);
    const i64 lines = entries.size() / length;
    for (const i64 task : group.tasks(ceil_div(lines * parts * width, tile))) {
      const auto for_slots = [&](const auto& body) {
        for (const int slot : group.each(tile)) {
          i64 line = task * tile + slot;
          const i64 place = take_digit(line, parts * width);
          body(slot, line, place, line < lines && place < length);
        }
        group.barrier();
      };
      for_slots([&](int slot, i64 line, i64 place, bool is_real) {
        held[slot] = !is_real        ? Entry::last()
                     : keys.size > 0 ? keys.entry(line, place)
                                     : static_cast<Entry>(entries[line * length + place]);
      });
      for (int run = 2; run <= width; run *= 2) held.merge(run, run < width);
      for_slots([&](int slot, i64 line, i64 place, bool is_real) {
        if (is_real) entries[line * length + place] = static_cast<Entry>(held[slot]);
      });
    }
  }
};

// The same by a radix sort, in which one member takes a whole part, as suits a CPU.
template <class Key>
struct SortByDigits {
  static constexpr const char* kHeader = "kernels/tensor/sort.hpp";
  using Entry = SortEntry<Key>;

  SortKeys<Key> keys;
  View<Entry> entries;
  View<Entry> spare;
  i64 width;

  void operator()(Group& group) const {
    const i64 parts = ceil_div(keys.length, width);
    for (i64 line : long_items(group, keys.size / keys.length * parts)) {
      const i64 first = take_digit(line, parts) * width;
      const i64 count = min(width, keys.length - first);
      const View<Entry> result = entries.slice(line * keys.length + first, count);
      const View<Entry> room = spare.slice(line * keys.length + first, count);
      const Key any = keys.entry(line, first).key;
      Key differing = 0;
      for (i64 i = 0; i < count; ++i) {
        const Entry entry = keys.entry(line, first + i);
        differing |= entry.key ^ any;
        result[i] = entry;
      }
      if (count <= kMostToInsert) {
        sort_by_insertion(result);
        continue;
      }
      const int shift = shift_of_leading(differing, count > 4096 ? 3 : 2);
      sort_by(differing >> shift << shift, result, room);
      if (shift > 0) finish_ties(differing & ((Key{1} << shift) - 1), shift, result, room);
    }
  }

 private:
  static constexpr i64 kMostToInsert = 48;

  // A few leading digits tell most long keys apart. Zero unless that spares several passes.
  static int shift_of_leading(Key differing, int digits) {
    int shift = 8 * sizeof(Key);
    while (shift > 0 && digits > 0) digits -= (differing >> (shift -= 8) & 255) != 0;
    return shift >= 24 ? shift : 0;
  }

  // Sorts each run of entries whose keys are equal from bit `shift` up.
  static void finish_ties(Key differing, int shift, View<Entry> entries, View<Entry> spare) {
    const auto leading = [&](i64 i) { return static_cast<Entry>(entries[i]).key >> shift; };
    for (i64 first = 0, count = 0; first < entries.size(); first += count) {
      count = 1;
      while (first + count < entries.size() && leading(first + count) == leading(first)) ++count;
      const View<Entry> run = entries.slice(first, count);
      count <= kMostToInsert ? sort_by_insertion(run)
                             : sort_by(differing, run, spare.slice(first, count));
    }
  }

  static SMALT_INLINE void sort_by_insertion(View<Entry> entries) {
    for (i64 i = 1; i < entries.size(); ++i) {
      const Entry entry = entries[i];
      i64 at = i;
      for (; at > 0 && entry.precedes(entries[at - 1]); --at) {
        entries[at] = static_cast<Entry>(entries[at - 1]);
      }
      entries[at] = entry;
    }
  }

  // By each digit in which `bits` has any, from the lowest.
  static void sort_by(Key bits, View<Entry> entries, View<Entry> spare) {
    View<Entry> from = entries;
    for (int shift = 0; shift < 8 * int{sizeof(Key)}; shift += 8) {
      if ((bits >> shift & 255) == 0) continue;
      const View<Entry> to = from.data() == entries.data() ? spare : entries;
      distribute(from, to, shift);
      from = to;
    }
    for (i64 i = 0; from.data() != entries.data() && i < from.size(); ++i) entries[i] = from[i];
  }

  static void distribute(View<const Entry> from, View<Entry> to, int shift) {
    int starts[256] = {};
    for (i64 i = 0; i < from.size(); ++i) ++starts[static_cast<Entry>(from[i]).key >> shift & 255];
    for (int digit = 0, end = 0; digit < 256; ++digit) {
      end += starts[digit];
      starts[digit] = end - starts[digit];
    }
    for (i64 i = 0; i < from.size(); ++i) {
      const Entry entry = from[i];
      to[starts[entry.key >> shift & 255]++] = entry;
    }
  }
};

// Merges pairs of sorted parts of `width`. A group makes a chunk of the result, once it has found
// where that starts in the two parts (the merge path).
template <class Key>
struct Merge {
  static constexpr const char* kHeader = "kernels/tensor/sort.hpp";
  using Entry = SortEntry<Key>;

  View<const Entry> entries;
  View<Entry> merged;
  i64 length;
  i64 width;
  int chunk;  // A power of two that divides twice the width.

  void operator()(Group& group) const {
    const BitonicTile<Key> held(group, target::Member::kSerial ? 0 : chunk);
    const i64 chunks = ceil_div(length, chunk);
    for (i64 line : group.tasks(entries.size() / length * chunks)) {
      const i64 place = take_digit(line, chunks) * chunk;
      const i64 done = place & (2 * width - 1);
      const i64 rest = length - (place - done);
      const View<const Entry> pair =
          entries.slice(line * length + place - done, min(2 * width, rest));
      const i64 middle = min(width, rest);
      const View<Entry> result =
          merged.slice(line * length + place, min(pair.size() - done, i64{chunk}));
      i64 left = count_from_left(group, pair, middle, done);
      i64 right = middle + done - left;
      if constexpr (target::Member::kSerial) {
        for (i64 i = 0; i < result.size(); ++i) {
          const i64 takes_right =
              left == middle || right == pair.size() ? left == middle : precedes(pair, right, left);
          result[i] = pair[left + ((right - left) & -takes_right)];
          right += takes_right;
          left += 1 - takes_right;
        }
      } else {
        // The left part's share and then the right one's, backwards, are a bitonic run.
        const i64 rising = count_from_left(group, pair, middle, done + result.size()) - left;
        for (const int slot : group.each(chunk)) {
          const i64 back = chunk - 1 - slot;
          held[slot] = slot < rising                   ? static_cast<Entry>(pair[left + slot])
                       : back < result.size() - rising ? static_cast<Entry>(pair[right + back])
                                                       : Entry::last();
        }
        group.barrier();
        held.merge(chunk, false);
        for (const int slot : group.each(static_cast<int>(result.size()))) {
          result[slot] = static_cast<Entry>(held[slot]);
        }
        group.barrier();
      }
    }
  }

 private:
  static SMALT_INLINE bool precedes(View<const Entry> pair, i64 one, i64 other) {
    return static_cast<Entry>(pair[one]).precedes(pair[other]);
  }

  // How many of the first `count` merged entries lie before `middle`. Each member tries one guess
  // in a round, so for a single member this is bisection.
  static SMALT_INLINE i64 count_from_left(const Group& group, View<const Entry> pair, i64 middle,
                                          i64 count) {
    i64 low = max(count - (pair.size() - middle), i64{0});
    for (i64 high = min(count, middle); low < high;) {
      const auto guess = [low, span = high - low, parts = group.size() + i64{1}](int rank) {
        return low + quotient((rank + 1) * span, parts);
      };
      const i64 own = guess(group.rank());
      const int too_low = group.sum(int{precedes(pair, own, middle + count - own - 1)});
      if (too_low > 0) low = guess(too_low - 1) + 1;
      if (too_low < group.size()) high = guess(too_low);
    }
    return low;
  }
};

// Radix selection of the `count` first entries in each part of each line, in no order. It fixes one
// digit of their bound after another, until a whole bin lies within the bound.
template <class Key>
struct Select {
  static constexpr const char* kHeader = "kernels/tensor/sort.hpp";
  using Entry = SortEntry<Key>;

  SortKeys<Key> keys;
  View<Entry> chosen;     // [lines, parts, count]
  View<const i64> ranks;  // If given, a line's one result is the entry of this rank, from 0.
  i64 parts;
  i64 count;
  int digit_bits;
  int origin_bits;

  void operator()(Group& group) const {
    const View<i32> bins = group.scratch<i32>(1 << digit_bits);
    for (const i64 task : group.tasks(chosen.size() / count)) {
      const i64 line = task / parts;
      const i64 first = task % parts * keys.length / parts;
      const i64 length = (task % parts + 1) * keys.length / parts - first;
      if (target::Member::kSerial && ranks.empty() && 8 * count < length) {
        keep_in_heap(chosen.slice(task * count, count), line, first, length);
        continue;
      }
      Entry prefix{};
      // The bits of the prefix that are fixed, which are at first those that no entry uses.
      Entry known{static_cast<Key>(~u64{0} << origin_bits), ~Key{1} << (8 * keys.bytes - 1)};
      i64 wanted = ranks.empty() ? count : ranks[line] + 1;
      for (int bits = 8 * keys.bytes + origin_bits; wanted > 0;) {
        const bool of_key = bits > origin_bits;
        const int left = of_key ? bits - origin_bits : bits;
        const int shift = max(left - digit_bits, 0);
        const Key mask = (Key{1} << (left - shift)) - 1;
        bits -= left - shift;
        for (const i64 bin : group.each(bins.size())) bins[bin] = 0;
        group.barrier();
        for (const i64 i : group.each(length)) {
          const Entry entry = keys.entry(line, first + i);
          if ((entry.key & known.key) != prefix.key) continue;
          if ((entry.origin & known.origin) != prefix.origin) continue;
          increment(group, bins, (of_key ? entry.key : entry.origin) >> shift & mask);
        }
        group.barrier();
        const Key digit = find_bin(group, bins, wanted);
        (of_key ? prefix.key : prefix.origin) |= digit << shift;
        (of_key ? known.key : known.origin) |= mask << shift;
      }

      const Entry bound{prefix.origin | ~known.origin, prefix.key | ~known.key};
      if (group.rank() == 0) bins[0] = 0;
      group.barrier();
      Entry last{};
      for (const i64 i : group.each(length)) {
        const Entry entry = keys.entry(line, first + i);
        if (ranks.empty()) {
          if (!bound.precedes(entry)) chosen[task * count + increment(group, bins, 0)] = entry;
        } else if (!bound.precedes(entry) && last.precedes(entry)) {
          last = entry;
        }
      }
      last = group.reduce(last, [](Entry a, Entry b) { return a.precedes(b) ? b : a; });
      if (group.rank() == 0 && !ranks.empty()) chosen[task] = last;
    }
  }

 private:
  // For a few entries and one member, a single pass is quicker. The heap has its last on top.
  void keep_in_heap(View<Entry> heap, i64 line, i64 first, i64 length) const {
    const SortKeys<Key> own = keys;
    Entry top = Entry::last();
    for (i64 at = 0; at < heap.size(); ++at) heap[at] = top;
    for (i64 i = first; i < first + length; ++i) {
      const Entry entry = own.entry(line, i);
      if (!entry.precedes(top)) continue;
      i64 at = 0;
      for (i64 child = 1; child < heap.size(); child = 2 * at + 1) {
        child +=
            child + 1 < heap.size() && static_cast<Entry>(heap[child]).precedes(heap[child + 1]);
        if (!entry.precedes(heap[child])) break;
        heap[at] = heap[child];
        at = child;
      }
      heap[at] = entry;
      top = heap[0];
    }
  }

  static SMALT_INLINE i32 increment(const Group& group, View<i32> bins, i64 bin) {
    if constexpr (target::Member::kSerial) {
      return bins[bin]++;
    } else {
      return group.atomic_add(bins, bin, 1);
    }
  }

  // The bin of the last entry that is wanted. Leaves how many of that bin are, or 0 for all.
  static Key find_bin(const Group& group, View<i32> bins, i64& wanted) {
    const i64 share = ceil_div(bins.size(), group.size());
    const i64 first = group.rank() * share;
    const i64 end = min(first + share, bins.size());
    i64 own = 0;
    for (i64 bin = first; bin < end; ++bin) own += bins[bin];
    i64 left = wanted - group.exclusive_sum(own);
    i64 found = 0;  // The bin, and above it what is left. One member finds it.
    for (i64 bin = first; left > 0 && bin < end; ++bin) {
      const i64 size = bins[bin];
      if (left <= size) found = bin + (left == size ? 0 : left) * bins.size();
      left -= size;
    }
    wanted = group.max(found);
    return static_cast<Key>(take_digit(wanted, bins.size()));
  }
};

}  // namespace smalt::tensor
