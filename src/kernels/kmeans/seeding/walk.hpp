// The rounds of pooled seeding, which walk through a pool of candidates that were drawn together.
// Each round is two kernels:
//
// 1. ChooseTrials keeps the last round's trial of greatest gain as a seed, and takes the next few
//    candidates that no seed has rejected as this round's trials.
// 2. TryCandidates measures the rows that are marked for that seed or those trials, and sums each
//    trial's gain: the mass that it would remove.
#pragma once

#include "kernels/kmeans/seeding/marks.hpp"

namespace smalt::kmeans {

inline constexpr int kMostPooledTrials = 24;

// Its `values` are aligned as a Buffer is.
SMALT_INLINE View<const float> point_of(const Centres<float>& candidates, i64 candidate) {
  return candidates.values.slice(candidate * candidates.columns, candidates.columns);
}

// Sets rejections[seed][candidate] to whether the candidate is rejected if the other becomes a
// seed. Only a candidate later in the pool can be.
template <class Team = Solo>
struct FindRejections {
  static constexpr const char* kHeader = "kernels/kmeans/seeding/walk.hpp";

  Matrix values;  // Those of `candidates`.
  Centres<float> candidates;
  View<const Candidate> drawn;
  int unit;
  View<u8> rejections;

  void operator()(Group& group) const {
    const Spans tasks{rejections.size(), group.size() / Team::kSize};
    for (const i64 task : group.tasks(tasks.count())) {
      for (const i64 slot : team_rows<Team>(group, tasks.size(task))) {
        const i64 pair = tasks.first(task) + slot;
        const i64 seed = pair / candidates.count;
        const i64 later = pair % candidates.count;
        const bool is_rejected =
            later > seed &&
            !Candidate(drawn[later])
                 .survives(measure<Team>(values, later, point_of(candidates, seed)), unit);
        if (Team::rank() == 0) rejections[pair] = u8{is_rejected};
      }
    }
  }
};

// The course of a walk, with a line for each round. A line names candidates: the seed that the
// round before it kept, and then its own trials. -1 stands for none, and the walk ends at the first
// line without trials.
struct Script {
  View<i32> lines;
  View<u64> gains;  // Of each trial, at its place in `lines`.
  int width;

  constexpr int length() const { return static_cast<int>(lines.size() / width); }
  constexpr View<i32> line(int round) const { return lines.slice(round * width, width); }
  constexpr View<u64> gains_in(int round) const { return gains.slice(round * width, width); }
};

// Writes one line of a script that was all -1. It runs on one group.
struct ChooseTrials {
  static constexpr const char* kHeader = "kernels/kmeans/seeding/walk.hpp";

  Script script;
  int round;
  View<const u8> rejections;
  View<u8> waiting;  // For each candidate, whether it has been neither tried nor rejected.

  void operator()(Group& group) const {
    if (round > 0 && script.line(round - 1)[1] < 0) return;
    const View<i32> line = script.line(round);
    const int seed = round == 0 ? -1 : best_trial(round - 1);
    if (group.rank() == 0) line[0] = seed;
    if (round == script.length() - 1) return;

    const auto count = static_cast<int>(waiting.size());
    const int share = ceil_div(count, group.size());
    const Range<int> own(group.rank() * share, min(count, (group.rank() + 1) * share), 1);
    int own_waiting = 0;
    for (const int candidate : own) {
      const bool waits =
          seed < 0 || (waiting[candidate] != 0 && rejections[seed * count + candidate] == 0);
      waiting[candidate] = u8{waits};
      own_waiting += int{waits};
    }
    // A round that the pool cannot fill is dropped whole. Whether that happens is independent of
    // the rows that it would have tried, so the next pool draws from the same distribution.
    int place = 1 + group.exclusive_sum(own_waiting);
    if (group.sum(own_waiting) < script.width - 1) return;
    for (const int candidate : own) {
      if (waiting[candidate] == 0 || place >= script.width) continue;
      waiting[candidate] = 0;
      line[place++] = candidate;
    }
  }

 private:
  // Of equal ones, the first.
  SMALT_INLINE int best_trial(int of_round) const {
    const View<const u64> gains = script.gains_in(of_round);
    int best = 1;
    u64 greatest = 0;
    for (int place = 1; place < script.width; ++place) {
      const u64 gain = gains[place];
      if (gain > greatest) best = place;
      greatest = max(greatest, gain);
    }
    return script.line(of_round)[best];
  }
};

// The place of the lowest bit that is set.
SMALT_INLINE int lowest_bit(u32 word) {
  return leading_exponent(static_cast<float>(word & (0 - word)));
}

// The mass that a row loses when its distance falls from `closest` to `square`.
SMALT_INLINE u64 gain_of(float weight, Square closest, Square square, int unit) {
  return RowMass(weight, closest).in_units(unit) - RowMass(weight, square).in_units(unit);
}

// Runs one line of a script: its seed joins `closest`, and its trials add to their gains, which are
// zero at first. A task is `task_words` words of rows. Each row that any of the line's candidates
// marks goes to one team, so it is read from memory once. A team may have a prefetch(rows, row).
template <class Team = Solo>
struct TryCandidates {
  static constexpr const char* kHeader = "kernels/kmeans/seeding/walk.hpp";
  static constexpr int kMostTaskBits = 7;
  static constexpr int kGroupsPerUnit = 2;  // With more, some GPUs spill registers.

