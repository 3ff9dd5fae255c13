// The process's settings. See docs/backends.md.
#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "smalt/export.hpp"

namespace smalt {

// A switch or a count. Until it is given a value, its environment variable decides.
template <class T>
class SMALT_API Setting {
 public:
  // One that a hot path asks for reads its variable once, when it is first needed.
  enum class Read : bool { once, each_time };

  explicit constexpr Setting(T (*from_environment)(), Read read = Read::once)
      : from_environment_(from_environment), read_(read) {}

  T get() const {
    if (const std::optional<T> value = given()) return *value;
    if (read_ == Read::each_time) return from_environment_();
    if (default_ == kNone) default_ = from_environment_();
    return static_cast<T>(default_);
  }
  std::optional<T> given() const {
    const long value = given_;
    return value == kNone ? std::nullopt : std::optional(static_cast<T>(value));
  }
  void set(std::optional<T> value) { given_ = value ? long{*value} : kNone; }

 private:
  static constexpr long kNone = -1;

  T (*from_environment_)();
  Read read_;
  std::atomic<long> given_ = kNone;
  mutable std::atomic<long> default_ = kNone;
};

// Text, which is empty if it is not set. Until it is given a value, its variable is read at each
// use.
class SMALT_API TextSetting {
 public:
  explicit TextSetting(const char* variable) : variable_(variable) {}

  std::string get() const;
  // The value given, if any. Setting none returns to the variable.
  std::optional<std::string> given() const;
  void set(std::optional<std::string> value);

 private:
  const char* variable_;
  std::optional<std::string> given_;
};

struct Settings {
  Setting<bool> strict;          // A fallback to scikit-learn or to PyTorch's CPU is an error.
  Setting<bool> portable;        // The portable kernels run in place of the tuned ones.
  Setting<bool> trace;           // Each launch is printed.
  Setting<bool> verify;          // The PyTorch device checks each operator against PyTorch's CPU.
  Setting<bool> print_compiled;  // torch.compile prints the source that it generates.
  Setting<bool> cuda_mma_sync;   // Hopper runs the kernels of the other GPUs.
  Setting<bool> tcnn_float16;    // Modules return float16, as tinycudann's do.
  Setting<int> num_threads;      // Of the CPU.
  TextSetting cache_dir;         // Of compiled kernels.
  TextSetting kmeans_memory;     // The most that a KMeans call takes of a device, such as "8G".
};

// Any thread may read and change them.
SMALT_API Settings& settings();

}  // namespace smalt
