// The whole MLP in one persistent kernel; docs/internals/fused-mlp.md has the diagrams. A block
// keeps the weights in shared memory. Each of its warpgroups takes a tile of 64 rows at a time
// through these phases, where W is a layer's (outputs x inputs) matrix:
//
//   forward, for each layer     z = x * W^T           forward_gemm
//                               next x = f(z)         forward_epilogue
//   at the last layer           delta = dloss/dz      loss_epilogue
//   backward, for each layer    dx = delta * W        backward_gemms
//                               dW += delta^T * x     backward_gemms
//                               next delta = dx f'    backward_epilogue
//
// x and delta pass from GEMM to GEMM as fragments in registers, and are copied to shared memory
// only as the operands of dW. The accumulators of dW stay in registers until the launch ends. No
// activation reaches device memory, unless the model is split into several launches; see MlpPlan.
#pragma once

#include "backends/cuda/mlp/inputs.cuh"
#include "backends/cuda/mlp/partial.cuh"
#include "backends/cuda/mlp/scale.cuh"
#include "backends/cuda/mlp/signs.cuh"

namespace smalt::cuda {

template <MlpPlan P>
class MlpWarpgroup {
  using T = typename Storage<P.shape.precision>::type;
  static constexpr int kLast = P.last();
  static constexpr int kBottom = P.bottom;
  static constexpr int kTop = P.top;
  static constexpr int kIn = P.in(0);
  static constexpr int kOut = P.out(kLast);
  static constexpr bool kSumsGradients = P.first_summed < P.end_summed;
  // Whether no later launch of the pass reads the inputs, so that the cache may drop them.
  static constexpr bool kLastToRead = P.backward ? P.sent < 0 && !P.divided : kTop == kLast;
  static constexpr bool kRedoes = P.redoes_strays();

  using InputRows = cuda::InputRows<P>;
  using OutputRows = Rows<P.output, kOut, P.out_run(kLast)>;

 public:
  SMALT_INLINE explicit MlpWarpgroup(const MlpArguments& arguments)
      : relays_(arguments), pass_(arguments.pass) {}

  SMALT_INLINE void run(Group& group) {
    // Prologue: the whole block fills shared memory, while the first rows are prefetched.
    prefetch(first_turn());
    const float weights_held = Weights<P, kBottom>::load_all(pass_.parameters.data());
    if constexpr (P.shape.biases && kSumsGradients) {
      constexpr int kOnes = P.ones();
      if (threadIdx.x < kCoreMatrixBytes / 4) shared_at<u32>(kOnes)[threadIdx.x] = pack<T>(1, 1);
    }
    scale_.prepare();
    fence_async_proxy();
    __syncthreads();

    // Main loop. It is repeated only if a float16 delta has overflowed.
    do {
      gradients_.for_each_pair(
          [](float& first, float& second, auto /*place*/) { first = second = 0; });
      loss_ = P.backward ? 0 : weights_held;
      scale_.restart();
      run_tiles();
    } while (scale_.lowers_ceiling(gradients_, loss_));

    // Write the block's results, then deal with rows that strayed from float16's range.
    if constexpr (kSumsGradients || P.sums_loss) {
      write_partial<P>(pass_.partials, index_, gradients_, scale_.inverse(), loss_);
    }
    if constexpr (kRedoes || P.reports_strays()) {
      const bool strayed = block_strayed();
      if (!kRedoes || relays_.strayed != nullptr) {
        if (threadIdx.x == 0) relays_.strayed[blockIdx.x] = strayed;
      } else if constexpr (kRedoes) {
        if (strayed) redo(group);
      }
    }
  }

 private:
  // Whether the layer turns a row with an infinite input into NaN, which no activation can hide.
  // None of that row's outputs is then finite, so testing one is enough, and the next GEMM spreads
  // the NaN over the row. A launch that receives deltas follows one that has checked already.
  static constexpr bool checks_finite(int layer) {
    return !P.receives && (layer == 0 || is_same<T, Half>);
  }

  // Whether any of the block's rows needs float32; see range.hpp. It is a barrier for the block.
  SMALT_INLINE bool block_strayed() const {
    if constexpr (P.measures_inputs()) {
      const bool tiny = nn::is_tiny(largest_input_);
      if (__syncthreads_and(tiny || largest_input_ == 0) && __syncthreads_or(tiny)) return true;
    }
    return __syncthreads_or(!is_finite(loss_));
  }

