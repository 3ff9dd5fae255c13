#include "nn/in_kernel/plan.hpp"

#include <map>
#include <nlohmann/json.hpp>

#include "nn/io/json_text.hpp"
#include "nn/trainer.hpp"

namespace smalt::nn {
namespace {

// A member keeps its point, and a warp two layers of its points, in registers. Every device has the
// same limit, so that a kernel which passes on one runs on all.
constexpr int kWidestInKernel = 256;

std::string float_literal(float value) { return concat(std::hexfloat, value, 'F'); }

std::string float_literals(const Json& values) {
  std::string list;
  for (const Json& value : values) list += float_literal(value.get<float>()) + ", ";
  return concat('{', list, '}');
}

template <class Range>
std::string unsigned_literals(const Range& values) {
  std::string list;
  for (const auto& value : values) list += concat(static_cast<u32>(value), "U, ");
  return concat('{', list, '}');
}

// Turns Encoding::layout() into statements that pad as each encoding's `forward` does.
class EncodingWriter {
 public:
  struct Place {
    int first_input = 0;
    int inputs = 0;
    i64 first_parameter = 0;
    std::string array = "features";
    int first_column = 0;
    int columns = 0;

    std::string x() const { return concat("x + ", first_input); }
    std::string at(int column) const { return concat(array, " + ", first_column + column); }
  };

  // Returns the column from which the array holds only padding.
  int write(const Json& layout, const Place& place) {
    const std::string kind = layout.at("kind");
    if (layout.contains("parts")) {
      return kind == "concatenation" ? join(layout, place)
                                     : reduce(layout, place, kind == "product");
    }
    const int width = layout.at("width");
    const int padding = place.columns - width;
    if (kind == "harmonics") {
      fill(place.at(0), padding, InputMap::kPad);
      fixed(1, width,
            concat("HarmonicFeatures{", layout.at("degree").get<int>(), ", ",
                   float_literals(layout.at("norms")), '}'),
            place.x(), place.at(padding));
      return place.first_column + place.columns;
    }
    if (kind == "grid") {
      grid(layout, place);
    } else if (width > 0) {
      fixed(place.inputs, width / place.inputs,
            concat("ScalarFeatures{ScalarFeatures::Kind::", kind, ", ",
                   layout.at("count").get<int>(), ", ", float_literals(layout.at("map")), '}'),
            place.x(), place.at(0));
    }
    fill(place.at(width), padding, kind == "grid" ? 0 : InputMap::kPad);
    return place.first_column + width;
  }

  const std::string& grids() const { return grids_; }
  const std::string& statements() const { return statements_; }

 private:
  static Place place_of(const Json& part, Place whole) {
    whole.first_input += part.at("first_input").get<int>();
    whole.inputs = part.at("inputs");
    whole.first_parameter += part.at("first_parameter").get<i64>();
    return whole;
  }

  int join(const Json& layout, const Place& place) {
    const Json& parts = layout.at("parts");
    int varying = 0;
    for (std::size_t index = 0; index < parts.size(); ++index) {
      const int first = parts[index].at("first_column");
      const bool is_last = index + 1 == parts.size();
      Place own = place_of(parts[index], place);
      own.first_column += first;
      own.columns =
          (is_last ? place.columns : parts[index + 1].at("first_column").get<int>()) - first;
      varying = write(parts[index].at("encoding"), own);
    }
    return varying;
  }

  int reduce(const Json& layout, const Place& place, bool multiply) {
    if (place.columns == 0) return place.first_column;
    const std::string term = concat("term", names_++);
    statements_ += concat("float ", term, '[', place.columns, "];\n");
    fill(place.at(0), place.columns, multiply ? 1 : 0);
    int varying = 0;
    for (const Json& part : layout.at("parts")) {
      Place own = place_of(part, place);
      own.array = term;
      own.first_column = 0;
      varying = std::max(varying, write(part.at("encoding"), own));
      statements_ += concat(std::boolalpha, "combine_features<", place.columns, ", ", multiply,
                            ">(", place.at(0), ", ", term, ");\n");
    }
    return place.first_column + varying;
  }

  void fill(const std::string& to, int count, float value) {
    if (count == 0) return;
    statements_ += concat("fill_features<", count, ">(", to, ", ", value, ");\n");
  }

  void fixed(int runs, int width, const std::string& features, const std::string& x,
             const std::string& to) {
    statements_ += concat("encoder.template fixed<", runs, ", ", width, ">(", features, ", ", x,
                          ", ", to, ");\n");
  }

  void grid(const Json& layout, const Place& place) {
    const std::string name = concat("Grid", names_++);
    const int features = layout.at("features");
    std::string levels;
    i64 entries = 0;
    for (const Json& level : layout.at("levels")) {
      entries += level.at("entries").get<i64>();
      levels += concat(
          '{', level.at("first_entry").get<i64>(), ", ", level.at("entries").get<u32>(),
          "U, GridLevel::Mixing::", level.at("mixing").get<std::string>(), ", ",
          float_literals(level.at("scales")), ", ", unsigned_literals(level.at("factors")), "},\n");
    }
    grids_ += concat(
        "struct ", name, " {\nstatic constexpr GridFormat kFormat{.dims = ", place.inputs,
        ", .features = ", features, ", .levels = ", layout.at("levels").size(),
        ", .interpolation = Interpolation::", layout.at("interpolation").get<std::string>(),
        ", .origin = {", float_literals(layout.at("origin")),
        "}, .first_parameter = ", place.first_parameter, ", .parameters = ", entries * features,
        "};\n", "static SMALT_INLINE const GridLevel& level(int index) {\n",
        "static constexpr GridLevel kLevels[] = {\n", levels,
        "};\nreturn kLevels[index];\n}\n};\n");
    statements_ +=
        concat("encoder.template grid<", name, ">(", place.x(), ", ", place.at(0), ");\n");
  }

