// One pass over the rows: each gets its nearest centre, and those that changed cluster take their
// share of the sums with them.
#pragma once

#include "kernels/kmeans/arithmetic.hpp"
#include "kernels/kmeans/sums.hpp"

namespace smalt::kmeans {

// The words that say how far a fit has come. The host enqueues several iterations at once, and
// their kernels do nothing once the state is no longer `running`.
enum ProgressWord : u8 { kState, kIterations, kLabelsChanged, kProgressWords };
enum State : u8 { kRunning, kHasEmptyCluster, kSameLabels, kSmallShift };

SMALT_INLINE bool is_running(View<const i32> progress) { return progress[kState] == kRunning; }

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

// The end of every assignment kernel. Where the sums fit in what is left of the scratchpad, a group
// gathers its changes there. All members must construct it and call finish().
template <class T>
class Settler {
 public:
  SMALT_INLINE Settler(Group& group, const Pass<T>& pass)
      : group_(group),
        pass_(pass),
        gathered_(group.scratch<i64>(
            pass.sums.words.size() <= group.scratch_capacity<i64>() ? pass.sums.words.size() : 0)) {
    for (const i64 at : group.each(gathered_.size())) gathered_[at] = 0;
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

  template <class Team>
  SMALT_INLINE void move(i64 row, int from, int to) const {
    const Data<T>& data = pass_.data;
    const Sums& sums = pass_.sums;
    const Binary weight = data.weighted() ? to_binary(element<T>(data.weights, row, 0)) : Binary{};
    int done = 0;
    if constexpr (kVectorWidth > 1) {
      if (!gathered_.empty() && is_usual<T>(data.rows) && sums.depth <= Sums::kUsualDepth)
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
    for (const i64 at : group_.each(gathered_.size())) {
      const i64 amount = gathered_[at];
      if (amount != 0) group_.atomic_add(pass_.sums.words, at, amount);
    }
  }

 private:
  // For a group of one. Returns how many columns it has moved.
  SMALT_INLINE int move_in_vectors(i64 row, Binary weight, int from, int to) const {
    const Matrix rows = as_usual<T>(pass_.data.rows);
    const Sums sums = pass_.sums;
    const View<i64> words = gathered_;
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
    if (gathered_.empty()) {
      group_.atomic_add(pass_.sums.words, at, amount);
    } else if (target::Member::kSerial) {
      gathered_[at] = i64{gathered_[at]} + amount;
    } else {
      // Scratchpads add 32 bits in hardware, but 64 only by retrying.
      const View<u32> halves = gathered_.as<u32>();
      const auto low = static_cast<u32>(amount);
      const u32 carry = group_.atomic_add(halves, 2 * at, low) + low < low ? 1 : 0;
      const u32 high = static_cast<u32>(amount >> 32) + carry;
      if (high != 0) group_.atomic_add(halves, 2 * at + 1, high);
    }
  }

  const Group& group_;
  const Pass<T>& pass_;
  View<i64> gathered_;
  int changed_ = 0;
};

// Tries every centre for every row.
template <class T, class Team = Solo>
struct Assign {
  static constexpr const char* kHeader = "kernels/kmeans/assign.hpp";
  static constexpr i64 kRowsPerTask = 256;

  Pass<T> pass;

  void operator()(Group& group) const {
    if (!is_running(pass.progress)) return;
    Settler<T> settler(group, pass);
    const Spans tasks{pass.data.rows.rows, kRowsPerTask};
    for (const i64 task : group.tasks(tasks.count())) {
      for (const i64 slot : team_rows<Team>(group, tasks.size(task))) {
        const i64 row = tasks.first(task) + slot;
        settler.template assign<Team>(row,
                                      nearest<Team>(pass.data, row, pass.centres, EveryCentre{}));
      }
    }
    settler.finish();
  }
};

struct Loan {
  i64 row;
  int to;
};

// Lends rows to empty clusters, or takes them back. Their labels stay as they are.
template <class T>
struct Lend {
  static constexpr const char* kHeader = "kernels/kmeans/assign.hpp";

  Pass<T> pass;
  View<const Loan> loans;
  bool take_back;

  void operator()(Group& group) const {
    const Settler<T> settler(group, pass);
    for (const i64 index : group.items(loans.size())) {
      const Loan loan = loans[index];
      const int home = pass.labels[loan.row];
      settler.template move<Solo>(loan.row, take_back ? loan.to : home, take_back ? home : loan.to);
    }
    settler.finish();
  }
};

// What the rows cost at their labels. A row without weight is at a negative distance.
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