  // Does the block's rows again in float32. Fields of the pass are overwritten with the plan's
  // constants, so that the compiler keeps only the code that this plan needs.
  SMALT_INLINE void redo(Group& group) const {
    static_assert(nn::Float32Mlp::kTileRows == kTileRows);
    static constexpr nn::MlpShape kShape = P.shape;
    nn::MlpPass pass = pass_;
    pass.loss = P.loss;
    pass.input.dtype = P.input.dtype;
    pass.output.dtype = pass.target.dtype = P.output.dtype;
    pass.input_gradient.dtype = P.input_gradient.dtype;
    if constexpr (P.input_gradient.columns == 0) pass.input_gradient = {};
    if constexpr (!kSumsGradients) pass.partials = {};
    nn::Float32Mlp(kShape, pass, P.backward, group).run(P.reversed);
  }

  // A turn is the number of rows that come before a tile in the launch's order, which may be
  // reversed. Tiles are dealt to every block's first warpgroup before any block's second.
  SMALT_INLINE int first_turn() const {
    return (index_ * Block<P>::count() + Block<P>::index()) * kTileRows;
  }

  SMALT_INLINE int last_tile() const {
    return (static_cast<int>(pass_.input.rows) - 1) / kTileRows * kTileRows;
  }
  SMALT_INLINE int row_at(int turn) const { return P.reversed ? max(last_tile() - turn, 0) : turn; }
  SMALT_INLINE int row() const { return row_at(turn_); }

  SMALT_INLINE RelayTile<P.in(kBottom)> relayed_input(int row) const {
    return {relays_.activations.tiles, row};
  }

  // Asks for all that the tile will read from device memory to be brought to the L2 cache.
  SMALT_INLINE void prefetch(int turn) const {
    const int row = row_at(turn);
    if constexpr (kBottom == 0) InputRows::prefetch(pass_.input, row);
    if constexpr (P.backward && !P.receives) OutputRows::prefetch(pass_.target, row);
    if (row >= static_cast<int>(pass_.input.rows)) return;
    if (P.divided && Block<P>::first_unit() != 0) return;  // Another block asks for the same.
    if constexpr (P.needs_only_signs()) {
      SignTile(relays_.activations.signs, row).prefetch();
    } else if constexpr (kBottom > 0) {
      relayed_input(row).prefetch();
    }
    if constexpr (P.receives) RelayTile<P.out(kTop)>(relays_.received.tiles, row).prefetch();
  }

  // A software pipeline: while a tile is computed, the next is prefetched into the L2 cache, and it
  // is loaded into registers while this one's last weight gradient is still on the tensor cores.
  SMALT_INLINE void run_tiles() {
    const int step = Block<P>::count() * P.warpgroups * kTileRows;
    turn_ = first_turn();
    const int rows = pass_.input.rows;
    if (turn_ >= rows) return;
    typename InputRows::Elements raw;
    Fragment<P.in(kBottom)> input{};
    const auto load = [&] {
      if constexpr (kBottom == 0) InputRows(pass_.input, row()).template load<kLastToRead>(raw);
      if constexpr (kBottom > 0 && !P.needs_only_signs()) {
        input = relayed_input(min(row(), last_tile())).template load<P.divided>();
      }
    };
    load();
    do {
      prefetch(turn_ + step);
      if constexpr (kBottom == 0) input = input_fragment<P>(pass_, row(), raw, largest_input_);
      layers_from<kBottom>(input);
      turn_ += step;
      load();
      if constexpr (kSumsGradients) {  // No warp may refill a tile that another's GEMM still reads.
        wgmma_wait<0>();
        gradients_.fence_all();
        warpgroup_barrier(index_);
      }
    } while (turn_ < rows);
  }

