// A network within a user's kernel, on the tensor cores; see docs/networks-in-kernels.md.
//
// A warp's 32 points are the rows of two 16-row tiles. mma.sync gives each quad of lanes two rows
// of a tile, so a quad's four rows are chosen to be its own four points: row r, of lane r, is in
// tile r / 2. Features and outputs then move only within quads, and nothing needs shared memory.
#pragma once

#include "backends/cuda/in_kernel/encoder.cuh"
#include "backends/cuda/in_kernel/operands.cuh"
#include "backends/cuda/in_kernel/pack.cuh"
#include "kernels/in_kernel/evaluator.hpp"

namespace smalt::cuda {

// A copy of a point, in case it strays. A long one waits in local memory, and so leaves the
// registers to the layers.
template <int Count>
struct KeptPoint {
  float value[Count];
};
template <int Count>
  requires(Count > 32)
struct KeptPoint<Count> {
  volatile float value[Count];
};

template <class Plan>
class WarpEvaluator {
  using T = typename Plan::Operand;
  using Math = Operands<T>;
  using Pair = typename Math::Pair;
  using Point = Floats<Plan::kInputs>;
  static constexpr int kFeatures = Plan::kShape.inputs;
  static constexpr int kOutputs = Plan::kShape.outputs;
  static constexpr int kLast = Plan::kShape.hidden_layers;
  // Both tiles share each load of the weights, if the registers hold two layers of both.
  static constexpr int kTogether = Plan::kShape.width <= (sizeof(T) == 2 ? 128 : 32) ? 2 : 1;

 public:
  static SMALT_INLINE Floats<kOutputs> evaluate(const detail::NetworkData& data, const Point& given,
                                                bool active) {
    Point point;  // Idle lanes all read the same entries of a grid.
    KeptPoint<Plan::kInputs> kept;
    SMALT_UNROLL
    for (int i = 0; i < Plan::kInputs; ++i) {
      point[i] = active ? given[i] : 0;
      kept.value[i] = point[i];
    }
    Floats<kOutputs> outputs{};
    // Part of a warp cannot use the tensor cores, and must not wait for lanes that may never come.
    const bool is_done = __activemask() == ~0U && WarpEvaluator(data).run(point, outputs);
    if (!is_done && active) {
      SMALT_UNROLL
      for (int i = 0; i < Plan::kInputs; ++i) point[i] = kept.value[i];
      outputs = nn::PortableEvaluator<Plan>::evaluate(data, point, true);
    }
    SMALT_UNROLL
    for (int i = 0; i < kOutputs; ++i) outputs[i] = active ? outputs[i] : 0;
    return outputs;
  }

 private:
  // The tiles that are taken together, `Columns` wide.
  template <int Columns>
  struct Tiles {
    Pair pair[kTogether][max(Columns / 4, 1)];
  };
  // Of 16 units: for each tile, two blocks of 8 in an Accumulator's order.
  using Sums = float[kTogether][2][4];

  SMALT_INLINE explicit WarpEvaluator(const detail::NetworkData& data) : data_(data) {}

  // False if this lane's point has strayed from the precision's range; see kernels/nn/range.hpp.
  SMALT_INLINE bool run(const Point& point, Floats<kOutputs>& outputs) {
    const float spoiled = nn::zero_if_finite(point);
    float features[kFeatures];
    Plan::encode(WarpEncoder<typename Math::Real>(data_), point.value, features);
    const bool is_tiny = are_tiny(features);
    spread(features);
    layers_from<0, 0>(Tiles<0>{});
    if constexpr (kTogether == 1) layers_from<0, 1>(Tiles<0>{});

    SMALT_UNROLL
    for (int column = 0; column < kOutputs; ++column) {
      if (column % 8 < 2) target::transpose_among_lanes(results_[column / 8][column % 2]);
      outputs[column] = results_[column / 8][column % 2][column % 8 / 2];
    }
    const bool odd = lane() % 2 == 1;
    const float hidden = lane() % 4 < 2 ? (odd ? strays_[1] : strays_[0])  //
                                        : (odd ? strays_[3] : strays_[2]);
    const bool is_sound = hidden + spoiled + nn::zero_if_finite(outputs) == 0;
    constexpr nn::Activation kActivation = Plan::kShape.output_activation;
    SMALT_UNROLL
    for (int i = 0; i < kOutputs; ++i) outputs[i] = nn::activate(kActivation, outputs[i]);
    return is_sound && !is_tiny;
  }

  // Only plain inputs without the padding's ones can all be too small for float16.
  static SMALT_INLINE bool are_tiny(const float (&features)[kFeatures]) {
    if constexpr (!is_same<T, Half> || Plan::kInputs != kFeatures) return false;
    float largest = 0;
    SMALT_UNROLL
    for (const float feature : features) largest = fmaxf(largest, abs(feature));
    return nn::is_tiny(largest);
  }

  // From each lane's own row to the first layer's left operand.
  SMALT_INLINE void spread(const float (&features)[kFeatures]) {
    SMALT_UNROLL
    for (int first = 0; first < kFeatures; first += 8) {
      Pair pairs[4];
      SMALT_UNROLL
      for (int i = 0; i < 4; ++i) {
        pairs[i] = Math::pair(features[first + 2 * i], features[first + 2 * i + 1]);
      }
      if (first < Plan::kVarying) target::transpose_among_lanes(pairs);
      SMALT_UNROLL
      for (int row = 0; row < 4; ++row) inputs_[row / 2][first / 4 + row % 2] = pairs[row];
    }
  }

