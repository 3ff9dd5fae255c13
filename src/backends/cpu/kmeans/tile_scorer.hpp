// The microkernel for AMX. It multiplies bfloat16 copies of the points, 16 centres at a time.
#pragma once

#include "backends/cpu/kmeans/scorers.hpp"
#include "backends/cpu/linalg/tiles.hpp"

namespace smalt::cpu {

// A word holds two columns, as in IntegerScorer. The panel's words are the right operand as they
// lie, and the left one is a block of centres, so a tile of sums has a row in each lane.
class TileScorer : public ScorerShape<float> {
 public:
  static constexpr i64 kFewestColumns = 2 * kTileSide;  // The padded words then fit in the panel.
  static constexpr i64 kMostColumns = 1 << 12;

  static bool serves(const DeviceInfo& device, i64 columns) {
    return columns >= kFewestColumns && columns <= kMostColumns &&
           matrix_unit(device) == MatrixUnit::tiles;
  }

  // A block has a tile for each 32 columns, and then a line for each of the Notes.
  static constexpr i64 run_size(i64 columns) { return (words(columns) + kNotes) * kCentres; }

  // Products are exact, and each sum is rounded to nearest, in whatever order. `rounding` is the
  // worst case, which is over twice the usual one, so the residuals are measured too.
  static kmeans::FilterBound<float> bound(i64 columns) {
    const auto native = kmeans::FilterBound<float>::native(columns);
    auto bound =
        kmeans::FilterBound<float>::of(native.accumulation, kRounding, kFloor, native.range);
    // These residuals are larger than the float16 ones that kNormGrowthFromRounding allows for.
    bound.root_accumulation += kRounding;
    return bound;
  }

  // Converts a run from NativeScorer's form, which it overwrites, and puts it in its block.
  static void round_run(float* from, i64 columns, i64 run, float* blocks) {
    float* const block = blocks + run / kRunsPerBlock * block_size(columns);
    const i64 place = run % kRunsPerBlock * kCentres;
    float* const notes = block + words(columns) * kTileSide + place;
    float* const norms = notes + kNorm * kTileSide;
    round<kCentres>(from, columns, norms, notes + kResidual * kTileSide);
    for (int c = 0; c < kCentres; ++c) {
      // Padding is all zeros, and keeps its score.
      const float half = from[columns * kCentres + c];
      notes[kHalfSquare * kTileSide + c] =
          norms[c] == 0 && half > 1 ? half : norms[c] * norms[c] / 2;
      for (i64 first = 0; first < words(columns); first += kTileSide) {
        float* const line = block + (first + place + c) * kTileSide;
        for (int i = 0; i < kTileSide; ++i) line[i] = from[(first + i) * kCentres + c];
      }
    }
  }

  static kmeans::CentreExtremes<float> extremes(View<const float> blocks, i64 columns) {
    kmeans::CentreExtremes<float> most{};
    for (i64 first = 0; first < blocks.size(); first += block_size(columns)) {
      const float* const notes = &blocks[first + words(columns) * kTileSide];
      for (int c = 0; c < kTileSide; ++c) {
        most = {max(most.norm, kSumSlack * notes[kNorm * kTileSide + c]),
                max(most.residual, notes[kResidual * kTileSide + c])};
      }
    }
    return most;
  }

  explicit TileScorer(bool is_used) : scope_(is_used ? MatrixUnit::tiles : MatrixUnit::vectors) {}

  // Rounds it in place, and measures the rows' copies.
  SMALT_OUTLINED void round_panel(float* panel, i64 columns, float* norms, float* residuals) {
    round<kRows>(panel, columns, norms, residuals);
    stored_ = nullptr;
    in_tiles_ = nullptr;
  }

  // The first run of a block stores the whole block's sums. It then starts on the next block, so
  // that the matrix unit works while the vector units take the minima.
  SMALT_INLINE void score(const float* panel, i64 columns, View<const float> blocks, i64 run,
                          float* slots, float* least) {
    const i64 size = block_size(columns);
    const i64 first = run / kRunsPerBlock * size;
    const float* const block = &blocks[first];
    if (block != stored_) {
      if (block != in_tiles_) multiply(panel, columns, block);
      for_each_tile(
          [&]<int Tile>() { tiles_.store<kSums + Tile>(sums_[0] + Tile * kTileSide, kPitch); });
      stored_ = block;
      if (first + size < blocks.size()) multiply(panel, columns, block + size);
    }
    const i64 place = run % kRunsPerBlock * kCentres;
    const float* const halves = block + (words(columns) + kHalfSquare) * kTileSide + place;
    const auto* const sums = sums_ + place;
    keep_minima([&](int c, int v) { return load(sums[c] + v * kLanes<float>) + halves[c]; }, slots,
                least);
  }

