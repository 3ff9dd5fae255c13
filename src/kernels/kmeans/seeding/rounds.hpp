// The kernels of greedy k-means++. A row's mass is its weight times its squared distance to the
// nearest seed so far, and the sum of all masses is the potential. Each round is two kernels:
//
// 1. DrawSeeds keeps the last round's trial of least potential as a seed, then draws new trial rows
//    in proportion to their masses.
// 2. TrySeeds finds, in one pass over the rows, the masses that each of those trials would leave.
#pragma once

#include "kernels/kmeans/distances.hpp"

namespace smalt::kmeans {

// The distribution that rows are drawn from. Masses are stored only as totals by span: a draw finds
// its span first, and then computes the masses of that span's rows.
template <class T, class Arithmetic = Bounded<T>>
struct RowDistribution {
  using Mass = typename Arithmetic::Mass;
  using Square = typename Arithmetic::Square;

  Data<T> data;
  Spans spans;
  View<Mass> masses;     // [trial][span]
  View<Square> closest;  // Each row's squared distance to the seeds so far, the last one aside.
  View<const u8> held;   // If present, marks the rows that may not be drawn again.

  SMALT_INLINE Mass mass(i64 row, Square square) const {
    return held.empty() || held[row] == 0 ? Arithmetic::weighted(data, row, square) : Mass{};
  }
};

// The masses for a draw by weight alone.
template <class T, class Arithmetic = Bounded<T>>
struct WeighSpans {
  static constexpr const char* kHeader = "kernels/kmeans/seeding/rounds.hpp";

  RowDistribution<T, Arithmetic> distribution;

  void operator()(Group& group) const {
    for (const i64 span : group.tasks(distribution.spans.count())) {
      typename Arithmetic::Mass mass{};
      for (const i64 slot : group.each(distribution.spans.size(span))) {
        mass += distribution.mass(distribution.spans.first(span) + slot, Arithmetic::square_of(1));
      }
      mass = group.sum(mass);
      if (group.rank() == 0) distribution.masses[span] = mass;
    }
  }
};

// Point 0 is the last seed, which joins `closest` here. For each other point, finds the masses that
// the rows would have if it became the next.
template <class T, class Tile = StagedTile<T>>
struct TrySeeds {
  static constexpr const char* kHeader = "kernels/kmeans/seeding/rounds.hpp";
  static constexpr const char* kVariant = Tile::kVariant;

  RowDistribution<T> distribution;
  Points<T> points;
  bool is_first;  // `closest` holds nothing yet.
  Tasks tasks;
  View<T> measured = {};  // If present, gets the distances, as [point][row], for DrawSeeds.
  // If present, no point is nearer than `closest` to a row with a zero here. Infinity may then
  // stand for that row's distances.
  View<const u8> marks = {};

  void operator()(Group& group) const {
    Tile tile(group, distribution.data);
    if constexpr (requires { tile.measure_only(marks); }) tile.measure_only(marks);
    const int rows = tile.rows();
    const View<T> squares = group.scratch<T>(kPointsPerBatch * rows);
    const View<T> sums = group.scratch<T>(kPointsPerBatch * rows);
    const View<T> closest = group.scratch<T>(rows);
    const View<T> weights = group.scratch<T>(rows);
    for (const i64 span : group.tasks(distribution.spans.count())) {
      if (!tasks.has(span)) continue;
      const Spans tiles{distribution.spans.size(span), rows};
      for (int first = 0; first < points.count; first += kPointsPerBatch) {
        const int batch = min(kPointsPerBatch, points.count - first);
        const int first_trial = first == 0 ? 1 : 0;
        for (int point = first_trial; point < batch; ++point) {
          for (const int slot : group.each(rows)) sums[point * rows + slot] = 0;
        }
        for (i64 index = 0; index < tiles.count(); ++index) {
          const i64 first_row = distribution.spans.first(span) + tiles.first(index);
          const auto count = static_cast<int>(tiles.size(index));
          fetch(group, first_row, closest.slice(0, count), weights, is_first && first == 0);
          tile.measure(first_row, count, points, first, squares);
          for (int point = 0; point < (measured.empty() ? 0 : batch); ++point) {
            const i64 at = (first + point) * distribution.spans.rows + first_row;
            for (const int slot : group.each(count))
              measured[at + slot] = T{squares[point * rows + slot]};
          }
          for (const int slot : group.each(first == 0 ? count : 0)) {
            const T nearer = min(T{closest[slot]}, T{squares[slot]});
            closest[slot] = nearer;
            distribution.closest[first_row + slot] = nearer;
          }
          for (int point = first_trial; point < batch; ++point) {
            for (const int slot : group.each(count)) {
              const int at = point * rows + slot;
              sums[at] = T{sums[at]} + T{weights[slot]} * min(T{closest[slot]}, T{squares[at]});
            }
          }
        }
        for (int point = first_trial; point < batch; ++point) {
          T own = 0;
          for (const int slot : group.each(rows)) own += T{sums[point * rows + slot]};
          const Wide<T> mass = group.sum(Wide<T>{own, 0});
          if (group.rank() == 0)
            distribution.masses[(first + point - 1) * distribution.spans.count() + span] = mass;
        }
      }
    }
  }

