// How a GPU's filter hands rows to the exact search. It lists only the rows that have a surviving
// centre other than their present one, and describes each one's survivors in a few words.
#pragma once

#include "kernels/kmeans/filter.hpp"

namespace smalt::kmeans {

// A superset of one row's surviving centres, in a fixed size.
//
// Think of the centres as a table with `Slots` columns, called slots, and call each of its lines a
// run. `Parts` threads share the row and take the runs in turn, so centre = (run * Parts + part) *
// Slots + slot. A filter keeps only the least score of each slot and of its best runs. A survivor's
// slot and run both have a minimum within the threshold, so the candidates are where such slots and
// such runs cross.
//
// Each part writes one word: a mask of slots in bits 0 to 15, and the names of two runs in the
// upper bytes.
template <int Slots, int Parts>
struct Shortlist {
  static constexpr int kWords = 1 + Parts;
  // A run is named by its number modulo kRunNames, or is one of these two.
  static constexpr u32 kRunNames = 128;
  static constexpr u32 kNoRun = kRunNames;
  static constexpr u32 kEveryRun = kRunNames + 1;

  View<const u32> words;  // The row's index, then a word for each part.

  static constexpr u32 part_word(u32 slots, u32 first_run, u32 second_run) {
    return slots | first_run << 16 | second_run << 24;
  }

  // Calls visit(centre) for each candidate below `count`.
  template <class Visit>
  SMALT_INLINE void for_each(int count, const Visit& visit) const {
    // A choice is one run name of one part. Skipping the empty ones by a mask, not by a branch,
    // keeps a warp's lanes converged at the calls of visit().
    for (u32 choices = filled_choices(); choices != 0; choices &= choices - 1) {
      const int choice = lowest_bit(choices);
      const int part = choice / 2;
      const u32 slots = words[1 + part] & 0xffffU;
      const u32 name = words[1 + part] >> (16 + choice % 2 * 8) & 0xffU;
      const int step = (name == kEveryRun ? 1 : kRunNames) * Parts * Slots;
      const int start = ((name == kEveryRun ? 0 : name) * Parts + part) * Slots;
      for (const int first : Range(start, count, step)) {
        for (u32 left = slots; left != 0; left &= left - 1) {
          const int centre = first + lowest_bit(left);
          if (centre < count) visit(centre);
        }
      }
    }
  }

  // Gives the row its exact label. A sole candidate needs no distance.
  template <class Team, class T>
  SMALT_INLINE void resolve(const Pass<T>& pass, LabelWriter<T>& writer) const {
    int candidates = 0;
    int label = 0;
    for_each(pass.centres.count, [&](int centre) {
      ++candidates;
      label = centre;
    });
    if (candidates > 1) label = nearest<Team>(pass.data, words[0], pass.centres, *this);
    writer.template assign<Team>(words[0], label);
  }

 private:
  // Two bits for each part, one for each run that it names.
  SMALT_INLINE u32 filled_choices() const {
    u32 choices = 0;
    SMALT_UNROLL
    for (int part = 0; part < Parts; ++part) {
      const u32 word = words[1 + part];
      const u32 runs = (word & 0xffffU) == 0 ? 0 : word >> 24 == kNoRun ? 1 : 3;
      choices |= runs << 2 * part;
    }
    return choices;
  }

  // The index of the lowest set bit, read from a float's exponent, which every back end can do.
  static SMALT_INLINE int lowest_bit(u32 bits) {
    const u32 word = bit_cast<u32>(static_cast<float>(bits & (0 - bits)));
    return static_cast<int>(word >> Real<float>::kFractionBits) - Real<float>::kBias;
  }
};

// Several lists of Shortlist entries. Each is appended to by one warp or group, so no atomics are
// needed.
struct Shortlists {
  View<u32> words;
  View<u32> lengths;
  i64 capacity;  // Of one list, in words.
};

// Runs after a filter. A team takes one listed row, finds its exact label, and updates the sums.
template <class T, class Team = Solo, int Slots = 16, int Parts = 4>
struct ResolveShortlists {
  using Entry = Shortlist<Slots, Parts>;

  Pass<T> pass;
  Shortlists lists;

  void operator()(Group& group) const {
    if (!is_running(pass.progress)) return;
    LabelWriter<T> writer(group, pass);
    // Teams take entries round-robin, and carry on from one list to the next. If they started
    // afresh, the first teams would get the remainder of every list.
    i64 index = group.rank() / Team::kSize;
    for (const i64 list : group.tasks(lists.lengths.size())) {
      const i64 length = u32{lists.lengths[list]};
      for (; index < length; index += group.size() / Team::kSize) {
        const Entry entry{
            lists.words.slice(list * lists.capacity + index * Entry::kWords, Entry::kWords)};
        entry.template resolve<Team>(pass, writer);
      }
      index -= length;
    }
    writer.finish();
  }
};

}  // namespace smalt::kmeans
