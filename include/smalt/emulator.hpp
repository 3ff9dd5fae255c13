// The controls of the "emu" device: Device("emu").extension<Emulator>(). See docs/emulator.md.
#pragma once

#include <vector>

#include "smalt/kernel/types.hpp"

namespace smalt {

struct EmulatorSettings {
  int columns = 4;  // Of tiles; a tile's rank is row * columns + column.
  int rows = 4;
  i64 scratchpad_bytes = 4096;
  i64 seed = 0;        // Any but zero shuffles the order of groups and tiles.
  bool checks = true;  // For races and uninitialised reads. The other checks are always on.
};

// Accesses count elements of views, in device memory and the scratchpad alike.
struct TileCounts {
  i64 loads = 0;
  i64 stores = 0;
  i64 atomics = 0;
  i64 barriers = 0;  // Collectives included.
};

struct GridCounts {
  int columns = 0;
  std::vector<TileCounts> tiles;  // By rank, summed over a launch's groups.
};

class Emulator {
 public:
  static constexpr const char* kName = "smalt::Emulator";

  virtual EmulatorSettings settings() const = 0;
  // Applies to the whole process, and keeps buffers. Make models afterwards: they plan for a grid.
  virtual void configure(const EmulatorSettings& settings) = 0;
  // Of the calling thread's latest launch.
  virtual GridCounts last_counts() const = 0;
  // Whether that launch wrote all of a value in device memory. True if the checks are off.
  virtual bool last_launch_wrote(const void* value, i64 bytes) const = 0;

 protected:
  ~Emulator() = default;
};

}  // namespace smalt
