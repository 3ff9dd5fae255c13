// Fused attention on tiles; kernels/attention/pass.hpp has the formulas.
//
// A task keeps some rows of one result and of their own side's operands, which are the queries' or
// the keys'. The other side goes by a strip of kOthers rows at a time. For each, the task makes the
// scores, turns them into 16-bit weights, and adds the weights' product with one of its operands:
//
//   O += P V       dQ += dS K       dK += dS^T Q       dV += P^T dO
#pragma once

#include "backends/sycl/linalg/product.hpp"
#include "kernels/attention/pass.hpp"

namespace smalt::intel {

struct AttentionLayout {
  static constexpr int kOthers = 32;
  static constexpr int kGroupSize = 128;

  int rows;   // That a task keeps: a multiple of kTileRows.
  int depth;  // Of a head's features, or of its value's if they are more, in whole strips.

  // Two tables of scores, or a product's sums.
  constexpr int sums_size() const { return rows * max(2 * kOthers, depth); }
  constexpr i64 scratch_bytes() const {
    return 4 * (i64{sums_size()} + rows * (depth + 3)) +
           2 * (i64{depth} * (2 * rows + kOthers) + rows * kOthers);
  }
};

struct AttentionArguments {
  tensor::AttentionPass pass;
  tensor::AttentionPhase phase;
  AttentionLayout layout;
  View<tensor::QueryFacts> facts;  // Written on the queries' side of a backward pass.

  constexpr bool keeps_keys() const { return phase == tensor::AttentionPhase::keys; }
  constexpr int heads() const { return keeps_keys() ? pass.key_heads : pass.heads; }
  constexpr int tiles() const {
    return ceil_div(keeps_keys() ? pass.keys() : pass.queries(), layout.rows);
  }
  // On the keys' side, dK and dV are tasks of their own, since both would not fit.
  constexpr int results() const { return keeps_keys() ? 2 : 1; }
  constexpr i64 tasks() const { return i64{pass.batch} * heads() * tiles() * results(); }
};

template <class Unit>
class AttentionTask {
 public:
  SMALT_INLINE AttentionTask(const AttentionArguments& plan, Group group, i64 task)
      : plan_(plan),
        pass_(plan.pass),
        group_(group),
        rows_(plan.layout.rows),
        is_of_values_(task % plan.results() == 1),
        first_(static_cast<int>(task / plan.results() % plan.tiles()) * rows_),
        head_(static_cast<int>(task / plan.results() / plan.tiles() % plan.heads())),
        sample_(task / plan.results() / plan.tiles() / plan.heads()),
        sums_{group_.scratch<float>(plan.layout.sums_size()).data(), rows_},
        totals_{group_.scratch<float>(rows_ * plan.layout.depth).data(), rows_},
        running_(group_.scratch<Running>(rows_)),
        own_{group_.scratch<u16>(2 * rows_ * plan.layout.depth).data(), rows_},
        weights_{group_.scratch<u16>(rows_ * kOthers).data(), rows_},
        panel_(group_.scratch<u16>(kOthers * plan.layout.depth).data()) {}

  SMALT_INLINE void run() const {
    const bool keeps_keys = plan_.keeps_keys();
    const int sharing = pass_.sharing();
    begin();
    const int start = keeps_keys && pass_.causal ? first_ : 0;
    const int end = keeps_keys ? pass_.queries() : pass_.keys_seen(first_ + rows_);
    for (int shared = 0; shared < (keeps_keys ? sharing : 1); ++shared) {
      const int head = keeps_keys ? head_ * sharing + shared : head_;
      const int other_head = keeps_keys ? head : head / sharing;
      for (int other = start; other < end; other += kOthers) {
        for (int table = 0; table < tables(); ++table) {
          score(table, operand(!keeps_keys, table, other_head), other);
        }
        is_forward() ? weigh_online(other) : weigh_again(head, other);
        add_product(operand(!keeps_keys, is_forward() || is_of_values_ ? 1 : 0, other_head), other);
      }
    }
    finish();
  }

 private:
  static constexpr int kOthers = AttentionLayout::kOthers;

