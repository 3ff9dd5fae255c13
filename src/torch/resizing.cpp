// Resizing, padding and sampling at a grid, and their gradients.
#include <ATen/Context.h>

#include "images.hpp"
#include "windows.hpp"

namespace smalt::shim {
namespace {

FilterKind filter_kind(const Call& call) {
  if (name_has(call, "nearest")) return FilterKind::nearest;
  if (name_has(call, "cubic"))
    return name_has(call, "_aa") ? FilterKind::smooth_cubic : FilterKind::cubic;
  return name_has(call, "_aa") ? FilterKind::smooth_linear : FilterKind::linear;
}

// PyTorch's CPU has two kernels for the nearest element. The one that it takes `by_pixel` ignores
// the scale where a size stays or doubles.
Filter resizing_filter(const Call& call, i64 input, i64 output, const char* scale_name,
                       bool by_pixel) {
  Filter filter{filter_kind(call), make_slide(input, output, 0, 1, 0, 1)};
  const bool is_nearest = filter.kind == FilterKind::nearest;
  const bool is_exact = name_has(call, "exact");
  if (input == output && !is_nearest && filter.kind != FilterKind::cubic)
    return {.slide = filter.slide};
  const bool is_whole =
      is_nearest && by_pixel && !is_exact && (output == input || output == 2 * input);
  const double scale = is_whole ? 0 : call.real(scale_name);
  const bool corners = call.flag("align_corners");
  filter.step =
      corners ? (output > 1 ? static_cast<double>(input - 1) / static_cast<double>(output - 1) : 0)
      : scale > 0 ? 1 / scale
                  : static_cast<double>(input) / static_cast<double>(output);
  const bool is_smooth = filter.kind >= FilterKind::smooth_linear;
  filter.lead = (is_nearest ? is_exact : is_smooth || !corners) ? 0.5 : 0;
  filter.lag = is_nearest || is_smooth ? 0 : filter.lead;
  filter.in_float32 = is_nearest && by_pixel;
  return filter;
}

void upsample(Call& call) {
  const bool backward = call.has("grad_output");
  const at::Tensor& given = call.tensor(backward ? "grad_output" : "self");
  const Images images(call, given);
  const int spatial = images.spatial();
  const Dims input = backward ? dims_of(call["input_size"].toDimVector()) : dims_of(given.sizes());
  const Dims sizes = dims_of(call["output_size"].toDimVector());
  TORCH_CHECK(sizes.size() == spatial && input.size() == spatial + 2 &&
                  std::ranges::min(sizes) > 0 && std::ranges::min(sizes_of(input).slice(1)) > 0,
              "cannot resize ", input, " to ", sizes, ": only the batch may be empty");
  const bool by_pixel = backward || (spatial == 2 && sizes[0] + sizes[1] <= 128) ||
                        (spatial > 1 && input[1] > 3 &&
                         given.is_contiguous(spatial == 2 ? at::MemoryFormat::ChannelsLast
                                                          : at::MemoryFormat::ChannelsLast3d));
  Dims output = input;
  Filters filters;
  for (int d = 0; d < spatial; ++d) {
    output[d + 2] = sizes[d];
    const char* name = spatial == 1
                           ? "scales"
                           : std::array{"scales_d", "scales_h", "scales_w"}.at(3 - spatial + d);
    filters.at(3 - spatial + d) = resizing_filter(call, input[d + 2], sizes[d], name, by_pixel);
  }
  if (backward)
    return resample_gradient(call.queue(), filters, images.result(input),
                             images.given("grad_output"));
  resample(call.queue(), filters, images.given(), images.result(output));
}

void pad_with_own_elements(Call& call) {
  const at::Tensor& x = call.tensor();
  const Images images(call, x);
  const int spatial = images.spatial();
  const bool reflects = name_has(call, "reflection");
  const at::DimVector padding = call["padding"].toDimVector();
  TORCH_CHECK(std::ssize(padding) == 2 * spatial &&
                  std::ranges::min(x.sizes().slice(x.dim() - spatial - 1)) > 0,
              "cannot pad ", x.sizes(), " by ", at::IntArrayRef(padding),
              ": only the batch may be empty");
  Dims sizes = dims_of(x.sizes());
  std::array<Margin, 3> margins;
  for (int back = 0; back < spatial; ++back) {
    i64& size = sizes[sizes.size() - 1 - back];
    const i64 last = size - 1;
    const i64 before = padding[2 * back];
    const i64 after = padding[2 * back + 1];
    size += before + after;
    TORCH_CHECK(size > 0 && (!reflects || std::max(before, after) <= last), "padding of ",
                at::IntArrayRef(padding), " must leave some of an input of ", x.sizes(),
                ", and to reflect it must be less than its sizes");
    const Slide slide =
        make_slide(last + 1, size, 1, 1, abs(before), 1);  // Which checks the sizes.
    margins.at(2 - back) = {static_cast<int>(before), slide.input};
  }
  if (!call.has("grad_output"))
    return pad(call.queue(), margins, reflects, images.given(), images.result(sizes));
  Indices sources = unchecked_indices({});
  for (int back = 0; back < spatial; ++back) {
    const auto [before, size] = margins.at(2 - back);
    const Tensor places = mapped<Subtract>(
        call, DType::int64, counting(sizes[sizes.size() - 1 - back], back), before, 1);
    reflects ? map<Mirror>(call.queue(), places, places, size - 1)
             : map<Clamp>(call.queue(), places, places, 0, size - 1);
    sources.picks.push_back({places, 4 - back});
  }
  TORCH_CHECK(call.input("grad_output").sizes == sizes, "the gradient has shape ",
              call.tensor("grad_output").sizes(), ", but the output ", sizes);
  const Tensor result = images.result(dims_of(x.sizes()));
  copy(call.queue(), result, 0);
  scatter(call.queue(), result, images.given("grad_output"), sources, Fold::sum);
}

void grid_sample(Call& call) {
  const at::Tensor& x = call.tensor("input");
  const at::Tensor& grid = call.tensor("grid");
  const Images images(call, x);
  const int spatial = images.spatial();
  const i64 mode = call.integer("interpolation_mode");
  const i64 outside = call.integer("padding_mode");
  require_floating(call, x);
  require_same_dtype(call, x, grid);
  TORCH_CHECK(x.dim() == spatial + 2 && grid.dim() == x.dim() && grid.size(0) == x.size(0) &&
                  grid.size(-1) == spatial && std::ranges::min(x.sizes().slice(2)) > 0 &&
                  std::ranges::max(x.sizes().slice(2)) < i64{1} << 30,
              "grid_sampler(): a grid of ", grid.sizes(), " does not suit an input of ", x.sizes());
  TORCH_CHECK(mode >= 0 && mode <= (spatial == 2 ? 2 : 1) && outside >= 0 && outside <= 2,
              "grid_sampler(): no such modes, or bicubic interpolation of a volume: ", mode,
              " and ", outside);
  Dims sizes = dims_of(x.sizes());
  for (int d = 0; d < spatial; ++d) sizes[d + 2] = grid.size(d + 1);
  const auto as_grid = [&](const at::Tensor& points) {
    return spatial == 2 ? call.view(points).with_unit(1) : call.view(points);
  };
  const auto dense_result = [&](const Dims& shape) { return call.result(shape, x.scalar_type()); };
  GridSampling task{.input = images.given("input"),
                    .grid = as_grid(grid),
                    .sampling = {static_cast<Interpolation>(mode), static_cast<Outside>(outside),
                                 call.flag("align_corners")},
                    .deterministic = at::globalContext().deterministicAlgorithms()};
  if (call.has("grad_output")) {
    TORCH_CHECK(call.input("grad_output").sizes == sizes, "the gradient has shape ",
                call.tensor("grad_output").sizes(), ", but the output ", sizes);
    task.samples = images.given("grad_output");
    if (call["output_mask"].toListRef()[0].toBool()) {
      task.of_input = images.as_images(call.view(dense_result(dims_of(x.sizes()))));
    } else {
      call.give(at::Tensor());
    }
    task.of_grid = as_grid(dense_result(dims_of(grid.sizes())));
  } else {
    task.samples = images.as_images(call.view(dense_result(sizes)));
  }
  sample_grid(call.queue(), task);
}

#define SMALT_WITH_BACKWARD(name) name " " name "_backward "
#define SMALT_EACH_RANK(name) \
  SMALT_WITH_BACKWARD(name "1d") SMALT_WITH_BACKWARD(name "2d") SMALT_WITH_BACKWARD(name "3d")
const Operators kResizingOperators{
    {SMALT_EACH_RANK("upsample_nearest") SMALT_EACH_RANK("_upsample_nearest_exact"), upsample},
    {SMALT_WITH_BACKWARD("upsample_linear1d") SMALT_WITH_BACKWARD("upsample_bilinear2d"), upsample},
    {SMALT_WITH_BACKWARD("upsample_trilinear3d") SMALT_WITH_BACKWARD("upsample_bicubic2d"),
     upsample},
    {SMALT_WITH_BACKWARD("_upsample_bilinear2d_aa") SMALT_WITH_BACKWARD("_upsample_bicubic2d_aa"),
     upsample},
    // PyTorch's CPU kernels give these another layout than its meta functions do.
    {"reflection_pad3d. replication_pad2d. replication_pad3d.", pad_with_own_elements},
    {SMALT_EACH_RANK("reflection_pad") SMALT_EACH_RANK("replication_pad"), pad_with_own_elements},
    {SMALT_WITH_BACKWARD("grid_sampler_2d") SMALT_WITH_BACKWARD("grid_sampler_3d"), grid_sample},
};
#undef SMALT_EACH_RANK
#undef SMALT_WITH_BACKWARD

}  // namespace
}  // namespace smalt::shim
