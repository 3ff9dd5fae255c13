// Sums and extremes of rows of adjacent elements. A row is one line, or a few that interleave, as
// the parts of complex numbers or the coordinates of points do.
#pragma once

#include "backends/cpu/simd/fold_lanes.hpp"
#include "smalt/kernel/list.hpp"
#include "tensor/choice.hpp"

namespace smalt::cpu {

template <class T>
struct FoldRows {
  static constexpr i64 kMostLines = tensor::kSerialRun / 2;
  static constexpr i64 kRunsInAPart = 64;  // This bounds the error of a float's sum.

  tensor::Expression expression;  // Dimension 0 runs along a row.
  i64 rows;
  int outer;   // The dimension of the rows.
  i64 length;  // Of a row, in all its lines.
  i64 lines;
  tensor::Fold fold;
  T divisor;
  T* results;
  i64 result_strides[3];  // Of a row, a part of it, and a line.

  // A run holds as many elements of each line. A long row is split into parts by its length alone.
  i64 run() const { return tensor::kSerialRun - tensor::kSerialRun % lines; }
  i64 parts() const { return ceil_div(length, kRunsInAPart * run()); }

  void operator()(Group& group) const {
    const auto is_nan = [](auto x) { return x != x; };  // NOLINT(misc-redundant-expression)
    if (fold == tensor::Fold::sum) {
      fold_parts(group, [](auto a, auto b) { return a + b; });
    } else if (fold == tensor::Fold::maximum) {
      fold_parts(group, [&](auto a, auto b) { return is_nan(a) ? a : a > b ? a : b; });
    } else {
      fold_parts(group, [&](auto a, auto b) { return is_nan(a) ? a : a < b ? a : b; });
    }
  }

 private:
  using Runs = T[tensor::kMaxInputs][tensor::kSerialRun];

  template <class Combine>
  void fold_parts(const Group& group, const Combine& combine) const {
    const tensor::Operand& input = expression.walk.operands[1];
    const bool is_ready = expression.is_stored_as<T>();
    tensor::Reloads reloads;
    alignas(64) Runs runs;
    const tensor::Walk& walk = expression.walk;
    i64 row = 0;
    const auto values = [&](i64 first, i64 count) SMALT_LOOP_BODY -> const T* {
      const auto offset = [&](const tensor::Operand& operand) SMALT_LOOP_BODY {
        return operand.start + row * operand.strides[outer] + first * operand.strides[0];
      };
      if (is_ready) return static_cast<const T*>(input.data) + offset(input);
      tensor::Cursor cursor;
      for_operands(walk.layout, [&](int k) { cursor.at[k] = offset(walk.operands[k]); });
      const auto size = static_cast<int>(count);
      tensor::Interpreted::evaluate(expression, cursor, size, runs, reloads.next(walk, size) | 1);
      return runs[0];
    };
    const i64 each = parts();
    const i64 step = run();
    const bool fits_vector = kLanes<T> % lines == 0;
    const i64 share = ceil_div(rows * each, group.count());
    const i64 end = min((group.index() + 1) * share, rows * each);
    for (i64 task = group.index() * share; task < end; ++task) {
      row = each == 1 ? task : task / each;
      const i64 first = (task - row * each) * kRunsInAPart * step;
      const i64 count = min(length - first, kRunsInAPart * step);
      alignas(64) T lanes[tensor::kSerialRun];
      if (fits_vector) {
        fold_in_registers(values, first, count, is_ready ? count : step, lanes, combine);
      } else {
        fold_in_memory(values, first, count, step, lanes, combine);
      }
      T* const to = results + row * result_strides[0] + (task - row * each) * result_strides[1];
      const auto put = [&](i64 line) SMALT_LOOP_BODY {
        to[line * result_strides[2]] = tensor::is_real<T> ? lanes[line] / divisor : lanes[line];
      };
      put(0);
      for (i64 line = 1; line < lines; ++line) put(line);
    }
  }

