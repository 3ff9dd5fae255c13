#include "nn/encoding/encoding.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <numbers>

#include "kernels/nn/elementwise.hpp"
#include "kernels/nn/encodings.hpp"
#include "smalt/backend/tuned_networks.hpp"
#include "smalt/error.hpp"

namespace smalt::nn {
namespace {

template <class Features>
class FixedEncoding final : public Encoding {
 public:
  FixedEncoding(const Features& features, int inputs) : features_(features), inputs_(inputs) {
    if (i64{runs()} * features.width() > kMaxColumns) {
      throw std::invalid_argument(concat("the encoding makes ", features.width(),
                                         " features of each of ", inputs, " inputs; the limit is ",
                                         kMaxColumns, " in all"));
    }
  }

  int width() const override { return runs() * features_.width(); }

  std::optional<InputMap> as_input_map() const override {
    if constexpr (is_same<Features, ScalarFeatures>) {
      if (features_.kind == ScalarFeatures::Kind::identity && inputs_ > 0) return features_.map;
    }
    return std::nullopt;
  }

  bool is_bounded() const override {
    if constexpr (is_same<Features, ScalarFeatures>) return !as_input_map();
    return false;
  }

  // The first of the harmonics is a constant.
  Spoiled spoiled_features() const override {
    return width() > int{is_same<Features, HarmonicFeatures>} ? Spoiled::some
                                                              : Spoiled::perhaps_none;
  }

  std::string layout() const override {
    if constexpr (is_same<Features, ScalarFeatures>) {
      constexpr std::array kNames{"identity", "frequency", "triangle_wave", "one_blob"};
      return concat(R"({"kind":")", kNames.at(static_cast<int>(features_.kind)), R"(","width":)",
                    width(), R"(,"count":)", features_.count, R"(,"map":)",
                    json_list(std::array{features_.map.scale, features_.map.offset}), '}');
    } else {
      return concat(R"({"kind":"harmonics","width":)", width(), R"(,"degree":)", features_.degree,
                    R"(,"norms":)", json_list(features_.norm), '}');
    }
  }

  bool prefers_rows(Device device) const override {
    if constexpr (is_same<Features, ScalarFeatures>) {
      const auto* tuned = device.tuned<TunedNetworks>();
      return tuned != nullptr && tuned->encodes_rows(features_);
    }
    return false;
  }

  void forward(Workspace& workspace, const Inputs& inputs, const Planes& output,
               int columns) const override {
    fill_columns(workspace, output, kPadsInFront ? 0 : width(), columns - width(), InputMap::kPad);
    const RowSlices work = slice_rows(workspace.device(), runs(), inputs.rows());
    if constexpr (is_same<Features, ScalarFeatures>) {
      const Device device = workspace.queue().device();
      if (inputs.order == 0 && output.plane[0].column_stride == 1 && prefers_rows(device)) {
        return device.tuned<TunedNetworks>()->encode_rows(workspace,
                                                          {work, features_, inputs.x, output});
      }
    }
    with_order(inputs.order, [&]<int Order> {
      workspace.queue().launch(
          Encode<Features, Order>{work, features_, inputs.x, unpadded(output, columns)},
          {work.tasks()});
    });
  }

  void backward(Workspace& workspace, const Inputs& inputs, const Planes& output_gradient,
                int columns, const Gradients& gradients) const override {
    if (gradients.input.data == nullptr) return;
    const RowSlices work = slice_rows(workspace.device(), inputs_, inputs.rows());
    with_order(inputs.order, [&]<int Order> {
      workspace.queue().launch(
          EncodeBackward<Features, Order>{work, features_, inputs.x,
                                          unpadded(output_gradient, columns), gradients.input},
          {work.tasks()});
    });
  }

 private:
  // As tiny-cuda-nn has it.
  static constexpr bool kPadsInFront = is_same<Features, HarmonicFeatures>;

  int runs() const { return inputs_ / Features::kInputs; }
  Planes unpadded(const Planes& planes, int columns) const {
    return planes.column_range(kPadsInFront ? columns - width() : 0, width());
  }

