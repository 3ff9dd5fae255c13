// Maximum, average, adaptive and fractional pooling in two and three dimensions.
#include "images.hpp"
#include "windows.hpp"

namespace smalt::shim {
namespace {

i64 count_windows(const Call& call, i64 input, i64 span, i64 stride, i64 padding) {
  const i64 room = input + 2 * padding - span + (call.flag("ceil_mode") ? stride - 1 : 0);
  const i64 count = room < 0 ? 0 : room / stride + 1;
  // The last window must start in the input or the padding before it.
  return count - ((count - 1) * stride >= input + padding);
}

// A pooling's windows, and its tensors as volumes.
class Pooling : public Images {
 public:
  explicit Pooling(Call& call)
      : Images(call, call.tensor()), sizes_(dims_of(call.tensor().sizes())) {
    const at::Tensor& x = call.tensor();
    const int first = static_cast<int>(x.dim()) - spatial();
    const bool takes_no_channels =
        name_has(call, "adaptive") && (first == 1 || name_has(call, "avg_pool2d"));
    TORCH_CHECK(x.size(first - 1) > 0 || takes_no_channels, call.schema().name(),
                ": only the batch can be empty, but the input is ", x.sizes());
    for (int d = 0; d < spatial(); ++d) {
      TORCH_CHECK(x.size(first + d) > 0, "pooled dimensions cannot be empty, but the input is ",
                  x.sizes());
      Slide& slide = slide_at(windows_, spatial(), d) = slide_along(call, d, x.size(first + d));
      sizes_[first + d] = call.has("output_size") ? setting(call, "output_size", d) : slide.output;
      TORCH_CHECK(!name_has(call, "fractional") ||
                      (sizes_[first + d] > 0 && sizes_[first + d] <= slide.output),
                  call.schema().name(), ": the kernel or the output is too large for an input of ",
                  x.sizes());
    }
    TORCH_CHECK(!call.has("grad_output") || call.input("grad_output").sizes == sizes_,
                "the gradient has shape ", call.tensor("grad_output").sizes(), ", but the output ",
                sizes_);
  }

  const Windows& windows() const { return windows_; }
  const Dims& sizes() const { return sizes_; }

  Filters boxes(const Call& call) const {
    Filters filters;
    for (int d = 0; d < 3; ++d) {
      filters.at(d) = {.kind = FilterKind::box,
                       .slide = std::array{windows_.z, windows_.y, windows_.x}.at(d),
                       .counts_padding = call.flag("count_include_pad")};
    }
    if (!call.has("divisor_override")) return filters;
    const i64 divisor = call.integer("divisor_override");
    TORCH_CHECK(divisor != 0 && abs(divisor) < i64{1} << 31,
                "divisor must be not zero, and fit in 32 bits");
    for (Filter& filter : filters)
      filter.fixed_divisor = &filter == &filters[2] ? static_cast<int>(divisor) : 1;
    return filters;
  }

 private:
  // Fractional pooling picks among all the windows of stride 1.
  Slide slide_along(const Call& call, int d, i64 input) const {
    if (!call.has("kernel_size")) {
      const i64 output = call.has("output_size") ? setting(call, "output_size", d)
                                                 : call.tensor("grad_output").size(d - spatial());
      TORCH_CHECK(output >= 0, "output_size cannot be negative, but has ", output);
      return make_slide(input, output, 0, 1, 0, 1);
    }
    const i64 taps = setting(call, "kernel_size", d);
    Slide slide =
        make_slide(input, 1, taps, setting(call, "stride", d, call.has("output_size") ? 1 : taps),
                   setting(call, "padding", d, 0), setting(call, "dilation", d));
    const i64 span = (taps - 1) * slide.dilation + 1;
    TORCH_CHECK(taps > 0 && slide.padding <= span / 2,
                "the kernel size must be positive and at least twice the ",
                "padding, but they are ", taps, " and ", slide.padding);
    slide.output = static_cast<int>(count_windows(call, input, span, slide.stride, slide.padding));
    TORCH_CHECK(slide.output > 0, "an input of ", call.tensor().sizes(),
                " is too small for this pooling");
    return slide;
  }

