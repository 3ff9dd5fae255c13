// A network with its loss and optimizer, built from a tiny-cuda-nn config. See docs/networks.md.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "smalt/array.hpp"

namespace smalt {

namespace nn {
struct Trainer;
}

struct ModelOptions {
  std::string device = "auto";
  // float16, bfloat16 or float32. By default, the one that is fastest on the device.
  std::optional<DType> precision;
  u64 seed = 1337;
  // Makes a grid's gradient repeatable on a GPU, at some cost. Everything else always is.
  bool deterministic = false;
};

// The loss of a step that may still be running.
class SMALT_API PendingLoss {
 public:
  PendingLoss() = default;
  PendingLoss(std::shared_ptr<const Buffer<float>> buffer, i64 slot)
      : buffer_(std::move(buffer)), slot_(slot) {}

  // Waits for the device.
  float value() const;

 private:
  std::shared_ptr<const Buffer<float>> buffer_;
  i64 slot_ = 0;
};

// Arrays have one row for each sample, in float16, bfloat16 or float32. Host arrays are consumed
// before a call returns; arrays on the device are used in place, on their queue. A call that throws
// for its arguments leaves the model as it was. Calls from several threads take turns.
class SMALT_API Model {
 public:
  // `config` is JSON text.
  Model(int n_input_dims, int n_output_dims, std::string_view config,
        const ModelOptions& options = {});
  Model(Model&& other) noexcept;
  Model& operator=(Model&& other) noexcept;
  ~Model();

  int n_input_dims() const;
  int n_output_dims() const;
  i64 n_params() const;
  Device device() const;
  DType precision() const;
  // JSON, with every default filled in.
  const std::string& config() const;

  // A step whose loss or gradient is not finite changes nothing but skipped_steps(). An empty batch
  // is no step at all.
  PendingLoss train_step(const ArrayRef& x, const ArrayRef& y);
  // The gradient of the mean loss, without an update.
  std::vector<float> gradients(const ArrayRef& x, const ArrayRef& y) const;
  void inference(const ArrayRef& x, const ArrayRef& out) const;

  // In tiny-cuda-nn's layout. Assigning them keeps the optimizer's moments.
  std::vector<float> params() const;
  void set_params(std::span<const float> values);

  i64 steps() const;
  i64 skipped_steps() const;

  // A safetensors file with the config and all the optimizer's state. Whatever happens, `path`
  // holds either its old contents or the whole model.
  void save(const std::filesystem::path& path) const;
  // The precision is the saved model's, unless one is given.
  static Model load(const std::filesystem::path& path, const std::string& device = "auto",
                    std::optional<DType> precision = std::nullopt);
  // The same two, in memory. `what` names the bytes in errors.
  std::string to_bytes() const;
  static Model from_bytes(std::string_view bytes, const std::string& device = "auto",
                          std::optional<DType> precision = std::nullopt,
                          std::string_view what = "the model");

  // Takes the weights, and Adam's state if present, from what tiny-cuda-nn's Trainer::serialize
  // made, as JSON or MessagePack.
  void import_tcnn(std::string_view serialized);

 private:
  explicit Model(std::unique_ptr<nn::Trainer> trainer);

  std::unique_ptr<nn::Trainer> trainer_;
};

// As the constructor, but scrambles the seed as tiny-cuda-nn's C++ function of this name does, so
// that both start from the same weights.
SMALT_API Model create_from_config(int n_input_dims, int n_output_dims, std::string_view config,
                                   ModelOptions options = {});

// For nlohmann::json and its like.
template <class Json>
  requires requires(const Json& json) { json.dump(); }
Model create_from_config(int n_input_dims, int n_output_dims, const Json& config,
                         ModelOptions options = {}) {
  const std::string text = config.dump();
  return create_from_config(n_input_dims, n_output_dims, std::string_view(text),
                            std::move(options));
}

}  // namespace smalt
