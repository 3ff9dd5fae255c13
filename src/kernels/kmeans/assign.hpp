// The assignment step of Lloyd's iteration. Each row gets the label of its nearest centre, and a
// row that changes cluster is subtracted from the old cluster's sums and added to the new one's.
#pragma once

#include "kernels/kmeans/arithmetic.hpp"
#include "kernels/kmeans/sums.hpp"

namespace smalt::kmeans {

// The words that say how far a fit has come. The host enqueues several iterations at once, and
// their kernels do nothing once the state is no longer `running`.
enum ProgressWord : u8 { kState, kIterations, kLabelsChanged, kProgressWords };
enum State : u8 { kRunning, kHasEmptyCluster, kSameLabels, kSmallShift };

SMALT_INLINE bool is_running(View<const i32> progress) { return progress[kState] == kRunning; }

// The arguments of one assignment step.
template <class T>
struct Pass {
  Data<T> data;
  Centres<T> centres;
  View<i32> labels;  // -1 for a row that is in no cluster yet.
  Sums sums;         // Without words when only the labels are wanted.
  View<i32> progress;

  Pass slice(i64 first, i64 count) const {
    Pass part = *this;
    part.data.rows = data.rows.row_range(first, count);
    if (data.weighted()) part.data.weights = data.weights.row_range(first, count);
    part.labels = labels.slice(first, count);
    return part;
  }
};

// The epilogue of every assignment kernel: stores a row's label and, if it changed, moves the row
// between the clusters' sums. If a table of sums fits in what is left of the scratchpad, a group
// accumulates its changes there and adds them to the global table once, in finish(). Otherwise each
// change is a global atomic. All members of the group must construct it and call finish().
template <class T>
class LabelWriter {
 public:
  SMALT_INLINE LabelWriter(Group& group, const Pass<T>& pass)
      : group_(group),
        pass_(pass),
        local_sums_(group.scratch<i64>(
            pass.sums.words.size() <= group.scratch_capacity<i64>() ? pass.sums.words.size() : 0)) {
    for (const i64 at : group.each(local_sums_.size())) local_sums_[at] = 0;
    group.barrier();
  }

  template <class Team>
  SMALT_INLINE void assign(i64 row, int label) {
    // The reduction keeps a team's leader from writing before the others have read.
    const int previous = team_max<Team, int>(pass_.labels[row]);
    if (previous == label) return;
    if (Team::rank() == 0) pass_.labels[row] = label;
    if (pass_.data.weight(row) == 0) return;  // It must not prolong the fit.
    changed_ = 1;
    if (!pass_.sums.words.empty()) move<Team>(row, previous, label);
  }

  // Whether this member has moved a row that has a weight.
  SMALT_INLINE bool has_changed() const { return changed_ != 0; }

  // Moves a row's weight and weighted values between clusters. `from` is -1 if it was in none.
  template <class Team>
  SMALT_OUTLINED void move(i64 row, int from, int to) const {
    const Data<T>& data = pass_.data;
    const Sums& sums = pass_.sums;
    const Binary weight = data.weighted() ? to_binary(element<T>(data.weights, row, 0)) : Binary{};
    int done = 0;
    if constexpr (kVectorWidth > 1) {
      if (!local_sums_.empty() && is_usual<T>(data.rows) && sums.depth <= Sums::kUsualDepth)
        done = move_in_vectors(row, weight, from, to);
    }
    for (const int column : Range(done + Team::rank(), data.columns() + 1, Team::kSize)) {
      const Binary value =
          column < data.columns() ? to_binary(element<T>(data.rows, row, column)) : Binary{};
      for (const int word : sums.template words_of<T>(value, weight, column)) {
        const i64 amount = sums.template share<T>(value, weight, column, word);
        if (amount == 0) continue;
        add(sums.offset(to, word) + column, amount);
        if (from >= 0) add(sums.offset(from, word) + column, -amount);
      }
    }
  }

  SMALT_INLINE void finish() const {
    if (group_.max(changed_) != 0 && group_.rank() == 0) {
      group_.atomic_max(pass_.progress, kLabelsChanged, 1);
    }
    for (const i64 at : group_.each(local_sums_.size())) {
      const i64 amount = local_sums_[at];
      if (amount != 0) group_.atomic_add(pass_.sums.words, at, amount);
    }
  }

