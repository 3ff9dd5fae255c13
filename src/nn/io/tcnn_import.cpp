// Reading what tiny-cuda-nn's trainer serialises.
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "nn/io/json_text.hpp"
#include "nn/trainer.hpp"
#include "smalt/error.hpp"

namespace smalt {
namespace {

using nn::Json;

constexpr std::string_view kWhat = "the tiny-cuda-nn snapshot";

Json parse_snapshot(std::string_view serialized, i64 count) {
  const u8 first = serialized.empty() ? 0 : static_cast<u8>(serialized.front());
  const bool msgpack_map = (first & 0xf0) == 0x80 || first == 0xde || first == 0xdf;
  // Room for every array to be spelt byte by byte, and for instant-ngp's list of cameras.
  const i64 max_values = 32 * count + (1 << 21);
  Json all = msgpack_map ? nn::parse_msgpack(serialized, kWhat, max_values)
                         : nn::parse_json(serialized, kWhat);
  if (all.contains("snapshot")) return std::move(all["snapshot"]);  // As instant-ngp wraps it.
  return all;
}

// Finds the arrays that have one value for each parameter, without copying them.
class Arrays {
 public:
  Arrays(std::span<const std::string_view> attachments, i64 count)
      : attachments_(attachments), count_(count) {}

  i64 count() const { return count_; }

  std::string_view find(Json& object, const char* key, i64 value_bytes) const {
    const std::string_view bytes = bytes_of(object.at(key), key);
    if (std::ssize(bytes) != count_ * value_bytes) {
      throw std::invalid_argument(concat(key, " in ", kWhat, " has ", bytes.size() / value_bytes,
                                         " values; the model has ", count_,
                                         ". Use the same config"));
    }
    return bytes;
  }

 private:
  std::string_view bytes_of(Json& value, const char* key) const {
    if (value.contains("attachment")) {
      const auto index = value.at("attachment").get<std::size_t>();
      if (index < attachments_.size()) return attachments_[index];
      throw std::invalid_argument(concat(key, " in ", kWhat, " names a missing attachment"));
    }
    // JSON text spells a binary value as {"bytes": [...]}.
    if (!value.is_binary()) value = Json::binary(value.at("bytes").get<std::vector<u8>>());
    return {reinterpret_cast<const char*>(value.get_binary().data()), value.get_binary().size()};
  }

  std::span<const std::string_view> attachments_;
  i64 count_;
};

// The bytes need not be aligned.
template <class T>
std::vector<float> as_floats(std::string_view bytes) {
  std::vector<float> values(bytes.size() / sizeof(T));
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::array<char, sizeof(T)> word{};
    bytes.copy(word.data(), word.size(), i * word.size());
    values[i] = static_cast<float>(std::bit_cast<T>(word));
  }
  return values;
}

std::vector<float> read_weights(Json& snapshot, const Arrays& arrays) {
  const std::string type = snapshot.value("params_type", "__half");
  if (type == "float") return as_floats<float>(arrays.find(snapshot, "params_binary", 4));
  if (type != "__half") {
    throw std::invalid_argument(
        concat("params_type in ", kWhat, " is ", nn::excerpt(type), "; expected __half or float"));
  }
  return as_floats<Half>(arrays.find(snapshot, "params_binary", 2));
}

// Arrays of 32-bit words, by the name that the optimizer's state gives them.
struct AdamState {
  std::map<std::string, std::string_view> arrays;
  i64 steps = 0;
};

AdamState read_adam(Json& snapshot, const Arrays& arrays) {
  if (!snapshot.contains("optimizer")) return {};
  std::string name = "optimizer";
  Json* adam = &snapshot.at(name);
  for (; adam->contains("nested"); name += ".nested") adam = &adam->at("nested");
  if (!adam->contains("first_moments_binary")) {
    warn(concat("the optimizer in ", kWhat, " is not Adam, so only the weights are taken"));
    return {};
  }
  const auto steps = adam->at("current_step").get<u32>();
  if (!adam->contains("param_steps_binary")) {
    std::vector<u8> counts(arrays.count() * sizeof steps);
    for (std::size_t at = 0; at < counts.size(); at += sizeof steps) {
      std::memcpy(&counts[at], &steps, sizeof steps);
    }
    (*adam)["param_steps_binary"] = Json::binary(std::move(counts));
  }
  return {{{name + ".first_moments", arrays.find(*adam, "first_moments_binary", 4)},
           {name + ".second_moments", arrays.find(*adam, "second_moments_binary", 4)},
           {name + ".param_steps", arrays.find(*adam, "param_steps_binary", 4)}},
          steps};
}

}  // namespace

void Model::import_tcnn(std::string_view serialized,
                        std::span<const std::string_view> attachments) {
  Json snapshot = parse_snapshot(serialized, n_params());
  const Arrays arrays(attachments, n_params());
  std::vector<float> weights;
  AdamState adam;
  try {
    weights = read_weights(snapshot, arrays);
    adam = read_adam(snapshot, arrays);
  } catch (const Json::exception& error) {
    throw std::invalid_argument(concat(kWhat, " is not a serialised trainer: ", error.what()));
  }
  if (trainer_->network.encoding().indexing_is_ambiguous()) warn(std::string(kGridIndexingWarning));

  std::vector<std::pair<void*, std::string_view>> copies;
  for (const nn::State::Array& array : trainer_->state.arrays()) {
    const auto found = adam.arrays.find(array.name);
    if (found != adam.arrays.end()) copies.emplace_back(array.bytes.data(), found->second);
  }
  if (copies.size() != adam.arrays.size()) {
    warn(concat("the optimizer in ", kWhat, " is not the model's, so only the weights are taken"));
    copies.clear();
  }
  const std::scoped_lock lock(trainer_->mutex);
  const detail::Indivisible change;
  trainer_->assign(weights);
  if (copies.empty()) return;
  for (const auto& [to, bytes] : copies) trainer_->home.upload(to, bytes.data(), std::ssize(bytes));
  trainer_->optimizer->mend(trainer_->home, trainer_->parameters);
  trainer_->home.upload(trainer_->status.data() + nn::kStepsDone, &adam.steps, sizeof adam.steps);
}

}  // namespace smalt
