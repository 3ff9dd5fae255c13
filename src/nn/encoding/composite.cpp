// The Composite encoding: several encodings of parts of the input, joined, added or multiplied.
#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/nn/elementwise.hpp"
#include "nn/encoding/encoding.hpp"
#include "smalt/error.hpp"

namespace smalt::nn {
namespace {

enum class Reduction : u8 { concatenation, sum, product };

struct Part {
  std::unique_ptr<Encoding> encoding;
  int first_input = 0;
  int inputs = 0;
  int first_column = 0;
  i64 first_parameter = 0;

  Inputs select(Inputs all) const {
    all.x = all.x.column_range(first_input, inputs);
    all.parameters = all.parameters.slice(first_parameter, encoding->parameter_count());
    if (all.overflow.data != nullptr) {
      all.overflow = all.overflow.column_range(first_column, encoding->width());
    }
    return all;
  }

  Gradients select(Gradients all) const {
    if (all.input.data != nullptr) all.input = all.input.column_range(first_input, inputs);
    if (!all.parameters.empty()) {
      all.parameters = all.parameters.slice(first_parameter, encoding->parameter_count());
    }
    return all;
  }
};

constexpr const char* kDimsKey = "n_dims_to_encode";
constexpr const char* kBeginKey = "dims_to_encode_begin";

std::vector<Part> read_parts(Device device, const Config& config, int inputs) {
  const std::vector<Config> entries = config.list("nested");
  const bool placed =
      std::ranges::any_of(entries, [](const Config& c) { return c.has(kBeginKey); });
  i64 remainder = inputs;
  bool remainder_taken = placed;
  for (const Config& entry : entries) {
    if (entry.has(kDimsKey)) {
      remainder -= entry.integer(kDimsKey, 0, 0, inputs);
    } else if (std::exchange(remainder_taken, true)) {
      entry.reject(kDimsKey, placed ? concat("every entry needs it once one has ", kBeginKey)
                                    : "only one entry may leave it out");
    }
  }
  std::vector<Part> parts;
  int next = 0;
  for (const Config& entry : entries) {
    if (entry.has(kBeginKey)) next = static_cast<int>(entry.integer(kBeginKey, 0, 0, inputs));
    const auto dims = static_cast<int>(entry.integer(kDimsKey, std::max(remainder, 0L), 0, inputs));
    if (next + dims > inputs) {
      entry.reject(kDimsKey, concat("from input ", next, " that passes the last of the ", inputs));
    }
    if (dims > 0) parts.push_back({make_encoding(device, entry, dims), next, dims});
    next += dims;
  }
  if (parts.empty()) config.reject("nested", "give some entry at least one dimension");
  return parts;
}

class Composite final : public Encoding {
 public:
  Composite(Device device, const Config& config, int inputs)
      : parts_(read_parts(device, config, inputs)),
        reduction_(config.choice<Reduction>("reduction", "Concatenation",
                                            {{"Concatenation", Reduction::concatenation},
                                             {"Sum", Reduction::sum},
                                             {"Product", Reduction::product}})) {
    for (Part& part : parts_) {
      alignment_ = std::lcm(alignment_, part.encoding->alignment());
      part.first_parameter = parameter_count_;
      parameter_count_ += part.encoding->parameter_count();
    }
    std::vector<bool> shown(inputs);
    for (const Part& part : parts_) {
      if (part.encoding->spoiled_features() == Spoiled::perhaps_none) continue;
      std::fill_n(shown.begin() + part.first_input, part.inputs, true);
    }
    if (std::ranges::count(shown, false) == 0) spoiled_ = Spoiled::some;
    for (Part& part : parts_) {
      if (joins()) {
        part.first_column = round_up(width_, part.encoding->alignment());
        width_ = part.first_column + part.encoding->width();
        if (width_ > kMaxColumns) {
          config.reject("nested", concat("together they pass ", kMaxColumns, " features"));
        }
        continue;
      }
      const int width = round_up(part.encoding->width(), alignment_);
      if (&part != &parts_.front() && width != width_) {
        config.reject("reduction", concat("it needs equal widths, not ", width_, " and ", width));
      }
      width_ = width;
    }
  }

  int width() const override { return width_; }
  int alignment() const override { return alignment_; }
  Spoiled spoiled_features() const override { return spoiled_; }
  i64 parameter_count() const override { return parameter_count_; }

  // Grids report their own features that overflow, and not their sum or product.
  bool is_bounded() const override {
    return (joins() || parameter_count_ == 0) && std::ranges::all_of(parts_, [](const Part& part) {
             return part.encoding->is_bounded();
           });
  }

  int levels() const override {
    int most = 0;
    for (const Part& part : parts_) most = std::max(most, part.encoding->levels());
    return most;
  }