  Features features_;
  int inputs_;
};

std::unique_ptr<Encoding> scalar_encoding(const ScalarFeatures& features, int inputs) {
  return std::make_unique<FixedEncoding<ScalarFeatures>>(features, inputs);
}

int read_frequencies(const Config& config) {
  return static_cast<int>(config.integer("n_frequencies", 12, 0, 64));
}

int read_bins(const Config& config, int fallback) {
  const i64 bins = config.integer("n_bins", fallback, 1, 4096);
  if (!std::has_single_bit(static_cast<u64>(bins))) config.reject("n_bins", "give a power of two");
  return static_cast<int>(bins);
}

std::unique_ptr<Encoding> make_harmonics(const Config& config, int inputs) {
  if (inputs != HarmonicFeatures::kInputs) {
    config.reject("otype", concat("it takes 3 input dimensions, not ", inputs));
  }
  HarmonicFeatures features{
      static_cast<int>(config.integer("degree", 4, 1, HarmonicFeatures::kMaxDegree))};
  for (int l = 0; l < features.degree; ++l) {
    for (int m = 0; m <= l; ++m) {
      const double factorials = std::tgamma(l - m + 1) / std::tgamma(l + m + 1);
      features.norm[l * (l + 1) / 2 + m] = static_cast<float>(
          std::sqrt((m == 0 ? 1 : 2) * (2 * l + 1) * factorials / (4 * std::numbers::pi)));
    }
  }
  return std::make_unique<FixedEncoding<HarmonicFeatures>>(features, inputs);
}

// The encoding of neural radiance caching: a position, then directions and roughness, then the
// rest.
std::unique_ptr<Encoding> make_radiance_cache(Device device, const Config& config, int inputs) {
  if (inputs < 8) config.reject("otype", concat("it takes 8 or more inputs, not ", inputs));
  const std::string parts = concat(
      R"({"nested": [{"otype": "TriangleWave", "n_dims_to_encode": 3, "n_frequencies": )",
      read_frequencies(config), R"(}, {"otype": "OneBlob", "n_dims_to_encode": 5, "n_bins": )",
      read_bins(config, 4), R"(}, {"otype": "Identity"}]})");
  return make_composite(device, Config::parse(parts), inputs);
}

}  // namespace

std::unique_ptr<Encoding> make_encoding(Device device, const Config& config, int inputs,
                                        std::string_view default_kind) {
  enum class Kind : u8 {
    identity,
    frequency,
    triangle_wave,
    one_blob,
    harmonics,
    hash_grid,
    dense_grid,
    tiled_grid,
    composite,
    empty,
    radiance_cache,
  };
  using enum Kind;
  using Scalar = ScalarFeatures::Kind;
  const Kind kind = config.choice<Kind>("otype", default_kind,
                                        {{"Identity", identity},
                                         {"Frequency", frequency},
                                         {"TriangleWave", triangle_wave},
                                         {"OneBlob", one_blob},
                                         {"SphericalHarmonics", harmonics},
                                         {"Grid", hash_grid},
                                         {"HashGrid", hash_grid},
                                         {"DenseGrid", dense_grid},
                                         {"TiledGrid", tiled_grid},
                                         {"Composite", composite},
                                         {"Empty", empty},
                                         {"NRC", radiance_cache},
                                         {"OneBlobFrequency", radiance_cache}});
  for (const char* key : {"level_resolutions", "input_bounds"}) {
    if (kind != hash_grid && kind != dense_grid && kind != tiled_grid && config.has(key)) {
      config.reject(key, "only a grid takes it, in its own config");
    }
  }
  switch (kind) {
    case identity:
      return scalar_encoding({.map = {config.real("scale", 1), config.real("offset", 0)}}, inputs);
    case frequency: return scalar_encoding({Scalar::frequency, read_frequencies(config)}, inputs);
    case triangle_wave:
      return scalar_encoding({Scalar::triangle_wave, read_frequencies(config)}, inputs);
    case one_blob: return scalar_encoding({Scalar::one_blob, read_bins(config, 16)}, inputs);
    case harmonics: return make_harmonics(config, inputs);
    case hash_grid: return make_grid(device, config, inputs, GridType::hash);
    case dense_grid: return make_grid(device, config, inputs, GridType::dense);
    case tiled_grid: return make_grid(device, config, inputs, GridType::tiled);
    case composite: return make_composite(device, config, inputs);
    case radiance_cache: return make_radiance_cache(device, config, inputs);
    case empty: break;
  }
  return scalar_encoding({}, 0);
}

int checked_max_level(const Encoding& encoding, std::optional<int> max_level) {
  if (!max_level) return kMaxLevels;
  if (encoding.levels() == 0) {
    throw std::invalid_argument(
        concat("max_level is ", *max_level, ", but the encoding has no grid; leave it unset"));
  }
  if (*max_level < 0) {
    throw std::invalid_argument(concat("max_level is ", *max_level,
                                       "; give the number of levels to use, 0 to ",
                                       encoding.levels()));
  }
  return *max_level;
}

RowSlices slice_rows(const DeviceInfo& device, int slices, i64 rows) {
  constexpr int kRowsWorthAThread = 2048;
  const int members =
      std::clamp(LaunchShape{}.group_size, device.min_group_size, device.max_group_size);
  return {slices, static_cast<int>(rows),
          device.throughput.needs_many_members() ? members : kRowsWorthAThread};
}

void fill_columns(const Workspace& workspace, const Planes& planes, int first, int count,
                  float value) {
  for (int s = 0; s < kMaxPlanes && count > 0; ++s) {
    if (!planes.has(s)) continue;
    const Matrix columns = planes.plane[s].column_range(first, count);
    workspace.launch_items(MapColumns{.to = columns, .pad = s == 0 ? value : 0},
                           columns.rows * count);
  }
}

}  // namespace smalt::nn
