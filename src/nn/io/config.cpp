#include "nn/io/config.hpp"

#include <algorithm>
#include <cmath>
#include <locale>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "nn/io/config_placement.hpp"
#include "nn/io/json_text.hpp"
#include "smalt/error.hpp"
#include "smalt/model.hpp"

namespace smalt::nn {
namespace {

std::string folded(std::string_view name) {
  std::string letters;
  for (const char c : name) {
    if (c != ' ' && c != '_' && c != '-') letters += std::tolower(c, std::locale::classic());
  }
  return letters;
}

// Insertions, deletions, changes and swaps of neighbours.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::vector<std::size_t>> cost(a.size() + 1, std::vector<std::size_t>(b.size() + 1));
  std::iota(cost[0].begin(), cost[0].end(), 0);
  for (std::size_t i = 1; i <= a.size(); ++i) {
    cost[i][0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t change = a[i - 1] == b[j - 1] ? 0 : 1;
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1, cost[i - 1][j - 1] + change});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost[a.size()][b.size()];
}

bool looks_like(std::string_view written, std::string_view known) {
  const std::string a = folded(written);
  const std::string b = folded(known);
  const std::size_t allowed = b.size() >= 8 ? 2 : 1;
  return a.size() <= b.size() + allowed && edit_distance(a, b) <= allowed;
}

bool is_whole(const Json& value, i64 lowest, i64 highest) {
  const double number = value.is_number() ? value.get<double>() : NAN;
  return number == std::floor(number) && number >= static_cast<double>(lowest) &&
         number <= static_cast<double>(highest);
}

}  // namespace

struct Config::Node {
  Node(Json object, std::string where) : source(std::move(object)), path(std::move(where)) {
    if (source.is_null()) source = Json::object();
    if (!source.is_object()) {
      throw std::invalid_argument(concat(path.empty() ? "the config" : path, " is ",
                                         excerpt(source),
                                         R"(; give an object, such as {"otype": ...})"));
    }
  }

  std::string path_of(const std::string& key) const {
    return path.empty() ? key : concat(path, ".", key);
  }

  const Json* find(const std::string& key) {
    asked.insert(key);
    const auto found = source.find(key);
    return found == source.end() || found->is_null() ? nullptr : &*found;
  }

  Json resolved() const {
    Json all = recorded;
    for (const auto& [key, nodes] : children) {
      for (const auto& node : nodes) {
        (all[key].is_array() ? all[key].emplace_back() : all[key]) = node->resolved();
      }
    }
    return all;
  }

  Json source;
  std::string path;
  std::set<std::string> asked;
  Json recorded = Json::object();
  std::map<std::string, std::vector<std::shared_ptr<Node>>> children;
};

Config Config::parse(std::string_view text, const std::string& section, std::size_t max_bytes) {
  const std::string what = section.empty() ? "the config" : concat("the ", section, " config");
  if (text.size() > max_bytes) {
    throw std::invalid_argument(
        concat(what, " has ", text.size(), " bytes; the limit is ", max_bytes));
  }
  Config config(std::make_shared<Node>(parse_json(text, what), section));
  if (!section.empty()) check_section_placement(config.node_->source, section);
  return config;
}

Config Config::parse_whole(std::string_view text) {
  Config config = parse(text);
  check_placement(config.node_->source);
  return config;
}

Config Config::unread_copy() const {
  return Config(std::make_shared<Node>(node_->source, node_->path));
}

bool Config::has(const std::string& key) const { return node_->find(key) != nullptr; }

Config Config::member(const std::string& key) const {
  auto& nodes = node_->children[key];
  if (nodes.empty()) {
    const Json* value = node_->find(key);
    nodes.push_back(
        std::make_shared<Node>(value != nullptr ? *value : Json(), node_->path_of(key)));
  }
  return Config(nodes.front());
}

std::vector<Config> Config::list(const std::string& key) const {
  const Json* values = node_->find(key);
  if (values == nullptr || !values->is_array() || values->empty()) {
    reject(key, "give a list of one or more objects");
  }
  node_->recorded[key] = Json::array();
  std::vector<Config> configs;
  for (const Json& value : *values) {
    const std::string path = concat(node_->path_of(key), "[", configs.size(), "]");
    configs.push_back(
        Config(node_->children[key].emplace_back(std::make_shared<Node>(value, path))));
  }
  return configs;
}

i64 Config::integer(const std::string& key, i64 fallback, i64 lowest, i64 highest) const {
  i64 result = fallback;
  if (const Json* value = node_->find(key)) {
    if (!is_whole(*value, lowest, highest)) {
      reject(key, concat("give a whole number from ", lowest, " to ", highest));
    }
    result = static_cast<i64>(value->get<double>());
  }
  node_->recorded[key] = result;
  return result;
}

