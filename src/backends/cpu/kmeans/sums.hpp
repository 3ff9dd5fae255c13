// The CPU's update of the clusters' fixed-point sums. It cuts each value into the same 32-bit words
// as kmeans::Sums::share does, but with vector operations on doubles. A double adds 2^20 such words
// exactly, so a thread accumulates that many moves in a table of its own before it adds the table
// to the shared sums. Where such tables would cost more than the rows, MoveRows is used instead.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "backends/cpu/simd/vector.hpp"
#include "kernels/kmeans/assign.hpp"

namespace smalt::cpu {

// Whether each product of a value and a weight is exact in a double, in the units of its column.
template <class T>
bool sums_suit_doubles(const kmeans::Pass<T>& pass) {
  constexpr int kMostExponent = 700;
  const i32* bottoms = pass.sums.bottoms.data();
  return !pass.sums.words.empty() && (is_same<T, float> || !pass.data.weighted()) &&
         pass.sums.depth <= kmeans::Sums::kUsualDepth &&
         std::all_of(bottoms, bottoms + pass.sums.bottoms.size(),
                     [](i32 bottom) { return abs(bottom) < kMostExponent; });
}

// Makes a column's highest word the integer part of a product.
inline double highest_word_scale(const kmeans::Sums& sums, i64 column) {
  return kmeans::power_of_two<double>(-sums.bottoms[column] -
                                      (sums.depth - 1) * kmeans::Sums::kWordBits);
}

// Updates the sums after a search that wrote only labels. A task has a strip of the columns and a
// share of the clusters to itself, so it needs neither a table nor atomics.
template <class T>
struct MoveRows {
  static constexpr const char* kVariant = "vector";
  static constexpr i64 kStrip = 512;

  kmeans::Pass<T> pass;
  View<const i32> previous;  // The labels before the search.
  i64 shares;

  constexpr kmeans::Spans strips() const {
    const i64 width = pass.sums.bottoms.size();
    return {width, round_up(ceil_div(width, ceil_div(width, kStrip)), kLanes<double>)};
  }

  void operator()(Group& group) const {
    for (const i64 task : group.tasks(strips().count() * shares)) {
      const i64 first = strips().first(task / shares);
      const i64 width = strips().size(task / shares);
      double scales[kStrip];
      for (i64 i = 0; i < width; ++i) scales[i] = highest_word_scale(pass.sums, first + i);
      const auto own = [&](int cluster) {
        return cluster >= 0 && cluster % shares == task % shares;
      };
      for (i64 row = 0; row < previous.size(); ++row) {
        const int from = previous[row];
        const int to = pass.labels[row];
        if (from == to) continue;
        if (own(to)) add(row, to, 1, first, width, scales);
        if (own(from)) add(row, from, -1, first, width, scales);
      }
    }
  }

 private:
  void add(i64 row, int cluster, double sign, i64 first, i64 width, const double* scales) const {
    constexpr double kRounder = 0x1.8p52;  // A sum with it has the integer in its low bits.
    const double weight = sign * pass.data.weight(row);
    const i64 values = min(width, pass.data.rows.columns - first);
    double rest[kStrip];
    kmeans::widen(pass.data.rows, row, first, values, rest);
    if (values < width) rest[values] = 1;  // The weight's own column.
    for (i64 i = 0; i < width; ++i) rest[i] = rest[i] * weight * scales[i];
    for (int word = pass.sums.depth - 1; word >= 0; --word) {
      i64* const line = &pass.sums.words[pass.sums.offset(cluster, word) + first];
      for (i64 i = 0; i < width; ++i) {
        const double whole = trunc(rest[i]);
        line[i] += bit_cast<i64>(whole + kRounder) - bit_cast<i64>(kRounder);
        rest[i] = (rest[i] - whole) * 0x1p32;
      }
    }
  }
};

template <class T>
class SumsUpdater {
 public:
  static i64 scratch_bytes(const kmeans::Pass<T>& pass) {
    const i64 lines = i64{pass.centres.count + 1} * pass.sums.depth + 1 + kBatch;
    return lines * pitch_of(pass) * i64{sizeof(double)} + Group::kScratchAlignment;
  }

  static bool serves(const Group& group, const kmeans::Pass<T>& pass) {
    return sums_suit_doubles(pass) && scratch_bytes(pass) <= group.scratch_capacity<u8>();
  }

  SumsUpdater(Group& group, const kmeans::Pass<T>& pass)
      : group_(group), pass_(pass), pitch_(pitch_of(pass)), depth_(pass.sums.depth) {
    const i64 size = (scratch_bytes(pass) - Group::kScratchAlignment) / i64{sizeof(double)};
    scales_ = group.scratch<double>(size).data();
    staged_ = scales_ + pitch_;
    words_ = staged_ + (kBatch + depth_) * pitch_;
    std::fill_n(scales_, size, 0);
    for (i64 column = 0; column < pass.sums.bottoms.size(); ++column) {
      scales_[column] = highest_word_scale(pass.sums, column);
    }
  }

