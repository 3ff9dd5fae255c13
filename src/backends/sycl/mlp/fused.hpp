// The fused MLP: a group takes a block of rows through every layer, the loss and back, with the
// current layer in its scratchpad. In a backward pass, group g writes partial sum g.
#pragma once

#include "backends/sycl/mlp/block.hpp"

namespace smalt::intel {

// Every step ends in a barrier.
template <class Unit, bool Backward>
class MlpWorker {
 public:
  SMALT_INLINE MlpWorker(const MlpArguments& plan, Group& group)
      : plan_(plan),
        shape_(plan.shape),
        pass_(plan.pass),
        group_(group),
        rows_(plan.block_rows()),
        sums_{group.scratch<float>(plan.block_size()).data(), rows_},
        operand_{group.scratch<u16>(plan.block_size()).data(), rows_},
        of_rows_(group.scratch<float>(rows_)) {}

  SMALT_INLINE void run() {
    if (sums_gradients()) {
      for (const i64 i : group_.each(shape_.partial_stride)) partial()[i] = 0;
    }
    for (const i64 block : group_.tasks(ceil_div(pass_.input.rows, rows_))) {
      first_ = block * rows_;
      count_ = static_cast<int>(min(pass_.input.rows - first_, i64{rows_}));
      forward();
      if constexpr (Backward) {
        backward();
      } else {
        store(pass_.output, 1);
      }
    }
    const float loss = group_.sum(loss_);
    const bool all_tiny = sums_gradients() && nn::is_tiny(group_.max(largest_input_));
    if (group_.rank() != 0) return;
    plan_.strayed[group_.index()] = u32{!is_finite(loss) || all_tiny};
    if (sums_gradients()) partial()[shape_.parameter_count] = loss;
  }

 private:
  static constexpr int kBias = 127;
  static constexpr int kWidestShift = 100;

  SMALT_INLINE bool sums_gradients() const { return Backward && !pass_.partials.empty(); }
  SMALT_INLINE float* partial() const {
    return &pass_.partials[group_.index() * shape_.partial_stride];
  }
  // Where this group's values for a layer begin, among those that the backward pass reads.
  SMALT_INLINE i64 kept(int layer) const {
    return (group_.index() * shape_.layers() + layer) * plan_.block_size();
  }
  SMALT_INLINE Pairs inputs(int layer) const {
    return {sums_gradients() ? &plan_.inputs[kept(layer)] : nullptr, rows_};
  }
  SMALT_INLINE Strips<float> slopes(int layer) const { return {&plan_.slopes[kept(layer)], rows_}; }
  SMALT_INLINE u8& mask(int layer, int patch) const {
    return plan_.masks[kept(layer) / Patch::kSize + patch];
  }
  SMALT_INLINE Strips<u16> transposed() const {
    const i64 start = group_.index() * plan_.transposed_rows() * rows_;
    return {sums_gradients() ? &plan_.transposed[start] : nullptr, plan_.transposed_rows()};
  }

  // Calls visit(sum, row, column). Neighbours take neighbouring columns, or else rows.
  template <class Visit>
  SMALT_INLINE void for_cells(int columns, bool along_rows, const Visit& visit) const {
    for (const int cell : group_.each(columns * rows_)) {
      const int row = (along_rows ? cell >> 4 : cell) & (rows_ - 1);
      const int strips = cell >> plan_.row_bits;
      const int column = along_rows ? (strips & -kStrip) + (cell & (kStrip - 1)) : strips;
      visit(*sums_.at(row, column), row, column);
    }
    group_.barrier();
  }

  // Calls visit(patch of the sums, its number).
  template <class Visit>
  SMALT_INLINE void for_patches(int columns, const Visit& visit) const {
    for (const int number : group_.each(columns * rows_ / Patch::kSize)) {
      const int column = (number >> (plan_.row_bits + 1)) * kStrip + (number & 3) * Patch::kColumns;
      Patch patch(sums_, (number >> 2) * 2 & (rows_ - 1), column);
      visit(patch, number);
    }
    group_.barrier();
  }

  SMALT_INLINE void multiply_by(View<u16> weights, int layer, int depth, int columns) const {
    const Pairs right{&weights[i64{layer} * shape_.layer_size()], depth};
    multiply<Unit, Space::scratch>(group_, {shape_.precision, operand_, right}, rows_, columns,
                                   sums_);
  }

  SMALT_INLINE void store(const Matrix& to, float factor) {
    for_cells(round_up(static_cast<int>(to.columns), kStrip), to.column_stride == 1,
              [&](float sum, int row, int column) {
                if (row >= count_ || column >= to.columns) return;
                if (!Backward && is_nan(sum)) loss_ = sum;
                to.store(first_ + row, column, sum * factor * weight_of(row));
              });
  }

