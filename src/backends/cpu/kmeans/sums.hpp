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

// Whether a product of a value and a weight takes two doubles.
template <class T>
bool has_long_products(const kmeans::Data<T>& data) {
  return is_same<T, double> && data.weighted();
}

// Whether doubles hold each such product exactly, in the units of its column.
template <class T>
bool sums_suit_doubles(const kmeans::Pass<T>& pass) {
  constexpr int kMostExponent = 700;
  if (pass.sums.words.empty() || pass.sums.depth > kmeans::Sums::kUsualDepth) return false;
  i32 farthest = 0;
  for (i64 column = 0; column < pass.sums.bottoms.size(); ++column)
    farthest = max(farthest, abs(pass.sums.bottoms[column]));
  return farthest < kMostExponent;
}

// Makes a column's highest word the integer part of a product.
inline double highest_word_scale(const kmeans::Sums& sums, i64 column) {
  return kmeans::power_of_two<double>(-sums.bottoms[column] -
                                      (sums.depth - 1) * kmeans::Sums::kWordBits);
}

// Updates the sums after a search that wrote only labels. A task has a strip of one cluster's
// columns to itself, so it needs neither a table nor atomics.
template <class T>
struct MoveRows {
  static constexpr const char* kVariant = "vector";

  kmeans::Pass<T> pass;
  // Sorted by cluster: each row that joins it, and the complement of each that leaves it.
  View<const i32> moves;
  View<const i64> ends;  // Of each cluster's moves.

  constexpr i64 task_count() const { return ends.size() * strips().count(); }

  void operator()(Group& group) const {
    for (const i64 task : group.items(task_count())) {
      const i64 cluster = task / strips().count();
      const i64 begin = cluster == 0 ? 0 : ends[cluster - 1];
      if (begin == ends[cluster]) continue;
      const i64 strip = task % strips().count();
      add(cluster, moves.slice(begin, ends[cluster] - begin), strips().first(strip),
          strips().size(strip));
    }
  }

 private:
  static constexpr i64 kStrip = 1024;
  static constexpr int kAtOnce = 4;  // Rows that share a store to the sums.

  // Some columns of one cluster's sums.
  struct Strip {
    i64 first;
    i64 width;
    const double* scales;
    i64* words;
  };

  // The weight is the last column.
  constexpr kmeans::Spans strips() const { return {pass.sums.bottoms.size(), kStrip}; }

  SMALT_OUTLINED void add(i64 cluster, View<const i32> own, i64 first, i64 width) const {
    double scales[kStrip];
    for (i64 i = 0; i < width; ++i) scales[i] = highest_word_scale(pass.sums, first + i);
    const Strip strip{first, width, scales, &pass.sums.words[pass.sums.offset(cluster, 0) + first]};
    if constexpr (is_same<T, double>) {
      if (has_long_products(pass.data)) {
        for (const i64 done : Range<i64>(0, own.size(), kAtOnce / 2))
          add_rows<kAtOnce / 2, 2>(own.slice(done, own.size() - done), strip);
        return;
      }
    }
    for (i64 done = 0; done < own.size(); done += kAtOnce) {
      const View<const i32> left = own.slice(done, own.size() - done);
      2 * left.size() > kAtOnce ? add_rows<kAtOnce>(left, strip)
                                : add_rows<kAtOnce / 2>(left, strip);
    }
  }