  std::string grids_;
  std::string statements_;
  int names_ = 0;
};

std::string shape_source(const MlpShape& shape) {
  const int listed = shape.widths[0] == 0 ? 0 : shape.hidden_layers;
  return concat(std::boolalpha, "{.inputs = ", shape.inputs, ", .width = ", shape.width,
                ", .hidden_layers = ", shape.hidden_layers, ", .outputs = ", shape.outputs,
                ", .activation = Activation(", static_cast<int>(shape.activation),
                "), .output_activation = Activation(", static_cast<int>(shape.output_activation),
                "), .biases = ", shape.biases, ", .precision = DType::", shape.precision,
                ", .skips = ", shape.skips,
                "UL, .widths = ", unsigned_literals(std::span(shape.widths).first(listed)), '}');
}

void check_fits_a_kernel(const Network& network, const MlpShape& shape, std::string_view what) {
  for (const auto& [count, things] :
       {std::pair{network.inputs(), "inputs"}, std::pair{network.encoding().width(), "features"},
        std::pair{shape.hidden_layers > 0 ? shape.width : 0, "neurons in a layer"},
        std::pair{shape.outputs, "outputs"}}) {
    if (count <= kWidestInKernel) continue;
    throw std::invalid_argument(concat(what, " is a model with ", count, ' ', things,
                                       ", and a kernel can hold ", kWidestInKernel,
                                       "; call the model itself, between two kernels"));
  }
}

detail::ForkSafeMutex plans_mutex;

}  // namespace

const KernelPlan& KernelPlan::of(const Model& model, std::string_view what) {
  const Trainer& trainer = *model.trainer_;
  const Network& network = trainer.network;
  MlpShape shape = network.mlp()->shape();  // NOLINT(bugprone-unchecked-optional-access)
  check_fits_a_kernel(network, shape, what);
  if (shape.hidden_layers == 0) shape.width = 0;
  const float frequency = Json::parse(trainer.config).at("network").value("sine_frequency", 1.F);
  EncodingWriter writer;
  const int varying = writer.write(Json::parse(network.encoding().layout()),
                                   {.inputs = network.inputs(),
                                    .first_parameter = network.mlp_parameters(),
                                    .columns = shape.inputs});
  const char* operand = shape.precision == DType::float16    ? "Half"
                        : shape.precision == DType::bfloat16 ? "BFloat16"
                                                             : "float";
  const std::string members =
      concat("static constexpr int kInputs = ", network.inputs(), ";\n",
             "static constexpr MlpShape kShape", shape_source(shape), ";\n",
             "static constexpr float kFrequency = ", float_literal(frequency), ";\n",
             "using Operand = ", operand, ";\n", "static constexpr int kVarying = ", varying, ";\n",
             writer.grids(), "template <class Encoder>\n",
             "static SMALT_INLINE void encode(const Encoder& encoder, const float* x, float* "
             "features) {\n",
             writer.statements(), "}\n");

  static auto& plans = *new std::map<std::string, KernelPlan>;
  const std::scoped_lock lock(plans_mutex);
  return plans.try_emplace(members, KernelPlan{members, network.inputs(), shape.outputs, frequency})
      .first->second;
}

// Members of one type may have different plans, so a call chooses by NetworkData::plan. Usually
// there is only one to choose from.
std::string networks_source(const EvaluatorSource& evaluator,
                            std::span<const KernelPlan* const> plans) {
  std::string source = concat("#include \"", evaluator.header, "\"\n#line 1 \"<networks>\"\n");
  std::map<std::pair<int, int>, std::string> bodies;
  for (std::size_t number = 0; number < plans.size(); ++number) {
    const KernelPlan& plan = *plans[number];
    source += concat("namespace smalt::nn {\nstruct Plan", number, " {\n", plan.members, "};\n}\n");
    std::string& body = bodies[{plan.inputs, plan.outputs}];
    body = concat(body.empty() ? "" : concat("if (data.plan == ", number, ") "), "return ",
                  evaluator.name, "<nn::Plan", number, ">::evaluate(data, point, active);\n", body);
  }
  for (const auto& [dims, body] : bodies) {
    source += concat("namespace smalt::detail {\ntemplate <>\nstruct Networks<", dims.first, ", ",
                     dims.second, "> {\nstatic SMALT_INLINE Floats<", dims.second,
                     "> evaluate(const NetworkData& data, const Floats<", dims.first,
                     ">& point, bool active) {\n", body, "}\n};\n}\n");
  }
  return source;
}

}  // namespace smalt::nn
