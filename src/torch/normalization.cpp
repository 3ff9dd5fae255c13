// Batch, layer and group normalisation, which differ only in how their tensors broadcast.
#include "call.hpp"

namespace smalt::shim {
namespace {

// A normalisation's input, and the shapes in which its statistics and parameters broadcast to it.
class Normalization {
 public:
  Normalization(Call& call, Dims shape, Dims statistics, Dims parameters)
      : call_(call),
        input_(call.tensor("input")),
        shape_(shape),
        statistics_(statistics),
        parameters_(parameters) {
    TORCH_CHECK_NOT_IMPLEMENTED(input_.is_floating_point(), "normalisation is not implemented for ",
                                input_.dtype());
  }

  Tensor x() const { return shaped(input_, shape_); }
  Tensor statistic(std::string_view name) const { return shaped(call_.tensor(name), statistics_); }
  Tensor temporary() const {
    return Tensor::empty(call_.queue(), compute_type(x().dtype), statistics_);
  }
  // 16-bit inputs have float32 statistics, as on CUDA.
  Tensor statistic_result(const Dims& sizes) const {
    return shaped(call_.result(sizes, input_.dtype() == at::kDouble ? at::kDouble : at::kFloat),
                  statistics_);
  }
  Tensor input_like_result() const {
    const Dims sizes = dims_of(input_.sizes());
    return shaped(call_.result(sizes, input_.scalar_type(), sizes == shape_ ? &input_ : nullptr),
                  shape_);
  }

  void apply(const Tensor& y, const Tensor& mean, const Tensor& scale) const {
    map<Normalize>(call_.queue(), y, x(), mean, scale, parameter("weight", 1),
                   parameter("bias", 0));
  }

  // Gives the output, the means and the scales, and returns the means and the variances.
  std::pair<Tensor, Tensor> forward(const Dims& statistics_sizes) const {
    const Tensor y = input_like_result();
    const Tensor mean = statistic_result(statistics_sizes);
    const Tensor scale = statistic_result(statistics_sizes);
    const Tensor variance = temporary();
    moments(call_.queue(), mean, variance, x());
    map<InverseDeviation>(call_.queue(), scale, variance, call_.real("eps"));
    apply(y, mean, scale);
    return {mean, variance};
  }

  void backward(const Tensor& mean, const Tensor& scale, const Dims& parameter_sizes,
                bool own_moments = true) const {
    NormalizationGradients task{
        x(),        mean, scale, parameter("weight", 1), shaped(call_.tensor("grad_out"), shape_),
        own_moments};
    const c10::List<bool> wanted = call_["output_mask"].toBoolList();
    wanted[0] ? static_cast<void>(task.of_x = input_like_result()) : call_.give(at::Tensor());
    const ScalarType dtype =
        call_.tensor(call_.has("weight") ? "weight"
                     : call_.has("bias") ? "bias"
                                         : "input")
            .scalar_type();
    for (const int which : {1, 2}) {
      if (wanted[which]) {
        (which == 1 ? task.of_weight : task.of_bias) =
            shaped(call_.result(parameter_sizes, dtype), parameters_);
      } else {
        call_.give(at::Tensor());
      }
    }
    differentiate(call_.queue(), task);
  }

 private:
  // In place if the shape is the tensor's own or adds dimensions of size 1 to a vector.
  Tensor shaped(const at::Tensor& tensor, const Dims& shape) const {
    Tensor view = call_.view(tensor);
    if (view.sizes == shape) return view;
    if (view.rank() == 1 && shape.size() > 1 && shape[1] == view.count() &&
        shape.product() == view.count()) {
      for (view = view.with_unit(0); view.rank() < shape.size();) view = view.with_unit(2);
      return view;
    }
    return densely(call_.queue(), view, view.dtype).viewed(shape);
  }

  Input parameter(std::string_view name, int otherwise) const {
    return call_.has(name) ? Input(shaped(call_.tensor(name), parameters_)) : Input(otherwise);
  }

