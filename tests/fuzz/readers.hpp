// What must hold for any bytes given to a reader: it refuses them with std::invalid_argument, or
// makes a model that works. The fuzzers try new inputs, and the C++ tests replay corpus/.
#pragma once

#include "smalt/error.hpp"
#include "smalt/model.hpp"

namespace smalt::fuzz {

inline void ignore_warnings() {
  set_warning_handler([](const std::string& /*message*/) {});
}

// Any exception that leaves here is a finding.
inline void exercise(Model& model) {
  constexpr i64 kRows = 3;
  std::vector<float> x(kRows * model.n_input_dims(), 0.3F);
  std::vector<float> y(kRows * model.n_output_dims(), 0.7F);
  const ArrayRef inputs = ArrayRef::host(x.data(), kRows, model.n_input_dims());
  const ArrayRef outputs = ArrayRef::host(y.data(), kRows, model.n_output_dims());
  try {
    model.train_step(inputs, outputs);
  } catch (const std::invalid_argument& error) {
    // A file opens even if its optimizer trains nothing.
    if (std::string_view(error.what()).find("no weight would") == std::string_view::npos) throw;
  }
  model.inference(inputs, outputs);
  const std::string saved = model.to_bytes();
  if (Model::from_bytes(saved, "cpu").to_bytes() != saved) {
    throw std::logic_error("the model changed on being saved and loaded");
  }
}

// Returns whether the input was accepted.
template <class Read>
bool check(const Read& read) {
  std::optional<Model> model;
  try {
    model = read();
  } catch (const std::invalid_argument&) {
    return false;
  }
  exercise(*model);
  return true;
}

inline constexpr int kInputs = 3;
inline constexpr int kOutputs = 3;

inline bool check_config(std::string_view text) {
  return check([&] { return Model(kInputs, kOutputs, text, {.device = "cpu"}); });
}

inline bool check_checkpoint(std::string_view bytes) {
  return check([&] { return Model::from_bytes(bytes, "cpu"); });
}

inline bool check_snapshot(std::string_view bytes) {
  return check([&] {
    Model model(kInputs, kOutputs,
                R"({"encoding": {"otype": "Identity"}, "network": {"n_hidden_layers": 0}})",
                {.device = "cpu"});
    model.import_tcnn(bytes);
    return model;
  });
}

}  // namespace smalt::fuzz
