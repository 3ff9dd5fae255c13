// The CPU's MLP, for any shape, precision and jet: a block of rows goes forward and back while it
// is in cache. docs/internals/cpu.md explains.
#pragma once

#include <algorithm>

#include "backends/cpu/linalg/block_gemm.hpp"
#include "backends/cpu/linalg/tiles.hpp"
#include "backends/cpu/mlp/activations.hpp"
#include "backends/cpu/mlp/gradients.hpp"
#include "backends/cpu/mlp/loss.hpp"
#include "backends/cpu/mlp/pack.hpp"
#include "backends/cpu/mlp/tape.hpp"

namespace smalt::cpu {

// Task t takes `task_rows` rows of member t % members, and writes that member's part of partial sum
// t / members.
struct FusedMlp {
  static constexpr const char* kVariant = "fused";

  MlpTask task;
  nn::JetPass pass;
  TapePlanes tape;
  i64 task_rows;
  bool is_single_layer;
  float* weights = nullptr;  // From PackWeights.

  i64 tasks() const { return ceil_div(pass.rows_each(), task_rows) * pass.members; }
  void operator()(Group& group) const;

 private:
  class Worker;
};

// A block has a row for each unit, and a column for each line: first the values of its rows of the
// batch, padded to whole strips, and then each other component of them.
class FusedMlp::Worker {
 public:
  Worker(const FusedMlp& kernel, const MlpLayout& layout, float* scratch)
      : kernel_(kernel),
        task_(kernel.task),
        pass_(kernel.pass),
        tape_(kernel.tape),
        layout_(layout),
        scratch_(scratch),
        gradients_(task_, layout, scratch),
        components_(pass_.form.components()) {}

  void run(i64 task) {
    const i64 member = task % pass_.members;
    const i64 share = task / pass_.members;
    const i64 start = member * pass_.rows_each() + share * kernel_.task_rows;
    const i64 end = min(start + kernel_.task_rows, (member + 1) * pass_.rows_each());
    weights_ = kernel_.weights + member * layout_.packed_size;
    if (sums_gradients()) gradients_.clear();
    loss_ = 0;
    for (first_ = start; first_ < end; first_ += count_) {
      count_ = static_cast<int>(min(end - first_, i64{layout_.block_rows}));
      strips_ = strips_for(count_);
      if (!kernel_.is_single_layer) {
        look_ahead(end);
        load_inputs();
      }
      for (const Layer& layer : layout_.layers) forward(layer);
      task_.backward ? backward() : store(activations(layout_.layers.back()), pass_.output);
    }
    if (!sums_gradients()) return;
    const i64 each = pass_.parameters.size() / pass_.members;
    float* const partial = pass_.partials.data() + share * pass_.partial_stride() + member * each;
    gradients_.write(partial);
    if (member == pass_.members - 1) partial[each] = static_cast<float>(loss_);
  }

 private:
  using Layer = MlpLayout::Layer;

  bool sums_gradients() const { return !pass_.partials.empty(); }
  int all_strips() const { return strips_ * components_; }
  // Of one component.
  int size_of(const Strips& block) const { return static_cast<int>(block.stride) * strips_; }

  Strips block(i64 offset, int units) const {
    return Strips::dense(scratch_ + offset, padded_height(units));
  }
  Strips inputs() const { return block(layout_.inputs, task_.columns); }
  Strips activations(const Layer& layer) const { return block(layer.activations, layer.units); }
  Strips source(const Link& link) const {
    return link.from_inputs ? inputs() : activations(layout_.layers[link.layer - 1]);
  }
  Strips deltas(int layer) const {
    return block(layout_.deltas[layer % 2], layout_.layers[layer].units);
  }

  SingleLayer single_layer() const {
    return {pass_.input.of[0].row_range(first_, count_), task_.shape.outputs};
  }

  // A ReLU of values alone needs no pass of its own: the GEMM's epilogue applies it, and its
  // outputs tell its slopes.
  bool is_in_epilogue(const Layer& layer) const {
    return layer.activation == nn::Activation::relu && components_ == 1 &&
           &layer != &layout_.layers.back();
  }
  // Tiles have no epilogue in registers. If the activations are not kept, it is cheaper to apply
  // the ReLU as the next layer packs them.
  bool is_left_to_packing(int layer) const {
    if (layer < 0 || task_.backward || tape_.sums[0] != nullptr ||
        !is_in_epilogue(layout_.layers[layer]))
      return false;
    return layout_.layers[layer + 1].links.front().format.unit == MatrixUnit::tiles;
  }
  bool has_own_pass(const Layer& layer) const {
    return layer.activation != nn::Activation::none && !is_in_epilogue(layer);
  }

