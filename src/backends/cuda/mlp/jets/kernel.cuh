// An MLP of any shape on jets, in one persistent kernel; docs/internals/fused-jets.md has the
// reasons. A block takes a tile of rows at a time through these phases, where each array has a line
// for every component of every row, and W is a layer's (outputs x inputs) matrix:
//
//   forward, for each layer     z = x W^T, and x = push_forward(z) for the next
//   at the last layer           delta = pull_back(z, the gradient of the loss)
//   backward, for each layer    g = delta W,  dW += delta^T x,  and delta = pull_back(z below, g)
//
// x and delta pass from layer to layer in shared memory. The weights and the block's gradient
// are in device memory, and mostly stay in its caches, as do those of the sums z, kept for the
// backward pass, for which shared memory has no room.
#pragma once

#include "backends/cuda/mlp/activation.cuh"
#include "backends/cuda/mlp/jets/gradient.cuh"

namespace smalt::cuda {

template <JetPlan P>
class JetBlock {
  static constexpr int kLast = P.last();
  static constexpr int kComponents = P.form.components();
  static constexpr int kOrder = P.form.order();
  static constexpr int kTileRows = P.tile_rows();
  static constexpr int kParameters = P.shape.parameter_count();
  static constexpr int kFirstBias = P.shape.bias_offset(0);
  static constexpr int kPackedFloats = P.totals().packed;
  static constexpr int kKeptFloats = P.totals().sums - P.kept_on_chip;
  static constexpr int kFirstBuffer = P.input_floats();
  static constexpr int kSecondBuffer = kFirstBuffer + P.buffer_floats();

  using Buffer = Lines<P.widest_layer()>;
  using InputTile = Tile<P, P.inputs()>;

 public:
  SMALT_INLINE explicit JetBlock(const JetArguments& arguments)
      : pass_(arguments.pass),
        overflow_(arguments.overflow),
        member_(blockIdx.x % pass_.members),
        share_(blockIdx.x / pass_.members),
        packed_(arguments.weights.packed.data() + i64{member_} * kPackedFloats),
        kept_(arguments.sums + i64{blockIdx.x} * kKeptFloats),
        partial_(pass_.partials.data() + share_ * arguments.partial_stride +
                 i64{member_} * kParameters) {}

  SMALT_INLINE void run(Group& group) {
    if constexpr (P.sums_gradient) {
      for (const int i : group.each(kParameters)) __stcg(partial_ + i, 0.F);
    }
    const int rows = static_cast<int>(pass_.input.of[0].rows) / pass_.members;
    const int step = gridDim.x / pass_.members * kTileRows;
    end_ = (member_ + 1) * rows;
    for (top_ = member_ * rows + share_ * kTileRows; top_ < end_; top_ += step) {
      load_inputs();
      at_ = {.biases = kFirstBias};
      forward_from<0>();
      if constexpr (P.backward) {
        InputTile input_gradient(warp_);
        backward_from<kLast>(input_gradient);
        store(input_gradient, pass_.input_gradient, P.input_gradient,
              pass_.input_gradient_scale * pass_.map.scale);
      }
    }
    if constexpr (P.sums_gradient) {
      loss_ = group.sum(loss_);
      if (threadIdx.x == 0 && member_ == pass_.members - 1) partial_[kParameters] = loss_;
    }
  }

 private:
  static SMALT_INLINE Lines<P.inputs()> inputs() { return {0}; }
  static SMALT_INLINE Buffer other_than(Buffer buffer) {
    return {kFirstBuffer + kSecondBuffer - buffer.start};
  }

  // Where the hidden sums are kept that start at this offset.
  static SMALT_INLINE bool is_on_chip(int at) {
    return P.kept_on_chip > 0 && (kKeptFloats == 0 || at < P.kept_on_chip);
  }
  static SMALT_INLINE float* on_chip(int at) {
    constexpr int kFirst = P.first_kept();
    return reinterpret_cast<float*>(target::shared_memory) + kFirst + at;
  }
  SMALT_INLINE float* off_chip(int at) const { return kept_ + (at - P.kept_on_chip); }

  // In a 16-bit model, activations have its digits. Their derivatives, and deltas, have TF32's.
  template <bool Activations>
  struct Rounding {
    SMALT_INLINE float operator()(float value, int component) const {
      if constexpr (P.shape.precision == DType::float32) return value;
      if (P.shape.precision == DType::bfloat16 && Activations && component == 0) {
        return BFloat16(value);
      }
      return round_to_tf32(value);
    }
  };

  // Rows past the end repeat the last, so that they are finite if it is.
  template <class AnyTile>
  SMALT_INLINE void load(AnyTile& tile, const nn::Components& array, ComponentTypes types) const {
    tile.for_each([&](auto element, auto place) {
      SMALT_UNROLL
      for (int c = 0; c < kComponents; ++c) {
        if (!types.has(c) || place.unit >= types.columns) continue;
        element[c] = matrix_of(array, types, c).load(min(top_ + place.row, end_ - 1), place.unit);
      }
    });
  }