  // Runs layer L forward, the layers above it by recursion, and then layer L backward. Returns the
  // deltas of layer L - 1, if the launch needs them.
  template <int L>
  SMALT_INLINE Fragment<P.in(L)> layers_from(Fragment<P.in(L)>& input) {
    constexpr int kInputTile = P.input_tile(L);
    // Keep what the backward pass will need of this layer's input.
    const Signs bits = slope_bits<L>(input);
    if constexpr (P.sums_gradient(L)) tile(kInputTile).store(input);

    // Forward, until this layer's deltas are known.
    Fragment<P.units(L)> delta{};
    if constexpr (L == kTop && P.receives) {
      // They come from an earlier launch. Where they only just fit in the registers, the barrier
      // keeps ptxas from hoisting their loads into the GEMM of the layer below.
      constexpr int kMostOperands = 224;
      if constexpr (L > kBottom &&
                    P.accumulator_registers() + P.in(L) / 2 + P.units(L) / 4 >= kMostOperands) {
        __syncwarp();
      }
      delta = receive();
    } else {
      Accumulator<P.out(L)> accumulator = forward_gemm<L>(input);
      if constexpr (L < kTop) {  // The next layer is in this launch.
        Fragment<P.out(L)> activations = forward_epilogue<L + 1>(accumulator);
        delta = layers_from<L + 1>(activations);
      } else if constexpr (L < kLast) {  // It is in a later one.
        const Fragment<P.out(L)> activations = forward_epilogue<L + 1>(accumulator);
        RelayTile<P.out(L)>(relays_.sent.tiles, row()).store(activations);
        if constexpr (P.sends_signs)
          SignTile(relays_.sent.signs, row()).store(signs_of(activations));
      } else if constexpr (P.backward) {  // The last layer, in training.
        delta = loss_epilogue(accumulator);
        if constexpr (P.sent == L) send(delta);
      } else {  // The last layer, in inference.
        constexpr nn::Activation kActivation = P.shape.output_activation;
        if constexpr (kRedoes)
          loss_ = fma(accumulator.value[0], 0.F, fma(accumulator.value[2], 0.F, loss_));
        SMALT_UNROLL
        for (float& value : accumulator.value) value = nn::activate(kActivation, value);
        OutputRows(pass_.output, row()).store(accumulator);
      }
    }

    // Backward. In a forward launch all of this compiles to nothing.
    const Accumulator<P.in(L)> gradient = backward_gemms<L>(delta);
    Fragment<P.in(L)> below{};
    if constexpr (L > 0 && P.propagates(L)) {
      below = backward_epilogue<L>(gradient, bits);
      if constexpr (P.sent == L - 1) send(below);
    }
    return below;
  }

  // input * W^T, into an accumulator that starts as the biases.
  template <int L>
  SMALT_INLINE Accumulator<P.out(L)> forward_gemm(Fragment<P.in(L)>& input) {
    Accumulator<P.out(L)> accumulator;
    if constexpr (P.shape.biases) {
      SMALT_UNROLL
      for (int i = 0; i < Weights<P, L>::kOut / 2; ++i) {
        accumulator.value[i] = Weights<P, L>::biases()[i / 4 * 8 + lane() % 4 * 2 + i % 2];
      }
      fence_registers(accumulator);
    }
    fence_registers(input);
    wgmma_fence();
    warpgroup_gemm<T, P.in(L), P.shape.biases>(accumulator, input, Weights<P, L>::forward());
    wgmma_commit();
    wgmma_wait<0>();
    fence_registers(accumulator);
    if constexpr (L == kLast && checks_finite(L)) {
      SMALT_UNROLL
      for (int i = 0; i < (kLast == 0 ? kOut / 2 : 4); i += kLast == 0 ? 1 : 2) {
        accumulator.value[i] = nn::finite_or_nan(accumulator.value[i]);
      }
    }
    return accumulator;
  }

  // Returns delta * W, the gradient with respect to the layer's input. The weight gradient's GEMM
  // is issued after that one and is left running, so that it overlaps the caller's epilogue.
  template <int L>
  SMALT_INLINE Accumulator<P.in(L)> backward_gemms(Fragment<P.units(L)>& delta) {
    constexpr int kInputTile = P.input_tile(L);
    constexpr int kDeltaTile = P.delta_tile(L);
    constexpr bool kPropagates = P.propagates(L);
    Accumulator<P.in(L)> gradient{};
    if constexpr (P.sums_gradient(L)) {
      tile(kDeltaTile).store(scale_.for_summing(delta));
      fence_async_proxy();
    }
    if constexpr (kPropagates) {
      fence_registers(delta);
      wgmma_fence();
      warpgroup_gemm<T, P.out(L), false>(gradient, delta, Weights<P, L>::backward());
      wgmma_commit();
    }
    if constexpr (P.sums_gradient(L)) {
      // Wait for the weight gradient of the layer above, but not for the GEMM just issued. Past the
      // barrier, all four warps have stored this layer's tiles, and have finished reading the other
      // delta tile, which the layer below will overwrite.
      wgmma_wait<int{kPropagates}>();
      warpgroup_barrier(index_);
      gradients_.template add<L>(tile(kInputTile), tile(kDeltaTile));
    }
    if constexpr (kPropagates) {
      // Wait for delta * W, but not for the weight gradient.
      wgmma_wait<int{P.sums_gradient(L)}>();
      fence_registers(gradient);
      if constexpr (L == 0) store_input_gradient(gradient);
    }
    return gradient;
  }

