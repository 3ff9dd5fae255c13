// Timing launches.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "smalt/emulator.hpp"
#include "smalt/launch.hpp"

namespace smalt {

struct KernelProfile {
  std::string name;
  std::string variant;
  std::string device;
  i64 launches = 0;
  double seconds = 0;
  GridCounts counts;  // Summed over the launches; only the emulator has any.
};

struct LaunchProfile {
  int kernel = 0;  // An index into Profile::kernels.
  int queue = 0;   // Queues are numbered as they first appear.
  LaunchShape shape;
  double start = 0;  // Seconds since the profiler began.
  double seconds = 0;
  u64 tag = 0;
};

struct Profile {
  std::vector<KernelProfile> kernels;
  std::vector<LaunchProfile> launches;
};

namespace detail {
class Recording;
}

// While it lives, times every launch of every thread by its device's own clock. Compiling and
// copying are not counted, nor are launches that fail.
class SMALT_API Profiler {
 public:
  // `tag` is called at each launch, on its thread, to say what the launch is part of.
  explicit Profiler(std::function<u64()> tag = nullptr);
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  // Waits for the launches so far.
  Profile profile() const;

 private:
  std::unique_ptr<detail::Recording> recording_;
};

}  // namespace smalt
