// Fused attention for any device. A group keeps square tiles in its scratchpad, as floats.
#pragma once

#include "kernels/attention/pass.hpp"

namespace smalt::tensor {

struct TiledAttention {
  static constexpr const char* kHeader = "kernels/attention/tiled.hpp";

  AttentionPass pass;
  AttentionPhase phase;
  int side;  // Of a tile. It is even.
  View<QueryFacts> facts;

  // Rows hold an even number of values, and one more keeps them in different banks.
  static constexpr i64 pitch_of(i64 columns) { return round_up(columns, 2) + 1; }
  static constexpr i64 scratch_bytes(i64 side, i64 features, i64 value_features) {
    return 4 * side * (3 * (pitch_of(features) + pitch_of(value_features)) + 2 * pitch_of(side));
  }

  constexpr int heads() const {
    return phase == AttentionPhase::keys ? pass.key_heads : pass.heads;
  }
  constexpr int tiles() const {
    return ceil_div(phase == AttentionPhase::keys ? pass.keys() : pass.queries(), side);
  }
  constexpr i64 tasks() const { return i64{pass.batch} * heads() * tiles(); }

  void operator()(Group& group) const;
};

struct ScratchTile {
  View<float> values;
  int rows;
  int columns;
  int row_stride;
  int column_stride = 1;

  SMALT_INLINE decltype(auto) operator()(int row, int column) const {
    return values[row * row_stride + column * column_stride];
  }
  ScratchTile transposed() const { return {values, columns, rows, column_stride, row_stride}; }
};

class AttentionTiles {
 public:
  AttentionTiles(const TiledAttention& kernel, Group& group)
      : pass_(kernel.pass),
        facts_(kernel.facts),
        side_(kernel.side),
        group_(group),
        free_(group.scratch<float>(
            TiledAttention::scratch_bytes(side_, pass_.features(), pass_.value_features()) / 4)) {}

  void forward(int sample, int head, int top) const {
    // Of each query: its largest score, its denominator, and what the latest tile scaled those by.
    const Tile& running = slopes_;
    load(query_, pass_.query.of(sample, head), top);
    clear(value_sums_);
    for (const int row : group_.each(side_)) {
      running(row, 0) = -infinity<float>();
      running(row, 1) = 0;
    }
    for (int left = 0; left < pass_.keys_seen(top + side_); left += side_) {
      load_keys(sample, head / pass_.sharing(), left);
      find_scores(sample, head, top, left);
      for (const int row : group_.each(side_)) {
        float largest = running(row, 0);
        for (int i = 0; i < side_; ++i) largest = max(largest, float{weights_(row, i)});
        const float shift = softmax_shift(largest);
        const float factor = exp(running(row, 0) - shift);
        const Dropout::Salt salt = pass_.dropout.salt(pass_.query_number(sample, head, top + row));
        float total = running(row, 1) * factor;
        for (int i = 0; i < side_; ++i) {
          const float weight = exp(weights_(row, i) - shift);
          total += weight;
          weights_(row, i) = pass_.dropout.keeps(salt, left + i) ? weight : 0;
        }
        running(row, 0) = largest;
        running(row, 1) = total;
        running(row, 2) = factor;
      }
      multiply(weights_, value_, [&](int row, int column, float sum) {
        value_sums_(row, column) = value_sums_(row, column) * running(row, 2) + sum;
      });
    }
    store(pass_.output.of(sample, head), top, value_sums_, [&](int row) {
      const float total = running(row, 1);
      return total == 0 ? 0 : pass_.dropout.boost / total;
    });
    for (const int row : group_.each(min(side_, pass_.queries() - top))) {
      const float total = running(row, 1);
      pass_.log_totals[pass_.query_number(sample, head, top + row)] =
          total == 0 ? 0 : running(row, 0) + log(total);
    }
  }

  void differentiate_queries(int sample, int head, int top) const {
    const Matrix output = pass_.output.of(sample, head);
    load_queries(sample, head, top);
    clear(sums_);
    group_.barrier();
    for (const int row : group_.each(min(side_, pass_.queries() - top))) {
      float dot = 0;
      for (int i = 0; i < output.columns; ++i) dot += upstream_(row, i) * output.load(top + row, i);
      const i64 number = pass_.query_number(sample, head, top + row);
      facts_[number] = QueryFacts{pass_.log_totals[number], dot, pass_.dropout.salt(number)};
    }
    for (int left = 0; left < pass_.keys_seen(top + side_); left += side_) {
      load_keys(sample, head / pass_.sharing(), left);
      find_slopes(sample, head, top, left);
      add_product(sums_, slopes_, key_);
    }
    store(pass_.query_gradient.of(sample, head), top, sums_, [&](int) { return pass_.scale; });
  }

  void differentiate_keys(int sample, int key_head, int left) const {
    load_keys(sample, key_head, left);
    clear(sums_);
    clear(value_sums_);
    for (int head = key_head * pass_.sharing(); head < (key_head + 1) * pass_.sharing(); ++head) {
      for (int top = pass_.causal ? left : 0; top < pass_.queries(); top += side_) {
        load_queries(sample, head, top);
        find_slopes(sample, head, top, left);
        add_product(sums_, slopes_.transposed(), query_);
        add_product(value_sums_, weights_.transposed(), upstream_);
      }
    }
    group_.barrier();
    store(pass_.key_gradient.of(sample, key_head), left, sums_, [&](int) { return pass_.scale; });
    store(pass_.value_gradient.of(sample, key_head), left, value_sums_, [](int) { return 1.F; });
  }

