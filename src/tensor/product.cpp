// Matrix products, and convolutions as products with the image's patches (im2col).
#include "linalg/gemm.hpp"
#include "smalt/backend/tuned_tensors.hpp"
#include "tensor/images.hpp"
#include "tensor/planning.hpp"

namespace smalt::tensor {
namespace {

using Unknown = Convolution::Unknown;

void require_one_type(std::initializer_list<const Tensor*> tensors) {
  const DType first = (*tensors.begin())->dtype;
  for (const Tensor* tensor : tensors) {
    if (tensor->dtype != first) {
      throw TypeError(concat("a product's tensors must have the same dtype, but are ", first,
                             " and ", tensor->dtype));
    }
  }
}

Matrix matrix_of(const Tensor& batch, i64 index) {
  const Tensor one = batch.selected(0, index);
  return {one.data, one.sizes[0], one.sizes[1], one.strides[0], one.strides[1]};
}

// Small matrices, and those of other types, are a reduction: one launch for the whole batch.
void multiply_portably(const Queue& queue, const Tensor& sums, const Product& product) {
  constexpr i64 kWorthTiles = 1 << 15;
  if (sums.dtype != DType::float32 || product.left.sizes.product(1) * sums.sizes[2] < kWorthTiles) {
    return reduce<Multiply>(queue, Fold::sum, sums.with_unit(2), product.left.with_unit(3),
                            product.right.with_unit(1));
  }
  const auto widened = [&](const Tensor& tensor) {
    return tensor.dtype == sums.dtype ? tensor : densely(queue, tensor, sums.dtype);
  };
  const Tensor left = widened(product.left);
  const Tensor right = widened(product.right);
  for (i64 b = 0; b < sums.sizes[0]; ++b) {
    linalg::multiply(queue, {matrix_of(left, b), matrix_of(right, b), matrix_of(sums, b)},
                     product.left.dtype);
  }
}

void check(const Convolution& task) {
  const auto& [z, y, x] = task.windows;
  const i64 images = task.image.sizes[0];
  const i64 filters = task.weight.sizes[0];
  require_one_type({&task.image, &task.weight, &task.output});
  if (task.groups <= 0 || filters % task.groups != 0) {
    throw std::invalid_argument(concat(filters, " filters do not make ", task.groups, " groups"));
  }
  require_shape(task.image.sizes,
                {images, task.weight.sizes[1] * task.groups, z.input, y.input, x.input},
                "a convolution's input");
  require_shape(task.weight.sizes, {filters, task.weight.sizes[1], z.taps, y.taps, x.taps},
                "a convolution's weight");
  require_shape(task.output.sizes, {images, filters, z.output, y.output, x.output},
                "a convolution's output");
}

bool has_one_tap(const Slide& slide) {
  return slide.taps == 1 && slide.stride == 1 && slide.padding == 0 && slide.input == slide.output;
}

bool has_one_tap(const Windows& windows) {
  return has_one_tap(windows.z) && has_one_tap(windows.y) && has_one_tap(windows.x);
}

bool is_depthwise(const Convolution& task) {
  return task.groups > 1 && task.groups == task.image.sizes[1] &&
         task.groups == task.output.sizes[1] && task.windows.z.input == 1 &&
         has_one_tap(task.windows.z) && compute_type(task.image.dtype) == DType::float32;
}

// The matrix that has a row for each pixel of each image, if the channels come last.
std::optional<Tensor> by_pixel(const Tensor& images) {
  const Tensor last = channels_last(images);
  if (!last.is_dense()) return std::nullopt;
  return last.viewed({1, last.sizes.product(0, 4), last.sizes[4]});
}

// A convolution of one tap whose channels come last is a product as it lies.
bool convolve_pixels(const Queue& queue, const Convolution& task,
                     const std::optional<Tensor>& bias) {
  if (task.groups > 1 || !has_one_tap(task.windows)) return false;
  const std::optional<Tensor> image = by_pixel(task.image);
  const std::optional<Tensor> weight = by_pixel(task.weight);
  const std::optional<Tensor> output = by_pixel(task.output);
  if (!image || !weight || !output) return false;
  Product product =
      task.unknown == Unknown::output  ? Product{*output, *image, weight->transposed(1, 2), bias}
      : task.unknown == Unknown::image ? Product{*image, *output, *weight, bias}
                                       : Product{*weight, output->transposed(1, 2), *image};
  product.allows_tf32 = task.allows_tf32;
  multiply(queue, product);
  return true;
}

void add_bias(const Queue& queue, const Tensor& images, const Tensor& bias) {
  map<Add>(queue, channels_last(images), channels_last(images), bias, 1);
}

// The result and the addend are float32 where the operands have 16 bits, and else of their type.
void multiply_unrounded(const Queue& queue, Product product) {
  const DType stored = product.left.dtype;
  if (stored != product.result.dtype) {
    auto* tuned = queue.device().tuned<TunedTensors>();
    if (tuned != nullptr && tuned->multiply_into_float32(queue, product)) return;
    product.left = densely(queue, product.left, product.result.dtype);
    product.right = densely(queue, product.right, product.result.dtype);
    product.precision = stored;
  }
  multiply(queue, product);
}

// A few images at a time, so that their patches stay in a CPU's cache or within a GPU's memory.
// 16-bit floats stay as they are, except for sums that are still to be added to.
class PatchConvolution {
 public:
  PatchConvolution(const Queue& queue, const Convolution& task, const std::optional<Tensor>& bias)
      : queue_(queue),
        task_(task),
        sum_type_(compute_type(task.image.dtype)),
        type_(is_floating(sum_type_) ? task.image.dtype : sum_type_) {
    if (bias) bias_ = densely(queue, *bias, type_);
  }