  SMALT_INLINE void load_inputs() {
    using enum nn::TinyInputs;
    const Matrix& input = pass_.input;
    const nn::TinyInputs check = plan_.tiny_inputs;
    for_cells(shape_.inputs, input.column_stride == 1, [&](float& sum, int row, int column) {
      const bool given = row < count_ && column < input.columns;
      sum = given ? pass_.map(input.load(first_ + row, column)) : nn::InputMap::kPad;
      if (Backward && given && check == together) largest_input_ = max(largest_input_, abs(sum));
    });
    if (check != by_row) return;
    for (const int row : group_.each(count_)) {
      float largest = 0;
      for (int c = 0; c < shape_.inputs; ++c) largest = max(largest, abs(*sums_.at(row, c)));
      if (nn::is_tiny(largest)) *sums_.at(row, 0) = nn::quiet_nan();
    }
    group_.barrier();
  }

  SMALT_INLINE void forward() {
    load_inputs();
    for (int layer = 0; layer < shape_.layers(); ++layer) {
      round_inputs(layer);
      multiply_by(plan_.forward_weights, layer, shape_.padded_in(layer), shape_.padded_out(layer));
      if (shape_.biases || plan_.keeps_slopes(layer)) activate(layer);
    }
  }

  // Rows past the end become zeros, so that nothing in them can overflow.
  SMALT_INLINE void round_inputs(int layer) const {
    const bool rectify = layer > 0 && plan_.is_rectified(layer - 1);
    for_patches(shape_.padded_in(layer), [&](Patch& patch, int number) {
      u32 alive = 0;
      patch.transform([&](float sum, int row, int /*column*/, int place) {
        const nn::Dual<float> result = nn::activate_with_slope(nn::Activation::relu, sum);
        alive |= (result.slope != 0 ? 1U : 0U) << place;
        return row >= count_ ? 0.F : held_or_nan(shape_.precision, rectify ? result.value : sum);
      });
      if (Backward && rectify) mask(layer - 1, number) = static_cast<u8>(alive);
      patch.round(shape_.precision, operand_, inputs(layer), {});
    });
  }

  SMALT_INLINE void activate(int layer) const {
    const i64 biases = shape_.bias_offset(layer);
    for_cells(shape_.padded_out(layer), true, [&](float& sum, int row, int column) {
      if (shape_.biases && column < shape_.fan_out(layer)) sum += pass_.parameters[biases + column];
      if (!plan_.keeps_slopes(layer)) return;
      const nn::Dual<float> result = nn::activate_with_slope(shape_.activation_of(layer), sum);
      sum = result.value;
      if constexpr (Backward) *slopes(layer).at(row, column) = result.slope;
    });
  }

  SMALT_INLINE void backward() {
    differentiate_loss();
    const bool to_the_input = pass_.input_gradient.data != nullptr;
    if (weighs_rows()) weigh_rows();
    float unit = 1;  // What the sums must be multiplied by.
    for (int layer = shape_.hidden_layers; layer >= 0; --layer) {
      const float scale = scale_for(group_.max(apply_slopes(layer, unit)));
      unit = 1 / scale;
      if (sums_gradients() && shape_.biases) add_bias_gradient(layer);
      for_patches(shape_.padded_out(layer), [&](Patch& patch, int /*number*/) {
        Patch weighted = patch;
        weighted.transform([&](float delta, int row, auto... /*place*/) {
          return delta * scale * weight_of(row);
        });
        weighted.round(shape_.precision, operand_, {}, transposed());
        if (!weighs_rows()) return;
        patch.transform([&](float delta, auto... /*place*/) { return delta * scale; });
        patch.round(shape_.precision, operand_, {}, {});
      });
      if (sums_gradients()) add_weight_gradient(layer, unit);
      const int columns = layer > 0 || to_the_input ? shape_.padded_in(layer) : 0;
      multiply_by(plan_.backward_weights, layer, shape_.padded_out(layer), columns);
    }
    if (!to_the_input) return;
    store(pass_.input_gradient, unit * (pass_.input_gradient_scale * pass_.map.scale));
  }

  // In float16, a row far below its block's largest would lose the digits of its input gradient.
  // So its deltas go down the layers divided by its weight, a power of two that is at most 1.
  SMALT_INLINE bool weighs_rows() const {
    return Backward && shape_.precision == DType::float16 && pass_.input_gradient.data != nullptr;
  }
  SMALT_INLINE float weight_of(int row) const { return weighs_rows() ? of_rows_[row] : 1.F; }