  // A query's online softmax.
  struct Running {
    float largest;
    float total;
    float factor;  // By which the latest strip scaled what came before.
  };

  SMALT_INLINE bool is_forward() const { return plan_.phase == tensor::AttentionPhase::forward; }
  SMALT_INLINE DType precision() const { return pass_.query.first.dtype; }
  // Table 0 is S = Q K^T. Table 1 is dO V^T, which only dS needs.
  SMALT_INLINE int tables() const { return is_forward() || is_of_values_ ? 1 : 2; }

  // What one side gives to a table.
  SMALT_INLINE Matrix operand(bool of_keys, int table, int head) const {
    if (of_keys) return table == 0 ? pass_.key.of(sample_, head) : pass_.value.of(sample_, head);
    return table == 0 ? pass_.query.of(sample_, head) : pass_.output_gradient.of(sample_, head);
  }
  SMALT_INLINE Matrix result() const {
    if (is_forward()) return pass_.output.of(sample_, head_);
    if (!plan_.keeps_keys()) return pass_.query_gradient.of(sample_, head_);
    return is_of_values_ ? pass_.value_gradient.of(sample_, head_)
                         : pass_.key_gradient.of(sample_, head_);
  }
  static SMALT_INLINE int padded_columns(const Matrix& matrix) {
    return round_up(static_cast<int>(matrix.columns), kStrip);
  }

  // Calls visit(row, column), for whole strips of a multiple of kTileRows rows.
  template <class Visit>
  SMALT_INLINE void for_cells(int rows, int columns, const Visit& visit) const {
    for (int strip = 0; strip < columns; strip += kStrip) {
      for (const int cell : group_.each(rows * kStrip)) visit(cell / kStrip, strip + cell % kStrip);
    }
    group_.barrier();
  }

  // Copies so many rows from `first` to place(row, column), with zeros past the matrix's ends.
  template <class Place>
  SMALT_INLINE void load(const Matrix& from, int first, int rows, const Place& place) const {
    for_cells(rows, padded_columns(from), [&](int row, int column) {
      const bool exists = first + row < from.rows && column < from.columns;
      *place(row, column) = exists ? from.values<const u16>()[from.offset(first + row, column)] : 0;
    });
  }

  SMALT_INLINE void begin() const {
    for (const int row : group_.each(rows_)) running_[row] = {-infinity<float>(), 0, 1};
    if (plan_.phase == tensor::AttentionPhase::queries) find_facts();
    for_cells(rows_, plan_.layout.depth,
              [&](int row, int column) { *totals_.at(row, column) = 0; });
    for (int table = 0; table < tables(); ++table) {
      load(operand(plan_.keeps_keys(), table, head_), first_, rows_,
           [&](int row, int column) { return own_.at(row, table * plan_.layout.depth + column); });
    }
  }

  SMALT_INLINE void find_facts() const {
    const Matrix output = pass_.output.of(sample_, head_);
    const Matrix upstream = pass_.output_gradient.of(sample_, head_);
    for (const int row : group_.each(min(rows_, pass_.queries() - first_))) {
      const int query = first_ + row;
      float dot = 0;
      for (int i = 0; i < output.columns; ++i)
        dot += upstream.load(query, i) * output.load(query, i);
      const i64 number = pass_.query_number(sample_, head_, query);
      plan_.facts[number] = {pass_.log_totals[number], dot, pass_.dropout.salt(number)};
    }
  }

  SMALT_INLINE void score(int table, const Matrix& others, int first) const {
    const Pairs right{panel_, padded_columns(others)};
    load(others, first, kOthers, [&](int row, int column) { return right.at(column, row); });
    multiply<Unit, Space::scratch, Space::scratch>(
        group_, {precision(), {own_.at(0, table * plan_.layout.depth), rows_}, right}, rows_,
        kOthers, {sums_.at(0, table * kOthers), rows_});
  }

  // S, from its product.
  SMALT_INLINE float masked(float sum, int head, int query, int key) const {
    if (query >= pass_.queries() || key >= pass_.keys_seen(query + 1)) return -infinity<float>();
    const float bias = pass_.is_biased() ? pass_.bias.of(sample_, head).load(query, key) : 0;
    return sum * pass_.scale + bias;
  }

