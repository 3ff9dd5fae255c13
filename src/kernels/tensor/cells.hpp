// One step of a recurrent layer, after its two products, and that step's gradient. The formulas and
// the order of the gates are those of PyTorch's RNN, GRU and LSTM.
#pragma once

#include "kernels/tensor/functions.hpp"

namespace smalt::tensor {

enum class Cell : u8 { tanh, relu, gru, lstm };

// Of each unit. A GRU keeps a fourth value for its gradient: the state's share of its candidate.
constexpr int gates_of(Cell cell) { return cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1; }
constexpr int kept_gates_of(Cell cell) { return cell < Cell::gru ? 1 : 4; }

// A member's run of one sequence's units. Each matrix has a row for each sequence, and a block of
// columns for each gate. One that is absent reads as zeros, and is not written.
template <class T>
struct UnitRun {
  using Values = T[kPortableRun];

  i64 row;
  i64 first;
  i64 width;
  int count;

  template <class Body>
  static SMALT_INLINE void for_each(const Group& group, i64 rows, i64 width, const Body& body) {
    const i64 runs = ceil_div(width, kPortableRun);
    for (const i64 item : group.items(rows * runs)) {
      const i64 row = quotient(item, runs);
      const i64 first = (item - row * runs) * kPortableRun;
      body(UnitRun{row, first, width, static_cast<int>(min(width - first, i64{kPortableRun}))});
    }
  }

  template <class Body>
  SMALT_INLINE void each(const Body& body) const {
    for_lanes<kPortableRun>(count, body);
  }

  SMALT_INLINE void load(Values& to, const Matrix& from, int gate = 0) const {
    each([&](int i) { to[i] = 0; });
    add(to, from, gate);
  }

  SMALT_SHARED_ON_A_CPU void add(Values& to, const Matrix& from, int gate = 0) const {
    if (from.data == nullptr) return;
    with_element<kTypes, true>(from.dtype, [&]<class S>(S) {
      const View<const S> values = from.values<const S>();
      const i64 at = from.offset(row, gate * width + first);
      const i64 stride = from.column_stride;
      each([&](int i) { to[i] += static_cast<T>(values[at + i * stride]); });
    });
  }

  SMALT_SHARED_ON_A_CPU void store(const Matrix& to, const Values& from, int gate = 0) const {
    if (to.data == nullptr) return;
    with_element<kTypes, true>(to.dtype, [&]<class S>(S) {
      const View<S> values = to.values<S>();
      const i64 at = to.offset(row, gate * width + first);
      const i64 stride = to.column_stride;
      each([&](int i) { values[at + i * stride] = narrowed<S>(from[i]); });
    });
  }

  SMALT_SHARED_ON_A_CPU void activate(Values& values, bool sigmoid) const {
    sigmoid ? each([&](int i) { values[i] = Sigmoid::at(values[i]); })
            : each([&](int i) { values[i] = Tanh::at(values[i]); });
  }

 private:
  static constexpr DTypes kTypes =
      is_same<T, double> ? only(DType::float64)
                         : only(DType::float32) | only(DType::float16) | only(DType::bfloat16);
};

// A new state may lie where the old one does.
struct CellOperands {
  Cell cell;
  i64 rows;
  i64 width;
  Matrix from_input;  // The two products,
  Matrix from_hidden;
  Matrix input_bias;  // and their biases.
  Matrix hidden_bias;
  Matrix old_hidden;
  Matrix old_cell;
  Matrix new_hidden;
  Matrix new_cell;
  Matrix output;  // The new hidden state again.
  // For the gradient: the activated gates, and the old states again.
  Matrix gates;
  Matrix kept_hidden;
  Matrix kept_cell;
};

template <class T>
struct CellStep : CellOperands {
  static constexpr const char* kHeader = "kernels/tensor/cells.hpp";

  void operator()(Group& group) const {
    UnitRun<T>::for_each(group, rows, width, [&](const UnitRun<T>& run) { step(run); });
  }