  void run() const {
    constexpr i64 kColumnsWorthAProduct = 1024;
    constexpr i64 kMostPatchValues = 64 << 20;
    const i64 images = task_.image.sizes[0];
    const i64 columns = task_.windows.output_size();
    const i64 values = task_.image.sizes[1] * task_.windows.taps() * columns;
    const i64 chunk = is_serial(queue_) ? ceil_div(kColumnsWorthAProduct, columns)
                                        : std::max<i64>(kMostPatchValues / values, 1);
    const bool sums_weight = task_.unknown == Unknown::weight;
    const Staged weight(queue_, task_.weight, sums_weight && chunk < images ? sum_type_ : type_);
    if (!sums_weight && weight->data != task_.weight.data) copy(queue_, *weight, task_.weight);
    const Tensor filters = by_group(*weight);
    for (i64 first = 0; first < images; first += chunk) {
      const i64 count = std::min(chunk, images - first);
      const Tensor image = task_.image.narrowed(0, first, count);
      const Tensor output = task_.output.narrowed(0, first, count).transposed(0, 1);
      if (task_.unknown == Unknown::output) {
        multiply_with_bias(output, filters, patches_of(image));
      } else if (const Tensor gradient = by_group(densely(queue_, output, type_)); sums_weight) {
        multiply_unrounded(queue_, {filters, gradient, patches_of(image).transposed(1, 2),
                                    first > 0 ? std::optional(filters) : std::nullopt});
      } else if (is_pointwise()) {
        multiply_with_bias(image.transposed(0, 1), filters.transposed(1, 2), gradient);
      } else {
        sum_patches(image, filters.transposed(1, 2), gradient);
      }
    }
    if (sums_weight) weight.finish();
  }

 private:
  // The result's channels come first.
  void multiply_with_bias(const Tensor& result, const Tensor& left, const Tensor& right) const {
    const Staged staged(queue_, result, type_);
    multiply(queue_, {by_group(*staged), left, right,
                      bias_ ? std::optional(by_group(*bias_)) : std::nullopt});
    staged.finish();
  }

  Tensor by_group(const Tensor& dense) const {
    return dense.viewed({task_.groups, dense.sizes[0] / task_.groups, dense.sizes.product(1)});
  }

  // Then the patches are the image itself.
  bool is_pointwise() const { return has_one_tap(task_.windows); }