  SMALT_INLINE void weigh_online(int first_key) const {
    for_cells(rows_, kOthers, [&](int row, int column) {
      float& sum = *sums_.at(row, column);
      sum = masked(sum, head_, first_ + row, first_key + column);
    });
    for (const int row : group_.each(rows_)) {
      const Running before = running_[row];
      float largest = before.largest;
      for (int i = 0; i < kOthers; ++i) largest = max(largest, *sums_.at(row, i));
      const float shift = tensor::softmax_shift(largest);
      const float factor = exp(before.largest - shift);
      const auto salt = pass_.dropout.salt(pass_.query_number(sample_, head_, first_ + row));
      float total = before.total * factor;
      for (int i = 0; i < kOthers; ++i) {
        const float weight = exp(*sums_.at(row, i) - shift);
        total += weight;
        *weights_.at(row, i) =
            narrow(precision(), pass_.dropout.keeps(salt, first_key + i) ? weight : 0);
      }
      running_[row] = {largest, total, factor};
    }
    group_.barrier();
  }

  // The weights become dropout(P) for dV, and otherwise dS.
  SMALT_INLINE void weigh_again(int head, int first_other) const {
    for_cells(rows_, kOthers, [&](int row, int column) {
      const int query = plan_.keeps_keys() ? first_other + column : first_ + row;
      const int key = plan_.keeps_keys() ? first_ + row : first_other + column;
      const tensor::QueryFacts facts = query < pass_.queries()
                                           ? plan_.facts[pass_.query_number(sample_, head, query)]
                                           : tensor::QueryFacts{};
      const float weight = exp(masked(*sums_.at(row, column), head, query, key) - facts.log_total);
      const float kept = pass_.dropout.keeps(facts.salt, key) ? pass_.dropout.boost : 0;
      const float slope =
          is_of_values_ ? kept : *sums_.at(row, kOthers + column) * kept - facts.dot;
      *weights_.at(row, column) = narrow(precision(), weight * slope);
    });
  }

  SMALT_INLINE void add_product(const Matrix& others, int first) const {
    const Pairs right{panel_, kOthers};
    load(others, first, kOthers, [&](int row, int column) { return right.at(row, column); });
    multiply<Unit, Space::scratch, Space::scratch>(group_, {precision(), weights_, right}, rows_,
                                                   padded_columns(others), sums_);
    for_cells(rows_, padded_columns(others), [&](int row, int column) {
      float& total = *totals_.at(row, column);
      total = total * running_[row].factor + *sums_.at(row, column);
    });
  }

  SMALT_INLINE void finish() const {
    const Matrix to = result();
    for_cells(rows_, padded_columns(to), [&](int row, int column) {
      if (first_ + row >= to.rows || column >= to.columns) return;
      const Running softmax = running_[row];
      float factor = is_of_values_ ? 1 : pass_.scale;
      if (is_forward()) factor = softmax.total == 0 ? 0 : pass_.dropout.boost / softmax.total;
      to.store(first_ + row, column, *totals_.at(row, column) * factor);
      if (!is_forward() || column > 0) return;
      pass_.log_totals[pass_.query_number(sample_, head_, first_ + row)] =
          softmax.total == 0 ? 0 : softmax.largest + log(softmax.total);
    });
  }

  const AttentionArguments& plan_;
  const tensor::AttentionPass& pass_;
  Group group_;
  int rows_;
  bool is_of_values_;
  int first_;  // Of the task's own rows.
  int head_;
  i64 sample_;
  Strips<float> sums_;
  Strips<float> totals_;  // Of the result.
  View<Running> running_;
  Strips<u16> own_;  // The left operand of each table, side by side.
  Strips<u16> weights_;
  u16* panel_;  // The other side's rows, as a right operand.
};

template <class Unit>
struct TileAttention : AttentionArguments, TileKernel<Unit> {
  void operator()(Group& group) const {
    for (const i64 task : group.tasks(tasks())) AttentionTask<Unit>(*this, group, task).run();
  }
};

}  // namespace smalt::intel