  SMALT_INLINE void weigh_rows() const {
    float largest = 0;
    for (const int row : group_.each(rows_)) {
      float own = 0;
      for (int c = 0; c < shape_.outputs; ++c) own = max(own, abs(*sums_.at(row, c)));
      of_rows_[row] = own;
      largest = max(largest, own);
    }
    const int top = exponent_of(group_.max(largest));
    for (const int row : group_.each(rows_)) {
      const int below = min(top - exponent_of(of_rows_[row]), kWidestShift);
      of_rows_[row] = two_to(-below);
      for (int c = 0; c < shape_.outputs; ++c) *sums_.at(row, c) *= two_to(below);
    }
    group_.barrier();
  }

  // Replaces the outputs by the loss's gradient with respect to them.
  SMALT_INLINE void differentiate_loss() {
    const bool by_luminance = pass_.loss == nn::Loss::relative_l2_luminance;
    for (const int row : group_.each(by_luminance ? rows_ : 0)) {
      of_rows_[row] = nn::luminance(shape_.outputs, [&](int c) { return *sums_.at(row, c); });
    }
    group_.barrier();
    const Matrix& target = pass_.target;
    for_cells(shape_.padded_out(shape_.hidden_layers), target.column_stride == 1,
              [&](float& sum, int row, int column) {
                nn::LossTerm term{};
                if (row < count_ && column < shape_.outputs) {
                  term = nn::loss_term(pass_.loss, sum, target.load(first_ + row, column),
                                       by_luminance ? of_rows_[row] : 0.F);
                }
                loss_ += term.value;
                sum = term.gradient;
              });
  }

  // Makes the sums the layer's deltas, and returns the largest that this member saw.
  SMALT_INLINE float apply_slopes(int layer, float unit) const {
    float largest = 0;
    for_patches(shape_.padded_out(layer), [&](Patch& patch, int number) {
      const u32 alive = plan_.is_rectified(layer) ? mask(layer, number) : ~0U;
      patch.transform([&](float sum, int row, int column, int place) {
        const float slope = plan_.keeps_slopes(layer) ? *slopes(layer).at(row, column)
                                                      : static_cast<float>(alive >> place & 1U);
        const float delta = sum * unit * slope;
        largest = max(largest, abs(delta));
        return delta;
      });
      patch.store(sums_);
    });
    return largest;
  }

  // The power of two that brings `largest` near the top of float16's range. Each block of each
  // layer has its own, so there is no state between steps.
  SMALT_INLINE float scale_for(float largest) const {
    if (shape_.precision != DType::float16) return 1;
    return two_to(clamp(14 - exponent_of(largest), -kWidestShift - 14, kWidestShift));
  }

  static SMALT_INLINE int exponent_of(float magnitude) {
    return static_cast<int>(bit_cast<u32>(magnitude) >> 23) - kBias;
  }
  static SMALT_INLINE float two_to(int exponent) {
    return bit_cast<float>(static_cast<u32>(kBias + exponent) << 23);
  }

  SMALT_INLINE void add_bias_gradient(int layer) const {
    for (const int column : group_.each(shape_.fan_out(layer))) {
      float total = 0;
      for (int row = 0; row < count_; ++row) total += *sums_.at(row, column) * weight_of(row);
      partial()[shape_.bias_offset(layer) + column] += total;
    }
  }

  // The sums hold as many rows of the gradient at a time as a block has.
  SMALT_INLINE void add_weight_gradient(int layer, float unit) const {
    const int fan_in = shape_.fan_in(layer);
    for (int top = 0; top < shape_.fan_out(layer); top += rows_) {
      const int height = min(shape_.fan_out(layer) - top, rows_);
      const Strips<u16> deltas{transposed().at(top, 0), plan_.transposed_rows()};
      multiply<Unit, Space::global>(group_, {shape_.precision, deltas, inputs(layer)},
                                    round_up(height, kTileRows), shape_.padded_in(layer), sums_);
      float* const gradient = partial() + shape_.weight_offset(layer) + top * fan_in;
      for_cells(shape_.padded_in(layer), true, [&](float sum, int row, int column) {
        if (row < height && column < fan_in) gradient[row * fan_in + column] += sum * unit;
      });
    }
  }

  const MlpArguments& plan_;
  const UniformShape& shape_;
  const nn::MlpPass& pass_;
  const Group& group_;
  int rows_;
  Strips<float> sums_;
  Strips<u16> operand_;
  View<float> of_rows_;  // Their luminances during the loss, and then their weights.
  i64 first_ = 0;
  int count_ = 0;
  float loss_ = 0;  // Forward, NaN if an output is.
  float largest_input_ = 0;
};

template <class Unit>
struct MlpForward : MlpArguments, TileKernel<Unit> {
  void operator()(Group& group) const { MlpWorker<Unit, false>(*this, group).run(); }
};

template <class Unit>
struct MlpBackward : MlpArguments, TileKernel<Unit> {
  void operator()(Group& group) const { MlpWorker<Unit, true>(*this, group).run(); }
};

}  // namespace smalt::intel
