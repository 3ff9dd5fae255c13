// The whole MLP in one persistent kernel. A block keeps the weights in shared memory, and each of
// its warpgroups takes 64 rows at a time through the forward pass, the loss and the backward pass,
// adding to gradient sums that stay in its registers. No activation reaches device memory, unless
// the model is split; see MlpPlan.
#pragma once

#include "backends/cuda/kernels/mlp_relay.hpp"
#include "backends/cuda/kernels/mlp_signs.hpp"
#include "backends/cuda/kernels/mlp_weights.hpp"

namespace smalt::cuda {

// A word for each warp's largest delta, one for its loss, and one that nobody reads. Being static,
// they do not count against the scratchpad.
SMALT_INLINE u32* spare_shared_memory() {
  __shared__ u32 words[65];
  return words;
}

// What a warpgroup knows of its float16 deltas. It is seldom used, and registers are scarce.
struct DeltaRange {
  float ceiling;
  u32 overflowed;
};

SMALT_INLINE volatile DeltaRange& delta_range(int warpgroup) {
  __shared__ DeltaRange ranges[8];
  return ranges[warpgroup];
}

// Makes the assembler compute `word` now. Left alone, it puts off work that nothing waits for, and
// spills that work's inputs. It must keep the order of this store, which hardly ever happens.
SMALT_INLINE void settle(u32 word) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 0xffb5a3c7; @p st.shared.u32 [%0], %1;}" ::"r"(
                   shared_address(spare_shared_memory() + 64)),
               "r"(word)
               : "memory");
}

// Of a power of two. A division would be a call, which takes registers.
SMALT_INLINE float reciprocal(float power) {
  return bit_cast<float>(0x7f000000U - bit_cast<u32>(power));
}

template <MlpPlan P>
class MlpWarpgroup {
  using T = typename Storage<P.shape.precision>::type;
  static constexpr int kLast = P.last();
  static constexpr int kBottom = P.bottom;
  static constexpr int kTop = P.top;
  static constexpr int kIn = P.in(0);
  static constexpr int kOut = P.out(kLast);
  static constexpr bool kSums = P.first_summed < P.end_summed;
  static constexpr bool kLastToRead = P.backward ? P.sent < 0 && !P.divided : kTop == kLast;
  // float16 has little range, so its deltas are scaled by a power of two.
  static constexpr bool kScaled = P.backward && is_same<T, Half>;
  static constexpr bool kRedoes = P.redoes_strays();
  static constexpr bool kMeasuresInputs = P.sums(0) && P.tiny_inputs() == nn::TinyInputs::together;
  static constexpr float kFirstCeiling = 0x1p9F;
  static constexpr u32 kTwoNans = ~0U;

  using InputRows = Rows<P.input, kIn, P.in_run(0)>;
  using OutputRows = Rows<P.output, kOut, P.out_run(kLast)>;

 public:
  SMALT_INLINE explicit MlpWarpgroup(const MlpArguments& arguments)
      : relays_(arguments), pass_(arguments.pass) {}

  SMALT_INLINE void run(Group& group) {
    prefetch(first_turn());
    const float weights_held = Weights<P, kBottom>::load_all(pass_.parameters.data());
    if constexpr (P.shape.biases && kSums) {
      constexpr int kOnes = P.ones();
      if (threadIdx.x < kCoreBytes / 4) shared_at<u32>(kOnes)[threadIdx.x] = pack<T>(1, 1);
    }
    if constexpr (kScaled) set_ceiling(kFirstCeiling);
    publish_tiles();
    __syncthreads();

    do {
      sums_.for_each_pair([](float& first, float& second, auto /*place*/) { first = second = 0; });
      loss_ = P.backward ? 0 : weights_held;
      scale_ = kScaled ? 0x1p100F : 1;
      run_tiles();
    } while (kScaled && makes_room());
    if constexpr (kSums || P.sums_loss) write_partial();
    if constexpr (kRedoes) {
      if (block_strayed()) redo(group);
    } else if constexpr (P.reports_strays()) {
      const bool strayed = block_strayed();
      if (threadIdx.x == 0) relays_.strayed[blockIdx.x] = strayed;
    }
  }

