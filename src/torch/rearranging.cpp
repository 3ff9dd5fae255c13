// Operators that only move elements about, and the gradients that sum them back.
#include "images.hpp"
#include "windows.hpp"

namespace smalt::shim {
namespace {

// Sees a dimension as two, of which the second has size `inner`.
Tensor split(Tensor tensor, int dim, i64 inner) {
  tensor.sizes.insert(dim + 1, inner);
  tensor.strides.insert(dim + 1, tensor.strides[dim]);
  tensor.sizes[dim] /= inner;
  tensor.strides[dim] *= inner;
  return tensor;
}

void triangle(Call& call) {
  const Tensor x = call.input();
  TORCH_CHECK(x.rank() >= 2, call.schema().name(),
              ": input tensor must have at least 2 dimensions");
  const i64 rows = x.sizes[x.rank() - 2];
  const i64 columns = x.sizes[x.rank() - 1];
  const i64 diagonal = std::clamp(call.integer("diagonal"), -rows, columns);
  const i64 sign = name_has(call, "tril") ? 1 : -1;
  const Input offsets = Input::positions({rows, columns}, {-sign, sign});
  const Tensor result = call.view(call.result_like(call.tensor()));
  if (rows + columns < 1 << 24 || x.dtype == DType::float64) {  // A float holds the offsets.
    return map<WhereAtMost>(call.queue(), result, offsets, sign * diagonal, x);
  }
  map<Where>(call.queue(), result,
             mapped<LessEqual>(call, DType::boolean, offsets, sign * diagonal), x, 0);
}

void roll(Call& call) {
  const at::Tensor& x = call.tensor();
  const at::DimVector shifts = call["shifts"].toDimVector();
  const at::DimVector dims = call["dims"].toDimVector();
  TORCH_CHECK(!shifts.empty() && shifts.size() == std::max<std::size_t>(dims.size(), 1),
              "shifts and dimensions must align, but are ", at::IntArrayRef(shifts), " and ",
              at::IntArrayRef(dims));
  const Tensor from = dims.empty() ? as_vector(call, call.input()) : call.input();
  Dims totals = Dims::filled(from.rank(), 0);
  for (std::size_t k = 0; k < shifts.size() && x.numel() > 0; ++k) {
    const int d = dims.empty() ? 0 : static_cast<int>(c10::maybe_wrap_dim(dims[k], x.dim(), false));
    totals[d] = (totals[d] + shifts[k] % from.sizes[d] + from.sizes[d]) % from.sizes[d];
  }
  const Tensor result = call.view(
      call.result(dims_of(x.sizes()), x.scalar_type(),
                  dims.empty() ? at::MemoryFormat::Contiguous : x.suggest_memory_format()));
  // Each shifted dimension cuts every block in two.
  const auto move = [&](const auto& again, const Tensor& to, const Tensor& block, int d) -> void {
    if (d == from.rank()) return copy(call.queue(), to, block);
    const i64 rest = from.sizes[d] - totals[d];
    again(again, to.narrowed(d, totals[d], rest), block.narrowed(d, 0, rest), d + 1);
    if (totals[d] > 0)
      again(again, to.narrowed(d, 0, totals[d]), block.narrowed(d, rest, totals[d]), d + 1);
  };
  move(move, dims.empty() ? result.viewed(from.sizes) : result, from, 0);
}

void shuffle_pixels(Call& call) {
  const at::Tensor& x = call.tensor();
  const bool spreads = call.has("upscale_factor");
  const i64 factor = call.integer(spreads ? "upscale_factor" : "downscale_factor");
  TORCH_CHECK(x.dim() >= 3 && factor > 0 && factor < i64{1} << 31 &&
                  (spreads ? x.size(-3) % (factor * factor) == 0
                           : x.size(-2) % factor == 0 && x.size(-1) % factor == 0),
              call.schema().name(), ": a factor of ", factor,
              " does not suit channels, height and width of ", x.sizes());
  Dims sizes = dims_of(x.sizes());
  const int c = sizes.size() - 3;
  sizes[c] = spreads ? sizes[c] / (factor * factor) : sizes[c] * factor * factor;
  for (const int d : {c + 1, c + 2}) sizes[d] = spreads ? sizes[d] * factor : sizes[d] / factor;
  const Tensor result = call.view(call.result(sizes, x.scalar_type(), x.suggest_memory_format()));
  // Both as [channel, row in a cell, column in a cell, cell's row, cell's column].
  const Tensor deep = split(split(spreads ? call.input() : result, c, factor), c, factor);
  const Tensor wide = split(split(spreads ? result : call.input(), c + 2, factor), c + 1, factor)
                          .transposed(c + 1, c + 2)
                          .transposed(c + 2, c + 4)
                          .transposed(c + 3, c + 4);
  if (x.numel() == 0) return;
  // A copy runs along its result's rows, which these would cut to the length of the factor.
  for (i64 column = 0; column < factor && spreads && result.is_dense(); ++column) {
    copy(call.queue(), wide.selected(c + 2, column), deep.selected(c + 2, column));
  }
  if (!spreads || !result.is_dense())
    copy(call.queue(), spreads ? wide : deep, spreads ? deep : wide);
}

void shuffle_channels(Call& call) {
  const at::Tensor& x = call.tensor();
  const i64 groups = call.integer("groups");
  TORCH_CHECK(x.dim() > 2 && groups > 0 && x.size(1) % groups == 0,
              "channel_shuffle: the channels of ", x.sizes(), " do not make ", groups, " groups");
  const Tensor result =
      call.view(call.result(dims_of(x.sizes()), x.scalar_type(), x.suggest_memory_format()));
  if (x.numel() == 0) return;
  copy(call.queue(), split(result, 1, groups),
       split(call.input(), 1, x.size(1) / groups).transposed(1, 2));
}

void narrow_copy(Call& call) {
  TORCH_CHECK(call.integer("dim") < call.tensor().dim(), "narrow_copy(): a tensor of ",
              call.tensor().sizes(), " has no dimension ", call.integer("dim"));
  const at::Tensor part =
      call.tensor().narrow(call.integer("dim"), call.integer("start"), call.integer("length"));
  call.result(dims_of(part.sizes()), part.scalar_type()).copy_(part);
}

// Serves im2col, and col2im, which sums the columns into an image of "output_size".
void unfold_or_fold(Call& call) {
  const at::Tensor& x = call.tensor();
  const bool folds = call.has("output_size");
  const int rank = folds ? 2 : 3;  // Without a batch.
  TORCH_CHECK((x.dim() == rank || x.dim() == rank + 1) &&
                  std::ranges::min(x.sizes().slice(x.dim() - rank)) > 0,
              call.schema().name(), " takes ", rank,
              " dimensions that are not empty, after any batch, but got ", x.sizes());
  Windows windows;
  for (const int d : {0, 1}) {
    const i64 size = folds ? setting(call, "output_size", d) : x.size(d - 2);
    Slide& slide = slide_at(windows, 2, d) =
        make_slide(size, 1, setting(call, "kernel_size", d), setting(call, "stride", d),
                   setting(call, "padding", d), setting(call, "dilation", d));
    const i64 room = size + 2 * i64{slide.padding} - (slide.taps - 1) * i64{slide.dilation} - 1;
    TORCH_CHECK(slide.taps > 0 && room >= 0 && size >= 0, call.schema().name(),
                ": a kernel of size ", slide.taps, " does not fit in a size of ", size);
    slide.output = static_cast<int>(room / slide.stride + 1);
  }
  TORCH_CHECK(!folds || (x.size(-2) % windows.taps() == 0 && x.size(-1) == windows.output_size()),
              "col2im: expected a multiple of ", windows.taps(), " rows and ",
              windows.output_size(), " columns, but got ", x.sizes());
  const bool has_batch = x.dim() > rank;
  const i64 channels = folds ? x.size(-2) / windows.taps() : x.size(-3);
  Dims sizes = folds ? Dims{channels, windows.y.input, windows.x.input}
                     : Dims{channels * windows.taps(), windows.output_size()};
  if (has_batch) sizes.insert(0, x.size(0));
  const Tensor result = call.view(call.result(sizes, x.scalar_type()));
  // All planes as the channels of one image, whose patches then lie in the order that is wanted.
  const Dims planes{1, (has_batch ? x.size(0) : 1) * channels, windows.input_size()};
  const Tensor made = result.is_dense() ? result : temporary(call, result.dtype, sizes);
  move_patches(call.queue(), windows, reshaped(call, folds ? made : call.input(), planes),
               folds ? call.input() : made, folds);
  if (made.data != result.data) copy(call.queue(), result, made);
}

void unfold_backward(Call& call) {
  const at::Tensor& gradient = call.tensor("grad_in");
  const at::Tensor sums =
      empty_on(call.device(), dims_of(call["input_sizes"].toDimVector()), gradient.scalar_type());
  const i64 size = call.integer("size");
  const i64 step = call.integer("step");
  const Tensor windows = call.view(sums.unfold(call.integer("dim"), size, step));
  const Tensor terms = call.line(gradient).expanded(windows.sizes);
  copy(call.queue(), call.view(sums), 0);
  // Within `step` places of their windows, no two terms meet.
  for (i64 first = 0; first < size; first += step) {
    const auto part = [&](const Tensor& whole) {
      return whole.narrowed(whole.rank() - 1, first, std::min(step, size - first));
    };
    map<Add>(call.queue(), part(windows), part(windows), part(terms), 1);
  }
  call.give(sums);
}

const Operators kRearrangingOperators{
    {"tril triu", triangle, Takes::words},
    {"roll.", roll, Takes::words},
    {"pixel_shuffle. pixel_unshuffle.", shuffle_pixels, Takes::words},
    {"channel_shuffle.", shuffle_channels, Takes::words},
    {"narrow_copy. narrow_copy.out", narrow_copy, Takes::anything},
    {"im2col col2im", unfold_or_fold},
    {"unfold_backward.", unfold_backward},
};

}  // namespace
}  // namespace smalt::shim
