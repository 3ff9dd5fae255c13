// The process's settings. See docs/backends.md.
#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "smalt/export.hpp"

namespace smalt {

// A switch or a count, cheap enough to read on every call. Its environment variable is read when it
// is first needed.
template <class T>
class SMALT_API Setting {
 public:
  explicit constexpr Setting(T (*initial)()) : initial_(initial) {}

  T get() const {
    long value = value_.load(std::memory_order_relaxed);
    if (value == kUnread) {
      const long initial = initial_();
      if (value_.compare_exchange_strong(value, initial)) value = initial;
    }
    return static_cast<T>(value);
  }
  void set(T value) { value_ = value; }

 private:
  static constexpr long kUnread = -1;

  T (*initial_)();
  mutable std::atomic<long> value_ = kUnread;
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
  Setting<bool> tcnn_float16;  // Modules return float16, as tinycudann's do.
  Setting<int> num_threads;    // Of the CPU.
  TextSetting cache_dir;       // Of compiled kernels.
};

// Any thread may read and change them.
SMALT_API Settings& settings();

}  // namespace smalt