  i64 parameters_in_use(int max_level) const override {
    i64 end = 0;
    for (const Part& part : parts_) {
      const i64 own = part.encoding->parameters_in_use(max_level);
      if (own > 0) end = part.first_parameter + own;
    }
    return end;
  }

  void initialize(Pcg32& random, std::span<float> parameters) const override {
    for (const Part& part : parts_) {
      part.encoding->initialize(
          random, parameters.subspan(part.first_parameter, part.encoding->parameter_count()));
    }
  }

  std::vector<ParameterBlock> parameter_blocks() const override {
    std::vector<ParameterBlock> blocks;
    for (const Part& part : parts_) {
      for (ParameterBlock& block : part.encoding->parameter_blocks()) {
        block.name = concat("nested.", &part - parts_.data(), ".", block.name);
        block.offset += part.first_parameter;
        blocks.push_back(std::move(block));
      }
    }
    return blocks;
  }

  std::string layout() const override {
    constexpr std::array kNames{"concatenation", "sum", "product"};
    std::vector<std::string> parts;
    parts.reserve(parts_.size());
    for (const Part& part : parts_) {
      parts.push_back(concat(R"({"first_input":)", part.first_input, R"(,"inputs":)", part.inputs,
                             R"(,"first_column":)", part.first_column, R"(,"first_parameter":)",
                             part.first_parameter, R"(,"encoding":)", part.encoding->layout(),
                             '}'));
    }
    return concat(R"({"kind":")", kNames.at(static_cast<int>(reduction_)), R"(","width":)", width_,
                  R"(,"parts":)", json_list(parts), '}');
  }

  bool indexing_is_ambiguous() const override {
    return std::ranges::any_of(
        parts_, [](const Part& part) { return part.encoding->indexing_is_ambiguous(); });
  }

  void forward(Workspace& workspace, const Inputs& inputs, const Planes& output,
               int columns) const override {
    if (!joins()) return reduce(workspace, inputs, columns, nullptr, nullptr, output);
    for (const Part& part : parts_) {
      const int own = columns_of(part, columns);
      part.encoding->forward(workspace, part.select(inputs),
                             output.column_range(part.first_column, own), own);
    }
  }

  void backward(Workspace& workspace, const Inputs& inputs, const Planes& output_gradient,
                int columns, const Gradients& gradients) const override {
    for (const Part& part : parts_) {
      Workspace temporary = workspace.nested();
      const int own = columns_of(part, columns);
      Planes upstream = output_gradient.column_range(part.first_column, own);
      if (reduction_ == Reduction::product) {
        upstream = temporary.planes(inputs.order, inputs.rows(), columns);
        reduce(temporary, inputs, columns, &part, &output_gradient, upstream);
      } else if (!joins() && !inputs.level_limit.empty()) {  // A grid will zero some of it.
        const Matrix copy = temporary.matrix(inputs.rows(), own);
        temporary.launch_items(MapColumns{.from = upstream.plane[0], .to = copy}, copy.extent());
        upstream = {{copy}};
      }
      part.encoding->backward(temporary, part.select(inputs), upstream, own,
                              part.select(gradients));
    }
  }

 private:
  bool joins() const { return reduction_ == Reduction::concatenation; }

  int columns_of(const Part& part, int columns) const {
    const bool reaches_the_end = !joins() || &part == &parts_.back();
    return (reaches_the_end ? columns : (&part + 1)->first_column) - part.first_column;
  }

  // The sum or product of all the parts, with `substitute` in place of `replaced`.
  void reduce(Workspace& workspace, const Inputs& inputs, int columns, const Part* replaced,
              const Planes* substitute, const Planes& result) const {
    if (columns == 0) return;
    Workspace temporary = workspace.nested();
    const Planes total = temporary.planes(inputs.order, inputs.rows(), columns);
    const Planes term = temporary.planes(inputs.order, inputs.rows(), columns);
    const bool multiply = reduction_ == Reduction::product;
    const Extent extent = Extent::of(total.plane[0]);
    fill_columns(temporary, total, 0, columns, multiply ? 1 : 0);
    for (const Part& part : parts_) {
      if (&part != replaced) part.encoding->forward(temporary, part.select(inputs), term, columns);
      with_order(inputs.order, [&]<int Order> {
        temporary.launch_items(
            Combine<Order>{extent, multiply, total, &part == replaced ? *substitute : term,
                           &part == &parts_.back() ? result : total},
            extent.size());
      });
    }
  }

  std::vector<Part> parts_;
  Reduction reduction_;
  int width_ = 0;
  int alignment_ = 1;
  Spoiled spoiled_ = Spoiled::perhaps_none;
  i64 parameter_count_ = 0;
};

}  // namespace

std::unique_ptr<Encoding> make_composite(Device device, const Config& config, int inputs) {
  return std::make_unique<Composite>(device, config, inputs);
}

}  // namespace smalt::nn