 private:
  SMALT_INLINE void fetch(const Group& group, i64 first_row, View<T> closest, View<T> weights,
                          bool fresh) const {
    const Range<int> slots = group.each(static_cast<int>(closest.size()));
    for (const int slot : slots)
      closest[slot] = fresh ? infinity<T>() : T{distribution.closest[first_row + slot]};
    for (const int slot : slots) weights[slot] = distribution.data.scaled_weight(first_row + slot);
  }
};

// Keeps the best of the rows last tried, then draws a row for each random number.
template <class T, class Arithmetic = Bounded<T>>
struct DrawSeeds {
  static constexpr const char* kHeader = "kernels/kmeans/seeding/rounds.hpp";
  using Mass = typename Arithmetic::Mass;
  using Square = typename Arithmetic::Square;

  RowDistribution<T, Arithmetic> distribution;
  View<const i64> tried;  // If empty, `closest` is up to date, or absent.
  View<i64> kept;         // One value.
  View<const Wide<T>> uniforms;
  View<i64> drawn;   // -1 where no mass is left. Any row will then do for a point, and row 0 does.
  Points<T> points;  // For TrySeeds, if any are wanted.
  // If present, the distances to the last round's points, which then need no measuring.
  View<const Square> measured = {};

  void operator()(Group& group) const {
    const i64 spans = distribution.spans.count();
    i64 best = 0;
    Mass total{};
    for (i64 trial = 0; trial < max(tried.size(), i64{1}); ++trial) {
      Mass mass{};
      for (const i64 span : group.each(spans))
        mass += load(distribution.masses, trial * spans + span);
      mass = group.sum(mass);
      if (trial != 0 && !(mass < total)) continue;
      best = trial;
      total = mass;
    }
    const i64 seed = tried.empty() ? -1 : max(tried[best], i64{0});
    if (seed >= 0 && group.index() == 0 && group.rank() == 0) kept[0] = i64{tried[best]};

    for (const i64 draw : group.tasks(uniforms.size())) {
      const Place span =
          find(group, spans, Arithmetic::mass_of(uniforms[draw]) * total,
               [&](i64 index) { return load(distribution.masses, best * spans + index); });
      const i64 row = span.index < 0 ? -1 : find_row(group, span, seed, best);
      if (group.rank() == 0) drawn[draw] = row;
      if (points.count == 0) continue;
      copy_point(group, draw + 1, max(row, i64{0}));
      if (draw == 0) copy_point(group, 0, seed < 0 ? max(row, i64{0}) : seed);
    }
  }

 private:
  struct Place {
    Mass remainder;  // What is left of the target before this index.
    int index;
    bool reached;
  };

  static SMALT_INLINE Mass load(View<const Mass> view, i64 at) { return view[at]; }

  // The first index at which the running mass exceeds `target`. If rounding keeps it from doing so,
  // the last that has any mass; and -1 if none has.
  template <class MassOf>
  SMALT_OUTLINED static Place find(const Group& group, i64 count, Mass target, const MassOf& mass) {
    const i64 share = ceil_div(count, group.size());
    const Range<i64> own(group.rank() * share, min(count, (group.rank() + 1) * share), 1);
    Mass own_mass{};
    if (!target::Member::kSerial) {
      for (const i64 index : own) own_mass += mass(index);
    }
    Mass left = target - group.exclusive_sum(own_mass);
    Place place{{}, -1, false};
    for (const i64 index : own) {
      const Mass here = mass(index);
      if (Arithmetic::leading(here) <= 0) continue;
      place = {left, static_cast<int>(index), left < here};
      if (place.reached) break;
      left = left - here;
    }
    return group.reduce(place, [](Place a, Place b) {
      if (a.reached != b.reached) return a.reached ? a : b;
      return (a.index < b.index) == a.reached ? a : b;
    });
  }

  SMALT_INLINE i64 find_row(const Group& group, Place span, i64 seed, i64 best) const {
    const i64 first = distribution.spans.first(span.index);
    const auto square_to_seed = [&](i64 row) -> Square {
      if (!measured.empty()) return measured[(best + 1) * distribution.spans.rows + row];
      const Matrix& rows = distribution.data.rows;
      if constexpr (target::Member::kSerial) {
        if (is_usual<T>(rows)) {
          const PointAt<T> point{rows.values<const T>().slice(rows.offset(seed, 0), rows.columns)};
          return Arithmetic::template square<Solo>(distribution.data, row, point);
        }
      }
      return Arithmetic::template square<Solo>(distribution.data, row, RowAt<T>{rows, seed});
    };
    const auto mass = [&](i64 slot) {
      const i64 row = first + slot;
      Square factor = Arithmetic::square_of(1);
      if (!distribution.closest.empty()) factor = distribution.closest[row];
      if (seed >= 0) {
        const Square square = square_to_seed(row);
        if (square < factor) factor = square;
      }
      return distribution.mass(row, factor);
    };
    return first +
           max(find(group, distribution.spans.size(span.index), span.remainder, mass).index, 0);
  }

  SMALT_OUTLINED void copy_point(const Group& group, i64 point, i64 row) const {
    const Matrix rows = distribution.data.rows;
    const T scale = Arithmetic::point_scale(distribution.data);
    const View<T> to = points.values.slice(points.offset(point, 0), (rows.columns - 1) * kQuad + 1);
    for (const i64 column : group.each(rows.columns))
      to[column * kQuad] = element<T>(rows, row, column) * scale;
  }
};

}  // namespace smalt::kmeans