  // Applies the activation to layer L - 1's accumulator, and rounds it to make layer L's input. If
  // the backward pass will want the slopes in a tile, this stores them.
  template <int L, int N>
  SMALT_INLINE Fragment<N> forward_epilogue(const Accumulator<N>& accumulator) const {
    constexpr nn::Activation kActivation = P.shape.activation;
    constexpr Slopes kSlopes = P.slopes(L);
    constexpr int kSlopeTile = P.slope_tile(L);
    Fragment<N> activations;
    Fragment<N> slopes;
    SMALT_UNROLL
    for (int i = 0; i < N / 4; ++i) {
      if constexpr (kActivation == nn::Activation::relu) {
        activations.pair[i] = pack<T, true>(accumulator.value[2 * i], accumulator.value[2 * i + 1]);
      } else {
        const auto first = activate_quickly(kActivation, accumulator.value[2 * i]);
        const auto second = activate_quickly(kActivation, accumulator.value[2 * i + 1]);
        activations.pair[i] = pack<T>(first.value, second.value);
        slopes.pair[i] = pack<T>(first.slope, second.slope);
      }
    }
    if constexpr (checks_finite(L - 1)) {
      if (!is_finite(accumulator.value[0])) activations.pair[0] = kTwoNans;
      if (!is_finite(accumulator.value[2])) activations.pair[1] = kTwoNans;
    }
    if constexpr (kSlopes == Slopes::in_tile) tile(kSlopeTile).store(slopes);
    return activations;
  }

  // The slopes of the ReLU that made layer L's input, if the plan keeps them as bits.
  template <int L, int N>
  SMALT_INLINE Signs slope_bits(const Fragment<N>& activations) const {
    Signs bits{};
    if constexpr (P.needs_only_signs()) {
      bits = SignTile(relays_.activations.signs, row()).load();
    } else if constexpr (P.slopes(L) == Slopes::in_bits) {
      bits = signs_of(activations);
      SMALT_UNROLL
      for (int word = 0; word < ceil_div(N, 64); ++word) force_evaluation(bits.pair[word]);
    }
    return bits;
  }

  // Multiplies the gradient of layer L's input by the activation's slopes, and rounds it to make
  // layer L - 1's deltas. For a ReLU the multiplication is a mask.
  template <int L, int N>
  SMALT_INLINE Fragment<N> backward_epilogue(const Accumulator<N>& gradient,
                                             const Signs& bits) const {
    constexpr Slopes kSlopes = P.slopes(L);
    constexpr int kTile = kSlopes == Slopes::in_tile ? P.slope_tile(L) : P.input_tile(L);
    Fragment<N> delta;
    Fragment<16> kept;
    if constexpr (kSlopes == Slopes::in_tile) __syncwarp();
    SMALT_UNROLL
    for (int i = 0; i < N / 4; ++i) {
      const float first = gradient.value[2 * i];
      const float second = gradient.value[2 * i + 1];
      if constexpr (kSlopes == Slopes::in_tile || kSlopes == Slopes::in_inputs) {
        if (i % 4 == 0) kept = tile(kTile).load(i / 4);
      }
      if constexpr (kSlopes == Slopes::in_tile) {
        delta.pair[i] = pack<T>(first * unpack<T>(kept.pair[i % 4], 0),
                                second * unpack<T>(kept.pair[i % 4], 1));
      } else {
        u32 mask = ~0U;
        if constexpr (kSlopes == Slopes::in_inputs) mask = positive(kept.pair[i % 4]);
        if constexpr (kSlopes == Slopes::in_bits) mask = positive(bits, i);
        delta.pair[i] = pack<T>(first, second) & mask;
      }
    }
    return delta;
  }

