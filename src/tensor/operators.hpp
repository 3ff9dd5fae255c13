// The operators under the PyTorch device. Callers supply the results, with any strides, and inputs
// broadcast. Bad shapes throw std::invalid_argument, and bad indices std::out_of_range.
#pragma once

#include <optional>

#include "kernels/tensor/optimizer.hpp"
#include "kernels/tensor/random.hpp"
#include "kernels/tensor/windows.hpp"
#include "tensor/tensor.hpp"

namespace smalt::tensor {

using Inputs = std::span<const Input>;

// Computes in float64 if any tensor has it, else in float32 if any is floating, else in int64; or
// in `least`, if that is wider.
SMALT_API void map(const Queue& queue, const Function& function, const Tensor& result,
                   Inputs inputs, DType least = DType::int64);
template <class F, class... Arguments>
void map(const Queue& queue, const Tensor& result, const Arguments&... arguments) {
  static_assert(sizeof...(Arguments) == kArity<F>);
  map(queue, kFunction<F>, result, std::array{Input(arguments)...});
}

// Operands that are dense vectors of one floating type and one length. The result comes first.
struct Vectors {
  struct Operand {
    void* data = nullptr;  // If null, the operand is the number.
    double number = 0;
    bool single = false;  // One element stands for all.
  };

  DType dtype;
  i64 size;
  std::array<Operand, VectorList::kMostInputs + 1> operands;
};
// Many maps, in few launches.
SMALT_API void map_each(const Queue& queue, const Function& function, std::span<const Vectors> all);

// Between tensors of one type, this keeps every bit.
SMALT_API void copy(const Queue& queue, const Tensor& result, const Input& input);
// The tensor itself if it is dense and has this type, else a copy that is and does.
SMALT_API Tensor densely(const Queue& queue, const Tensor& tensor, DType dtype);

// Folds the function's values over the dimensions where `result` has size 1, in an order that
// depends on no thread count, and divides floating results by `divisor`.
SMALT_API void reduce(const Queue& queue, Fold fold, const Function& function, const Tensor& result,
                      Inputs inputs, i64 divisor = 1);
template <class F = Copy, class... Arguments>
void reduce(const Queue& queue, Fold fold, const Tensor& result, const Arguments&... arguments) {
  static_assert(sizeof...(Arguments) == kArity<F>);
  reduce(queue, fold, kFunction<F>, result, std::array{Input(arguments)...});
}

// The maximum or minimum, and its first position among the reduced elements.
SMALT_API void find_extreme(const Queue& queue, Fold fold, const Tensor& values,
                            const Tensor& positions, const Tensor& x);

// result = alpha * left * right + beta * addend, over [batch, rows, columns], all of one type.
struct Product {
  Tensor result;
  Tensor left;
  Tensor right;
  std::optional<Tensor> addend;
  double alpha = 1;
  double beta = 1;
  bool allows_tf32 = false;
  DType precision = DType::float32;  // Of float32 operands that were widened from it.
};
// What is then applied to each element. These are what vendors' libraries can fold in.
enum class Epilogue : u8 { none, relu, tanh_gelu };
SMALT_API void multiply(const Queue& queue, const Product& product,
                        Epilogue epilogue = Epilogue::none);

// Tensors of one type and of rank 5. One of the three is computed from the others: the output, or
// the gradient of the image or the weight, given the output's.
struct Convolution {
  enum class Unknown : u8 { output, image, weight };

  Tensor image;
  Tensor weight;
  Tensor output;
  Windows windows;
  i64 groups = 1;
  Unknown unknown = Unknown::output;
  bool allows_tf32 = false;
  bool deterministic = false;

  const Tensor& result() const {
    return unknown == Unknown::output ? output : unknown == Unknown::image ? image : weight;
  }
};
// The same elements, with dimension 1 moved to the end.
inline Tensor channels_last(Tensor images) {
  for (int d = 1; d + 1 < images.rank(); ++d) images = images.transposed(d, d + 1);
  return images;
}
// A result that is not the weight may have a bias for each channel.
SMALT_API void convolve(const Queue& queue, const Convolution& convolution,
                        const std::optional<Tensor>& bias = {});

// A `masked` softmax gives zeros where every input is minus infinity.
enum class SoftmaxKind : u8 { plain, masked, logarithmic };
SMALT_API void softmax(const Queue& queue, SoftmaxKind kind, const Tensor& result, const Tensor& x,
                       int dim);
SMALT_API void softmax_gradient(const Queue& queue, SoftmaxKind kind, const Tensor& result,
                                const Tensor& gradient, const Tensor& y, int dim);

// The mean, and the mean squared deviation from it, over the dimensions where they have size 1.
SMALT_API void moments(const Queue& queue, const Tensor& mean, const Tensor& variance,
                       const Tensor& x);

// result = (x - mean) * scale * weight + bias, where the mean and the scale, one over the standard
// deviation, are found over the dimensions in which they have size 1. Without a mean, the deviation
// is from zero. Running statistics move towards the mean and the unbiased variance.
struct Normalization {
  Tensor result;
  Tensor x;
  Input weight = 1;
  Input bias = 0;
  Input mean = 0;
  Tensor scale;
  double epsilon = 0;
  Input running_mean = 0;
  Input running_variance = 0;
  double momentum = 0;
};
SMALT_API void normalize(const Queue& queue, const Normalization& task);

// Those of its gradients that the caller wants.
struct NormalizationGradients {
  Tensor x;
  Input mean = 0;
  Tensor scale;
  Input weight = 1;
  Tensor gradient;
  bool own_moments = true;  // The mean and scale came from x.
  std::optional<Tensor> of_x;
  std::optional<Tensor> of_weight;
  std::optional<Tensor> of_bias;
};
SMALT_API void differentiate(const Queue& queue, const NormalizationGradients& task);

// normalize() for x of [image, group, channel, place], with statistics for each group of an image.
SMALT_API void normalize_groups(const Queue& queue, const Normalization& task);

// Fills a dense tensor as Random does, for its type, and advances the stream. If this is
// recorded, the recorder must hold the stream, which replays advance too.
SMALT_API void draw(const Queue& queue, RandomStream& stream, const Tensor& result, u64 parameter);
// Advances the stream as drawing `count` floats would, and leaves in `mark`, two int64s, what an
// ExpressionGraph needs to draw them.
SMALT_API void reserve_draws(const Queue& queue, RandomStream& stream, const Tensor& mark,
                             i64 count);

// `tensors` are the inputs of Updater, and `count` is the step's number.
SMALT_API void step(const Queue& queue, Inputs tensors, View<const float> count,
                    const StepSettings<double>& settings, const StepOptions& options);
// Many steps, in few launches. In place of a result, each has its `count` or null.
SMALT_API void step_each(const Queue& queue, std::span<const Vectors> all,
                         const StepSettings<double>& settings, const StepOptions& options);

}  // namespace smalt::tensor
