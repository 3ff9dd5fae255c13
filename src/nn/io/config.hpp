// Reading tiny-cuda-nn's JSON configs, with errors that name the key.
#pragma once

#include <initializer_list>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "smalt/kernel/types.hpp"

namespace smalt::nn {

struct Bounds {
  float lowest = std::numeric_limits<float>::lowest();
  float highest = std::numeric_limits<float>::max();
};
inline constexpr Bounds kNotNegative{0};
inline constexpr Bounds kFraction{0, 1};
inline constexpr Bounds kBelowOne{0, 1 - 0x1p-24F};

// A handle to one JSON object. A null value counts as absent. Each read also records the value that
// it settled on, so that the whole config can be written back with its defaults filled in.
class Config {
 public:
  static constexpr std::size_t kMaxBytes = 1 << 20;

  // Takes UTF-8, with comments and trailing commas. `section` names the part of a model's config
  // that the text is, if any: it starts the keys in messages, and other parts are refused.
  static Config parse(std::string_view text, const std::string& section = "",
                      std::size_t max_bytes = kMaxBytes);
  // The same for a model's whole config.
  static Config parse_whole(std::string_view text);

  // Reading it records nothing here.
  Config unread_copy() const;

  bool has(const std::string& key) const;
  // Empty if absent.
  Config member(const std::string& key) const;
  // Must be present, with at least one object.
  std::vector<Config> list(const std::string& key) const;

  i64 integer(const std::string& key, i64 fallback, i64 lowest, i64 highest) const;
  float real(const std::string& key, float fallback, Bounds bounds = {}) const;
  bool flag(const std::string& key, bool fallback) const;

  bool is_list(const std::string& key) const;
  // A list of whole numbers. If it is absent, it is empty and nothing is recorded.
  std::vector<i64> integers(const std::string& key, i64 lowest, i64 highest) const;
  // The same for a list of points with `dims` coordinates. One number stands for them all.
  std::vector<std::vector<double>> points(const std::string& key, int dims) const;

  template <class T>
  struct Option {
    std::string_view name;
    T value;
  };
  // Names match whatever their case, spaces, hyphens and underscores.
  template <class T>
  T choice(const std::string& key, std::string_view fallback,
           std::initializer_list<Option<T>> options) const {
    std::vector<std::string_view> names;
    for (const Option<T>& option : options) names.push_back(option.name);
    return options.begin()[choose(key, fallback, names)].value;
  }
  bool names(const std::string& key, std::string_view name) const;

  // Replaces what was recorded for a key, or removes it.
  void record(const std::string& key, std::string_view name) const;
  void forget(const std::string& key) const;
  std::string resolved() const;

  // "KEY is VALUE".
  std::string describe(const std::string& key) const;
  // Throws "KEY is VALUE; `remedy`".
  [[noreturn]] void reject(const std::string& key, const std::string& remedy) const;
  // Of unknown keys, here or below, that are nearly one which was asked for.
  void warn_of_typos() const;

 private:
  struct Node;

  explicit Config(std::shared_ptr<Node> node) : node_(std::move(node)) {}
  std::size_t choose(const std::string& key, std::string_view fallback,
                     std::span<const std::string_view> names) const;

  std::shared_ptr<Node> node_;
};

}  // namespace smalt::nn