  // Applies the output activation, adds the tile's loss to loss_, and returns the last layer's
  // deltas. In float16 it first lowers the scale, if any of them would pass the ceiling.
  SMALT_INLINE Fragment<kOut> loss_epilogue(Accumulator<kOut>& accumulator) {
    constexpr nn::Activation kActivation = P.shape.output_activation;
    constexpr nn::Loss kLoss = P.loss;
    const OutputRows rows(pass_.target, row());
    typename OutputRows::Elements targets;
    rows.template load<true>(targets);
    rows.arrange(targets);
    const float luminances[2] = {luminance(accumulator, 0), luminance(accumulator, 1)};
    float losses[2] = {};
    float largest[2] = {};
    SMALT_UNROLL
    for (int i = 0; i < kOut / 2; ++i) {
      const auto y = nn::activate_with_slope(kActivation, accumulator.value[i]);
      const nn::LossTerm term = nn::loss_term(kLoss, y.value, targets[i], luminances[i / 2 % 2]);
      if (OutputRows::has_column(i)) losses[i / 2 % 2] += term.value;
      accumulator.value[i] = OutputRows::has_column(i) ? term.gradient * y.slope : 0;
      largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], abs(accumulator.value[i]));
    }
    loss_ += (rows.has_row(0) ? losses[0] : 0) + (rows.has_row(2) ? losses[1] : 0);
    force_evaluation(bit_cast<u32>(loss_));
    scale_.make_room(largest, gradients_);
    // Rows past the end get a scale of zero. They repeat the last row, so they are finite if it is.
    return scale_.apply(accumulator, {rows.has_row(0), rows.has_row(2)});
  }

  // Of the thread's upper (0) or lower (1) row, whose colours are spread over its quad.
  SMALT_INLINE float luminance(const Accumulator<kOut>& accumulator, int half) const {
    constexpr int kRun = P.out_run(kLast);
    constexpr nn::Activation kActivation = P.shape.output_activation;
    if constexpr (P.loss != nn::Loss::relative_l2_luminance) return 0;
    return nn::luminance(P.shape.outputs, [&](int column) {
      const float own = accumulator.value[column % kRun / 2 * 4 + 2 * half + column % 2];
      return nn::activate(kActivation, __shfl_sync(~0U, own, column / kRun, 4));
    });
  }

  SMALT_INLINE Fragment<P.units(kTop)> receive() {
    constexpr int kUnits = P.units(kTop);
    Fragment<kUnits> delta = RelayTile<P.out(kTop)>(relays_.received.tiles, row())
                                 .template load<false, kUnits>(Block<P>::first_unit());
    scale_.receive(relays_.received.scales[row() / kTileRows], delta, gradients_);
    if constexpr (P.sent >= 0) scale_.send_row_weights(relays_.sent.scales[row() / kTileRows]);
    return delta;
  }

  template <int N>
  SMALT_INLINE void send(const Fragment<N>& delta) {
    RelayTile<N>(relays_.sent.tiles, row()).store(delta);
    scale_.send(relays_.sent.scales[row() / kTileRows], delta);
  }

  SMALT_INLINE void store_input_gradient(Accumulator<kIn>& gradient) {
    scale_.remove(gradient, pass_.input_gradient_scale * (P.maps_input ? pass_.map.scale : 1));
    Rows<P.input_gradient, kIn, P.in_run(0)>(pass_.input_gradient, row()).store(gradient);
  }

  SMALT_INLINE RowTile tile(int offset) const {
    constexpr int kBytes = P.warpgroup_bytes();
    return {shared_address(target::shared_memory) + index_ * kBytes + offset};
  }

  const MlpArguments& relays_;
  const nn::MlpPass& pass_;
  int index_ = P.warpgroups == 1 ? 0 : warpgroup_index();
  int turn_ = 0;  // The current tile's; see first_turn().
  GradientAccumulators<P, P.first_summed> gradients_;
  float loss_ = 0;  // NaN if a row has strayed, in a forward pass too.
  float largest_input_ = 0;
  DeltaScale<P> scale_{index_};
};

template <MlpPlan P>
struct FusedMlp {
  MlpArguments arguments;

  SMALT_INLINE void operator()(Group& group) const { MlpWarpgroup<P>(arguments).run(group); }
};

}  // namespace smalt::cuda
