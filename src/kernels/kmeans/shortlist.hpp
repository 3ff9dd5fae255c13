// How a GPU's filter passes on the rows that it could not leave as they were.
#pragma once

#include "kernels/kmeans/filter.hpp"

namespace smalt::kmeans {

// `Parts` threads share a row, and take turns at runs of `Slots` consecutive centres: centre
// (run * Parts + part) * Slots + slot. Each tells in one word which slots and which of its runs
// hold a survivor, and the candidates are all their combinations.
template <int Slots, int Parts>
struct Shortlist {
  static constexpr int kWords = 1 + Parts;
  // A run is named by its number modulo kRunNames, or is one of these two.
  static constexpr u32 kRunNames = 128;
  static constexpr u32 kNoRun = kRunNames;
  static constexpr u32 kEveryRun = kRunNames + 1;

  View<const u32> words;  // The row, then the parts.

  static constexpr u32 part_word(u32 slots, u32 first_run, u32 second_run) {
    return slots | first_run << 16 | second_run << 24;
  }

  template <class Visit>
  SMALT_INLINE void for_each(int count, const Visit& visit) const {
    // Empty choices are left out beforehand, so that a GPU's lanes come to their visits together.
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

  template <class Team, class T>
  SMALT_INLINE void settle(const Pass<T>& pass, Settler<T>& settler) const {
    int candidates = 0;
    int label = 0;
    for_each(pass.centres.count, [&](int centre) {
      ++candidates;
      label = centre;
    });
    if (candidates > 1) label = nearest<Team>(pass.data, words[0], pass.centres, *this);
    settler.template assign<Team>(words[0], label);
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

  static SMALT_INLINE int lowest_bit(u32 bits) {
    const u32 word = bit_cast<u32>(static_cast<float>(bits & (0 - bits)));
    return static_cast<int>(word >> Real<float>::kFractionBits) - Real<float>::kBias;
  }
};

// Lists of shortlists. Each has one writer, which therefore needs no atomics.
struct Shortlists {
  View<u32> words;
  View<u32> lengths;
  i64 capacity;  // Of one list, in words.
};

// The exact re-check and the update of the sums, for the listed rows.
template <class T, class Team = Solo, int Slots = 16, int Parts = 4>
struct SettleShortlists {
  using Entry = Shortlist<Slots, Parts>;

  Pass<T> pass;
  Shortlists lists;

  void operator()(Group& group) const {
    if (!is_running(pass.progress)) return;
    Settler<T> settler(group, pass);
    // The turns go on from one list to the next, or the first teams would get every remainder.
    i64 index = group.rank() / Team::kSize;
    for (const i64 list : group.tasks(lists.lengths.size())) {
      const i64 length = u32{lists.lengths[list]};
      for (; index < length; index += group.size() / Team::kSize) {
        const Entry entry{
            lists.words.slice(list * lists.capacity + index * Entry::kWords, Entry::kWords)};
        entry.template settle<Team>(pass, settler);
      }
      index -= length;
    }
    settler.finish();
  }
};

}  // namespace smalt::kmeans