  // `from` is -1 for a row that was in no cluster.
  SMALT_INLINE void move(i64 row, int from, int to) {
    waiting_[count_++] = {row, from, to};
    if (count_ == kBatch) add_waiting();
  }

  void finish() {
    add_waiting();
    publish();
  }

 private:
  static constexpr int kBatch = 16;
  static constexpr i64 kMostExactMoves = 1 << 20;

  struct Move {
    i64 row;
    int from;
    int to;
  };

  static i64 pitch_of(const kmeans::Pass<T>& pass) {
    return round_up(pass.data.rows.columns + 1, kLanes<double>);
  }

  // Stages a whole batch before it adds any row. A vector load straight after the scalar stores of
  // the same values would stall, since stores cannot be forwarded to it.
  __attribute__((noinline)) void add_waiting() {
    for (int i = 0; i < count_; ++i) stage(waiting_[i].row, staged_ + i * pitch_);
    for (int i = 0; i < count_; ++i) add(staged_ + i * pitch_, waiting_[i].from, waiting_[i].to);
    moves_ += std::exchange(count_, 0);
    if (moves_ >= kMostExactMoves) publish();
  }

  SMALT_INLINE void stage(i64 row, double* __restrict to) const {
    const kmeans::Data<T>& data = pass_.data;
    const double weight = data.weighted() ? kmeans::element<T>(data.weights, row, 0) : 1;
    if (kmeans::is_usual<T>(data.rows)) {
      const Matrix rows = kmeans::as_usual<T>(data.rows);
      for (i64 column = 0; column < rows.columns; ++column) {
        to[column] = kmeans::element<T>(rows, row, column) * weight;
      }
    } else {
      kmeans::widen(data.rows, row, 0, data.rows.columns, to);
      for (i64 column = 0; column < data.rows.columns; ++column) to[column] *= weight;
    }
    to[data.rows.columns] = weight;
  }

  // Peels the words off each product, from the highest down, and moves them between two clusters.
  SMALT_INLINE void add(const double* products, i64 from, i64 to) const {
    const i64 pitch = pitch_;
    const int depth = depth_;
    const double* scales = scales_;
    double* gains = words_ + to * depth * pitch;
    double* losses = words_ + from * depth * pitch;
    for (i64 column = 0; column < pitch; column += kLanes<double>) {
      Vector<double> rest = load(products + column) * load(scales + column);
      for (i64 at = (depth - 1) * pitch + column; at >= 0; at -= pitch) {
        const Vector<double> word = truncate(rest);
        store<double>(gains + at, load(gains + at) + word);
        store<double>(losses + at, load(losses + at) - word);
        rest = (rest - word) * 0x1p32;
      }
    }
  }

  // Adds this thread's table to the shared sums, and clears it.
  void publish() {
    const kmeans::Sums& sums = pass_.sums;
    const i64 columns = sums.bottoms.size();
    for (i64 line = 0; line < i64{pass_.centres.count} * depth_ && moves_ > 0; ++line) {
      for (i64 column = 0; column < columns; ++column) {
        const auto amount = static_cast<i64>(std::exchange(words_[line * pitch_ + column], 0));
        if (amount != 0) group_.atomic_add(sums.words, line * columns + column, amount);
      }
    }
    moves_ = 0;
  }

  const Group& group_;
  const kmeans::Pass<T>& pass_;
  i64 pitch_;
  int depth_;
  double* scales_;
  double* staged_;
  double* words_;  // [cluster][word][column], with a dummy cluster -1 before the start.
  Move waiting_[kBatch];
  int count_ = 0;
  i64 moves_ = 0;
};

// A LabelWriter that leaves the sums to a SumsUpdater where it can.
template <class T>
class VectorLabelWriter {
 public:
  VectorLabelWriter(Group& group, const kmeans::Pass<T>& pass)
      : updater_(SumsUpdater<T>::serves(group, pass)
                     ? std::optional<SumsUpdater<T>>(std::in_place, group, pass)
                     : std::nullopt),
        pass_(updater_ ? kmeans::Pass<T>{pass.data, pass.centres, pass.labels, {}, pass.progress}
                       : pass),
        writer_(group, pass_) {}

  // True once there are no sums to update and a change has been recorded. The caller may then store
  // labels itself.
  bool needs_only_labels() const { return has_changed_ && !updater_ && pass_.sums.words.empty(); }

  SMALT_INLINE void assign(i64 row, int label) {
    const int previous = pass_.labels[row];
    if (previous == label) return;
    if (updater_) updater_->move(row, previous, label);
    if (has_changed_ && pass_.sums.words.empty()) {
      pass_.labels[row] = label;
    } else {
      write(row, label);
    }
  }

  void finish() {
    if (updater_) updater_->finish();
    writer_.finish();
  }

 private:
  __attribute__((noinline)) void write(i64 row, int label) {
    writer_.template assign<kmeans::Solo>(row, label);
    has_changed_ = writer_.has_changed();
  }

  std::optional<SumsUpdater<T>> updater_;
  kmeans::Pass<T> pass_;
  kmeans::LabelWriter<T> writer_;
  bool has_changed_ = false;  // Whether writer_ has recorded that a label changed.
};

}  // namespace smalt::cpu
