#include "nn/encoding/grid_layout.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

#include "smalt/backend/environment.hpp"
#include "smalt/error.hpp"

namespace smalt::nn {
namespace {

constexpr int kMaxResolution = 1 << 24;

enum class Hash : u8 { coherent_prime, prime, reversed_prime, base_convert, random };

using PerAxis = std::vector<double>;

double product(const PerAxis& values) {
  return std::accumulate(values.begin(), values.end(), 1.0, std::multiplies{});
}

int read_level_count(const Config& config, int features, i64 fallback) {
  for (const char* key : {"n_features", "n_grid_features"}) {
    if (!config.has(key)) continue;
    if (config.has("n_levels")) config.reject(key, "give either it or n_levels");
    const i64 total = config.integer(key, 0, features, i64{kMaxLevels} * features);
    if (total % features != 0) config.reject(key, concat("give a multiple of ", features));
    config.forget(key);
    fallback = total / features;
    break;
  }
  return static_cast<int>(config.integer("n_levels", fallback, 1, kMaxLevels));
}

bool read_old_indexing(const Config& config) {
  // A model file names its indexing, so the environment has no say in how it loads.
  const std::string fallback =
      config.has("indexing") ? "2.0" : backend::environment("SMALT_GRID_INDEXING").value_or("2.0");
  if (fallback != "2.0" && fallback != "1.x") {
    throw std::invalid_argument(
        concat("SMALT_GRID_INDEXING is '", fallback, "'; choose from 2.0, 1.x"));
  }
  return config.choice<bool>("indexing", fallback, {{"2.0", false}, {"1.x", true}});
}

// Each step is rounded to the nearest float32. If `snap`, a result that misses a whole number only
// through that rounding becomes the number, as some maths libraries happen to make it.
float level_scale(int level, i64 base, float growth, bool snap) {
  const float exponent = static_cast<float>(level) * static_cast<float>(std::log2(double{growth}));
  const float cells = static_cast<float>(std::exp2(double{exponent})) * static_cast<float>(base);
  const bool nearly_whole = std::abs(cells - std::round(cells)) <= 2e-6F * cells;
  return (snap && nearly_whole ? std::round(cells) : cells) - 1;
}

struct Resolutions {
  std::vector<PerAxis> scales;  // Of each level: the cells between the bounds, one less than it.
  double tile_entries;
};

Resolutions read_progression(const Config& config, int dims, int features, GridType type) {
  const int count = read_level_count(config, features, 16);
  const i64 base = config.integer("base_resolution", 16, 1, kMaxResolution);
  const float to_256 = std::exp(std::log(256 / static_cast<float>(base)) /
                                static_cast<float>(std::max(count - 1, 1)));
  const float growth =
      config.real("per_level_scale", type == GridType::dense ? to_256 : 2, {1e-8F});
  const bool snap = config.flag("snap_resolutions", false);
  Resolutions resolutions{.tile_entries = std::pow(base, dims)};
  for (int index = 0; index < count; ++index) {
    const float scale = level_scale(index, base, growth, snap);
    if (!(scale > -1 && scale < 0x1p60F)) {
      config.reject("per_level_scale", concat("level ", index, " would have resolution ", scale + 1,
                                              "; use a scale nearer 1, or fewer levels"));
    }
    resolutions.scales.emplace_back(dims, scale);
  }
  return resolutions;
}

Resolutions read_listed(const Config& config, int dims, int features) {
  constexpr const char* kKey = "level_resolutions";
  std::vector<PerAxis> listed = config.points(kKey, dims);
  if (listed.empty() || listed.size() > kMaxLevels) {
    config.reject(kKey, concat("list 1 to ", kMaxLevels, " levels"));
  }
  if (const int count = read_level_count(config, features, std::ssize(listed));
      count != std::ssize(listed)) {
    config.reject(kKey, concat("it lists ", listed.size(), " levels, and n_levels is ", count,
                               "; make them agree, or leave n_levels out"));
  }
  const double tile_entries = product(listed.front());
  for (PerAxis& level : listed) {
    for (double& resolution : level) {
      if (resolution != std::floor(resolution) || resolution < 1 || resolution > kMaxResolution) {
        config.reject(kKey, concat("give whole numbers from 1 to ", kMaxResolution));
      }
      resolution -= 1;
    }
  }
  return {std::move(listed), tile_entries};
}

struct InputBounds {
  GridOrigin origin;
  PerAxis extent;
};

// The bounds are rounded to float32, as the inputs are.
InputBounds read_bounds(const Config& config, int dims) {
  constexpr const char* kKey = "input_bounds";
  constexpr double kLargest = 1e18;  // Then no scale overflows or underflows, nor does its square.
  constexpr double kLeastExtent = 1e-11;
  InputBounds bounds{.extent = PerAxis(dims, 1)};
  if (!config.has(kKey)) return bounds;
  const std::vector<PerAxis> corners = config.points(kKey, dims);
  if (corners.size() != 2) config.reject(kKey, "give two items: the lower bounds, then the upper");
  for (int d = 0; d < dims; ++d) {
    if (std::max(std::abs(corners[0][d]), std::abs(corners[1][d])) > kLargest) {
      config.reject(kKey, concat("give bounds between ", -kLargest, " and ", kLargest));
    }
    bounds.origin.at[d] = static_cast<float>(corners[0][d]);
    bounds.extent[d] = double{static_cast<float>(corners[1][d])} - bounds.origin.at[d];
    if (bounds.extent[d] < kLeastExtent) {
      config.reject(kKey, concat("the upper bound of input ", d,
                                 " must be above its lower one, in "
                                 "float32 and by at least ",
                                 kLeastExtent));
    }
  }
  return bounds;
}

void use_hash(GridLevel& level, Hash hash, int dims) {
  constexpr std::array<u32, kMaxGridDims> kPrimes{1958374283, 2654435761, 805459861, 3674653429,
                                                  2097192037, 1434869437, 2165219737};
  constexpr u32 kBase = 2531011;
  using enum GridLevel::Mixing;
  level.mixing = hash == Hash::random ? random : hash == Hash::base_convert ? sum : exclusive_or;
  u32 power = 1;
  for (int d = dims - 1; d >= 0; --d) {
    power *= kBase;
    level.factor[d] = hash == Hash::base_convert     ? power
                      : hash == Hash::reversed_prime ? kPrimes.at(kMaxGridDims - 1 - d)
                                                     : kPrimes.at(d);
  }
  if (hash == Hash::coherent_prime) level.factor[0] = 1;
}

// Sets row-major strides, and tells whether they need more entries than the level has. Version 1.x
// stopped once the stride passed the level's size, and judged by a stride that may have wrapped.
bool use_strides(GridLevel& level, const PerAxis& resolution, bool old_indexing) {
  level.mixing = GridLevel::Mixing::sum;
  u32 stride = 1;
  for (int d = 0; d < std::ssize(resolution) && !(old_indexing && stride > level.entries); ++d) {
    level.factor[d] = stride;
    stride *= static_cast<u32>(std::fmod(resolution[d], 0x1p32));
  }
  return (old_indexing ? stride : product(resolution)) > level.entries;
}

}  // namespace

GridLayout::GridLayout(const Config& config, int inputs, GridType default_type)
    : dims(inputs),
      features(static_cast<int>(config.integer("n_features_per_level", 2, 1, kMaxGridFeatures))),
      interpolation(config.choice<Interpolation>("interpolation", "Linear",
                                                 {{"Nearest", Interpolation::nearest},
                                                  {"Linear", Interpolation::linear},
                                                  {"Smoothstep", Interpolation::smoothstep}})),
      stochastic(config.flag("stochastic_interpolation", false) &&
                 interpolation != Interpolation::nearest) {
  if (dims > kMaxGridDims) {
    config.reject("otype", concat("it takes 1 to ", kMaxGridDims, " input dimensions, not ", dims));
  }
  if (!std::has_single_bit(static_cast<u32>(features))) {
    config.reject("n_features_per_level", "choose from 1, 2, 4, 8");
  }
  config.record("otype", "Grid");
  const auto type = config.choice<GridType>(
      "type", std::array{"Hash", "Dense", "Tiled"}.at(static_cast<int>(default_type)),
      {{"Hash", GridType::hash},
       {"Dense", GridType::dense},
       {"Tiled", GridType::tiled},
       {"Tile", GridType::tiled}});
  const auto hash = config.choice<Hash>("hash", "CoherentPrime",
                                        {{"CoherentPrime", Hash::coherent_prime},
                                         {"Prime", Hash::prime},
                                         {"ReversedPrime", Hash::reversed_prime},
                                         {"BaseConvert", Hash::base_convert},
                                         {"Rng", Hash::random}});
  const Resolutions resolutions = config.has("level_resolutions")
                                      ? read_listed(config, dims, features)
                                      : read_progression(config, dims, features, type);
  const InputBounds bounds = read_bounds(config, dims);
  origin = bounds.origin;
  const auto table_bits = static_cast<int>(config.integer("log2_hashmap_size", 19, 0, 31));
  const bool old_indexing = read_old_indexing(config);
  const bool indexing_chosen =
      config.has("indexing") || backend::environment("SMALT_GRID_INDEXING");

  const double most_entries = type == GridType::hash    ? std::ldexp(1, table_bits)
                              : type == GridType::tiled ? resolutions.tile_entries
                                                        : INFINITY;
  for (const PerAxis& scale : resolutions.scales) {
    PerAxis resolution(dims);
    for (int d = 0; d < dims; ++d) resolution[d] = std::ceil(scale[d]) + 1;
    const auto dense = static_cast<i64>(std::min(product(resolution), 0x1p31 - 1));
    const auto size =
        static_cast<u32>(std::min(static_cast<double>(round_up(dense, 8)), most_entries));
    const auto make_level = [&](bool old) {
      GridLevel level{levels.empty() ? 0 : entries(), size};
      for (int d = 0; d < dims; ++d)
        level.scale[d] = static_cast<float>(scale[d] / bounds.extent[d]);
      if (use_strides(level, resolution, old) && type == GridType::hash) {
        use_hash(level, hash, dims);
      }
      return level;
    };
    const GridLevel level = make_level(old_indexing);
    const GridLevel other = make_level(!old_indexing);
    indexing_is_ambiguous |= !indexing_chosen && (level.mixing != other.mixing ||
                                                  !std::ranges::equal(level.factor, other.factor));
    levels.push_back(level);
  }
}

}  // namespace smalt::nn