  Call& call_;
  const at::Tensor& input_;
  Dims shape_;
  Dims statistics_;
  Dims parameters_;
};

void batch_norm(Call& call) {
  const Queue& queue = call.queue();
  const at::Tensor& x = call.tensor("input");
  const i64 channels = x.size(1);
  Dims per_channel = Dims::filled(static_cast<int>(x.dim()), 1);
  per_channel[1] = channels;
  const Normalization norm(call, dims_of(x.sizes()), per_channel, per_channel);
  const bool backward = call.has("grad_out");
  if (!call.flag("training") && !call.flag("train")) {
    TORCH_CHECK(call.has("running_mean") && call.has("running_var"),
                "running_mean and running_var must be defined in evaluation mode");
    const Tensor scale = norm.temporary();
    map<InverseDeviation>(queue, scale, norm.statistic("running_var"), call.real("eps"));
    if (backward) return norm.backward(norm.statistic("running_mean"), scale, {channels}, false);
    norm.apply(norm.input_like_result(), norm.statistic("running_mean"), scale);
    for (int unused = 0; unused < 2; ++unused) call.result({0}, x.scalar_type());
  } else if (backward) {
    norm.backward(norm.statistic("save_mean"), norm.statistic("save_invstd"), {channels});
  } else {
    TORCH_CHECK(x.numel() > 0,
                "input tensor must have at least one element, but got input_sizes = ", x.sizes());
    const auto [mean, variance] = norm.forward({channels});
    const double momentum = call.real("momentum");
    const auto count = static_cast<double>(x.numel()) / static_cast<double>(channels);
    std::vector<Tensor> running;
    std::vector<Input> terms;
    const auto follow = [&](const char* name, const Tensor& value, double factor) {
      if (!call.has(name)) return;
      running.push_back(norm.statistic(name));
      terms.insert(terms.end(), {running.back(), 1 - momentum, value, momentum * factor});
    };
    follow("running_mean", mean, 1);
    follow("running_var", variance, count / (count - 1));
    map_each(queue, kFunction<Combine>, running, terms);
  }
}

void layer_norm(Call& call) {
  const at::Tensor& x = call.tensor("input");
  const at::DimVector normalized = call["normalized_shape"].toDimVector();
  const i64 first = x.dim() - std::ssize(normalized);
  TORCH_CHECK(!normalized.empty() && first >= 0 && x.sizes().slice(first) == normalized,
              "Given normalized_shape=", at::IntArrayRef(normalized),
              ", expected input to end in that shape, but got input of size ", x.sizes());
  for (const char* name : {"weight", "bias"}) {
    TORCH_CHECK(!call.has(name) || call.tensor(name).sizes() == normalized, "Expected ", name,
                " to be of same shape as normalized_shape, but got ", call.tensor(name).sizes());
  }
  Dims statistics = dims_of(x.sizes());
  for (int d = static_cast<int>(first); d < statistics.size(); ++d) statistics[d] = 1;
  const Normalization norm(call, dims_of(x.sizes()), statistics, dims_of(normalized));
  if (!call.has("grad_out")) return static_cast<void>(norm.forward(statistics));
  norm.backward(norm.statistic("mean"), norm.statistic("rstd"), dims_of(normalized));
}

void group_norm(Call& call) {
  const i64 images = call.integer("N");
  const i64 groups = call.integer("group");
  const i64 channels = call.integer("C");
  TORCH_CHECK(groups > 0 && channels % groups == 0, channels, " channels do not make ", groups,
              " groups");
  const Normalization norm(call, {images, groups, channels / groups, call.integer("HxW")},
                           {images, groups, 1, 1}, {groups, channels / groups, 1});
  if (!call.has("grad_out")) return static_cast<void>(norm.forward({images, groups}));
  norm.backward(norm.statistic("mean"), norm.statistic("rstd"), {channels});
}

const Operators kNormalizationOperators{
    {"native_batch_norm _native_batch_norm_legit native_batch_norm_backward", batch_norm},
    {"native_layer_norm native_layer_norm_backward", layer_norm},
    {"native_group_norm native_group_norm_backward", group_norm},
};

}  // namespace
}  // namespace smalt::shim