  // Makes the first `Count` of these moves, or all if they are fewer. With two `Terms`, each
  // product's rounding error is added too.
  template <int Count, int Terms = 1>
  SMALT_OUTLINED void add_rows(View<const i32> own, const Strip strip) const {
    const Matrix& rows = pass.data.rows;
    const i64 values = min(strip.width, rows.columns - strip.first);
    const auto row_at = [&](i64 place) {
      const i32 move = own[min(place, own.size() - 1)];
      return max(move, ~move);
    };
    T buffers[Count][kStrip];
    const T* from[Count];
    const u8* ahead[Count];
    double weights[Count];
    SMALT_VECTORISE
    for (int r = 0; r < Count; ++r) {
      from[r] = kmeans::row_values(rows, row_at(r), strip.first, values, buffers[r]);
      ahead[r] = static_cast<const u8*>(rows.data) +
                 rows.offset(row_at(r + Count), strip.first) * size_of(rows.dtype);
      const double sign = r >= own.size() ? 0 : own[r] < 0 ? -1 : 1;
      weights[r] = sign * pass.data.weight(row_at(r));
    }
    const auto term = [&](int index, auto value) __attribute__((always_inline)) {
      const auto product = value * weights[index / Terms];
      return index % Terms == 0 ? product : product_error(value, weights[index / Terms], product);
    };
    const i64 pitch = pass.sums.bottoms.size();
    const i64 highest = (pass.sums.depth - 1) * pitch;
    i64 at = 0;
    for (const i64 size = size_of(rows.dtype); at + kLanes<double> <= values;
         at += kLanes<double>) {
      add_words<Count * Terms, Vector<i64>>(
          strip.words + at, highest, pitch, [&](int index) __attribute__((always_inline)) {
            __builtin_prefetch(ahead[index / Terms] + at * size, 0, 2);
            return term(index, load_doubles(from[index / Terms] + at)) * load(strip.scales + at);
          });
    }
    SMALT_VECTORISE
    for (; at < strip.width; ++at) {
      add_words<Count * Terms, i64>(strip.words + at, highest, pitch, [&](int index) {
        return term(index, double{at < values ? from[index / Terms][at] : 1}) * strip.scales[at];
      });
    }
  }

  static SMALT_INLINE double product_error(double value, double weight, double product) {
    return fma(value, weight, -product);
  }
  // multiply_add() is not fused on every processor.
  static SMALT_INLINE Vector<double> product_error(Vector<double> values, double weight,
                                                   Vector<double> products) {
    if constexpr (kVectorBytes > 16) return multiply_add(values, broadcast(weight), -products);
    for (int lane = 0; lane < kLanes<double>; ++lane)
      values[lane] = product_error(values[lane], weight, products[lane]);
    return values;
  }

  static SMALT_INLINE Vector<double> load_doubles(const T* from) {
    Vector<double> values;
    SMALT_UNROLL
    for (int lane = 0; lane < kLanes<double>; ++lane) values[lane] = from[lane];
    return values;
  }

  // Peels the words off `Count` scaled products, or vectors of them, from the highest down. They
  // are rounded where Sums::share truncates, which changes no total.
  template <int Count, class Words, class Product>
  static SMALT_INLINE void add_words(i64* lowest, i64 highest, i64 pitch, const Product& product) {
    constexpr double kRounder = 0x1.8p52;  // A sum with it has the integer in its low bits.
    using Products = decltype(product(0));
    const auto add_to = [&](i64* word, Products sum) {
      Words held;
      std::memcpy(&held, word, sizeof held);
      held += bit_cast<Words>(sum) - bit_cast<i64>(kRounder);
      std::memcpy(word, &held, sizeof held);
    };
    Products rests[Count];
    SMALT_UNROLL
    for (int r = 0; r < Count; ++r) rests[r] = product(r);
    SMALT_VECTORISE
    for (i64 at = highest; at > 0; at -= pitch) {
      Products sum = Products{} + kRounder;
      SMALT_UNROLL
      for (Products& rest : rests) {
        const Products before = std::exchange(sum, sum + rest);
        rest = (rest - (sum - before)) * 0x1p32;
      }
      add_to(lowest + at, sum);
    }
    Products sum = Products{} + kRounder;
    SMALT_UNROLL
    for (const Products& rest : rests) sum += rest;
    add_to(lowest, sum);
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
    return !has_long_products(pass.data) && sums_suit_doubles(pass) &&
           scratch_bytes(pass) <= group.scratch_capacity<u8>();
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
    SMALT_VECTORISE
    for (int i = 0; i < count_; ++i) stage(waiting_[i].row, staged_ + i * pitch_);
    for (int i = 0; i < count_; ++i) add(staged_ + i * pitch_, waiting_[i].from, waiting_[i].to);
    moves_ += std::exchange(count_, 0);
    if (moves_ >= kMostExactMoves) publish();
  }

  SMALT_INLINE void stage(i64 row, double* __restrict to) const {
    const kmeans::Data<T>& data = pass_.data;
    const double weight = data.weighted() ? kmeans::element<T>(data.weights, row, 0) : 1;
    if (kmeans::is_usual<T>(data.rows)) {
      const T* const values = static_cast<const T*>(data.rows.data) + data.rows.offset(row, 0);
      for (i64 column = 0; column < data.rows.columns; ++column)
        to[column] = values[column] * weight;
    } else {
      kmeans::widen(data.rows, row, 0, data.rows.columns, to);
      SMALT_VECTORISE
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
