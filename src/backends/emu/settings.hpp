// Reading and checking the emulator's settings.
#pragma once

#include "smalt/emulator.hpp"

namespace smalt::emu {

// The defaults, changed by the SMALT_EMU_ variables.
EmulatorSettings settings_from_environment();
// Throws std::invalid_argument for a setting that is out of range.
void validate(const EmulatorSettings& settings);

}  // namespace smalt::emu