float Config::real(const std::string& key, float fallback, Bounds bounds) const {
  float result = fallback;
  if (const Json* value = node_->find(key)) {
    const double number = value->is_number() ? value->get<double>() : NAN;
    result = std::abs(number) <= Bounds{}.highest ? static_cast<float>(number) : NAN;
    if (!(result >= bounds.lowest && result <= bounds.highest)) {
      const std::string upper = bounds.highest == Bounds{}.highest ? ""
                                : bounds.highest == kBelowOne.highest
                                    ? " and below 1"
                                    : concat(" and at most ", bounds.highest);
      reject(key, bounds.lowest == Bounds{}.lowest
                      ? "give a finite number"
                      : concat("give a number that is at least ", bounds.lowest, upper));
    }
  }
  node_->recorded[key] = result;
  return result;
}

bool Config::flag(const std::string& key, bool fallback) const {
  bool result = fallback;
  if (const Json* value = node_->find(key)) {
    if (!value->is_boolean() && *value != 0 && *value != 1) reject(key, "give true or false");
    result = *value == true || *value == 1;
  }
  node_->recorded[key] = result;
  return result;
}

bool Config::is_list(const std::string& key) const {
  const Json* value = node_->find(key);
  return value != nullptr && value->is_array();
}

std::vector<i64> Config::integers(const std::string& key, i64 lowest, i64 highest) const {
  const Json* values = node_->find(key);
  if (values == nullptr) return {};
  const auto fits = [&](const Json& value) { return is_whole(value, lowest, highest); };
  if (!values->is_array() || !std::ranges::all_of(*values, fits)) {
    reject(key, concat("give a list of whole numbers from ", lowest, " to ", highest));
  }
  auto result = values->get<std::vector<i64>>();
  node_->recorded[key] = result;
  return result;
}

std::vector<std::vector<double>> Config::points(const std::string& key, int dims) const {
  const Json* values = node_->find(key);
  if (values == nullptr) return {};
  const auto is_point = [&](const Json& value) {
    return value.is_number() || (value.is_array() && std::ssize(value) == dims &&
                                 std::ranges::all_of(value, &Json::is_number));
  };
  if (!values->is_array() || !std::ranges::all_of(*values, is_point)) {
    reject(key, concat("give a list whose items are each a finite number, or a list of ", dims,
                       " with one for each input"));
  }
  std::vector<std::vector<double>> result;
  for (const Json& value : *values) {
    result.push_back(value.is_number() ? std::vector(dims, value.get<double>())
                                       : value.get<std::vector<double>>());
  }
  node_->recorded[key] = *values;
  return result;
}

bool Config::names(const std::string& key, std::string_view name) const {
  const Json* value = node_->find(key);
  return value != nullptr && value->is_string() &&
         folded(value->get_ref<const std::string&>()) == folded(name);
}

std::size_t Config::choose(const std::string& key, std::string_view fallback,
                           std::span<const std::string_view> options) const {
  std::string all;
  for (std::size_t index = 0; index < options.size(); ++index) {
    if (has(key) ? names(key, options[index]) : options[index] == fallback) {
      record(key, options[index]);
      return index;
    }
    all += concat(index == 0 ? "" : ", ", options[index]);
  }
  reject(key, "choose from " + all);
}

void Config::record(const std::string& key, std::string_view name) const {
  node_->recorded[key] = name;
}

void Config::forget(const std::string& key) const { node_->recorded.erase(key); }

std::string Config::resolved() const { return node_->resolved().dump(); }

std::string Config::describe(const std::string& key) const {
  const Json* value = node_->find(key);
  return concat(node_->path_of(key), " is ", value != nullptr ? excerpt(*value) : "missing");
}

void Config::reject(const std::string& key, const std::string& remedy) const {
  throw std::invalid_argument(concat(describe(key), "; ", remedy));
}

void Config::warn_of_typos() const {
  for (const auto& [written, value] : node_->source.items()) {
    if (node_->asked.contains(written)) continue;
    for (const std::string& known : node_->asked) {
      if (node_->source.contains(known) || !looks_like(written, known)) continue;
      warn(concat("the config's key ", node_->path_of(written), " is ignored; did you mean ", known,
                  "?"));
      break;
    }
  }
  for (const auto& [key, nodes] : node_->children) {
    for (const auto& node : nodes) Config(node).warn_of_typos();
  }
}

}  // namespace smalt::nn

std::string smalt::standard_json(std::string_view text, std::string_view what) {
  return nn::parse_json(text, what).dump();
}