  // How many hidden layers from this one on can share one loop's body. Few small ones need not.
  static constexpr int repeats(int layer) {
    constexpr nn::MlpShape kShape = Plan::kShape;
    constexpr int kMostUnrolledTiles = 64;
    const PackedLayer first(kShape, layer);
    int count = 0;
    for (; layer + count < kLast; ++count) {
      const PackedLayer next(kShape, layer + count);
      if (next.inputs > 0 || next.below != first.units || next.units != first.units) break;
    }
    return count * first.tiles() > kMostUnrolledTiles || count > 16 ? count : 1;
  }

  template <int L, int FirstTile, int Below>
  SMALT_INLINE void layers_from(Tiles<Below> below) {
    constexpr int kOffset = PackedLayer::offset(Plan::kShape, L);
    constexpr int kBytes = PackedLayer(Plan::kShape, L).bytes();
    const u8* const weights = data_.packed.data() + kOffset;
    if constexpr (L == kLast) {
      multiply<L, FirstTile>(weights, below, [&](int unit, const Sums& sums) {
        SMALT_UNROLL
        for (int i = 0; i < 8 * kTogether; ++i) {
          const int row = 2 * (FirstTile + i / 8) + i / 2 % 2;
          results_[unit / 8 + i / 4 % 2][i % 2][row] = sums[i / 8][i / 4 % 2][i % 4];
        }
      });
    } else if constexpr (constexpr int kRepeats = repeats(L); kRepeats > 1) {
#pragma unroll 1
      for (int i = 0; i < kRepeats; ++i) below = hidden<L, FirstTile>(weights + i * kBytes, below);
      layers_from<L + kRepeats, FirstTile>(below);
    } else {
      layers_from<L + 1, FirstTile>(hidden<L, FirstTile>(weights, below));
    }
  }

  template <int L, int FirstTile, int Below>
  SMALT_INLINE auto hidden(const u8* weights, const Tiles<Below>& below) {
    constexpr nn::Activation kActivation = Plan::kShape.activation;
    Tiles<PackedLayer(Plan::kShape, L).units> above;
    multiply<L, FirstTile>(weights, below, [&](int unit, const Sums& sums) {
      SMALT_UNROLL
      for (int i = 0; i < 4 * kTogether; ++i) {
        const float* const two = &sums[i / 4][i / 2 % 2][i % 2 * 2];
        above.pair[i / 4][unit / 4 + i % 4] = Math::template activated<kActivation>(two[0], two[1]);
        // An operand that is not finite spoils its whole row of sums, which the activation may
        // hide.
        float& stray = strays_[2 * (FirstTile + i / 4) + i % 2];
        if (unit == 0 && i / 2 % 2 == 0) stray = fma(two[0], 0.F, stray);
      }
    });
    return above;
  }

  // Calls finish(first unit, sums) for each 16 units of a layer.
  template <int L, int FirstTile, int Below, class Finish>
  SMALT_INLINE void multiply(const u8* weights, const Tiles<Below>& below, const Finish& finish) {
    constexpr PackedLayer kLayer(Plan::kShape, L);
    constexpr int kSteps = kLayer.steps();
    const float2* const biases = reinterpret_cast<const float2*>(weights) + lane() % 4;
    const u8* const tiles = weights + kLayer.bias_bytes + lane() * 4 * sizeof(Pair);
    SMALT_UNROLL
    for (int unit = 0; unit < kLayer.units; unit += 16) {
      Sums sums;
      SMALT_UNROLL
      for (int i = 0; i < 8 * kTogether; i += 2) {
        const float2 bias = kLayer.bias_bytes > 0 ? biases[unit / 2 + i / 4 % 2 * 4] : float2{};
        sums[i / 8][i / 4 % 2][i % 4] = bias.x;
        sums[i / 8][i / 4 % 2][i % 4 + 1] = bias.y;
      }
      SMALT_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const u8* const own = tiles + (unit / 16 * kSteps + step) * kLayer.tile_bytes;
        Pair right[4];
        load_16_bytes(right, own);
        if constexpr (sizeof right > 16) load_16_bytes(right + 2, own + 16);
        SMALT_UNROLL
        for (int tile = 0; tile < kTogether; ++tile) {
          const Pair* const left = 16 * step < Below
                                       ? below.pair[tile] + 4 * step
                                       : inputs_[FirstTile + tile] + (4 * step - Below / 4);
          Math::add_product(sums[tile][0], left, right);
          Math::add_product(sums[tile][1], left, right + 2);
        }
      }
      finish(unit, sums);
    }
  }

  const detail::NetworkData& data_;
  Pair inputs_[2][kFeatures / 4];
  // By block of 8 outputs, the column within this lane's pair, and the quad's row.
  float results_[round_up(kOutputs, 16) / 8][2][4];
  float strays_[4] = {};  // For each of the quad's rows: zero, or NaN once it has strayed.
};

}  // namespace smalt::cuda
