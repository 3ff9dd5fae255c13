// A network within a user's kernel, on the tensor cores; see docs/networks-in-kernels.md.
//
// A warp's 32 points are the rows of two 16-row tiles. mma.sync gives each quad of lanes two rows
// of a tile, so a quad's four rows are chosen to be its own four points: row r, of lane r, is in
// tile r / 2. Features and outputs then move only within quads, and need no shared memory.
//
// A point that strays from the precision's range is done in float32; see kernels/nn/range.hpp. A
// short one is kept, and starts again. The registers have no room to keep a long one, and local
// memory would push the weights out of the L1 cache. So it is checked after each layer instead,
// and resumes from the operands of the first that fails.
#pragma once

#include "backends/cuda/in_kernel/encoder.cuh"
#include "backends/cuda/in_kernel/operands.cuh"
#include "backends/cuda/in_kernel/pack.cuh"
#include "kernels/in_kernel/evaluator.hpp"

namespace smalt::cuda {

template <class Plan, Space Weights = Space::global>
class WarpEvaluator {
  using T = typename Plan::Operand;
  using Math = Operands<T>;
  using Pair = typename Math::Pair;
  using Point = Floats<Plan::kInputs>;
  using Portable = nn::PortableEvaluator<Plan>;
  using Progress = typename Portable::Progress;
  static constexpr int kFeatures = Plan::kShape.inputs;
  static constexpr int kOutputs = Plan::kShape.outputs;
  static constexpr int kLast = Plan::kShape.hidden_layers;
  // Both tiles share each load of the weights, if the registers hold two layers of both.
  static constexpr int kTogether = Plan::kShape.width <= (sizeof(T) == 2 ? 128 : 32) ? 2 : 1;
  static constexpr bool kResumes = Plan::kInputs > 32;