  RowMasses masses;
  Centres<float> candidates;
  Marks marks;
  View<const i32> line;
  View<u64> gains;
  int task_words;
  int task_bits;  // Of a power of two that is no less.

  static constexpr i64 scratch_bytes(i64 width, int task_bits) {
    return width * (8 + 4) + ((width * 4 + Marks::kRowsPerWord * 2) << task_bits) +
           4 * Group::kScratchAlignment;
  }

  void operator()(Group& group) const {
    if (line[0] < 0 && line[1] < 0) return;
    const Staged staged{group.scratch<u64>(width()), group.scratch<i32>(width()),
                        group.scratch<u32>(width() << task_bits),
                        group.scratch<u16>(Marks::kRowsPerWord << task_bits)};
    for (const int place : group.each(width())) {
      staged.gains[place] = 0;
      staged.line[place] = i32{line[place]};
    }
    const Spans tasks{ceil_div(masses.closest.size(), Marks::kRowsPerWord), task_words};
    for (const i64 task : group.tasks(tasks.count())) {
      const int listed =
          list_rows(group, staged, tasks.first(task), static_cast<int>(tasks.size(task)));
      const auto first_row = static_cast<int>(tasks.first(task) * Marks::kRowsPerWord);
      for (const int entry :
           Range(group.rank() / Team::kSize, listed, group.size() / Team::kSize)) {
        if constexpr (requires { Team::prefetch(masses.data.rows, 0); })
          Team::prefetch(masses.data.rows,
                         first_row + staged.slots[min(entry + Team::kAhead, listed - 1)]);
        try_row(group, staged, first_row, staged.slots[entry]);
      }
      group.barrier();
    }
    for (const int place : group.each(width())) {
      if (const u64 gain = staged.gains[place]; gain != 0) group.atomic_add(gains, place, gain);
    }
  }

 private:
  struct Staged {
    View<u64> gains;
    View<i32> line;
    View<u32> words;  // The task's marks, as [place in the line][word].
    View<u16> slots;  // Its marked rows, counted from its first.
  };

  SMALT_INLINE int width() const { return static_cast<int>(line.size()); }

  SMALT_INLINE int list_rows(const Group& group, const Staged& staged, i64 first_word,
                             int words) const {
    for (const int at : group.each(width() << task_bits)) {
      const i32 candidate = line[at >> task_bits];
      const int word = at & ((1 << task_bits) - 1);
      staged.words[at] = candidate < 0 || word >= words
                             ? 0
                             : u32{marks.words[marks.at(candidate, 0) + first_word + word]};
    }
    group.barrier();
    const auto for_each_slot = [&](const auto& visit) {
      for (const int word : group.each(words)) {
        u32 any = 0;
        for (int place = 0; place < width(); ++place)
          any |= staged.words[(place << task_bits) + word];
        for (; any != 0; any &= any - 1) visit(word * Marks::kRowsPerWord + lowest_bit(any));
      }
    };
    int own = 0;
    if (!target::Member::kSerial) for_each_slot([&](int /*slot*/) { ++own; });
    int end = group.exclusive_sum(own);
    for_each_slot([&](int slot) { staged.slots[end++] = static_cast<u16>(slot); });
    return group.max(end);
  }

  SMALT_INLINE void try_row(const Group& group, const Staged& staged, int first_row,
                            u32 slot) const {
    const i64 row = first_row + slot;
    u32 places = 0;
    for (int place = 0; place < width(); ++place) {
      const u32 word = staged.words[(place << task_bits) + slot / Marks::kRowsPerWord];
      places |= (word >> slot % Marks::kRowsPerWord & 1U) << place;
    }
    const float weight = masses.data.weight(row);
    Square closest = masses.closest[row];
    for (; places != 0; places &= places - 1) {
      const int place = lowest_bit(places);
      const Square square =
          measure<Team>(masses.data.rows, row, point_of(candidates, staged.line[place]));
      if (!(square < closest)) continue;
      if (place == 0) {
        closest = square;
        if (Team::rank() == 0) masses.closest[row] = square;
      } else if constexpr (target::Member::kSerial) {
        staged.gains[place] += gain_of(weight, closest, square, masses.unit);
      } else if (Team::rank() == 0) {
        group.atomic_add(staged.gains, place, gain_of(weight, closest, square, masses.unit));
      }
    }
  }
};

// A row and a candidate, and the distance between them once MeasurePairs has run.
struct MarkedPair {
  i32 row;
  i32 candidate;
  Square square;
};

template <class Team = Solo>
struct MeasurePairs {
  static constexpr const char* kHeader = "kernels/kmeans/seeding/walk.hpp";

  static constexpr i64 kPairsPerTask = 256;

  Matrix rows;
  Centres<float> candidates;
  View<MarkedPair> pairs;

  void operator()(Group& group) const {
    const Spans tasks{pairs.size(), kPairsPerTask};
    for (const i64 task : group.tasks(tasks.count())) {
      for (const i64 slot : team_rows<Team>(group, tasks.size(task))) {
        MarkedPair pair = pairs[tasks.first(task) + slot];
        pair.square = measure<Team>(rows, pair.row, point_of(candidates, pair.candidate));
        if (Team::rank() == 0) pairs[tasks.first(task) + slot] = pair;
      }
    }
  }
};

}  // namespace smalt::kmeans
