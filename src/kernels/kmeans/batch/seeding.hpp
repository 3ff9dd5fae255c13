// Seeding every start of every problem of a batch. All problems use the same random numbers.
#pragma once

#include "kernels/kmeans/batch/problems.hpp"
#include "kernels/kmeans/seeding/rounds.hpp"

namespace smalt::kmeans {

template <class T>
struct BatchSeeding {
  Problems<T> problems;
  i64 starts;
  Spans spans;
  View<const Wide<T>> uniforms;  // Of all the starts, in the order of their use.
  View<T> centres;               // [problem][start][cluster][column]
  Slot<Wide<T>> masses;
  Slot<i64> drawn;
  Slot<i64> seeds;
  Arena arena;
  Steps steps;

  // A seed of -1, for which no mass was left, becomes the first row that has a weight.
  SMALT_INLINE void gather(const Group& group, const Data<T>& data, View<const i64> rows,
                           i64 fit) const {
    i64 first = group.rank();
    while (first < problems.rows && data.weight(first) == 0) first += group.size();
    first = group.min(first);
    const View<T> to = centres.slice(fit * problems.centre_values(), problems.centre_values());
    for (const int at : group.each(static_cast<int>(to.size()))) {
      const i64 row = rows[at / problems.columns];
      to[at] = element<T>(data.rows, row < 0 ? first : row, at % problems.columns);
    }
  }
};

template <class T>
struct GreedyArguments : BatchSeeding<T> {
  // Groups can share all but the last.
  enum Step : u8 { kWeigh = 1, kDraw = 2, kTry = 4, kGather = 8 };

  int trials;
  // The rounds to take. One that follows the last cluster's only keeps the best of its trials.
  int first_round;
  int end_round;
  Slot<T> closest;
  Slot<T> coordinates;
  Slot<T> measured;  // See DrawSeeds. Empty, unless a back end's `Try` has such a member.
  Slot<T> copy;      // Of the rows, if they are on chip.

  constexpr i64 uniforms_per_start() const { return 1 + i64{this->problems.clusters - 1} * trials; }
};

// Greedy k-means++. A task is one start. `Try` takes the arguments of TrySeeds.
template <class T, class Try = TrySeeds<T>>
struct SeedGreedily : GreedyArguments<T> {
  static constexpr const char* kHeader = "kernels/kmeans/batch/seeding.hpp";
  static constexpr const char* kVariant = Try::kVariant;
  using Base = GreedyArguments<T>;
  using Base::problems, Base::spans, Base::starts, Base::steps, Base::trials;

  void operator()(Group& group) const {
    const i64 fit = steps.task(group);
    const ProblemUnits<T> units = problems.units[fit / starts];
    if (units.depth == 0) return;
    const View<u8> memory = this->arena.take(group, fit);
    const Group part = steps.part(group);
    const Data<T> data = problems.data_of(fit / starts, units, this->copy.in(memory));
    const RowDistribution<T> by_weight{data, spans, this->masses.in(memory)};
    RowDistribution<T> by_mass = by_weight;
    by_mass.closest = this->closest.in(memory);
    const View<T> coordinates = this->coordinates.in(memory);
    const View<i64> seeds = this->seeds.in(memory);

    if (steps.has(Base::kWeigh)) {
      problems.stage(part, fit / starts, this->copy.in(memory));
      fill(part, coordinates, 0);
      run_step(part, WeighSpans<T>{by_weight});
    }
    // Even and odd rounds draw into different halves.
    const auto drawn_in = [&](int round) {
      const int count = round < 0 || round == problems.clusters ? 0 : round == 0 ? 1 : trials;
      return this->drawn.in(memory).slice((round & 1) * trials, count);
    };
    for (int round = this->first_round; round < this->end_round; ++round) {
      const View<i64> drawn = drawn_in(round);
      const Points<T> points{coordinates, static_cast<int>(drawn.size()) + 1, problems.columns};
      if (steps.has(Base::kDraw)) {
        const i64 used =
            fit % starts * this->uniforms_per_start() + max(1 + i64{round - 1} * trials, i64{0});
        run_step(part, DrawSeeds<T>{round == 0 ? by_weight : by_mass, drawn_in(round - 1),
                                    seeds.slice(max(round - 1, 0), 1),
                                    this->uniforms.slice(used, drawn.size()), drawn, points,
                                    this->measured.in(memory)});
      }
      if (!steps.has(Base::kTry) || drawn.empty()) continue;
      Try trial{by_mass, points, round == 0, Tasks{0, spans.count()}};
      if constexpr (requires { trial.measured; }) trial.measured = this->measured.in(memory);
      run_step(part, trial);
    }
    if (steps.has(Base::kGather)) this->gather(part, data, seeds, fit);
  }
};

// NumPy's weighted choice without replacement, as in Seeder. A start's first number follows the
// last that the start before it used, so a task is a whole problem, and one group has it. It gives
// up on a problem that has too few rows with a weight, or that would need more numbers.
template <class T>
struct SeedAtRandom : BatchSeeding<T> {
  static constexpr const char* kHeader = "kernels/kmeans/batch/seeding.hpp";
  using BatchSeeding<T>::problems;

  Slot<u8> held;

  void operator()(Group& group) const {
    const i64 problem = this->steps.task(group);
    ProblemUnits<T> units = problems.units[problem];
    if (units.depth == 0) return;
    const View<u8> memory = this->arena.take(group, problem);
    const Group alone = this->steps.part(group);
    const RowDistribution<T> distribution{problems.data_of(problem, units),
                                          this->spans,
                                          this->masses.in(memory),
                                          {},
                                          held.in(memory)};
    i64 used = 0;
    for (i64 start = 0; start < this->starts; ++start) {
      fill(alone, held.in(memory), 0);
      alone.barrier();
      for (int count = 0; count < problems.clusters;) {
        const View<i64> drawn = this->drawn.in(memory).slice(0, problems.clusters - count);
        int found = -1;
        if (used + drawn.size() <= this->uniforms.size()) {
          run_step(alone, WeighSpans<T>{distribution});
          run_step(
              alone,
              DrawSeeds<T>{distribution, {}, {}, this->uniforms.slice(used, drawn.size()), drawn});
          if (alone.rank() == 0) found = keep_new(drawn, count, memory);
        }
        used += drawn.size();
        count = alone.max(found);
        if (count >= 0) continue;
        units.depth = 0;
        if (alone.rank() == 0) problems.units[problem] = units;
        return;
      }
      this->gather(alone, distribution.data, this->seeds.in(memory),
                   problem * this->starts + start);
    }
  }

 private:
  // Returns the new count of seeds, or -1 if no row was left to draw.
  SMALT_INLINE int keep_new(View<const i64> rows, int count, View<u8> memory) const {
    for (i64 index = 0; index < rows.size(); ++index) {
      const i64 row = rows[index];
      if (row < 0) return -1;
      if (held.in(memory)[row] != 0) continue;
      held.in(memory)[row] = 1;
      this->seeds.in(memory)[count++] = row;
    }
    return count;
  }
};

}  // namespace smalt::kmeans
