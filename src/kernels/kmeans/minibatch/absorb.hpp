// The update of mini-batch k-means: each centre is the running mean of the rows it has been given.
#pragma once

#include "kernels/kmeans/assign.hpp"

namespace smalt::kmeans {

// What one batch has meant to a cluster.
template <class T>
struct ClusterTally {
  Scaled<T> inertia;  // Of its rows, about the centre as it was.
  T shift;            // Squared, after scaling.
};

// A group takes a cluster at a time: it lists the cluster's rows, and sums them in an order that
// depends on the group's size alone. It sums their differences from the centre, so the update loses
// nothing however far from the origin they lie, or however much the cluster has taken in before.
template <class T>
struct AbsorbBatch {
  static constexpr const char* kHeader = "kernels/kmeans/minibatch/absorb.hpp";

  Data<T> data;
  View<const i32> labels;
  View<i32> order;  // Room for the batch's rows, sorted by label.
  View<T> centres;
  View<T> weights;  // That each cluster has taken in.
  View<ClusterTally<T>> tallies;
  View<const i32> progress;
  T shift_scale;
  bool is_wide;  // See Units.

  // The scratchpad must hold a T for each member.
  void operator()(Group& group) const {
    if (!is_running(progress)) return;
    const View<T> partial_sums = group.scratch<T>(group.size());
    for (const i64 cluster : group.tasks(weights.size())) {
      const T before = weights[cluster];
      const View<const i32> rows = rows_of(group, static_cast<int>(cluster));
      ClusterTally<T> tally{};
      if (!rows.empty()) tally = absorb(group, cluster, before, rows, partial_sums);
      if (group.rank() == 0) tallies[cluster] = tally;
    }
  }

 private:
  // How many neighbouring labels or columns a member takes at once.
  static constexpr int kLabels = target::Member::kSerial ? 32 : 1;
  static constexpr int kColumns = target::Member::kSerial ? 256 : 1;
  static constexpr int kRowsPerSubtotal = 256;  // Keeps the rounding of long sums small.

  // One cluster's part of a counting sort.
  SMALT_INLINE View<const i32> rows_of(const Group& group, int cluster) const {
    int earlier = 0;
    int own = 0;
    for (const i64 row : group.each(labels.size())) {
      const int label = labels[row];
      earlier += label < cluster ? 1 : 0;
      own += label == cluster ? 1 : 0;
    }
    const int count = group.sum(own);
    if (count == 0) return {};
    const View<i32> rows = order.slice(group.sum(earlier), count);
    int at = group.exclusive_sum(own);
    const int end = at + own;
    const Spans runs{labels.size(), kLabels};
    for (const i64 run : group.each(runs.count())) {
      if (at == end) break;
      const View<const i32> some = labels.slice(runs.first(run), runs.size(run));
      int found = 0;
      for (i64 i = 0; i < some.size(); ++i) found += some[i] == cluster ? 1 : 0;
      for (i64 i = 0; found > 0; ++i) {
        if (some[i] != cluster) continue;
        rows[at++] = static_cast<i32>(runs.first(run) + i);
        --found;
      }
    }
    group.barrier();
    return rows;
  }

  // What the members need to know of a cluster's update.
  struct Update {
    View<const i32> rows;
    View<T> centre;
    T weight;        // The cluster's, with these rows.
    i64 anchor_row;  // Differences are from this row, or if it is negative from the centre.
  };

  // For a block of columns. Values are halved, since the difference of two finite ones can
  // overflow.
  struct Moments {
    T half_anchors[kColumns];
    T half_moves[kColumns];
    T squares[kColumns];  // Of the scaled differences from the centre.
  };