 private:
  enum Notes : u8 { kNorm, kResidual, kHalfSquare, kNotes };

  // With narrower vectors than AMX comes with, the last tile reads lanes that are not used.
  static constexpr int kTiles = ceil_div(kRows, kTileSide);
  static constexpr int kPitch = kTiles * kTileSide;
  static constexpr int kRunsPerBlock = kTileSide / kCentres;
  // The registers. The left operand has two by turns, so that a load need not wait for a product.
  static constexpr int kSums = 0;
  static constexpr int kRight = 3;
  static constexpr int kLeft = 6;

  // bfloat16's own rounding, and two in float32 before it.
  static constexpr float kRounding = 0x1p-8F * (1 + 1.0F / 64);
  // Covers the squares that underflow in a measured residual, and the subnormals that AMX drops.
  static constexpr float kFloor = 0x1p-50F;
  // Covers the float32 sum in a measured length.
  static constexpr float kSumSlack = 1.01F;

  static constexpr i64 words(i64 columns) { return round_up(columns, 2 * kTileSide) / 2; }
  static constexpr i64 block_size(i64 columns) { return run_size(columns) * kRunsPerBlock; }

  template <int Tile = 0, class Body>
  static SMALT_INLINE void for_each_tile(const Body& body) {
    body.template operator()<Tile>();
    if constexpr (Tile + 1 < kTiles) for_each_tile<Tile + 1>(body);
  }

  SMALT_INLINE void multiply(const float* panel, i64 columns, const float* block) {
    in_tiles_ = block;
    const float* const end = block + words(columns) * kTileSide;
    const auto step = [&]<int Left>() __attribute__((always_inline)) {
      tiles_.load<Left>(block, kTileSide);
      for_each_tile([&]<int Tile>() {
        tiles_.load<kRight + Tile>(panel + Tile * kTileSide, kRows);
        tiles_.multiply_add<kSums + Tile, Left, kRight + Tile>();
      });
      panel += kTileSide * kRows;
      block += kTileSide * kTileSide;
    };
    for_each_tile([&]<int Tile>() { tiles_.clear<kSums + Tile>(); });
    while (block != end) {
      step.template operator()<kLeft>();
      if (block != end) step.template operator()<kLeft + 1>();
    }
  }

  // Turns `Width` interleaved points into words, in place, and gives the norm and the residual of
  // each copy. A point that is huge or NaN gets a norm that is not finite.
  template <int Width>
  static SMALT_INLINE void round(float* values, i64 columns, float* norms, float* residuals) {
    static constexpr float kZeros[Width] = {};
    constexpr float kSplitter = 0x1p16F + 1;  // Veltkamp's, for the upper 8 of 24 bits.
    float squares[Width] = {};
    float errors[Width] = {};
    for (i64 word = 0; word < words(columns); ++word) {
      const float* const even = 2 * word < columns ? values + 2 * word * Width : kZeros;
      const float* const odd = 2 * word + 1 < columns ? even + Width : kZeros;
      u32 pairs[Width];
      SMALT_VECTORISE
      for (int i = 0; i < Width; ++i) {
        const auto rounded = [&](float value) {
          const float spread = value * kSplitter;
          const float copy = spread - (spread - value);
          squares[i] = smalt::multiply_add(copy, copy, squares[i]);
          errors[i] = smalt::multiply_add(value - copy, value - copy, errors[i]);
          return bit_cast<u32>(copy);
        };
        const u32 low = rounded(even[i]);
        pairs[i] = low >> 16 | (rounded(odd[i]) & 0xffff0000U);
      }
      std::memcpy(values + word * Width, pairs, sizeof pairs);
    }
    for (int i = 0; i < Width; ++i) {
      norms[i] = sqrt(squares[i]);
      // The points were rounded twice at most on their way into the frame.
      residuals[i] = kSumSlack * sqrt(errors[i]) + 2 * kmeans::Real<float>::kEpsilon * norms[i];
    }
  }

  alignas(64) float sums_[kTileSide][kPitch];
  const float* stored_ = nullptr;    // The block whose sums those are.
  const float* in_tiles_ = nullptr;  // The block that was multiplied last.
  TileScope scope_;
  [[no_unique_address]] Tiles tiles_;
};

}  // namespace smalt::cpu
