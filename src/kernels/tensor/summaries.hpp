// What one pass over a line can learn of it. Each summary takes elements or other summaries, lane
// by lane, and is then combined over its team, after which every lane holds its line's.
#pragma once

#include "kernels/tensor/fold.hpp"

namespace smalt::tensor {

// `Count` folds at once.
template <class T, int Lanes, int Count = 1>
struct Folds {
  static constexpr int kValues = Count;

  SMALT_INLINE explicit Folds(Fold fold = Fold::sum) : how(fold) {}

  SMALT_INLINE void clear(int i) {
    for_indices<Count>(0, Count, [&](int k) { values[k][i] = identity<T>(how); });
  }
  template <class Part>
  SMALT_INLINE void add_part(int i, const Part& part) {
    for_indices<Count>(0, Count, [&](int k) { values[k][i] = folded(how, values[k][i], part(k)); });
  }
  template <class Team>
  SMALT_INLINE void combine(const Team& team) {
    for_indices<Count>(0, Count, [&](int k) { team.fold(how, values[k]); });
  }

  alignas(64) T values[Count][Lanes];
  Fold how;
};

// The largest element, and the sum of exp(element - largest). A lane rescales its sum whenever it
// meets a larger element: the online softmax of Milakov and Gimelshein (2018).
template <class T, int Lanes>
struct Exponentials {
  static constexpr int kValues = 2;

  SMALT_INLINE T& largest(int i) { return values[0][i]; }
  SMALT_INLINE T& total(int i) { return values[1][i]; }

  // Starting from a finite number spares minus infinity a case of its own.
  SMALT_INLINE void clear(int i) {
    if constexpr (is_same<T, float>) {
      largest(i) = -0x1.fffffep127F;
    } else {
      largest(i) = -0x1.fffffffffffffp1023;
    }
    total(i) = 0;
  }
  SMALT_INLINE void add(int i, T x, T weight = 1) {
    const T old = largest(i);
    const T sum = total(i);
    const T ratio = exponential(-abs(x - old));
    const bool rises = x > old;
    total(i) = multiply_add(rises ? sum : weight, ratio, rises ? weight : sum);
    largest(i) = rises ? x : old;
  }
  template <class Part>
  SMALT_INLINE void add_part(int i, const Part& part) {
    add(i, part(0), part(1));
  }

  // The total of a line that is all minus infinity is zero.
  template <class Team>
  SMALT_INLINE void combine(const Team& team) {
    alignas(64) T own[Lanes];
    team.for_each_lane([&](int i) { own[i] = largest(i); });
    team.fold(Fold::maximum, values[0]);
    team.for_each_lane([&](int i)
                           SMALT_LOOP_BODY { total(i) *= exponential(own[i] - largest(i)); });
    team.fold(Fold::sum, values[1]);
  }

  alignas(64) T values[kValues][Lanes];
};

// The mean, and the sum of squared deviations from it. A lane sums deviations from a centre, which
// is its first element and then, every few runs, its mean so far. So little ever cancels.
template <class T, int Lanes>
struct Moments {
  static constexpr int kValues = 3;
  static constexpr int kRunsPerCentre = 8;

  SMALT_INLINE T& mean(int i) { return values[0][i]; }  // Until combined, the sum of deviations.
  SMALT_INLINE T& squares(int i) { return values[1][i]; }
  SMALT_INLINE T& count(int i) { return values[2][i]; }

  SMALT_INLINE void clear(int i) { mean(i) = squares(i) = count(i) = centre[i] = 0; }
  SMALT_INLINE void add(int i, T x, T weight = 1) {
    centre[i] = count(i) == 0 && is_finite(x) ? x : centre[i];
    const T deviation = x - centre[i];
    mean(i) += weight * deviation;
    squares(i) = multiply_add(weight * deviation, deviation, squares(i));
    count(i) += weight;
  }
  template <class Part>
  SMALT_INLINE void add_part(int i, const Part& part) {
    add(i, part(0), part(2));
    squares(i) += part(1);
  }
  template <class Team>
  SMALT_INLINE void end_run(const Team& team) {
    if (++runs % kRunsPerCentre != 0) return;
    team.for_each_lane([&](int i) {
      const T moved = centre[i] + mean(i) / count(i);
      const T shift = is_finite(moved) ? moved - centre[i] : 0;
      squares(i) -= shift * (2 * mean(i) - count(i) * shift);
      mean(i) -= count(i) * shift;
      centre[i] += shift;
    });
  }

  template <class Team>
  SMALT_INLINE void combine(const Team& team) {
    alignas(64) T deviations[Lanes];
    alignas(64) T own[Lanes];
    team.for_each_lane([&](int i) {
      deviations[i] = mean(i);
      own[i] = count(i);
      mean(i) += count(i) * centre[i];
    });
    team.fold(Fold::sum, values[0]);
    team.fold(Fold::sum, values[2]);
    team.fill(values[0], [&](int i) { return mean(i) / count(i); });
    team.for_each_lane([&](int i) {
      const T offset = centre[i] - mean(i);
      squares(i) += offset * (2 * deviations[i] + own[i] * offset);
    });
    team.fold(Fold::sum, values[1]);
  }

  alignas(64) T values[kValues][Lanes];
  alignas(64) T centre[Lanes];
  int runs = 0;
};

}  // namespace smalt::tensor