 private:
  // Whether the layer's rows get a NaN if an input is infinite. Then none of the row's sums is
  // finite, so one shows it, and the next product spreads the NaN. A launch that receives deltas
  // follows one that has looked.
  static constexpr bool spoils(int layer) {
    return !P.receives && (layer == 0 || is_same<T, Half>);
  }

  // Ends the block's other work.
  SMALT_INLINE bool block_strayed() const {
    if constexpr (kMeasuresInputs) {
      const bool tiny = nn::is_tiny(largest_input_);
      if (__syncthreads_and(tiny || largest_input_ == 0) && __syncthreads_or(tiny)) return true;
    }
    return __syncthreads_or(!is_finite(loss_));
  }

  // The constants leave only the code that this plan needs.
  SMALT_INLINE void redo(Group& group) const {
    static_assert(nn::Float32Mlp::kTileRows == kTileRows);
    constexpr nn::MlpShape kShape = P.shape;
    nn::MlpPass pass = pass_;
    pass.loss = P.loss;
    pass.input.dtype = P.input.dtype;
    pass.output.dtype = pass.target.dtype = P.output.dtype;
    pass.input_gradient.dtype = P.input_gradient.dtype;
    if constexpr (P.input_gradient.columns == 0) pass.input_gradient = {};
    if constexpr (!kSums) pass.partials = {};
    nn::Float32Mlp(kShape, pass, P.backward, group).run(P.reversed);
  }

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

  // Each tile's input is loaded while the last one's gradients are being summed.
  SMALT_INLINE void run_tiles() {
    const int step = Block<P>::count() * P.warpgroups * kTileRows;
    turn_ = first_turn();
    const int rows = pass_.input.rows;
    if (turn_ >= rows) return;
    typename InputRows::Elements raw;
    Packed<P.in(kBottom)> input{};
    const auto load = [&] {
      if constexpr (kBottom == 0) InputRows(pass_.input, row()).template load<kLastToRead>(raw);
      if constexpr (kBottom > 0 && !P.needs_only_signs()) {
        input = relayed_input(min(row(), last_tile())).template load<P.divided>();
      }
    };
    load();
    do {
      prefetch(turn_ + step);
      if constexpr (kBottom == 0) input = prepare(raw);
      layers_from<kBottom>(input);
      turn_ += step;
      load();
      if constexpr (kSums) {  // Every warp has finished with the tiles before any refills them.
        await_products<0>();
        sums_.pin_all();
        warpgroup_barrier(index_);
      }
    } while (turn_ < rows);
  }