  // A given gradient passes through a linear output, whatever its value.
  bool needs_results(const Layer& layer) const {
    return !task_.backward || pass_.loss != nn::Loss::external || has_own_pass(layer) ||
           &layer != &layout_.layers.back();
  }

  float* on_tape(float* plane, i64 row) const {
    return plane + row / kStripWidth * layout_.tape_stride;
  }

  static void scale_lanes(const float* from, const float* factors, float times, i64 count,
                          float* to) {
    for (int lane = 0; lane < kStripWidth; lane += kLanes<float>) {
      const Vector<float> factor = cpu::load(factors + lane) * times;
      for (i64 i = lane; i < count; i += kStripWidth)
        cpu::store<float>(to + i, cpu::load(from + i) * factor);
    }
  }

  // The block's component `first`, and those `step` after it, have planes on the tape. Reads the
  // `known` ones, and writes the next.
  void exchange(float* const* planes, int known, const Layer& layer, const Strips& block, int first,
                int step, const float* ratios = nullptr) const {
    for (int i = 0; i < components_ && planes[i] != nullptr; ++i) {
      float* kept = on_tape(planes[i], first_) + layer.on_tape;
      for (int strip = 0; strip < strips_; ++strip, kept += layout_.tape_stride) {
        float* const own = block.at(0, (first + i * step) * strips_ + strip);
        if (ratios != nullptr) {
          scale_lanes(kept, ratios + first_ + strip * kStripWidth, i + 1, block.stride, own);
        } else {
          i < known ? std::copy_n(kept, block.stride, own) : std::copy_n(own, block.stride, kept);
        }
      }
    }
  }

  // Lists what the GEMMs should prefetch: this block's targets and results, and the next one's
  // inputs and tape.
  void look_ahead(i64 end) {
    const auto add = [&](const nn::Components& all, i64 first, i64 rows) {
      for (int c = 0; c < components_ && rows > 0; ++c) {
        if (all.has(c)) upcoming_.add(all.of[c].row_range(first, rows));
      }
    };
    upcoming_.clear();
    add(pass_.output, first_, count_);
    add(pass_.input_gradient, first_, count_);
    const i64 next = first_ + count_;
    const i64 rows = min(end - next, i64{count_});
    add(pass_.input, next, rows);
    for (float* const plane :
         {tape_.sums[0], tape_.sums[1], tape_.gradients[0], tape_.gradients[1]}) {
      if (plane == nullptr) continue;
      upcoming_.add(
          Matrix::row_major(on_tape(plane, next), 1, strips_for(rows) * layout_.tape_stride));
    }
  }

  void load(const nn::Components& from, const Strips& to) const {
    for (int c = 0; c < components_; ++c) {
      const Strips own = to.from(0, c * strips_);
      if (from.has(c)) {
        load_strips(from.of[c].row_range(first_, count_).transposed(), own,
                    to.stride / kStripWidth);
      } else {
        std::fill_n(own.words, size_of(to), 0.F);
      }
    }
  }

  void store(const Strips& from, const nn::Components& to) const {
    for (int c = 0; c < components_; ++c) {
      if (!to.has(c)) continue;
      store_strips(from.from(0, c * strips_), to.of[c].row_range(first_, count_).transposed());
    }
  }

  // Rows past the end repeat the last, so that they are finite if it is.
  void load_inputs() const {
    const Strips all = inputs();
    load(pass_.input, all);
    for (int c = 0; c < components_; ++c) {
      const nn::InputMap map{pass_.map.scale, c == 0 ? pass_.map.offset : 0};
      float* const values = all.at(0, c * strips_);
      if (map.scale != 1 || map.offset != 0 || !are_finite(values, size_of(all))) {
        for (int i = 0, end = size_of(all); i < end; ++i)
          values[i] = nn::finite_or_nan(map(values[i]));
      }
      const int used = count_ % kStripWidth;
      for (int unit = 0; used > 0 && unit < task_.columns; ++unit) {
        float* const lanes = all.at(unit, (c + 1) * strips_ - 1);
        std::fill(lanes + used, lanes + kStripWidth, lanes[used - 1]);
      }
    }
  }

  // For components `first` to `end`.
  void multiply_by_weights(const Link& link, Direction way, Strips operand, const Strips& result,
                           int first, int end, bool accumulate, const Epilogue& epilogue) {
    const int strips = (end - first) * strips_;
    if (strips == 0) return;
    operand = operand.from(0, first * strips_);
    GemmOperand right{operand};
    if (link.format.has_pairs()) {
      right =
          dense_operand(scratch_ + layout_.staging[0], link.format.words(link.depth(way)), strips);
      pack_right(operand, link.depth(way), strips, link.format, right,
                 !link.from_inputs && is_left_to_packing(link.layer - 1));
    }
    multiply({result.from(0, first * strips_), link.left_operand(weights_, way), right,
              padded_height(link.rows(way)), strips, link.depth(way), link.format, accumulate,
              epilogue, &upcoming_});
  }