  template <class AnyTile>
  SMALT_INLINE void store(AnyTile& tile, const nn::Components& array, ComponentTypes types,
                          float scale) const {
    tile.for_each([&](auto element, auto place) {
      SMALT_UNROLL
      for (int c = 0; c < kComponents; ++c) {
        if (!types.has(c) || place.unit >= types.columns || top_ + place.row >= end_) continue;
        const Matrix matrix = matrix_of(array, types, c);
        constexpr bool kOnlyNans = P.redoes && !P.backward && kComponents == 1;
        if (kOnlyNans && !is_nan(matrix.load(top_ + place.row, place.unit))) continue;
        matrix.store(top_ + place.row, place.unit, element[c] * scale);
      }
    });
  }

  // Applies the Identity encoding, and pads with ones.
  SMALT_INLINE void load_inputs() const {
    InputTile tile(warp_);
    load(tile, pass_.input, P.input);
    tile.for_each([&](auto x, auto place) {
      if (P.redoes && abs(x[0]) == infinity<float>() && overflow_.data != nullptr) {
        x[0] = overflow_.load(min(top_ + place.row, end_ - 1), place.unit);
      }
      x[0] = place.unit < P.input.columns ? nn::finite_or_nan(pass_.map(x[0])) : nn::InputMap::kPad;
      SMALT_UNROLL
      for (int c = 1; c < kComponents; ++c) x[c] = nn::finite_or_nan(x[c] * pass_.map.scale);
    });
    __syncthreads();  // The last tile's inputs have served.
    tile.store(inputs(), Rounding<true>{});
  }

  template <int L>
  SMALT_INLINE void forward_from() {
    constexpr int kRun = P.run_length(L, 1);
#pragma unroll 1
    for (int i = 0; i < kRun; ++i) forward<L>();
    if constexpr (L + kRun <= kLast) forward_from<L + kRun>();
  }

  template <int L>
  SMALT_INLINE void backward_from(InputTile& input_gradient) {
    constexpr int kRun = P.run_length(L, -1);
#pragma unroll 1
    for (int i = 0; i < kRun; ++i) backward<L>(input_gradient);
    if constexpr (L - kRun >= 0) backward_from<L - kRun>(input_gradient);
  }

  template <int L, bool OfInputs, bool Transposed>
  SMALT_INLINE const float* weights() const {
    constexpr int kOffset = P.packed_matrix(L, OfInputs, Transposed);
    return packed_ + at_.packed + kOffset;
  }

  // Reads the current buffer and fills the other, which becomes the current one. The barrier before
  // the product both publishes its operand and frees the other buffer.
  template <int L>
  SMALT_INLINE void forward() {
    constexpr LayerOffsets kSizes = P.sizes(L);
    Tile<P, P.out(L)> sums(warp_);
    if constexpr (P.shape.biases) {
      sums.for_each([&](auto z, auto place) { z[0] = __ldca(packed_ + at_.packed + place.unit); });
    }
    // The caller has the outputs already, and without an activation their gradient is all we need.
    constexpr bool kNeeded = L < kLast || !P.backward || P.loss != nn::Loss::external ||
                             P.shape.output_activation != nn::Activation::none;
    if constexpr (!kNeeded) __syncthreads();
    if constexpr (kNeeded && L > 0) {
      sums.template add_product<P.below(L), true>(weights<L, false, false>(), current_);
    }
    if constexpr (kNeeded && P.skipped(L) > 0) {
      sums.template add_product<P.skipped(L), L == 0>(weights<L, true, false>(), inputs());
    }
    current_ = other_than(current_);
    if constexpr (L < kLast) {
      if constexpr (P.backward) {
        is_on_chip(at_.sums) ? sums.template keep<true>(on_chip(at_.sums))
                             : sums.template keep<false>(off_chip(at_.sums));
      }
      sums.for_each([](auto z, auto /*place*/) {
        nn::push_forward(P.form, hidden_activation<kOrder>(z[0]).of_order, z, z);
      });
      sums.store(current_, Rounding<true>{});
    } else if constexpr (P.backward) {
      differentiate_loss(sums);
    } else {
      sums.for_each([](auto z, auto /*place*/) {
        const auto f = nn::differentiate<kOrder>(P.shape.output_activation, z[0]);
        nn::push_forward(P.form, f.of_order, z, z);
      });
      store(sums, pass_.output, P.output, 1);
    }
    at_.add(kSizes, 1);
  }

  template <int Order>
  static SMALT_INLINE nn::Derivatives<Order> hidden_activation(float sum) {
    return differentiate_hidden<P.shape.precision, Order>(P.shape.activation, sum);
  }

