// A network with its loss and optimizer, built from a tiny-cuda-nn config. See docs/networks.md.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "smalt/array.hpp"

namespace smalt {

namespace nn {
class StallWatch;
struct KernelPlan;
struct Trainer;
}  // namespace nn

// Training has skipped 100 steps in a row. The message gives the likely cause.
class SMALT_API FloatingPointError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct ModelOptions {
  std::string device = "auto";
  // float16, bfloat16 or float32. By default, the device's fastest that is as accurate as float16.
  std::optional<DType> precision;
  u64 seed = 1337;
  // Makes a grid's gradient repeatable on a GPU, at some cost. Everything else always is.
  bool deterministic = false;
};

enum class SavedState : u8 {
  all,           // Training resumes exactly.
  weights_only,  // Those of inference. The loaded model's optimizer starts afresh.
};

// The loss of a step that may still be running.
class SMALT_API PendingLoss {
 public:
  PendingLoss() = default;
  PendingLoss(std::shared_ptr<const Buffer<float>> buffer, i64 slot,
              std::shared_ptr<nn::StallWatch> watch)
      : buffer_(std::move(buffer)), slot_(slot), watch_(std::move(watch)) {}

  // Waits for the device. May throw FloatingPointError; see Model::train_step.
  float value() const;

 private:
  std::shared_ptr<const Buffer<float>> buffer_;
  i64 slot_ = 0;
  std::shared_ptr<nn::StallWatch> watch_;
};

// Arrays have one row for each sample, in float16, bfloat16 or float32. Host arrays are consumed
// before a call returns; arrays on the device are used in place, on their queue. A call that throws
// for its arguments leaves the model as it was. Calls from several threads take turns.
class SMALT_API Model {
 public:
  // `config` is JSON text, in UTF-8. It has no file, so it cannot name a "parent".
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
  // is no step at all. The 100th skipped step in a row throws FloatingPointError, after which the
  // model can go on. No step waits for a GPU, so there the error comes once the GPU has caught up,
  // from a later step or from the value of a loss.
  //
  // `weights` has one column, or one for each output. The loss is the mean of each value's loss
  // times its weight, and where that is zero the target may be NaN. The step also takes whatever
  // backward() has added up.
  PendingLoss train_step(const ArrayRef& x, const ArrayRef& y,
                         const std::optional<ArrayRef>& weights = std::nullopt);
  // The gradient of that loss alone, without an update.
  std::vector<float> gradients(const ArrayRef& x, const ArrayRef& y,
                               const std::optional<ArrayRef>& weights = std::nullopt) const;
  // Uses inference_params(). `out` may overlap `x`, but not itself.
  void inference(const ArrayRef& x, const ArrayRef& out) const;

  // For a loss of the caller's. forward() is inference() with params(), which backward() uses.
  void forward(const ArrayRef& x, const ArrayRef& out) const;
  // Adds to the sum for the next step, given the loss's gradient `dy` for the outputs of `x`.
  // Overwrites `dx`, which may overlap the others, with the gradient for `x`. If it is interrupted,
  // the whole sum is dropped.
  void backward(const ArrayRef& x, const ArrayRef& dy,
                const std::optional<ArrayRef>& dx = std::nullopt);
  // Gives that sum to the optimizer, and clears it; see train_step(). Without one, it is no step.
  // It runs on `queue`, or else on the device's default one.
  void step(const std::optional<Queue>& queue = std::nullopt);

  // It starts as the config's, and a schedule multiplies it. With several optimizers it is the
  // first that is not zero, and the others keep their proportions. Recorded steps follow it.
  float learning_rate() const;
  void set_learning_rate(double rate);

  // In tiny-cuda-nn's layout. Assigning them keeps the optimizer's moments, and starts its averages
  // from them.
  std::vector<float> params() const;
  void set_params(std::span<const float> values);
  // What inference uses: the optimizer's average if it keeps one, and otherwise params().
  std::vector<float> inference_params() const;

  // Each grid uses this many of its levels, in training and inference. The finer ones give zeros
  // and have a gradient of zero. Without a value, all are used. Recorded steps follow it.
  std::optional<int> max_level() const;
  void set_max_level(std::optional<int> levels);

  i64 steps() const;
  i64 skipped_steps() const;

  // A safetensors file with the config, the settings above and any sum from backward(). Whatever
  // happens, `path` holds either its old contents or the whole model.
  void save(const std::filesystem::path& path, SavedState saved = SavedState::all) const;
  // The precision is the saved model's, unless one is given.
  static Model load(const std::filesystem::path& path, const std::string& device = "auto",
                    std::optional<DType> precision = std::nullopt);
  // The same two, in memory. `what` names the bytes in errors.
  std::string to_bytes() const;
  // Into memory of the caller's, which must have exactly file_size() bytes.
  void to_bytes(std::span<char> bytes) const;
  i64 file_size() const;
  static Model from_bytes(std::string_view bytes, const std::string& device = "auto",
                          std::optional<DType> precision = std::nullopt,
                          std::string_view what = "the model");

  // Takes the weights, and Adam's state if present, from what tiny-cuda-nn's Trainer::serialize
  // made, as JSON or MessagePack. A binary value may be given as {"attachment": index}.
  void import_tcnn(std::string_view serialized, std::span<const std::string_view> attachments = {});

 private:
  friend class NetworkKernel;
  friend struct nn::KernelPlan;

  explicit Model(std::unique_ptr<nn::Trainer> trainer);

  std::unique_ptr<nn::Trainer> trainer_;
};

// A config's text without its comments and trailing commas, for any JSON parser to read. `what`
// names it in errors.
SMALT_API std::string standard_json(std::string_view text, std::string_view what = "the config");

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