  // These two leave each line's fold in the first lanes.
  template <class Values, class Combine>
  SMALT_INLINE void fold_in_registers(const Values& values, i64 at, i64 total, i64 step, T* lanes,
                                      const Combine& combine) const {
    constexpr int kChains = 4;  // Enough to hide the latency of a sum.
    constexpr i64 kWidth = kLanes<T>;
    const Vector<T> none = broadcast(tensor::identity<T>(fold));
    Vector<T> chains[kChains] = {none, none, none, none};
    const T* from = nullptr;
    i64 left = 0;
    for (i64 done = 0; done < total; done += step) {
      left = min(total - done, step);
      from = values(at + done, left);
      for (; left >= kChains * kWidth; left -= kChains * kWidth, from += kChains * kWidth) {
        SMALT_UNROLL
        for (int k = 0; k < kChains; ++k) chains[k] = combine(chains[k], load(from + k * kWidth));
      }
      for (; left >= kWidth; left -= kWidth, from += kWidth) {
        chains[0] = combine(chains[0], load(from));
      }
    }
    const Vector<T> all = combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
    store<T>(lanes, fold_lanes<T>(all, combine, lines));
    if (lines == 1) {  // In a register, and apart from the lanes' fold so that the two overlap.
      T rest = tensor::identity<T>(fold);
      for (i64 i = 0; i < left; ++i) rest = combine(rest, from[i]);
      lanes[0] = combine(lanes[0], rest);
      return;
    }
    for (i64 i = 0; i < left; ++i)
      lanes[i & (lines - 1)] = combine(lanes[i & (lines - 1)], from[i]);
  }

  template <class Values, class Combine>
  SMALT_INLINE void fold_in_memory(const Values& values, i64 at, i64 total, i64 step,
                                   T* __restrict lanes, const Combine& combine) const {
    const i64 width = min(total, step);
    std::fill_n(lanes, width, tensor::identity<T>(fold));
    for (i64 done = 0; done < total; done += step) {
      const i64 count = min(total - done, step);
      const T* const from = values(at + done, count);
      for (i64 i = 0; i < count; ++i) lanes[i] = combine(lanes[i], from[i]);
    }
    for (i64 left = width / lines; left > 1; left -= left / 2) {
      const i64 upper = (left - left / 2) * lines;
      for (i64 i = 0; i < left / 2 * lines; ++i) lanes[i] = combine(lanes[i], lanes[upper + i]);
    }
  }
};

using RowFolds = KernelList<FoldRows<float>, FoldRows<double>, FoldRows<i64>>;

inline bool launch_fold_rows(const Queue& queue, tensor::Expression expression, DType type,
                             tensor::Fold fold, i64 divisor) {
  using tensor::Tensor;
  tensor::Walk& walk = expression.walk;
  tensor::Operand& input = walk.operands[1];
  const tensor::Operand& output = walk.operands[0];
  const i64 lines = input.strides[0];
  // Each row has a cost of its own, which only a plain sum repays this soon.
  bool is_plain = fold == tensor::Fold::sum;
  tensor::with_compute_type(type, [&]<class T>(T) { is_plain &= expression.is_stored_as<T>(); });
  const i64 shortest_line = is_plain || lines > 1 ? 20 : 32;
  const int outer = lines > 1 ? 2 : 1;  // The dimension of the rows, if there are several.
  if (fold == tensor::Fold::product || (lines > 1 && walk.layout.inputs > 1) ||
      walk.layout.near != 1 || walk.layout.formats[1].source != tensor::Source::memory ||
      walk.layout.rank > outer + 1 || walk.sizes[0] < shortest_line || lines < 1 ||
      lines > FoldRows<float>::kMostLines ||
      (lines > 1 && (walk.sizes[1] != lines || input.strides[1] != 1))) {
    return false;
  }
  const i64 rows = walk.far_count / lines;
  const DType stored = walk.layout.formats[0].dtype;
  const Tensor result{static_cast<u8*>(output.data) + output.start * size_of(stored),
                      stored,
                      {rows, 1, lines},
                      {output.strides[outer], 0, output.strides[1]}};
  input.strides[0] = 1;
  walk.layout.formats[1].access = tensor::Access::adjacent;
  tensor::with_compute_type(type, [&]<class T>(T) {
    FoldRows<T> kernel{expression, rows, outer, walk.sizes[0] * lines, lines, fold};
    const i64 parts = kernel.parts();
    const bool is_last = parts == 1 && stored == type;
    const Tensor made = is_last ? result : Tensor::empty(queue, type, {rows, parts, lines});
    kernel.divisor = static_cast<T>(is_last ? divisor : 1);
    kernel.results = static_cast<T*>(made.data);
    std::ranges::copy(made.strides, kernel.result_strides);
    queue.launch(kernel, tensor::shape_for_runs(queue, rows * parts, rows * kernel.length / 2));
    if (is_last) return;
    reduce(queue, fold, tensor::kFunction<tensor::Copy>, result, std::array{tensor::Input(made)},
           divisor);
  });
  return true;
}

}  // namespace smalt::cpu
