// A network that is one thin layer, such as a linear probe, reads its rows where they lie. Turning
// them into strips would take twice as long as its products.
#pragma once

#include "backends/cpu/mlp/layout.hpp"
#include "backends/cpu/simd/transpose.hpp"

namespace smalt::cpu {

class SingleLayer {
 public:
  static bool serves(const nn::MlpShape& shape, const nn::JetPass& pass) {
    const Matrix& input = pass.input.of[0];
    return shape.hidden_layers == 0 && shape.outputs <= kThinUnits &&
           shape.precision == DType::float32 && pass.form.components() == 1 &&
           pass.map.is_identity() && input.dtype == DType::float32 && input.column_stride == 1 &&
           input.columns >= kLanes<float>;
  }

  SingleLayer(const Matrix& rows, int outputs) : rows_(rows), outputs_(outputs) {}

  // Sums in multiply(BlockGemm)'s order, so the input's layout changes no bit of the result. The
  // weights' rows are padded with zeros. Lines past the end repeat the last.
  void forward(const Strips weights, const float* biases, const Strips sums) const {
    for (i64 first = 0; first < round_up(rows_.rows, kStripWidth); first += kLanes<float>) {
      const float* starts[kLanes<float>];
      SMALT_UNROLL
      for (int lane = 0; lane < kLanes<float>; ++lane)
        starts[lane] = row(min(first + lane, rows_.rows - 1));
      Vector<float> totals[kThinUnits] = {};
      const auto add = [&]<int Count>(i64 k) __attribute__((always_inline)) {
        Strip<float> columns;
        load_strip<float, Count>([&](int lane) { return starts[lane] + k; }, columns);
        SMALT_UNROLL
        for (int i = 0; i < Count; ++i) {
          const Vector<float> x = finite_or_nan(columns[i]);
          SMALT_UNROLL
          for (int unit = 0; unit < kThinUnits; ++unit) {
            const float weight = weights.at(unit, 0)[k + i];
            totals[unit] = multiply_add(broadcast(weight), x, totals[unit]);
          }
        }
      };
      constexpr int kStep = kStripColumns<float>;
      i64 k = 0;
      for (; k + kStep <= rows_.columns; k += kStep) {
        prefetch(row(first + 2 * kLanes<float>) + k * kLanes<float>, kStep * kLanes<float>);
        add.template operator()<kStep>(k);
      }
      for (; k < rows_.columns; ++k) add.template operator()<1>(k);
      SMALT_UNROLL
      for (int unit = 0; unit < kThinUnits; ++unit) {
        if (unit >= outputs_) continue;
        store<float>(sums.at(unit, first / kStripWidth) + first % kStripWidth,
                     biases != nullptr ? totals[unit] + biases[unit] : totals[unit]);
      }
    }
  }

  // Calls add(output, input, the weight's gradient over these rows).
  template <class Add>
  void for_each_gradient(const Strips deltas, const Add& add) const {
    constexpr int kWidth = kLanes<float>;
    constexpr int kVectors = 2;
    for (i64 done = 0; done < rows_.columns; done += kVectors * kWidth) {
      i64 firsts[kVectors];  // A vector that would pass the row's end overlaps the one before.
      for (int v = 0; v < kVectors; ++v) firsts[v] = min(done + v * kWidth, rows_.columns - kWidth);
      Vector<float> sums[kThinUnits][kVectors] = {};
      for (i64 top = 0; top < rows_.rows; top += kStripWidth) {
        const float* const strip = deltas.at(0, top / kStripWidth);
        for (i64 line = 0; line < min(rows_.rows - top, i64{kStripWidth}); ++line) {
          prefetch(row(rows_.rows) + done * rows_.rows + (top + line) * kVectors * kWidth,
                   kVectors * kWidth);
          SMALT_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Vector<float> x = finite_or_nan(load(row(top + line) + firsts[v]));
            SMALT_UNROLL
            for (int unit = 0; unit < kThinUnits; ++unit) {
              const float delta = strip[min(unit, outputs_ - 1) * kStripWidth + line];
              sums[unit][v] = multiply_add(broadcast(delta), x, sums[unit][v]);
            }
          }
        }
      }
      float all[kThinUnits][kVectors][kWidth];
      std::memcpy(all, sums, sizeof all);
      for (int unit = 0; unit < outputs_; ++unit) {
        for (i64 input = done; input < min(done + kVectors * kWidth, rows_.columns); ++input) {
          const i64 v = (input - done) / kWidth;
          add(unit, input, all[unit][v][input - firsts[v]]);
        }
      }
    }
  }

 private:
  static SMALT_INLINE Vector<float> finite_or_nan(Vector<float> x) {
    return multiply_add(x, Vector<float>{}, x);
  }
  // The processor cannot follow reads across rows, so each loop asks in order for those to come.
  static SMALT_INLINE void prefetch(const float* first, int count) {
    SMALT_UNROLL
    for (int i = 0; i < count; i += kStripWidth) __builtin_prefetch(first + i, 0, 2);
  }
  const float* row(i64 index) const {
    return static_cast<const float*>(rows_.data) + index * rows_.row_stride;
  }

  Matrix rows_;
  int outputs_;
};

}  // namespace smalt::cpu
