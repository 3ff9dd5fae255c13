// Drawing rows in proportion to a mass. A step of greedy k-means++ is DrawSeeds, then TrySeeds.
#pragma once

#include "kernels/kmeans/distances.hpp"
#include "kernels/kmeans/nearest.hpp"

namespace smalt::kmeans {

template <class T>
struct Urn {
  Data<T> data;
  Spans spans;
  View<Wide<T>> masses;  // [trial][span]
  View<T> closest;       // Each row's squared distance to the seeds so far, the last one aside.
  View<const u8> held;   // If present, marks the rows that may not be drawn again.

  SMALT_INLINE T weight(i64 row) const {
    return held.empty() || held[row] == 0 ? data.scaled_weight(row) : 0;
  }
};

// The masses for a draw by weight alone.
template <class T>
struct WeighSpans {
  static constexpr const char* kHeader = "kernels/kmeans/seeding.hpp";

  Urn<T> urn;

  void operator()(Group& group) const {
    for (const i64 span : group.tasks(urn.spans.count())) {
      Wide<T> mass{};
      for (const i64 slot : group.each(urn.spans.size(span))) {
        mass += urn.weight(urn.spans.first(span) + slot);
      }
      mass = group.sum(mass);
      if (group.rank() == 0) urn.masses[span] = mass;
    }
  }
};

// Point 0 is the last seed, which joins `closest` here. For each other point, finds the masses that
// the rows would have if it became the next.
template <class T, class Tile = StagedTile<T>>
struct TrySeeds {
  static constexpr const char* kHeader = "kernels/kmeans/seeding.hpp";
  static constexpr const char* kVariant = Tile::kVariant;

  Urn<T> urn;
  Points<T> points;
  bool is_first;  // `closest` holds nothing yet.

  void operator()(Group& group) const {
    Tile tile(group, urn.data);
    const int rows = tile.rows();
    const View<T> squares = group.scratch<T>(kPointsPerBatch * rows);
    const View<T> sums = group.scratch<T>(kPointsPerBatch * rows);
    const View<T> closest = group.scratch<T>(rows);
    const View<T> weights = group.scratch<T>(rows);
    for (const i64 span : group.tasks(urn.spans.count())) {
      const Spans tiles{urn.spans.size(span), rows};
      for (int first = 0; first < points.count; first += kPointsPerBatch) {
        const int batch = min(kPointsPerBatch, points.count - first);
        const int first_trial = first == 0 ? 1 : 0;
        for (int point = first_trial; point < batch; ++point) {
          for (const int slot : group.each(rows)) sums[point * rows + slot] = 0;
        }
        for (i64 index = 0; index < tiles.count(); ++index) {
          const i64 first_row = urn.spans.first(span) + tiles.first(index);
          const auto count = static_cast<int>(tiles.size(index));
          fetch(group, first_row, closest.slice(0, count), weights, is_first && first == 0);
          tile.measure(first_row, count, points, first, squares);
          for (const int slot : group.each(first == 0 ? count : 0)) {
            const T nearer = min(T{closest[slot]}, T{squares[slot]});
            closest[slot] = nearer;
            urn.closest[first_row + slot] = nearer;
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
          if (group.rank() == 0) urn.masses[(first + point - 1) * urn.spans.count() + span] = mass;
        }
      }
    }
  }

 private:
  SMALT_INLINE void fetch(const Group& group, i64 first_row, View<T> closest, View<T> weights,
                          bool fresh) const {
    const Range<int> slots = group.each(static_cast<int>(closest.size()));
    for (const int slot : slots)
      closest[slot] = fresh ? infinity<T>() : T{urn.closest[first_row + slot]};
    for (const int slot : slots) weights[slot] = urn.data.scaled_weight(first_row + slot);
  }
};

// Keeps the best of the rows last tried, then draws a row for each random number.
template <class T>
struct DrawSeeds {
  static constexpr const char* kHeader = "kernels/kmeans/seeding.hpp";

