#include "backends/emu/settings.hpp"

#include <limits>

#include "smalt/backend/environment.hpp"
#include "smalt/error.hpp"

namespace smalt::emu {
namespace {

constexpr int kLongestSide = 32;
constexpr i64 kLargestScratchpad = 16 << 20;

bool has_valid_grid(const EmulatorSettings& settings) {
  const auto fits = [](int side) { return side >= 1 && side <= kLongestSide; };
  return fits(settings.columns) && fits(settings.rows);
}

}  // namespace

EmulatorSettings settings_from_environment() {
  EmulatorSettings settings;
  if (const auto tiles = backend::environment("SMALT_EMU_TILES")) {
    std::istringstream text(*tiles);
    if (!(text >> settings.columns && text.get() == 'x' && text >> settings.rows && text.eof()) ||
        !has_valid_grid(settings)) {
      throw std::invalid_argument(concat("SMALT_EMU_TILES is '", *tiles,
                                         "'; set it to a grid from 1x1 to 32x32, such as 16x8"));
    }
  }
  settings.scratchpad_bytes =
      backend::environment_integer("SMALT_EMU_SCRATCH", 0, kLargestScratchpad)
          .value_or(settings.scratchpad_bytes);
  settings.seed = backend::environment_integer("SMALT_EMU_SEED", 0, std::numeric_limits<i64>::max())
                      .value_or(settings.seed);
  if (backend::environment("SMALT_EMU_CHECKS")) {
    settings.checks = backend::environment_flag("SMALT_EMU_CHECKS");
  }
  return settings;
}

void validate(const EmulatorSettings& settings) {
  if (!has_valid_grid(settings)) {
    throw std::invalid_argument(concat("emu cannot have ", settings.columns, "x", settings.rows,
                                       " tiles; choose a grid from 1x1 to 32x32"));
  }
  if (settings.scratchpad_bytes < 0 || settings.scratchpad_bytes > kLargestScratchpad) {
    throw std::invalid_argument(concat("emu cannot have a scratchpad of ",
                                       settings.scratchpad_bytes, " bytes; choose from 0 to ",
                                       kLargestScratchpad));
  }
  if (settings.seed < 0) {
    throw std::invalid_argument(concat("emu's seed is ", settings.seed, "; choose 0 or more"));
  }
}

}  // namespace smalt::emu