 private:
  using Tile = ScratchTile;

  Tile take(int columns) {
    const int pitch = static_cast<int>(TiledAttention::pitch_of(columns));
    const Tile tile{free_.slice(0, side_ * pitch), side_, pitch - 1, pitch};
    free_ = free_.slice(side_ * pitch, free_.size() - side_ * pitch);
    return tile;
  }

  // What the matrix does not cover becomes zero.
  void load(const Tile& to, const Matrix& from, int first_row) const {
    for (const int i : group_.each(to.rows * to.columns)) {
      const int row = i / to.columns;
      const int column = i % to.columns;
      const bool exists = first_row + row < from.rows && column < from.columns;
      to(row, column) = exists ? from.load(first_row + row, column) : 0;
    }
  }
  void clear(const Tile& tile) const { load(tile, {}, 0); }

  void load_queries(int sample, int head, int top) const {
    load(query_, pass_.query.of(sample, head), top);
    load(upstream_, pass_.output_gradient.of(sample, head), top);
  }
  void load_keys(int sample, int key_head, int left) const {
    load(key_, pass_.key.of(sample, key_head), left);
    load(value_, pass_.value.of(sample, key_head), left);
  }

  template <class Factor>
  SMALT_INLINE void store(const Matrix& to, int first_row, const Tile& from,
                          const Factor& factor) const {
    const int columns = static_cast<int>(to.columns);
    for (const int i : group_.each(min(side_, static_cast<int>(to.rows) - first_row) * columns)) {
      to.store(first_row + i / columns, i % columns,
               from(i / columns, i % columns) * factor(i / columns));
    }
  }

  // Calls finish(row, column, sum) for each element of left * right, between two barriers. A member
  // takes four at a time, which halves its loads.
  template <class Finish>
  SMALT_INLINE void multiply(const Tile& left, const Tile& right, const Finish& finish) const {
    group_.barrier();
    const int down = left.rows / 2;
    const int across = right.columns / 2;
    for (const int block : group_.each(down * across)) {
      const int row = block / across;
      const int column = block % across;
      float sums[4] = {};
      for (int k = 0; k < left.columns; ++k) {
        const float a[2] = {left(row, k), left(row + down, k)};
        const float b[2] = {right(k, column), right(k, column + across)};
        for (int i = 0; i < 4; ++i) sums[i] = multiply_add(a[i / 2], b[i % 2], sums[i]);
      }
      for (int i = 0; i < 4; ++i) finish(row + i / 2 * down, column + i % 2 * across, sums[i]);
    }
    group_.barrier();
  }

  void add_product(const Tile& sums, const Tile& left, const Tile& right) const {
    multiply(left, right, [&](int row, int column, float sum) { sums(row, column) += sum; });
  }

  // Leaves S in weights_.
  void find_scores(int sample, int head, int top, int left) const {
    const Matrix bias = pass_.bias.of(sample, head);
    multiply(query_, key_.transposed(), [&](int row, int column, float sum) {
      const bool sees =
          top + row < pass_.queries() && left + column < pass_.keys_seen(top + row + 1);
      const float added = sees && pass_.is_biased() ? bias.load(top + row, left + column) : 0;
      weights_(row, column) = sees ? sum * pass_.scale + added : -infinity<float>();
    });
  }

  // Leaves dropout(P) in weights_, and dS in slopes_.
  void find_slopes(int sample, int head, int top, int left) const {
    find_scores(sample, head, top, left);
    const View<const QueryFacts> all = facts_;
    multiply(upstream_, value_.transposed(), [&](int row, int column, float sum) {
      const QueryFacts facts = top + row < pass_.queries()
                                   ? all[pass_.query_number(sample, head, top + row)]
                                   : QueryFacts{};
      const float weight = exp(weights_(row, column) - facts.log_total);
      const float kept = pass_.dropout.keeps(facts.salt, left + column) ? pass_.dropout.boost : 0;
      weights_(row, column) = weight * kept;
      slopes_(row, column) = weight * (sum * kept - facts.dot);
    });
  }

  const AttentionPass& pass_;
  View<QueryFacts> facts_;
  int side_;
  const Group& group_;
  View<float> free_;
  Tile query_ = take(pass_.features());
  Tile key_ = take(pass_.features());
  Tile sums_ = take(pass_.features());
  Tile value_ = take(pass_.value_features());
  Tile upstream_ = take(pass_.value_features());
  Tile value_sums_ = take(pass_.value_features());
  Tile weights_ = take(side_);
  Tile slopes_ = take(side_);
};

inline void TiledAttention::operator()(Group& group) const {
  const AttentionTiles work(*this, group);
  for (const i64 task : group.tasks(tasks())) {
    const int sample = static_cast<int>(task / tiles() / heads());
    const int head = static_cast<int>(task / tiles() % heads());
    const int first = static_cast<int>(task % tiles()) * side;
    if (phase == AttentionPhase::forward) work.forward(sample, head, first);
    if (phase == AttentionPhase::queries) work.differentiate_queries(sample, head, first);
    if (phase == AttentionPhase::keys) work.differentiate_keys(sample, head, first);
    group.barrier();
  }
}

}  // namespace smalt::tensor