  Tensor empty_patches(const Tensor& image, DType dtype) const {
    return by_group(Tensor::empty(
        queue_, dtype,
        {image.sizes[1] * task_.windows.taps(), image.sizes[0] * task_.windows.output_size()}));
  }

  Tensor patches_of(const Tensor& image) const {
    if (is_pointwise()) return by_group(densely(queue_, image.transposed(0, 1), type_));
    Tensor patches = empty_patches(image, type_);
    move_patches(queue_, task_.windows, image, patches, false);
    return patches;
  }

  void sum_patches(const Tensor& image, const Tensor& left, const Tensor& right) const {
    const Tensor patches = empty_patches(image, sum_type_);
    multiply_unrounded(queue_, {patches, left, right});
    const Staged sums(queue_, image, sum_type_);
    move_patches(queue_, task_.windows, *sums, patches, true);
    if (bias_) add_bias(queue_, *sums, *bias_);
    sums.finish();
  }

  const Queue& queue_;
  const Convolution& task_;
  DType sum_type_;
  DType type_;
  std::optional<Tensor> bias_;  // Added before the result is rounded.
};

}  // namespace

void multiply(const Queue& queue, const Product& given, Epilogue epilogue) {
  Product product = given;
  const auto& [result, left, right, addend, alpha, beta, allows_tf32, precision] = product;
  if (left.sizes[0] != right.sizes[0] || left.sizes[2] != right.sizes[1]) {
    throw std::invalid_argument(
        concat("shapes ", left.sizes, " and ", right.sizes, " cannot be multiplied"));
  }
  require_shape(result.sizes, {left.sizes[0], left.sizes[1], right.sizes[2]}, "the product");
  require_one_type({&left, &right, &result, addend ? &*addend : &result});
  require_type(queue, result.dtype);
  if (addend) product.addend = addend->expanded(result.sizes);
  if (beta == 0) product.addend.reset();  // Even if it holds NaNs.
  if (result.count() == 0) return;
  auto* tuned = left.count() > 0 && alpha != 0 ? queue.device().tuned<TunedTensors>() : nullptr;
  if (epilogue != Epilogue::none) {
    if (tuned != nullptr && tuned->multiply_with_epilogue(queue, product, epilogue)) return;
    multiply(queue, given);
    return epilogue == Epilogue::relu ? map<Relu>(queue, result, result)
                                      : map<TanhGelu>(queue, result, result);
  }
  if (alpha == 0) {  // Even if the operands hold NaNs.
    return addend ? map<Multiply>(queue, result, *addend, beta) : copy(queue, result, 0);
  }
  if (tuned != nullptr && tuned->multiply(queue, product)) return;

  const DType type = compute_type(result.dtype);
  const bool direct = !addend && alpha == 1 && result.dtype == type;
  const Tensor sums = direct ? result : Tensor::empty(queue, type, result.sizes);
  multiply_portably(queue, sums, product);
  if (!direct) map<Combine>(queue, result, sums, alpha, addend ? Input(*addend) : Input(0), beta);
}

void convolve(const Queue& queue, const Convolution& convolution,
              const std::optional<Tensor>& bias) {
  check(convolution);
  require_type(queue, convolution.image.dtype);
  const Tensor& result = convolution.result();
  if (bias) require_shape(bias->sizes, {result.sizes[1]}, "a convolution's bias");
  auto* tuned = queue.device().tuned<TunedTensors>();
  if (convolution.image.count() == 0 || convolution.weight.count() == 0 ||
      convolution.output.count() == 0) {
    copy(queue, result, 0);
  } else if (convolve_pixels(queue, convolution, bias) ||
             (tuned != nullptr && is_depthwise(convolution) &&
              tuned->convolve_depthwise(queue, convolution, bias))) {
    return;
  } else if (tuned == nullptr || !tuned->convolve(queue, convolution)) {
    return PatchConvolution(queue, convolution, bias).run();
  }
  if (bias) add_bias(queue, result, *bias);
}

}  // namespace smalt::tensor