  SMALT_INLINE Packed<kIn> prepare(typename InputRows::Elements& raw) {
    const InputRows rows(pass_.input, row());
    rows.arrange(raw);
    Packed<kIn> input;
    float largest[2] = {};
    SMALT_UNROLL
    for (int i = 0; i < kIn / 2; i += 2) {
      // Not a constant: ptxas 13.0 sets a product's constant operands only after stmatrix has
      // stored their registers.
      const float pad = rows.has_row(i) ? nn::InputMap::kPad : 0;
      const auto value = [&](int at) {
        const float x = raw[at];
        return !InputRows::has_column(at) ? pad : P.maps_input ? pass_.map(x) : x;
      };
      if constexpr (P.input.dtype == P.shape.precision && !P.maps_input) {
        const u32 pad_bits = T(pad).bits;
        input.pair[i / 2] = (InputRows::has_column(i) ? raw[i].bits : pad_bits) |
                            (InputRows::has_column(i + 1) ? raw[i + 1].bits : pad_bits) << 16;
      } else {
        input.pair[i / 2] = pack<T>(value(i), value(i + 1));
      }
      for (int at = i; at < i + 2; ++at) {
        if (InputRows::has_column(at))
          largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], abs(value(at)));
      }
    }
    if constexpr (kMeasuresInputs)
      largest_input_ = fmaxf(largest_input_, fmaxf(largest[0], largest[1]));
    if constexpr (P.tiny_inputs() == nn::TinyInputs::by_row && !P.receives) {
      SMALT_UNROLL
      for (int half = 0; half < 2; ++half) {
        largest[half] = fmaxf(largest[half], __shfl_xor_sync(~0U, largest[half], 1));
        largest[half] = fmaxf(largest[half], __shfl_xor_sync(~0U, largest[half], 2));
        if (nn::is_tiny(largest[half])) input.pair[half] = kTwoNans;
      }
    }
    return input;
  }

  // Runs the layers from L up, and back down. Returns the deltas of the layer below, if the pass
  // needs them.
  template <int L>
  SMALT_INLINE Packed<P.in(L)> layers_from(Packed<P.in(L)>& input) {
    constexpr int kInputTile = P.input_tile(L);
    const Signs bits = slope_bits<L>(input);
    if constexpr (P.sums(L)) tile(kInputTile).store(input);

    Packed<P.units(L)> delta{};
    if constexpr (L == kTop && P.receives) {
      // Where the deltas just fit, the assembler must not load them during the product below.
      constexpr int kMostOperands = 224;
      if constexpr (L > kBottom &&
                    P.sum_registers() + P.in(L) / 2 + P.units(L) / 4 >= kMostOperands) {
        __syncwarp();
      }
      delta = receive();
    } else {
      Sums<P.out(L)> sums = forward<L>(input);
      if constexpr (L < kTop) {
        Packed<P.out(L)> activations = activate<L + 1>(sums);
        delta = layers_from<L + 1>(activations);
      } else if constexpr (L < kLast) {
        const Packed<P.out(L)> activations = activate<L + 1>(sums);
        RelayTile<P.out(L)>(relays_.sent.tiles, row()).store(activations);
        if constexpr (P.sends_signs)
          SignTile(relays_.sent.signs, row()).store(signs_of(activations));
      } else if constexpr (P.backward) {
        delta = output_delta(sums);
        if constexpr (P.sent == L) send(delta);
      } else {
        constexpr nn::Activation kActivation = P.shape.output_activation;
        if constexpr (kRedoes) loss_ = fma(sums.value[0], 0.F, fma(sums.value[2], 0.F, loss_));
        SMALT_UNROLL
        for (float& value : sums.value) value = nn::activate(kActivation, value);
        OutputRows(pass_.output, row()).store(sums);
      }
    }
    const Sums<P.in(L)> gradient = backward<L>(delta);
    Packed<P.in(L)> below{};
    if constexpr (L > 0 && P.propagates(L)) {
      below = apply_slopes<L>(gradient, bits);
      if constexpr (P.sent == L - 1) send(below);
    }
    return below;
  }

  template <int L>
  SMALT_INLINE Sums<P.out(L)> forward(Packed<P.in(L)>& input) {
    Sums<P.out(L)> sums;
    if constexpr (P.shape.biases) {
      SMALT_UNROLL
      for (int i = 0; i < Weights<P, L>::kOut / 2; ++i) {
        sums.value[i] = Weights<P, L>::biases()[i / 4 * 8 + lane() % 4 * 2 + i % 2];
      }
      pin(sums);
    }
    pin(input);
    begin_products();
    multiply<T, P.in(L), P.shape.biases>(sums, input, Weights<P, L>::forward());
    commit_products();
    await_products<0>();
    pin(sums);
    if constexpr (L == kLast && spoils(L)) {
      SMALT_UNROLL
      for (int i = 0; i < (kLast == 0 ? kOut / 2 : 4); i += kLast == 0 ? 1 : 2) {
        sums.value[i] = nn::finite_or_nan(sums.value[i]);
      }
    }
    return sums;
  }

  // The gradient sums of one layer run on the tensor cores while the next layer's deltas are made.
  template <int L>
  SMALT_INLINE Sums<P.in(L)> backward(Packed<P.units(L)>& delta) {
    constexpr int kInputTile = P.input_tile(L);
    constexpr int kDeltaTile = P.delta_tile(L);
    constexpr bool kPropagates = P.propagates(L);
    Sums<P.in(L)> gradient{};
    if constexpr (P.sums(L)) {
      tile(kDeltaTile).store(delta);
      publish_tiles();
    }
    if constexpr (kPropagates) {
      pin(delta);
      begin_products();
      multiply<T, P.out(L), false>(gradient, delta, Weights<P, L>::backward());
      commit_products();
    }
    if constexpr (P.sums(L)) {
      // Past the barrier, all warps have stored this layer's tiles and are done with the last's.
      await_products<int{kPropagates}>();
      warpgroup_barrier(index_);
      sums_.template add<L>(tile(kInputTile), tile(kDeltaTile));
    }
    if constexpr (kPropagates) {
      await_products<int{P.sums(L)}>();
      pin(gradient);
      if constexpr (L == 0) store_input_gradient(gradient);
    }
    return gradient;
  }

  // Makes layer L's input, and stores its slopes if the way back needs them in a tile.
  template <int L, int N>
  SMALT_INLINE Packed<N> activate(const Sums<N>& sums) const {
    constexpr nn::Activation kActivation = P.shape.activation;
    constexpr Slopes kSlopes = P.slopes(L);
    constexpr int kSlopeTile = P.slope_tile(L);
    Packed<N> activations;
    Packed<N> slopes;
    SMALT_UNROLL
    for (int i = 0; i < N / 4; ++i) {
      if constexpr (kActivation == nn::Activation::relu) {
        activations.pair[i] = pack<T, true>(sums.value[2 * i], sums.value[2 * i + 1]);
      } else {
        const auto first = nn::activate_with_slope(kActivation, sums.value[2 * i]);
        const auto second = nn::activate_with_slope(kActivation, sums.value[2 * i + 1]);
        activations.pair[i] = pack<T>(first.value, second.value);
        slopes.pair[i] = pack<T>(first.slope, second.slope);
      }
    }
    if constexpr (spoils(L - 1)) {
      if (!is_finite(sums.value[0])) activations.pair[0] = kTwoNans;
      if (!is_finite(sums.value[2])) activations.pair[1] = kTwoNans;
    }
    if constexpr (kSlopes == Slopes::in_tile) tile(kSlopeTile).store(slopes);
    return activations;
  }

  template <int L, int N>
  SMALT_INLINE Signs slope_bits(const Packed<N>& activations) const {
    Signs bits{};
    if constexpr (P.needs_only_signs()) {
      bits = SignTile(relays_.activations.signs, row()).load();
    } else if constexpr (P.slopes(L) == Slopes::in_bits) {
      bits = signs_of(activations);
      SMALT_UNROLL
      for (int word = 0; word < ceil_div(N, 64); ++word) settle(bits.pair[word]);
    }
    return bits;
  }

  template <int L, int N>
  SMALT_INLINE Packed<N> apply_slopes(const Sums<N>& gradient, const Signs& bits) const {
    constexpr Slopes kSlopes = P.slopes(L);
    constexpr int kTile = kSlopes == Slopes::in_tile ? P.slope_tile(L) : P.input_tile(L);
    Packed<N> delta;
    Packed<16> kept;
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

  SMALT_INLINE Packed<kOut> output_delta(Sums<kOut>& sums) {
    constexpr nn::Activation kActivation = P.shape.output_activation;
    constexpr nn::Loss kLoss = P.loss;
    const OutputRows rows(pass_.target, row());
    typename OutputRows::Elements targets;
    rows.template load<true>(targets);
    rows.arrange(targets);
    const float luminances[2] = {luminance(sums, 0), luminance(sums, 1)};
    float losses[2] = {};
    float largest = 0;
    SMALT_UNROLL
    for (int i = 0; i < kOut / 2; ++i) {
      const auto y = nn::activate_with_slope(kActivation, sums.value[i]);
      const nn::LossTerm term = nn::loss_term(kLoss, y.value, targets[i], luminances[i / 2 % 2]);
      if (OutputRows::has_column(i)) losses[i / 2 % 2] += term.value;
      sums.value[i] = OutputRows::has_column(i) ? term.gradient * y.slope : 0;
      largest = fmaxf(largest, abs(sums.value[i]));
    }
    loss_ += (rows.has_row(0) ? losses[0] : 0) + (rows.has_row(2) ? losses[1] : 0);
    settle(bit_cast<u32>(loss_));
    if constexpr (kScaled) {
      if (warpgroup_any(index_, largest * scale_ > range().ceiling)) rescale(largest);
    }
    // Rows past the end repeat the last one, so they are finite if it is.
    const float scales[2] = {rows.has_row(0) ? scale_ : 0, rows.has_row(2) ? scale_ : 0};
    Packed<kOut> delta;
    SMALT_UNROLL
    for (int i = 0; i < kOut / 4; ++i) {
      delta.pair[i] =
          pack<T>(sums.value[2 * i] * scales[i % 2], sums.value[2 * i + 1] * scales[i % 2]);
    }
    return delta;
  }

  SMALT_INLINE float luminance(const Sums<kOut>& sums, int half) const {
    constexpr int kRun = P.out_run(kLast);
    constexpr nn::Activation kActivation = P.shape.output_activation;
    if constexpr (P.loss != nn::Loss::relative_l2_luminance) return 0;
    return nn::luminance(P.shape.outputs, [&](int column) {
      const float own = sums.value[column % kRun / 2 * 4 + 2 * half + column % 2];
      return nn::activate(kActivation, __shfl_sync(~0U, own, column / kRun, 4));
    });
  }

  // Lowers the scale until the warpgroup's largest delta is a quarter of the ceiling at most.
  SMALT_INLINE void rescale(float largest) {
    u32* all = spare_shared_memory() + 4 * index_;
    const u32 of_warp = __reduce_max_sync(~0U, bit_cast<u32>(largest));
    if (lane() == 0) all[warp_in_group()] = of_warp;
    warpgroup_barrier(index_);
    const float exponent =
        bit_cast<float>(max(max(all[0], all[1]), max(all[2], all[3])) & 0x7f800000U);
    lower_scale(max(0.125F * range().ceiling * reciprocal(exponent), 0x1p-126F));
  }

  SMALT_INLINE void lower_scale(float scale) {
    const float ratio = scale * reciprocal(scale_);
    scale_ = scale;
    sums_.for_each_pair([&](float& first, float& second, auto /*place*/) {
      first *= ratio;
      second *= ratio;
    });
    sums_.pin_all();
  }

  // Takes on the sender's scale if that is lower, less any room that an overflow has called for.
  SMALT_INLINE Packed<P.units(kTop)> receive() {
    constexpr int kUnits = P.units(kTop);
    Packed<kUnits> delta = RelayTile<P.out(kTop)>(relays_.received.tiles, row())
                               .template load<false, kUnits>(Block<P>::first_unit());
    if constexpr (kScaled) {
      const float given = __shfl_sync(~0U, relays_.received.scales[row() / kTileRows], 0);
      const float allowed = max(given * (range().ceiling / kFirstCeiling), 0x1p-126F);
      if (allowed < scale_) lower_scale(allowed);
      if (given != scale_) {
        const float ratio = scale_ * reciprocal(given);
        SMALT_UNROLL
        for (u32& pair : delta.pair) {
          pair = pack<T>(unpack<T>(pair, 0) * ratio, unpack<T>(pair, 1) * ratio);
        }
      }
    }
    return delta;
  }

  // An overflow must be found here, since the receiver could not undo it.
  template <int N>
  SMALT_INLINE void send(const Packed<N>& delta) {
    RelayTile<N>(relays_.sent.tiles, row()).store(delta);
    if constexpr (kScaled) {
      if (thread_in_group() == 0) relays_.sent.scales[row() / kTileRows] = scale_;
      u32 zeros = 0;
      SMALT_UNROLL
      for (const u32 pair : delta.pair) zeros = spoil(zeros, pair);
      note_overflow((zeros & 0x7fff7fffU) != 0);
    }
  }

  SMALT_INLINE void store_input_gradient(Sums<kIn>& gradient) {
    const float factor = pass_.input_gradient_scale * (P.maps_input ? pass_.map.scale : 1);
    const float unscale = reciprocal(scale_);
    SMALT_UNROLL
    for (float& value : gradient.value) value = value * unscale * factor;
    // Each column sums over all of its row's deltas, so one shows whether any overflowed.
    if constexpr (kScaled) note_overflow(!is_finite(0 * gradient.value[0] * gradient.value[2]));
    Rows<P.input_gradient, kIn, P.in_run(0)>(pass_.input_gradient, row()).store(gradient);
  }

  SMALT_INLINE volatile DeltaRange& range() const { return delta_range(index_); }

  SMALT_INLINE void set_ceiling(float ceiling) const {
    if (thread_in_group() != 0) return;
    range().ceiling = ceiling;
    range().overflowed = 0;
  }

  SMALT_INLINE void note_overflow(bool overflowed) const {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.u32 [%0], 1;}" ::"r"(
                     shared_address(const_cast<u32*>(&range().overflowed))),
                 "r"(u32{overflowed})
                 : "memory");
  }

  // Output deltas are kept below a ceiling. Should large weights make a hidden one overflow all the
  // same, though the loss is finite, this lowers it, and the warpgroup starts again.
  SMALT_INLINE bool makes_room() {
    constexpr float kLowestCeiling = 0x1p-12F;
    float zero = 0;
    sums_.for_each_pair([&](float first, float second, auto place) {
      if (place.count > 0) zero += 0 * first;
      if (place.count > 1) zero += 0 * second;
    });
    note_overflow(!is_finite(zero));
    const float lower = range().ceiling * 0x1p-7F;
    if (warpgroup_any(index_, !is_finite(loss_))) return false;
    if (!warpgroup_any(index_, range().overflowed != 0)) return false;
    if (lower < kLowestCeiling) {
      loss_ = nn::quiet_nan();  // Leaves it to float32.
      return false;
    }
    set_ceiling(lower);
    warpgroup_barrier(index_);
    return true;
  }

  // The other warpgroups leave their sums in shared memory, and the first writes the block's.
  SMALT_INLINE void write_partial() {
    constexpr i64 kStride = P.shape.partial_stride();
    constexpr i64 kLossAt = P.shape.parameter_count();
    constexpr int kOthers = P.warpgroups - 1;
    const float unscale = reciprocal(scale_);
    float* of_warp = reinterpret_cast<float*>(spare_shared_memory()) + 32;
    for (int distance = 16; distance > 0; distance /= 2)
      loss_ += __shfl_xor_sync(~0U, loss_, distance);
    if (lane() == 0) of_warp[threadIdx.x / 32] = loss_;
    __syncthreads();  // Nobody needs the tiles or the weights any more.
    float2* meeting = shared_at<float2>(0) + threadIdx.x;
    if (index_ > 0) {
      sums_.for_each_pair([&](float first, float second, auto /*place*/) {
        meeting[-kWarpgroupSize] = {first * unscale, second * unscale};
        meeting += kOthers * kWarpgroupSize;
      });
    }
    __syncthreads();
    if (index_ > 0) return;

    float* partial = pass_.partials.data() + Block<P>::index() * kStride;
    sums_.for_each_pair([&](float first, float second, auto place) {
      float2 total{first * unscale, second * unscale};
      SMALT_UNROLL
      for (int other = 0; other < kOthers; ++other, meeting += kWarpgroupSize) {
        total = {total.x + meeting->x, total.y + meeting->y};
      }
      if (P.shape.width % 2 == 0 && place.stride == 1 && place.count == 2) {
        *reinterpret_cast<float2*>(partial + place.own + place.offset) = total;
      } else {
        if (place.count > 0) (partial + place.own)[place.offset] = total.x;
        if (place.count > 1) (partial + place.own)[place.offset + place.stride] = total.y;
      }
    });
    if (P.sums_loss && threadIdx.x == 0) {
      for (int warp = 1; warp < 4 * P.warpgroups; ++warp) loss_ += of_warp[warp];
      partial[kLossAt] = loss_;
    }
  }

  SMALT_INLINE RowTile tile(int offset) const {
    constexpr int kBytes = P.warpgroup_bytes();
    return {shared_address(target::shared_memory) + index_ * kBytes + offset};
  }

  const MlpArguments& relays_;
  const nn::MlpPass& pass_;
  int index_ = P.warpgroups == 1 ? 0 : warpgroup_index();
  int turn_ = 0;  // The rows that come before this tile, in the launch's order.
  GradientSums<P, P.first_summed> sums_;
  float loss_ = 0;  // NaN if a row has strayed, in a forward pass too.
  float largest_input_ = 0;
  float scale_ = 1;
};

template <MlpPlan P>
struct FusedMlp {
  MlpArguments arguments;

  SMALT_INLINE void operator()(Group& group) const { MlpWarpgroup<P>(arguments).run(group); }
};

}  // namespace smalt::cuda