  Urn<T> urn;
  View<const i64> tried;  // If empty, `closest` is up to date, or absent.
  View<i64> kept;         // One value.
  View<const Wide<T>> uniforms;
  View<i64> drawn;   // -1 where no mass is left, which TrySeeds takes as row 0.
  Points<T> points;  // For TrySeeds, if any are wanted.

  void operator()(Group& group) const {
    const i64 spans = urn.spans.count();
    i64 best = 0;
    Wide<T> total{};
    for (i64 trial = 0; trial < max(tried.size(), i64{1}); ++trial) {
      Wide<T> mass{};
      for (const i64 span : group.each(spans)) mass += load(urn.masses, trial * spans + span);
      mass = group.sum(mass);
      if (trial != 0 && !(mass < total)) continue;
      best = trial;
      total = mass;
    }
    const i64 seed = tried.empty() ? -1 : max(tried[best], i64{0});
    if (seed >= 0 && group.index() == 0 && group.rank() == 0) kept[0] = seed;

    for (const i64 draw : group.tasks(uniforms.size())) {
      const Place span = find(group, spans, uniforms[draw] * total,
                              [&](i64 index) { return load(urn.masses, best * spans + index); });
      const i64 row = span.index < 0 ? -1 : find_row(group, span, seed);
      if (group.rank() == 0) drawn[draw] = row;
      if (points.count == 0) continue;
      copy_point(group, draw + 1, max(row, i64{0}));
      if (draw == 0) copy_point(group, 0, seed < 0 ? max(row, i64{0}) : seed);
    }
  }

 private:
  struct Place {
    i64 index;
    Wide<T> remainder;  // What is left of the target before this index.
    bool reached;
  };

  static SMALT_INLINE Wide<T> load(View<const Wide<T>> view, i64 at) { return view[at]; }

  // The first index at which the running mass exceeds `target`. If rounding keeps it from doing so,
  // the last that has any mass; and -1 if none has.
  template <class Mass>
  static SMALT_INLINE Place find(const Group& group, i64 count, Wide<T> target, const Mass& mass) {
    const i64 share = ceil_div(count, group.size());
    const Range<i64> own(group.rank() * share, min(count, (group.rank() + 1) * share), 1);
    Wide<T> own_mass{};
    if (!target::Member::kSerial) {
      for (const i64 index : own) own_mass += mass(index);
    }
    Wide<T> left = target - group.exclusive_sum(own_mass);
    Place place{-1, {}, false};
    for (const i64 index : own) {
      const Wide<T> here = mass(index);
      if (here.high <= 0) continue;
      place = {index, left, left < here};
      if (place.reached) break;
      left = left - here;
    }
    return group.reduce(place, [](Place a, Place b) {
      if (a.reached != b.reached) return a.reached ? a : b;
      return (a.index < b.index) == a.reached ? a : b;
    });
  }

  SMALT_INLINE i64 find_row(const Group& group, Place span, i64 seed) const {
    const i64 first = urn.spans.first(span.index);
    const auto point = [&](i64 column) { return element<T>(urn.data.rows, seed, column); };
    const auto mass = [&](i64 slot) {
      const i64 row = first + slot;
      T factor = urn.closest.empty() ? T{1} : T{urn.closest[row]};
      if (seed >= 0) factor = min(factor, distance<Solo>(urn.data, row, point));
      return Wide<T>{urn.weight(row) * factor, 0};
    };
    return first + max(find(group, urn.spans.size(span.index), span.remainder, mass).index, i64{0});
  }

  SMALT_INLINE void copy_point(const Group& group, i64 point, i64 row) const {
    for (const int column : group.each(points.columns)) {
      points.values[points.offset(point, column)] =
          element<T>(urn.data.rows, row, column) * urn.data.scale;
    }
  }
};

}  // namespace smalt::kmeans