  void forward(const Layer& layer) {
    // Only values are rounded. Their derivatives, like deltas, keep what digits the format holds.
    for (const Link& link : layer.links) {
      round_for(link.format, task_.shape.precision, source(link).words, size_of(source(link)));
    }
    if (!needs_results(layer)) return;
    const Strips sums = block(layer.sums, layer.units);
    const int known = tape_.known_sums;
    // A bias moves only the values.
    const Epilogue last{layer.is_biased && known == 0 ? weights_ + layer.biases : nullptr, strips_,
                        is_in_epilogue(layer) && !is_left_to_packing(layer.links.front().layer)};
    for (const Link& link : layer.links) {
      if (kernel_.is_single_layer) {
        single_layer().forward(link.left_operand(weights_, kForward).first, last.biases, sums);
      } else {
        multiply_by_weights(link, kForward, source(link), sums, known, components_,
                            &link != &layer.links.front(),
                            &link == &layer.links.back() ? last : Epilogue{});
      }
    }
    exchange(tape_.sums, known, layer, sums, 0, 1);
    if (has_own_pass(layer)) {
      differentiate_in_place(layer.activation, layout_.derivatives(), sums.words, size_of(sums));
      push_forward_jets(pass_.form, sums.words, activations(layer).words, size_of(sums));
    }
  }

  // Fills the last layer's deltas with the gradient of its activations.
  void start_backward() {
    const Strips outputs = activations(layout_.layers.back());
    const Strips gradient = deltas(task_.shape.hidden_layers);
    load(pass_.output, gradient);
    if (pass_.loss == nn::Loss::external) return;
    float losses[kStripWidth] = {};
    for (int strip = 0; strip < strips_; ++strip) {
      differentiate_loss(pass_.loss, task_.shape.outputs, count_ - strip * kStripWidth,
                         outputs.at(0, strip), gradient.at(0, strip), losses);
    }
    for (const float loss : losses) loss_ += loss;
  }

  void backward() {
    start_backward();
    const Strips of_inputs = block(layout_.input_gradient, task_.columns);
    const int wanted = components_present(pass_.input_gradient);
    bool reached_inputs = false;
    for (int index = task_.shape.hidden_layers; index >= 0; --index) {
      const Layer& layer = layout_.layers[index];
      const Strips own = deltas(index);
      if (has_own_pass(layer)) {
        pull_back_jets(pass_.form, scratch_ + layer.sums, own.words, size_of(own));
      }
      if (sums_gradients() && layer.is_biased) gradients_.add_biases(layer, own, strips_);
      for (const Link& link : layer.links) {
        if (sums_gradients()) {
          kernel_.is_single_layer
              ? gradients_.add(link, own, single_layer())
              : gradients_.add(link, own, source(link), all_strips(), upcoming_);
        }
        if (!link.from_inputs) {
          const Layer& below = layout_.layers[index - 1];
          multiply_by_weights(link, kReverse, own, deltas(index - 1), 0,
                              components_ - tape_.known_gradients, false,
                              {.gates = is_in_epilogue(below) ? source(link).words : nullptr});
          exchange(tape_.gradients, tape_.known_gradients, below, deltas(index - 1),
                   components_ - 1, -1, tape_.ratios);
        } else {
          multiply_by_weights(link, kReverse, own, of_inputs, 0, wanted,
                              std::exchange(reached_inputs, true), {});
        }
      }
    }
    const float factor = pass_.input_gradient_scale * pass_.map.scale;
    for (int i = 0, end = size_of(of_inputs) * wanted; i < end; ++i) of_inputs.words[i] *= factor;
    store(of_inputs, pass_.input_gradient);
  }

  const FusedMlp& kernel_;
  const MlpTask& task_;
  const nn::JetPass& pass_;
  const TapePlanes& tape_;
  const MlpLayout& layout_;
  float* scratch_;
  GradientSums gradients_;
  int components_;
  float* weights_ = nullptr;
  double loss_ = 0;
  i64 first_ = 0;
  int count_ = 0;
  int strips_ = 0;  // Of one component.
  PrefetchQueue upcoming_;
};

inline void FusedMlp::operator()(Group& group) const {
  const MlpLayout layout(task);
  const TileScope scope(layout.unit);
  Worker worker(*this, layout, group.scratch<float>(layout.scratch_size).data());
  for (const i64 each : group.tasks(tasks())) worker.run(each);
}

}  // namespace smalt::cpu