 private:
  // For a group of one. Returns how many columns it has moved.
  SMALT_INLINE int move_in_vectors(i64 row, Binary weight, int from, int to) const {
    const Matrix rows = as_usual<T>(pass_.data.rows);
    const Sums sums = pass_.sums;
    const View<i64> words = local_sums_;
    for (int word = 0; word < sums.depth; ++word) {
      const View<i64> gain = words.slice(sums.offset(to, word), rows.columns);
      const View<i64> loss = words.slice(sums.offset(max(from, 0), word), rows.columns);
      for (i64 column = 0; column < rows.columns; ++column) {
        const i64 amount =
            sums.template share<T>(to_binary(element<T>(rows, row, column)), weight, column, word);
        gain[column] = i64{gain[column]} + amount;
        if (from >= 0) loss[column] = i64{loss[column]} - amount;
      }
    }
    return static_cast<int>(rows.columns);
  }

  SMALT_INLINE void add(i64 at, i64 amount) const {
    if (local_sums_.empty()) {
      group_.atomic_add(pass_.sums.words, at, amount);
    } else if (target::Member::kSerial) {
      local_sums_[at] = i64{local_sums_[at]} + amount;
    } else {
      // Shared memory has a native atomic add for 32 bits, but only a compare-and-swap loop for 64.
      // So add the two halves separately, and carry by hand.
      const View<u32> halves = local_sums_.as<u32>();
      const auto low = static_cast<u32>(amount);
      const u32 carry = group_.atomic_add(halves, 2 * at, low) + low < low ? 1 : 0;
      const u32 high = static_cast<u32>(amount >> 32) + carry;
      if (high != 0) group_.atomic_add(halves, 2 * at + 1, high);
    }
  }

  const Group& group_;
  const Pass<T>& pass_;
  View<i64> local_sums_;
  int changed_ = 0;
};

// The portable search, which has no filter: it measures every centre for every row.
template <class T, class Team = Solo>
struct Assign {
  static constexpr const char* kHeader = "kernels/kmeans/assign.hpp";
  static constexpr i64 kRowsPerTask = 256;

  Pass<T> pass;

  void operator()(Group& group) const {
    if (!is_running(pass.progress)) return;
    LabelWriter<T> writer(group, pass);
    const Spans tasks{pass.data.rows.rows, kRowsPerTask};
    for (const i64 task : group.tasks(tasks.count())) {
      for (const i64 slot : team_rows<Team>(group, tasks.size(task))) {
        const i64 row = tasks.first(task) + slot;
        writer.template assign<Team>(row,
                                     nearest<Team>(pass.data, row, pass.centres, EveryCentre{}));
      }
    }
    writer.finish();
  }
};

struct Relocation {
  i64 row;
  int to;
};

// Moves rows into empty clusters' sums for one update of the centres, or with `undo` moves them
// back. Their labels stay as they are.
template <class T>
struct RelocateRows {
  static constexpr const char* kHeader = "kernels/kmeans/assign.hpp";

  Pass<T> pass;
  View<const Relocation> relocations;
  bool undo;

  void operator()(Group& group) const {
    const LabelWriter<T> writer(group, pass);
    for (const i64 index : group.items(relocations.size())) {
      const Relocation relocation = relocations[index];
      const int home = pass.labels[relocation.row];
      writer.template move<Solo>(relocation.row, undo ? relocation.to : home,
                                 undo ? home : relocation.to);
    }
    writer.finish();
  }
};

// A span's inertia, and the greatest squared distance from one of its rows to that row's centre. A
// row without weight counts as being at -1, so it is never the farthest.
template <class Arithmetic>
struct SpanCost {
  typename Arithmetic::Mass inertia;
  typename Arithmetic::Square farthest;
};

template <class T, class Team = Solo, class Arithmetic = Bounded<T>>
struct MeasureCost {
  static constexpr const char* kHeader = "kernels/kmeans/assign.hpp";
  using Square = typename Arithmetic::Square;

  Pass<T> pass;
  Spans spans;
  View<SpanCost<Arithmetic>> costs;
  View<Square> distances;  // For each row, if wanted.
  Tasks tasks;

  void operator()(Group& group) const {
    const Square none = Arithmetic::square_of(-1);
    for (const i64 span : group.tasks(spans.count())) {
      if (!tasks.has(span)) continue;
      typename Arithmetic::Mass inertia{};
      Square farthest = none;
      for (const i64 slot : team_rows<Team>(group, spans.size(span))) {
        const i64 row = spans.first(span) + slot;
        Square found =
            Arithmetic::template square<Team>(pass.data, row, pass.centres[pass.labels[row]]);
        if (Team::rank() != 0) continue;
        if (pass.data.weight(row) == 0) found = none;
        inertia += Arithmetic::weighted(pass.data, row, found);
        if (farthest < found) farthest = found;
        if (!distances.empty()) distances[row] = found;
      }
      const SpanCost<Arithmetic> cost{group.sum(inertia), group.max(farthest)};
      if (group.rank() == 0) costs[span] = cost;
    }
  }
};

}  // namespace smalt::kmeans
