// Input encodings: parsing and launching.
#pragma once

#include <iomanip>
#include <memory>
#include <span>
#include <vector>

#include "kernels/nn/mlp.hpp"
#include "kernels/nn/pcg32.hpp"
#include "nn/io/config.hpp"
#include "smalt/backend/workspace.hpp"
#include "smalt/error.hpp"

namespace smalt::nn {

inline constexpr int kMaxColumns = 1 << 16;
inline constexpr int kMaxLevels = 128;
inline constexpr i64 kMaxParameters = i64{1} << 33;

// Some rows of a batch, as jets of one order.
struct Inputs {
  int order = 0;
  Planes x;
  ParameterPlanes parameters;
  i64 first_row = 0;
  i64 batch = 0;
  int max_level = kMaxLevels;  // A grid uses this many of its levels, and the rest give zeros.
  // Optional: a further limit, which the device holds, so that a recorded call can follow it. The
  // levels past it are computed and then zeroed, and so is their part of a backward pass's operand.
  View<const i32> level_limit;
  // Goes with float16 features. Where one is infinite, and only there, this float32 matrix of the
  // same shape has its value: a grid writes it, and the MLP's float32 pass reads it.
  Matrix overflow;

  i64 rows() const { return x.plane[0].rows; }
  int highest_plane() const { return (1 << order) - 1; }

  Inputs row_range(i64 first, i64 count) const {
    Inputs part = *this;
    part.x = x.row_range(first, count);
    part.first_row += first;
    if (overflow.data != nullptr) part.overflow = overflow.row_range(first, count);
    return part;
  }
};

// Where a backward pass adds its results, which are the jets' highest components. Each is optional.
struct Gradients {
  Matrix input;
  View<float> parameters;
  bool deterministic = false;
  // A trainer's, whose step is rejected unless `parameters` is sure to be finite.
  View<i64> status;
  bool accumulate = false;  // Network::backward adds to `parameters` and the loss.
};

// Which of a row's features are not finite if one of its inputs is not.
enum class Spoiled : u8 { perhaps_none, some, all };

// Calls take few enough rows that their arrays have fewer than 2^31 elements.
class Encoding {
 public:
  virtual ~Encoding() = default;

  virtual int width() const = 0;
  // In a Composite, its columns start at a multiple of this.
  virtual int alignment() const { return 1; }
  // Present if that is all it does, so that an MLP can do it instead.
  virtual std::optional<InputMap> as_input_map() const { return std::nullopt; }
  // Whether it writes a row-major result faster than a column-major one.
  virtual bool prefers_rows(Device /*device*/) const { return false; }

  // Whether its features may be kept in float16: however large its inputs are, each feature either
  // stays small or goes to Inputs::overflow too.
  virtual bool is_bounded() const = 0;
  virtual Spoiled spoiled_features() const = 0;

  virtual i64 parameter_count() const { return 0; }
  // Of the grid that has most, or zero without one.
  virtual int levels() const { return 0; }
  // Under this Inputs::max_level, the parameters from here on are unused, so their gradient is
  // zero.
  virtual i64 parameters_in_use(int /*max_level*/) const { return 0; }
  virtual void initialize(Pcg32& /*random*/, std::span<float> /*parameters*/) const {}
  virtual std::vector<ParameterBlock> parameter_blocks() const { return {}; }
  // A JSON object with its "kind", its "width" and all else that its features depend on.
  virtual std::string layout() const = 0;
  // Whether tiny-cuda-nn 1.x would read its parameters differently, and nobody has said which
  // version to follow.
  virtual bool indexing_is_ambiguous() const { return false; }

  // `columns` is at least width(), and the encoding pads the rest in its own way.
  virtual void forward(Workspace& workspace, const Inputs& inputs, const Planes& output,
                       int columns) const = 0;
  virtual void backward(Workspace& workspace, const Inputs& inputs, const Planes& output_gradient,
                        int columns, const Gradients& gradients) const = 0;
};

std::unique_ptr<Encoding> make_encoding(Device device, const Config& config, int inputs,
                                        std::string_view default_kind = "OneBlob");

enum class GridType : u8 { hash, dense, tiled };
std::unique_ptr<Encoding> make_grid(Device device, const Config& config, int inputs, GridType type);
std::unique_ptr<Encoding> make_composite(Device device, const Config& config, int inputs);

// The Inputs::max_level for a caller's choice, which is checked. Without one, every level is used.
int checked_max_level(const Encoding& encoding, std::optional<int> max_level);

// For implementations.
// As JSON. Floats keep all their digits.
template <class Range>
std::string json_list(const Range& items) {
  std::string list;
  for (const auto& item : items)
    list += concat(list.empty() ? "" : ",", std::setprecision(17), item);
  return concat('[', list, ']');
}
RowSlices slice_rows(const DeviceInfo& device, int slices, i64 rows);
void fill_columns(const Workspace& workspace, const Planes& planes, int first, int count,
                  float value);

}  // namespace smalt::nn