  SMALT_INLINE ClusterTally<T> absorb(const Group& group, i64 cluster, T before,
                                      View<const i32> rows, View<T> partial_sums) const {
    const int columns = data.columns();
    T added = static_cast<T>(rows.size());
    i64 first = 0;  // That has a weight.
    if (data.weighted()) {
      Wide<T> sum{};
      first = rows.size();
      for (const i64 slot : group.each(rows.size())) {
        sum += data.weight(rows[slot]);
        if (data.weight(rows[slot]) != 0) first = min(first, slot);
      }
      added = group.sum(sum).high;
      first = group.min(first);
    }
    if (!(added > 0)) return {};
    // A centre without weight counts for nothing, and may be far from its rows.
    const Update update{rows, centres.slice(cluster * columns, columns), before + added,
                        before == 0 ? i64{rows[first]} : -1};
    if (group.rank() == 0) weights[cluster] = update.weight;
    const Scaled<T> wide_inertia = is_wide ? unbounded_inertia(group, update) : Scaled<T>{};

    // The members form a table: each takes a block of the columns, and a lane of the rows.
    const Spans blocks{columns, kColumns};
    const auto across = static_cast<int>(min(blocks.count(), i64{group.size()}));
    const int lanes = group.size() / across;
    const int lane = group.rank() / across;
    T squares[kColumns];
    T shifts[kColumns];
    for (int i = 0; i < min(kColumns, columns); ++i) squares[i] = shifts[i] = 0;
    for (i64 done = 0; done < blocks.count(); done += across) {
      const i64 block = done + group.rank() % across;
      const bool has_work = lane < lanes && block < blocks.count();
      const int width = has_work ? min(static_cast<int>(blocks.size(block)), kColumns) : 0;
      Moments moments;
      for (int i = 0; i < max(width, 1); ++i) moments.half_moves[i] = moments.squares[i] = 0;
      if (has_work) add_rows(update, blocks.first(block), width, lane, lanes, moments);
      for (int i = 0; i < width; ++i) squares[i] += moments.squares[i];
      if (lanes > 1) {  // Then there is one round, and a block has one column.
        partial_sums[group.rank()] = moments.half_moves[0];
        group.barrier();
        for (int other = 1; lane == 0 && other < lanes; ++other) {
          moments.half_moves[0] += partial_sums[other * across + group.rank()];
        }
      }
      for (int i = 0; lane == 0 && i < width; ++i) {
        const i64 column = blocks.first(block) + i;
        const T mean = (moments.half_anchors[i] + moments.half_moves[i]) * 2;
        const T step = (mean - update.centre[column]) * shift_scale;
        shifts[i] += step * step;
        update.centre[column] = mean;
      }
    }
    T square = 0;
    T shift = 0;
    for (int i = 0; i < min(kColumns, columns); ++i) {
      square += squares[i];
      shift += shifts[i];
    }
    const int unscale = -2 * leading_exponent(data.scale) - leading_exponent(data.weight_scale);
    const Scaled<T> inertia = Scaled<T>::of({group.sum(square), 0}, unscale);
    return {is_wide ? wide_inertia : inertia, group.sum(shift)};
  }

  SMALT_INLINE const T* values_of(i64 row, i64 first_column, int width, T* buffer) const {
    if constexpr (kColumns > 1) return row_values(data.rows, row, first_column, width, buffer);
    buffer[0] = element<T>(data.rows, row, first_column);
    return buffer;
  }

  SMALT_INLINE void add_rows(const Update& update, i64 first_column, int width, int lane, int lanes,
                             Moments& moments) const {
    if constexpr (kColumns == 1) width = 1;
    const T scale = data.scale;
    T buffer[kColumns];
    T scaled_centre[kColumns];
    for (int i = 0; i < width; ++i) {
      const T value = update.centre[first_column + i];
      moments.half_anchors[i] = value / 2;
      scaled_centre[i] = value * scale;
    }
    if (update.anchor_row >= 0) {
      const T* values = values_of(update.anchor_row, first_column, width, buffer);
      for (int i = 0; i < width; ++i) moments.half_anchors[i] = values[i] / 2;
    }
    const T even_share = 1 / update.weight;
    const i64 stride = i64{lanes} * kRowsPerSubtotal;
    for (const i64 first : Range<i64>(lane, update.rows.size(), stride)) {
      T moves[kColumns];
      T squares[kColumns];
      for (int i = 0; i < width; ++i) moves[i] = squares[i] = 0;
      for (const i64 slot : Range<i64>(first, min(first + stride, update.rows.size()), lanes)) {
        const i64 row = update.rows[slot];
        const T share = data.weighted() ? data.weight(row) / update.weight : even_share;
        const T weight = data.scaled_weight(row);
        const T* values = values_of(row, first_column, width, buffer);
        for (int i = 0; i < width; ++i) {
          const T difference = values[i] * scale - scaled_centre[i];
          moves[i] += share * (values[i] / 2 - moments.half_anchors[i]);
          squares[i] += weight * difference * difference;
        }
      }
      for (int i = 0; i < width; ++i) {
        moments.half_moves[i] += moves[i];
        moments.squares[i] += squares[i];
      }
    }
  }

  SMALT_INLINE Scaled<T> unbounded_inertia(const Group& group, const Update& update) const {
    const Centres<T> centre{update.centre, 1, data.columns()};
    Scaled<T> inertia{};
    for (const i64 slot : group.each(update.rows.size())) {
      const i64 row = update.rows[slot];
      inertia += Unbounded<T>::weighted(data, row,
                                        Unbounded<T>::template square<Solo>(data, row, centre[0]));
    }
    return group.sum(inertia);
  }
};

}  // namespace smalt::kmeans