 public:
  static SMALT_INLINE Floats<kOutputs> evaluate(const detail::NetworkData& data, const Point& given,
                                                bool active) {
    Point point;  // Idle lanes all read the same entries of a grid.
    SMALT_UNROLL
    for (int i = 0; i < Plan::kInputs; ++i) point[i] = active ? given[i] : 0;
    Floats<kOutputs> outputs{};
    Progress progress;
    bool is_done = false;
    // Part of a warp cannot use the tensor cores, and must not wait for lanes that may never come.
    if (__activemask() == ~0U) {
      is_done = WarpEvaluator(data, progress).run(point, outputs);
    } else if (kResumes) {
      Portable::start(data, point, progress);
    }
    if (!is_done && active) {
      if (!kResumes) Portable::start(data, point, progress);
      outputs = Portable::finish(data, progress);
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

  SMALT_INLINE WarpEvaluator(const detail::NetworkData& data, Progress& progress)
      : data_(data), progress_(progress) {}

  // False if this lane's point has strayed.
  SMALT_INLINE bool run(const Point& point, Floats<kOutputs>& outputs) {
    float features[kFeatures];
    Plan::encode(WarpEncoder<typename Math::Real>(data_), point.value, features);
    check_features(features, nn::zero_if_finite(point));
    spread(features);
    layers_from<0, 0>(Tiles<0>{});
    if constexpr (kTogether == 1) {
      // Or the assembler would keep the first tile's weights for this one, and spill.
      __syncwarp();
      layers_from<0, 1>(Tiles<0>{});
    }

    SMALT_UNROLL
    for (int column = 0; column < kOutputs; ++column) {
      if (column % 8 < 2) target::transpose_among_lanes(results_[column / 8][column % 2]);
      outputs[column] = results_[column / 8][column % 2][column % 8 / 2];
    }
    if constexpr (!kResumes) {
      has_strayed_ |= of_own_row(strays_) + nn::zero_if_finite(outputs) != 0;
    }
    constexpr nn::Activation kActivation = Plan::kShape.output_activation;
    SMALT_UNROLL
    for (int i = 0; i < kOutputs; ++i) outputs[i] = nn::activate(kActivation, outputs[i]);
    return !has_strayed_;
  }

  static SMALT_INLINE float of_own_row(const float (&rows)[4]) {
    const bool odd = lane() % 2 == 1;
    return lane() % 4 < 2 ? (odd ? rows[1] : rows[0]) : (odd ? rows[3] : rows[2]);
  }

  // `spoiled` is NaN if an input is not finite, which no feature need show.
  SMALT_INLINE void check_features(const float (&features)[kFeatures], float spoiled) {
    float largest = 0;
    SMALT_UNROLL
    for (const float feature : features) largest = fmaxf(largest, abs(feature));
    // Only plain inputs without the padding's ones can all be too small for float16.
    constexpr bool kMayBeTiny = is_same<T, Half> && Plan::kInputs == kFeatures;
    has_strayed_ = spoiled != 0 || (kMayBeTiny && nn::is_tiny(largest));
    if constexpr (kResumes) {
      constexpr float kRoundsToInfinity = is_same<T, Half> ? 65520.F : 0x1.ffp127F;
      has_strayed_ |= largest >= kRoundsToInfinity;
      if (has_strayed_) {
        progress_.layer = 0;
        SMALT_UNROLL
        for (int i = 0; i < kFeatures; ++i) progress_.features[i] = features[i] + spoiled;
      }
      __syncwarp();
    }
  }

  // Notes the operands of a layer for the points that first stray in it, as `strays_` tells. Each
  // lane has seen only its own columns.
  template <int L, int FirstTile, int Below>
  SMALT_INLINE void check_layer(int layer, const Tiles<Below>& below) {
    if (__all_sync(~0U, strays_[0] + strays_[1] + strays_[2] + strays_[3] == 0)) [[likely]] {
      return;
    }
    target::transpose_among_lanes(strays_);
    const bool is_first = !has_strayed_ && strays_[0] + strays_[1] + strays_[2] + strays_[3] != 0;
    SMALT_UNROLL
    for (float& stray : strays_) stray = 0;
    has_strayed_ |= is_first;
    if (is_first) progress_.layer = layer;
    gather<Below>(below.pair, is_first, progress_.values);
    if constexpr (L == 0 || Plan::kShape.skips >> min(L, 63) != 0) {
      gather<kFeatures>(inputs_ + FirstTile, is_first, progress_.features);
    }
  }

  // The reverse of spread(), for the lanes that want their row. Without `volatile`, the compiler
  // would hold the row in registers throughout a loop over layers.
  template <int Columns, int Pairs>
  static SMALT_INLINE void gather(const Pair (*tiles)[Pairs], bool is_wanted, volatile float* row) {
    SMALT_UNROLL
    for (int first = 0; first < Columns; first += 8) {
      Pair pairs[4];
      SMALT_UNROLL
      for (int i = 0; i < 4; ++i) pairs[i] = tiles[i / 2 % kTogether][first / 4 + i % 2];
      target::transpose_among_lanes(pairs);
      SMALT_UNROLL
      for (int i = 0; i < 8; ++i) {
        if (is_wanted) row[first + i] = Math::value(pairs[i / 2], i % 2);
      }
    }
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
    const u8* const weights =
        kOffset +
        (Weights == Space::shared ? target::shared_memory + data_.staged_at : data_.packed.data());
    if constexpr (L == kLast) {
      multiply<L, FirstTile>(weights, below, [&](int unit, const Sums& sums) {
        SMALT_UNROLL
        for (int i = 0; i < 8 * kTogether; ++i) {
          const int row = 2 * (FirstTile + i / 8) + i / 2 % 2;
          const float sum = sums[i / 8][i / 4 % 2][i % 4];
          results_[unit / 8 + i / 4 % 2][i % 2][row] = sum;
          if constexpr (kResumes) strays_[row] = fma(sum, 0.F, strays_[row]);
        }
      });
      if constexpr (kResumes) check_layer<L, FirstTile>(L, below);
    } else if constexpr (constexpr int kRepeats = repeats(L); kRepeats > 1) {
#pragma unroll 1
      for (int i = 0; i < kRepeats; ++i) {
        below = hidden<L, FirstTile>(L + i, weights + i * kBytes, below);
      }
      layers_from<L + kRepeats, FirstTile>(below);
    } else {
      layers_from<L + 1, FirstTile>(hidden<L, FirstTile>(L, weights, below));
    }
  }

  // `layer` is L, or a later one of its shape.
  template <int L, int FirstTile, int Below>
  SMALT_INLINE auto hidden(int layer, const u8* weights, const Tiles<Below>& below) {
    constexpr nn::Activation kActivation = Plan::kShape.activation;
    Tiles<PackedLayer(Plan::kShape, L).units> above;
    Pair spoiled[2 * kTogether] = {};
    multiply<L, FirstTile>(weights, below, [&](int unit, const Sums& sums) {
      SMALT_UNROLL
      for (int i = 0; i < 4 * kTogether; ++i) {
        const float* const two = &sums[i / 4][i / 2 % 2][i % 2 * 2];
        const Pair pair = Math::template activated<kActivation>(two[0], two[1]);
        above.pair[i / 4][unit / 4 + i % 4] = pair;
        const int row = 2 * (i / 4) + i % 2;
        if constexpr (kResumes) {
          spoiled[row] = Math::spoil(spoiled[row], pair);
        } else if (unit == 0 && i / 2 % 2 == 0) {
          // An operand that is not finite spoils its whole row of sums, which the activation may
          // hide.
          strays_[2 * FirstTile + row] = fma(two[0], 0.F, strays_[2 * FirstTile + row]);
        }
      }
    });
    if constexpr (kResumes) {
      SMALT_UNROLL
      for (int row = 0; row < 2 * kTogether; ++row) {
        strays_[2 * FirstTile + row] = Math::value(spoiled[row], 0) + Math::value(spoiled[row], 1);
      }
      check_layer<L, FirstTile>(layer, below);
    }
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
        load_16_bytes<Weights>(right, own);
        if constexpr (sizeof right > 16) load_16_bytes<Weights>(right + 2, own + 16);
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
  Progress& progress_;  // Written only when this lane's point strays, and if it is to resume.
  bool has_strayed_ = false;
  Pair inputs_[2][kFeatures / 4];
  // By block of 8 outputs, the column within this lane's pair, and the quad's row.
  float results_[round_up(kOutputs, 16) / 8][2][4];
  float strays_[4] = {};  // For each of the quad's rows: zero, or NaN once it has strayed.
};

}  // namespace smalt::cuda