 private:
  SMALT_INLINE void step(const UnitRun<T>& run) const {
    alignas(64) T gate[4][kPortableRun];
    alignas(64) T state[kPortableRun];
    alignas(64) T hidden[kPortableRun];
    const bool gru = cell == Cell::gru;
    for_indices<4>(0, gates_of(cell), [&](int k) {
      run.load(gate[k], from_input, k);
      run.add(gate[k], input_bias, k);
      if (gru && k == 2) return;
      run.add(gate[k], from_hidden, k);
      run.add(gate[k], hidden_bias, k);
    });
    run.load(hidden, old_hidden);
    run.store(kept_hidden, hidden);
    if (cell == Cell::lstm) {
      run.load(state, old_cell);
      run.store(kept_cell, state);
      for_indices<4>(0, 4, [&](int k) { run.activate(gate[k], k != 2); });
      run.each(
          [&](int i) { hidden[i] = state[i] = gate[1][i] * state[i] + gate[0][i] * gate[2][i]; });
      run.store(new_cell, state);
      run.activate(hidden, false);
      run.each([&](int i) { hidden[i] *= gate[3][i]; });
    } else if (gru) {
      run.load(gate[3], from_hidden, 2);
      run.add(gate[3], hidden_bias, 2);
      for_indices<2>(0, 2, [&](int k) { run.activate(gate[k], true); });
      run.each([&](int i) { gate[2][i] += gate[0][i] * gate[3][i]; });
      run.activate(gate[2], false);
      run.each([&](int i) { hidden[i] = gate[2][i] + gate[1][i] * (hidden[i] - gate[2][i]); });
    } else {
      cell == Cell::tanh ? run.activate(gate[0], false)
                         : run.each([&](int i) { gate[0][i] = Relu::at(gate[0][i]); });
      run.each([&](int i) { hidden[i] = gate[0][i]; });
    }
    for_indices<4>(0, kept_gates_of(cell), [&](int k) { run.store(gates, gate[k], k); });
    run.store(new_hidden, hidden);
    run.store(output, hidden);
  }
};

struct CellGradientOperands {
  Cell cell;
  i64 rows;
  i64 width;
  Matrix gates;
  Matrix old_hidden;
  Matrix old_cell;
  Matrix of_output;
  Matrix of_new_hidden;
  Matrix of_new_cell;
  // The results. Only a GRU's two products differ in their gradients, and only its old hidden state
  // has one that does not pass through a product.
  Matrix of_from_input;
  Matrix of_from_hidden;
  Matrix of_old_hidden;
  Matrix of_old_cell;
};

template <class T>
struct CellGradient : CellGradientOperands {
  static constexpr const char* kHeader = "kernels/tensor/cells.hpp";

  void operator()(Group& group) const {
    UnitRun<T>::for_each(group, rows, width, [&](const UnitRun<T>& run) { step(run); });
  }

 private:
  // Each gate gives way to the gradient of its input.
  SMALT_INLINE void step(const UnitRun<T>& run) const {
    alignas(64) T gate[4][kPortableRun];
    alignas(64) T state[kPortableRun];
    alignas(64) T g[kPortableRun];
    for_indices<4>(0, kept_gates_of(cell), [&](int k) { run.load(gate[k], gates, k); });
    run.load(g, of_output);
    run.add(g, of_new_hidden);
    if (cell == Cell::lstm) {
      alignas(64) T squashed[kPortableRun];
      alignas(64) T of_cell[kPortableRun];
      run.load(state, old_cell);
      run.load(of_cell, of_new_cell);
      run.each([&](int i) { squashed[i] = gate[1][i] * state[i] + gate[0][i] * gate[2][i]; });
      run.activate(squashed, false);
      run.each([&](int i) {
        const T whole = of_cell[i] + TanhGradient::at(g[i] * gate[3][i], squashed[i]);
        const T admitted = whole * gate[0][i];
        of_cell[i] = whole * gate[1][i];
        gate[0][i] = SigmoidGradient::at(whole * gate[2][i], gate[0][i]);
        gate[1][i] = SigmoidGradient::at(whole * state[i], gate[1][i]);
        gate[2][i] = TanhGradient::at(admitted, gate[2][i]);
        gate[3][i] = SigmoidGradient::at(g[i] * squashed[i], gate[3][i]);
      });
      run.store(of_old_cell, of_cell);
    } else if (cell == Cell::gru) {
      run.load(state, old_hidden);
      run.each([&](int i) {
        const T reset = gate[0][i];
        const T update = gate[1][i];
        gate[1][i] = SigmoidGradient::at(g[i] * (state[i] - gate[2][i]), update);
        gate[2][i] = TanhGradient::at(g[i] * (1 - update), gate[2][i]);
        gate[0][i] = SigmoidGradient::at(gate[2][i] * gate[3][i], reset);
        gate[3][i] = gate[2][i] * reset;
        g[i] *= update;
      });
      run.store(of_old_hidden, g);
      for_indices<3>(0, 3, [&](int k) { run.store(of_from_hidden, gate[k == 2 ? 3 : k], k); });
    } else {
      const bool squashes = cell == Cell::tanh;
      run.each([&](int i) {
        const T y = gate[0][i];
        gate[0][i] = squashes ? TanhGradient::at(g[i], y) : ThresholdGradient::at(g[i], y, T{0});
      });
    }
    for_indices<4>(0, gates_of(cell), [&](int k) { run.store(of_from_input, gate[k], k); });
  }
};

}  // namespace smalt::tensor