  // Leaves the last layer's deltas in the current buffer.
  template <class AnyTile>
  SMALT_INLINE void differentiate_loss(AnyTile& sums) {
    constexpr nn::Activation kActivation = P.shape.output_activation;
    AnyTile deltas(warp_);
    load(deltas, pass_.output, P.output);
    deltas.for_each([&](auto delta, auto place) {
      const auto f = nn::differentiate<kOrder + 1>(kActivation, sums[place][0]);
      float brightness = 0;
      if constexpr (P.loss == nn::Loss::relative_l2_luminance) {
        // The planner has seen to it that the colours are in this band, and so in this warp.
        brightness = nn::luminance(P.shape.outputs, [&](int column) {
          auto beside = place;
          beside.i = place.i % 2 + column % 2 * 2;
          const float z = __shfl_sync(~0U, sums[beside][0], column / 2 * 4 + lane() % 4);
          return nn::activate(kActivation, z);
        });
      }
      const nn::LossTerm term = nn::loss_term(P.loss, f.of_order[0], delta[0], brightness);
      const bool counts = place.unit < P.shape.outputs && top_ + place.row < end_;
      loss_ += counts ? term.value : 0;
      delta[0] = term.gradient;
      nn::pull_back(P.form, f.of_order, sums[place], delta);
      SMALT_UNROLL
      for (int c = 0; c < kComponents; ++c) delta[c] = counts ? delta[c] : 0;
    });
    deltas.store(current_, Rounding<false>{});
  }

  // The current buffer has layer L's deltas, and is left with those of the layer below.
  template <int L>
  SMALT_INLINE void backward(InputTile& input_gradient) {
    constexpr LayerOffsets kSizes = P.sizes(L);
    constexpr bool kReachesInputs = P.skipped(L) > 0 && P.input_gradient.columns > 0;
    at_.add(kSizes, -1);
    if constexpr (kReachesInputs) {
      input_gradient.template add_product<P.out(L), true>(weights<L, true, true>(), current_);
    }
    if constexpr (L == 0) {
      if constexpr (P.sums_gradient && !kReachesInputs) __syncthreads();
      if constexpr (P.sums_gradient) add_gradients<L>();
    } else {
      constexpr int kKeptBelow = P.sizes(L - 1).sums;
      Tile<P, P.below(L)> sums(warp_);
      Tile<P, P.below(L)> deltas(warp_);
      const int kept = at_.sums - kKeptBelow;
      deltas.template add_product<P.out(L), !kReachesInputs>(weights<L, false, true>(), current_);
      // Not sooner: loads return in order, so the weights would wait behind these.
      is_on_chip(kept) ? sums.template recall<true>(on_chip(kept))
                       : sums.template recall<false>(off_chip(kept));
      sums.for_each([&](auto z, auto place) {
        const auto f = hidden_activation<kOrder + 1>(z[0]);
        nn::pull_back(P.form, f.of_order, z, deltas[place]);
        nn::push_forward(P.form, f.of_order, z, z);
      });
      if constexpr (P.sums_gradient) {
        if constexpr (L < kLast) {  // The last layer's inputs are still there.
          sums.store(other_than(current_), Rounding<true>{});
          __syncthreads();
        }
        add_gradients<L>();
        __syncthreads();
      } else {
        current_ = other_than(current_);
      }
      deltas.store(current_, Rounding<false>{});
      if (!is_on_chip(kept)) sums.discard(off_chip(kept));
    }
  }

  template <int L>
  SMALT_INLINE void add_gradients() const {
    constexpr int kUnits = P.shape.units(L);
    constexpr int kBelow = P.shape.units_below(L);
    constexpr int kPitch = P.shape.fan_in(L);
    float* matrix = partial_ + at_.weights;
    if constexpr (L > 0) {
      add_weight_gradient<P, kUnits, kBelow, kPitch>(matrix, warp_, current_, other_than(current_));
    }
    if constexpr (P.skipped(L) > 0) {
      add_weight_gradient<P, kUnits, P.shape.inputs, kPitch>(matrix + kBelow, warp_, current_,
                                                             inputs());
    }
    if constexpr (P.shape.biases) {
      add_bias_gradient<P, kUnits>(partial_ + at_.biases, warp_, current_);
    }
  }

  const nn::JetPass& pass_;
  const Matrix& overflow_;
  int member_;
  int share_;  // Which of its member's blocks this is.
  const float* packed_;
  float* kept_;
  float* partial_;  // Where the gradient of the member's first parameter would be.
  int warp_ = warp_index();
  int top_ = 0;  // The tile's first row.
  int end_ = 0;
  LayerOffsets at_;  // The current layer's.
  Buffer current_{kFirstBuffer};
  float loss_ = 0;
};

template <JetPlan P>
struct JetMlp {
  JetArguments arguments;

  SMALT_INLINE void operator()(Group& group) const {
    if constexpr (P.redoes) {
      // There may be thousands of words, and every pass waits for them.
      constexpr int kBurst = 16;
      constexpr int kThreads = 32 * P.warps;
      const int words = static_cast<int>(arguments.strayed.size());
      u32 any = 0;
      for (int first = threadIdx.x; first < words; first += kBurst * kThreads) {
        SMALT_UNROLL
        for (int i = 0; i < kBurst; ++i) {
          any |= arguments.strayed[min(first + i * kThreads, words - 1)];
        }
      }
      if (__syncthreads_or(any) == 0) return;
      // A launch to pack the weights would delay every pass. Here all blocks write the same values.
      for (const i64 i : group.each(arguments.weights.packed.size())) arguments.weights.fill(i);
    }
    JetBlock<P>(arguments).run(group);
  }
};

}  // namespace smalt::cuda