  Windows windows_;
  Dims sizes_;
};

void average_pool(Call& call) {
  const Pooling pooling(call);
  if (!call.has("grad_output")) {
    return resample(call.queue(), pooling.boxes(call), pooling.given(),
                    pooling.result(pooling.sizes()));
  }
  resample_gradient(call.queue(), pooling.boxes(call), pooling.result(call.input().sizes),
                    pooling.given("grad_output"));
}

void max_pool(Call& call) {
  const Pooling pooling(call);
  const Tensor output = pooling.result(pooling.sizes());
  pool_maxima(call.queue(), pooling.windows(), pooling.given(), output,
              pooling.result(pooling.sizes(), at::kLong));
}

// Each plane has a random number for each dimension, from x to z in 2D but from z to x in 3D.
void fractional_max_pool(Call& call) {
  const Pooling pooling(call);
  const Windows& windows = pooling.windows();
  const Tensor x = pooling.given();
  const Tensor samples = call.input("random_samples");
  TORCH_CHECK(samples.rank() == 3 && samples.dtype == x.dtype && samples.sizes[0] >= x.sizes[0] &&
                  samples.sizes[1] == x.sizes[1] && samples.sizes[2] == pooling.spatial(),
              "random_samples of ", samples.sizes, " and ", samples.dtype,
              " do not suit the input");
  const Dims all{x.sizes[0], x.sizes[1], windows.z.output, windows.y.output, windows.x.output};
  const std::array found{temporary(call, x.dtype, all), temporary(call, DType::int64, all)};
  pool_maxima(call.queue(), windows, x, found[0], found[1]);
  const std::array results{pooling.result(pooling.sizes()),
                           pooling.result(pooling.sizes(), at::kLong)};
  Indices starts;
  for (int d = 5 - pooling.spatial(); d < 5; ++d) {
    const i64 count = results[0].sizes[d];
    const double step =
        static_cast<double>(all[d] - 1) / static_cast<double>(std::max<i64>(count - 1, 1));
    const Tensor sample = with_rank(
        samples.narrowed(0, 0, all[0]).selected(2, pooling.spatial() == 2 ? 4 - d : d - 2), 5);
    const Tensor reached = mapped<Add>(call, x.dtype, sample, counting(count, 4 - d), 1);
    map<Multiply>(call.queue(), reached, reached, step);
    const Tensor whole = densely(call.queue(), reached, DType::int64);
    const Tensor start = mapped<Subtract>(call, DType::int64, whole, whole.narrowed(d, 0, 1), 1);
    copy(call.queue(), start.narrowed(d, count - 1, 1), all[d] - 1);
    starts.picks.push_back({start, d});
  }
  for (const int k : {0, 1}) gather(call.queue(), results.at(k), found.at(k), starts);
}

// Puts each value at the place in its plane that "indices" gives, and zeros elsewhere.
void spread_to_places(const Call& call, const Images& images, const Tensor& result,
                      const Tensor& values, bool sums) {
  const Tensor places = images.given("indices");
  TORCH_CHECK(places.sizes == values.sizes && places.dtype == DType::int64,
              "expected int64 indices shaped like the values, but got ",
              call.tensor("indices").sizes(), " of ", places.dtype);
  const DType type = sums ? compute_type(result.dtype) : result.dtype;
  // A plane must be one dimension. It is so in both of the usual layouts.
  const bool is_usable = result.dtype == type && (result.is_dense() || has_channels_last(result));
  const Tensor planes =
      is_usable ? result
                : empty_images(call.queue(), type, result.sizes, has_channels_last(result));
  copy(call.queue(), planes, 0);
  Tensor lines = planes;
  lines.sizes = {result.sizes[0], result.sizes[1], result.sizes.product(2), 1, 1};
  lines.strides[2] = has_channels_last(planes) ? result.sizes[1] : 1;
  Tensor terms = values;
  if (values.dtype != type) {
    terms = empty_images(call.queue(), type, values.sizes, has_channels_last(values));
    copy(call.queue(), terms, values);
  }
  scatter(call.queue(), lines, terms,
          sums ? unchecked_indices({{places, 2}}) : checked_indices(call, {{places, 2}}),
          sums ? std::optional(Fold::sum) : std::nullopt);
  if (!is_usable) copy(call.queue(), result, planes);
}

void max_pool_backward(Call& call) {
  const Pooling pooling(call);
  spread_to_places(call, pooling, pooling.result(call.input().sizes), pooling.given("grad_output"),
                   true);
}

void max_unpool(Call& call) {
  const at::Tensor& x = call.tensor();
  const Images images(call, x);
  const at::DimVector output = call["output_size"].toDimVector();
  TORCH_CHECK(std::ssize(output) == images.spatial() && std::ranges::min(output) >= 0 &&
                  std::ranges::min(x.sizes().slice(1)) > 0 &&
                  x.sizes() == call.tensor("indices").sizes(),
              "cannot unpool ", x.sizes(), " with indices of ", call.tensor("indices").sizes(),
              " to ", at::IntArrayRef(output));
  for (const char* name : {"stride", "padding"}) {
    TORCH_CHECK(!call.has(name) || call[name].toListRef().size() == 3, name,
                " must have three elements");
  }
  for (int d = 0; d < 3; ++d)
    TORCH_CHECK(setting(call, "stride", d) > 0, "strides should be greater than zero");
  Dims sizes = dims_of(x.sizes());
  for (int d = 0; d < images.spatial(); ++d) sizes[sizes.size() - images.spatial() + d] = output[d];
  spread_to_places(call, images, images.result(sizes), images.given(), false);
}

const Operators kPoolingOperators{
    {"avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool2d "
     "adaptive_avg_pool3d "
     "avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward "
     "_adaptive_avg_pool3d_backward "
     "adaptive_avg_pool3d_backward",
     average_pool},
    {"max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d",
     max_pool},
    {"fractional_max_pool2d fractional_max_pool3d", fractional_max_pool},
    {"max_pool2d_with_indices_backward max_pool3d_with_indices_backward "
     "adaptive_max_pool2d_backward "
     "adaptive_max_pool3d_backward fractional_max_pool2d_backward fractional_max_pool3d_backward",
     max_pool_backward},
    {"max_unpool2d max_unpool3d", max_unpool},
};

}  // namespace
}  // namespace smalt::shim
