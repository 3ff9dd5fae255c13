#include "nn/io/config_placement.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "smalt/error.hpp"

namespace smalt::nn {
namespace {

constexpr std::array<std::string_view, 4> kSections{"encoding", "network", "loss", "optimizer"};

bool is_section(std::string_view key) { return std::ranges::count(kSections, key) > 0; }

// The section that reads a key, for the keys that give one away. Empty for others.
std::string_view home_of(std::string_view key) {
  const auto among = [&](std::initializer_list<std::string_view> keys) {
    return std::ranges::count(keys, key) > 0;
  };
  if (among({"n_levels", "n_features_per_level", "log2_hashmap_size", "base_resolution",
             "per_level_scale", "level_resolutions", "input_bounds", "n_frequencies", "n_bins"})) {
    return "encoding";
  }
  if (among({"n_neurons", "n_hidden_layers", "activation", "output_activation", "skip_connections",
             "sine_frequency"})) {
    return "network";
  }
  return among({"learning_rate", "beta1", "beta2", "l2_reg"}) ? "optimizer" : "";
}

bool has(const Json& config, std::string_view key) {
  return config.contains(key) && !config.at(key).is_null();
}

bool has_a_section(const Json& config) {
  return std::ranges::any_of(kSections, [&](std::string_view key) { return has(config, key); });
}

[[noreturn]] void refuse(const std::string& key, const Json& value, const std::string& remedy) {
  throw std::invalid_argument(concat(key, " is ", excerpt(value), "; ", remedy));
}

void refuse_parent(const Json& config, const std::string& prefix) {
  if (!config.contains("parent") || !config.at("parent").is_string()) return;
  refuse(prefix + "parent", config.at("parent"),
         "a parent is read only from Python, at the top of a config; merge it in by hand");
}

// `whole` is the model's config that holds this section, or null.
void check_section(const Json& config, std::string_view section, const std::string& path,
                   const Json* whole) {
  if (!config.is_object()) return;
  refuse_parent(config, path + ".");
  bool speaks_for_itself = has(config, "otype");
  for (const auto& [key, value] : config.items()) speaks_for_itself |= home_of(key) == section;

  for (const auto& [key, value] : config.items()) {
    const std::string_view home = home_of(key);
    const bool lost = whole != nullptr && !has(*whole, key);
    if (is_section(key) && value.is_object() && (key == section || lost || !speaks_for_itself)) {
      refuse(concat(path, ".", key), value,
             concat("that is a section of a whole config, but only the ", section,
                    "'s own keys belong here"));
    }
    // tiny-dpcpp-nn's configs tell the optimizer the network's depth.
    const bool hint = section == "optimizer" && key == "n_hidden_layers";
    if (!speaks_for_itself && !home.empty() && !hint) {
      refuse(concat(path, ".", key), value, concat("it belongs in the ", home, "'s config"));
    }
  }

  if (!has(config, "nested")) return;
  const Json& nested = config.at("nested");
  if (!has(config, "otype")) {
    refuse(path + ".nested", nested, R"(add an "otype" beside it that takes one)");
  }
  check_section(nested, section, path + ".nested", whole);
  for (std::size_t i = 0; nested.is_array() && i < nested.size(); ++i) {
    check_section(nested[i], section, concat(path, ".nested[", i, "]"), whole);
  }
}

}  // namespace

void check_placement(const Json& config) {
  refuse_parent(config, "");
  // That is the name of an encoding with a network, whose config has the same shape as a model's.
  if (has(config, "otype") && config.at("otype") != "NetworkWithInputEncoding") {
    refuse("otype", config.at("otype"),
           R"(that is one section of a config; put it under "encoding", "network", "loss" or )"
           R"("optimizer")");
  }
  const bool all_defaults = !has_a_section(config);
  for (const auto& [key, value] : config.items()) {
    const std::string_view home = home_of(key);
    if (is_section(key)) {
      check_section(value, key, key, &config);
    } else if (!home.empty() && !has(config, home)) {
      refuse(key, value, concat("put it under \"", home, "\""));
    } else if (all_defaults && (has_a_section(value) || has(value, "otype"))) {
      refuse(excerpt(key), value,
             R"(a model reads only "encoding", "network", "loss" and "optimizer", at the top)");
    }
  }
}

void check_section_placement(const Json& config, const std::string& section) {
  check_section(config, section, section, nullptr);
}

}  // namespace smalt::nn
