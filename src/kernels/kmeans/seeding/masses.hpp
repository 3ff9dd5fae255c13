// The masses of pooled seeding, and draws by them. A mass is an integer, so sums of masses do not
// depend on how the rows are divided among threads, chunks or machines.
#pragma once

#include "kernels/kmeans/seeding/measure.hpp"

namespace smalt::kmeans {

// A row's weight times its squared distance to the nearest seed.
class RowMass {
 public:
  static constexpr int kNoTop = -(1 << 20);

  SMALT_INLINE RowMass(float weight, Square square)
      : digits_(to_binary(weight).digits * square.digits()),
        exponent_(to_binary(weight).exponent + square.exponent()) {}

  // The mass is below 2^top(). This is kNoTop if it is zero.
  SMALT_INLINE int top() const { return digits_ == 0 ? kNoTop : exponent_ + kDigits; }
  // In whole units of 2^unit, of which it must have fewer than 2^63.
  SMALT_INLINE u64 in_units(int unit) const {
    return digits_ << clamp(exponent_ - unit, 0, 63) >> clamp(unit - exponent_, 0, 63);
  }

 private:
  static constexpr int kDigits = Real<float>::kFractionBits + Square::kFractionBits + 2;

  u64 digits_;
  int exponent_;
};

// The sum of some rows' masses, and the greatest of their tops.
struct Potential {
  u64 total = 0;
  i64 top = RowMass::kNoTop;

  SMALT_INLINE Potential operator+(Potential other) const {
    return {total + other.total, max(top, other.top)};
  }
};

// The distribution that candidates are drawn from.
struct RowMasses {
  static constexpr i64 kSpanLength = 1024;

  Data<float> data;      // Only its weights are read here.
  View<Square> closest;  // Zero for a row without weight.
  int unit;

  constexpr Spans spans() const { return {closest.size(), kSpanLength}; }
  SMALT_INLINE RowMass operator[](i64 row) const { return {data.weight(row), closest[row]}; }
};

// Sums the masses by span, and all of them.
struct WeighRows {
  static constexpr const char* kHeader = "kernels/kmeans/seeding/masses.hpp";

  RowMasses masses;
  bool is_first;  // `closest` holds nothing yet.
  View<u64> span_totals;
  View<u64> total;  // One value, zero at first.
  View<u64> top;    // One value: Potential::top - RowMass::kNoTop, zero at first.

  void operator()(Group& group) const {
    const Spans spans = masses.spans();
    Potential all;
    for (const i64 span : group.tasks(spans.count())) {
      for (const i64 slot : group.each(is_first ? spans.size(span) : 0)) {
        const i64 row = spans.first(span) + slot;
        masses.closest[row] = masses.data.weight(row) > 0 ? Square::far() : Square{};
      }
      Potential own;
      for (const i64 slot : group.each(spans.size(span))) {
        const RowMass mass = masses[spans.first(span) + slot];
        own = own + Potential{mass.in_units(masses.unit), mass.top()};
      }
      own = group.sum(own);
      if (group.rank() == 0) span_totals[span] = own.total;
      all = all + own;
    }
    if (group.rank() != 0) return;
    group.atomic_add(total, 0, all.total);
    group.atomic_max(top, 0, static_cast<u64>(all.top - RowMass::kNoTop));
  }
};

// A row that was drawn. Picture the rows' masses laid end to end, and a point chosen among them.
struct Candidate {
  i64 row;
  u64 offset;  // Of the point within the row's mass, and so uniform below it.
  Square closest;
  float weight;

  // Whether the point still lies within the row's mass once a seed is at this distance. The chance
  // of that is the new mass over the old, which is the test of rejection sampling.
  SMALT_INLINE bool survives(Square square, int unit) const {
    return !(square < closest) || offset < RowMass(weight, square).in_units(unit);
  }
};

// Finds the candidate at each target. Those are below the total of the masses.
struct DrawCandidates {
  static constexpr const char* kHeader = "kernels/kmeans/seeding/masses.hpp";

  RowMasses masses;
  View<const u64> span_totals;
  View<const u64> targets;
  View<Candidate> candidates;
  View<i64> rows;  // The candidates' again, for GatherRows.

  void operator()(Group& group) const {
    const Spans spans = masses.spans();
    for (const i64 draw : group.tasks(targets.size())) {
      const Place span = find(group, spans.count(), targets[draw],
                              [&](i64 index) -> u64 { return span_totals[index]; });
      const i64 first = spans.first(span.index);
      const Place slot = find(group, spans.size(span.index), span.offset, [&](i64 index) {
        return masses[first + index].in_units(masses.unit);
      });
      if (group.rank() != 0) continue;
      const i64 row = first + slot.index;
      candidates[draw] = Candidate{row, slot.offset, masses.closest[row], masses.data.weight(row)};
      rows[draw] = row;
    }
  }

 private:
  struct Place {
    i64 index;
    u64 offset;
  };

  template <class MassOf>
  static SMALT_INLINE Place find(const Group& group, i64 count, u64 target, const MassOf& mass) {
    const i64 share = ceil_div(count, group.size());
    const Range<i64> own(group.rank() * share, min(count, (group.rank() + 1) * share), 1);
    u64 own_total = 0;
    if (!target::Member::kSerial) {
      for (const i64 index : own) own_total += mass(index);
    }
    // For members past the target this wraps around, and then exceeds every mass.
    u64 offset = target - group.exclusive_sum(own_total);
    Place place{-1, 0};
    for (const i64 index : own) {
      const u64 here = mass(index);
      if (offset < here) {
        place = {index, offset};
        break;
      }
      offset -= here;
    }
    return group.reduce(place, [](Place a, Place b) { return a.index < 0 ? b : a; });
  }
};

}  // namespace smalt::kmeans
