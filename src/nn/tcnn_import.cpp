// Reading what tiny-cuda-nn's trainer serialises.
#include <cstring>
#include <nlohmann/json.hpp>

#include "nn/json_text.hpp"
#include "nn/trainer.hpp"
#include "smalt/error.hpp"

namespace smalt {
namespace {

using nn::Json;

constexpr std::string_view kWhat = "the tiny-cuda-nn snapshot";

Json parse_snapshot(std::string_view serialized) {
  const u8 first = serialized.empty() ? 0 : static_cast<u8>(serialized.front());
  const bool msgpack_map = (first & 0xf0) == 0x80 || first == 0xde || first == 0xdf;
  Json all = msgpack_map ? nn::parse_msgpack(serialized, kWhat) : nn::parse_json(serialized, kWhat);
  if (all.contains("snapshot")) return std::move(all["snapshot"]);  // As instant-ngp wraps it.
  return all;
}

// JSON text spells a binary value as {"bytes": [...]}.
template <class T>
std::vector<T> read_array(const Json& object, const char* key, i64 count) {
  const Json& value = object.at(key);
  const auto bytes = value.is_binary() ? std::vector<u8>(value.get_binary())
                                       : value.at("bytes").get<std::vector<u8>>();
  if (std::ssize(bytes) != count * i64{sizeof(T)}) {
    throw std::invalid_argument(concat(key, " in ", kWhat, " has ", bytes.size() / sizeof(T),
                                       " values; the model has ", count, ". Use the same config"));
  }
  std::vector<T> values(count);
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

std::vector<float> read_weights(const Json& snapshot, i64 count) {
  const std::string type = snapshot.value("params_type", "__half");
  if (type == "float") return read_array<float>(snapshot, "params_binary", count);
  if (type != "__half") {
    throw std::invalid_argument(
        concat("params_type in ", kWhat, " is ", nn::excerpt(type), "; expected __half or float"));
  }
  const std::vector<Half> halves = read_array<Half>(snapshot, "params_binary", count);
  return {halves.begin(), halves.end()};
}

// Arrays of 32-bit words, by the name that the optimizer's state gives them.
struct AdamState {
  std::map<std::string, std::vector<u32>> arrays;
  i64 steps = 0;
};

AdamState read_adam(const Json& snapshot, i64 count) {
  if (!snapshot.contains("optimizer")) return {};
  std::string name = "optimizer";
  const Json* adam = &snapshot.at(name);
  for (; adam->contains("nested"); name += ".nested") adam = &adam->at("nested");
  if (!adam->contains("first_moments_binary")) {
    warn(concat("the optimizer in ", kWhat, " is not Adam, so only the weights are taken"));
    return {};
  }
  const auto steps = adam->at("current_step").get<u32>();
  return {{{name + ".first_moments", read_array<u32>(*adam, "first_moments_binary", count)},
           {name + ".second_moments", read_array<u32>(*adam, "second_moments_binary", count)},
           {name + ".param_steps", adam->contains("param_steps_binary")
                                       ? read_array<u32>(*adam, "param_steps_binary", count)
                                       : std::vector<u32>(count, steps)}},
          steps};
}

}  // namespace

void Model::import_tcnn(std::string_view serialized) {
  const Json snapshot = parse_snapshot(serialized);
  std::vector<float> weights;
  AdamState adam;
  try {
    weights = read_weights(snapshot, n_params());
    adam = read_adam(snapshot, n_params());
  } catch (const Json::exception& error) {
    throw std::invalid_argument(concat(kWhat, " is not a serialised trainer: ", error.what()));
  }
  if (trainer_->network.encoding().indexing_is_ambiguous()) warn(std::string(kGridIndexingWarning));

  std::vector<std::pair<void*, const std::vector<u32>*>> copies;
  for (const nn::State::Array& array : trainer_->state.arrays()) {
    const auto found = adam.arrays.find(array.name);
    if (found != adam.arrays.end()) copies.emplace_back(array.bytes.data(), &found->second);
  }
  if (copies.size() != adam.arrays.size()) {
    warn(concat("the optimizer in ", kWhat, " is not the model's, so only the weights are taken"));
    copies.clear();
  }
  const std::scoped_lock lock(trainer_->mutex);
  trainer_->assign(weights);
  if (copies.empty()) return;
  for (const auto& [to, words] : copies) {
    trainer_->home.upload(to, words->data(), n_params() * i64{sizeof(u32)});
  }
  trainer_->home.upload(trainer_->status.data() + nn::kStepsDone, &adam.steps, sizeof adam.steps);
}

}  // namespace smalt
