// The grid encoding's parameters and launches.
#include "kernels/nn/grid.hpp"

#include <array>
#include <bit>

#include "kernels/nn/elementwise.hpp"
#include "kernels/nn/steering.hpp"
#include "nn/encoding/grid_layout.hpp"
#include "runtime/jit/rehearsal.hpp"
#include "smalt/backend/tuned_networks.hpp"
#include "smalt/error.hpp"

namespace smalt::nn {
namespace {

class Grid final : public Encoding {
 public:
  Grid(Device device, GridLayout layout)
      : layout_(std::move(layout)),
        levels_(device.queue(), layout_.levels),
        tuned_(device.tuned<TunedNetworks>()) {
    device.queue().synchronize();  // Any queue may read the levels from now on.
  }

  int width() const override { return levels() * layout_.features; }
  int levels() const override { return static_cast<int>(layout_.levels.size()); }
  int alignment() const override { return layout_.features; }
  bool is_bounded() const override { return true; }
  Spoiled spoiled_features() const override { return Spoiled::all; }
  i64 parameter_count() const override { return layout_.entries() * layout_.features; }
  bool indexing_is_ambiguous() const override { return layout_.indexing_is_ambiguous; }

  i64 parameters_in_use(int max_level) const override {
    return max_level < levels() ? layout_.levels[max_level].first_entry * layout_.features
                                : parameter_count();
  }

  // The draws go in the order in which tiny-cuda-nn's GPU threads take them.
  void initialize(Pcg32& random, std::span<float> parameters) const override {
    constexpr float kRange = 1e-4F;
    const i64 count = std::ssize(parameters);
    const i64 threads = round_up(ceil_div(count, 4), 128);
    Pcg32 draws = random;
    for (i64 thread = 0; thread < threads; ++thread) {
      for (i64 index = thread; index < 4 * threads; index += threads) {
        const float value = std::fma(draws.uniform(), 2 * kRange, -kRange);
        if (index < count) parameters[index] = value;
      }
    }
    random.skip(count);
  }

  std::vector<ParameterBlock> parameter_blocks() const override {
    std::vector<ParameterBlock> blocks;
    blocks.reserve(layout_.levels.size());
    for (const GridLevel& level : layout_.levels) {
      blocks.push_back({concat("levels.", blocks.size()), level.first_entry * layout_.features,
                        level.entries, layout_.features});
    }
    return blocks;
  }

  std::string layout() const override {
    constexpr std::array kInterpolations{"nearest", "linear", "smoothstep"};
    constexpr std::array kMixings{"sum", "exclusive_or", "random"};
    const auto per_axis = [&](const auto& all) {
      return json_list(std::span(all).first(layout_.dims));
    };
    std::vector<std::string> all;
    all.reserve(layout_.levels.size());
    for (const GridLevel& level : layout_.levels) {
      all.push_back(concat(R"({"first_entry":)", level.first_entry, R"(,"entries":)", level.entries,
                           R"(,"mixing":")", kMixings.at(static_cast<int>(level.mixing)),
                           R"(","scales":)", per_axis(level.scale), R"(,"factors":)",
                           per_axis(level.factor), '}'));
    }
    return concat(R"({"kind":"grid","width":)", width(), R"(,"features":)", layout_.features,
                  R"(,"interpolation":")",
                  kInterpolations.at(static_cast<int>(layout_.interpolation)), R"(","origin":)",
                  per_axis(layout_.origin.at), R"(,"levels":)", json_list(all), '}');
  }

  void forward(Workspace& workspace, const Inputs& inputs, const Planes& output,
               int columns) const override {
    const GridPass pass = make_pass(workspace, inputs, output, {});
    const int used = pass.work.slices * layout_.features;
    // A later change of max_level must compile nothing.
    note_if_rehearsing(workspace.queue(), kernel_of<MapColumns>());
    note_if_rehearsing(workspace.queue(), kernel_of<SpoilRows>());
    fill_columns(workspace, output, used, columns - used, 0);
    if (used < width() &&
        output.has(0)) {  // Those zeros must not hide an input that is not finite.
      const Matrix unused = output.plane[0].column_range(used, width() - used);
      workspace.launch_items(SpoilRows{inputs.x.plane[0], unused}, inputs.rows(), 4 * layout_.dims);
    }
    if (used > 0 && !run_tuned(workspace, GridTask::forward, pass, inputs.order)) {
      launch<GridForward>(workspace, inputs.order, {pass.work.tasks()}, pass);
    }
    mask_levels(workspace, inputs, output);
  }

  void backward(Workspace& workspace, const Inputs& inputs, const Planes& output_gradient,
                int /*columns*/, const Gradients& gradients) const override {
    const GridPass pass = make_pass(workspace, inputs, output_gradient, gradients);
    if (pass.levels.empty()) return;
    mask_levels(workspace, inputs, output_gradient);
    if (gradients.input.data != nullptr &&
        !run_tuned(workspace, GridTask::input_gradient, pass, inputs.order)) {
      const i64 cost = i64{pass.work.slices} * layout_.features << layout_.dims;
      launch<GridInputGradient>(workspace, inputs.order,
                                shape_for_items(workspace.device(), inputs.rows(), 4 * cost), pass);
    }
    if (!gradients.parameters.empty())
      scatter(workspace, pass, inputs.order, gradients.deterministic);
  }

 private:
  void mask_levels(const Workspace& workspace, const Inputs& inputs, const Planes& planes) const {
    if (inputs.level_limit.empty()) return;
    const Matrix own = planes.plane[0].column_range(0, width());
    workspace.launch_items(MaskLevels{own, inputs.level_limit, layout_.features}, own.rows,
                           width());
  }

  GridPass make_pass(const Workspace& workspace, const Inputs& inputs, const Planes& output,
                     const Gradients& gradients) const {
    const int used = std::min(levels(), inputs.max_level);
    return {
        slice_rows(workspace.device(), used, inputs.rows()),
        levels_.view().slice(0, used),
        layout_.dims,
        layout_.features,
        layout_.interpolation,
        layout_.origin,
        inputs.x,
        inputs.parameters,
        output,
        inputs.overflow,
        gradients.input,
        gradients.parameters.slice(0, gradients.parameters.empty() ? 0 : parameters_in_use(used)),
        layout_.stochastic,
        inputs.first_row,
        inputs.batch,
        gradients.status};
  }

  void scatter(Workspace& workspace, GridPass pass, int order, bool deterministic) const {
    if (workspace.device().max_group_size == 1) {  // Repeatable as it is.
      if (run_tuned(workspace, GridTask::table_gradient, pass, order)) return;
      pass.work.block_rows = pass.work.rows;
      return launch<GridScatter>(workspace, order, {pass.work.tasks()}, pass, Scatter::exclusive);
    }
    if (!deterministic) {
      if (run_tuned(workspace, GridTask::table_gradient, pass, order)) return;
      return launch<GridScatter>(workspace, order, {pass.work.tasks()}, pass, Scatter::atomic);
    }
    Workspace temporary = workspace.nested();
    const FixedPointSums fixed{
        temporary.zeros<u32>(1), temporary.zeros<i64>(pass.table_gradient.size()),
        static_cast<int>(std::bit_width(static_cast<u32>(pass.work.rows))) + layout_.dims};
    for (const Scatter mode : {Scatter::measure, Scatter::fixed_point}) {
      launch<GridScatter>(temporary, order, {pass.work.tasks()}, pass, mode, fixed);
    }
    temporary.launch_items(AddFixedPointSums{fixed, pass.table_gradient}, fixed.sums.size());
  }

  // Kernels for a fixed number of features load each entry whole.
  static bool entries_are_aligned(const GridPass& pass) {
    return reinterpret_cast<std::uintptr_t>(pass.table.plane[0].data()) %
               std::min(4 * pass.features, 16) ==
           0;
  }

  bool run_tuned(Workspace& workspace, GridTask task, const GridPass& pass, int order) const {
    return tuned_ != nullptr && entries_are_aligned(pass) &&
           tuned_->run_grid(workspace, task, pass, order, layout_.levels);
  }

  template <template <int, int, int> class Kernel, class... Rest>
  static void launch(const Workspace& workspace, int order, LaunchShape shape, const GridPass& pass,
                     const Rest&... rest) {
    const Queue& queue = workspace.queue();
    if (order == 0 && pass.features == 2 && entries_are_aligned(pass)) {
      if (pass.dims == 2) return queue.launch(Kernel<0, 2, 2>{pass, rest...}, shape);
      if (pass.dims == 3) return queue.launch(Kernel<0, 3, 2>{pass, rest...}, shape);
    }
    with_order(order, [&]<int Order> { queue.launch(Kernel<Order, 0, 0>{pass, rest...}, shape); });
  }

  GridLayout layout_;
  Buffer<GridLevel> levels_;
  TunedNetworks* tuned_;
};

}  // namespace

std::unique_ptr<Encoding> make_grid(Device device, const Config& config, int inputs,
                                    GridType type) {
  return std::make_unique<Grid>(device, GridLayout(config, inputs, type));
}

}  // namespace smalt::nn
