// Batch, layer, RMS and group normalisation, which differ only in how their tensors broadcast.
#include "call.hpp"

namespace smalt::shim {
namespace {

// A normalisation's input, and the shapes in which its statistics and parameters broadcast to it.
class NormCall {
 public:
  NormCall(Call& call, Dims shape, Dims statistics, Dims parameters, bool keeps_format = true)
      : call_(call),
        input_(call.tensor("input")),
        shape_(shape),
        statistics_(statistics),
        parameters_(parameters),
        format_(keeps_format ? input_.suggest_memory_format() : at::MemoryFormat::Contiguous) {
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
    return shaped(call_.result(dims_of(input_.sizes()), input_.scalar_type(), format_), shape_);
  }

  void apply(const Tensor& y, const Tensor& mean, const Tensor& scale) const {
    map<Normalize>(call_.queue(), y, x(), mean, scale, parameter("weight", 1),
                   parameter("bias", 0));
  }

  // Gives the output, the means unless the deviation is from zero, and the scales.
  void forward(const Dims& statistics_sizes, double epsilon, bool centred = true) const {
    const auto running = [&](std::string_view name) {
      return call_.has(name) ? Input(statistic(name)) : 0;
    };
    (call_.has("group") ? normalize_groups : normalize)(
        call_.queue(), {.result = input_like_result(),
                        .x = x(),
                        .weight = parameter("weight", 1),
                        .bias = parameter("bias", 0),
                        .mean = centred ? Input(statistic_result(statistics_sizes)) : 0,
                        .scale = statistic_result(statistics_sizes),
                        .epsilon = epsilon,
                        .running_mean = running("running_mean"),
                        .running_variance = running("running_var"),
                        .momentum = call_.real("momentum")});
  }

  void backward(const Input& mean, const Tensor& scale, const Dims& parameter_sizes,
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
    for (std::size_t which = 1; which < wanted.size(); ++which) {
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
  // In place if the shape is the tensor's own, adds dimensions of size 1 to a vector, or splits
  // channels that come last.
  Tensor shaped(const at::Tensor& tensor, const Dims& shape) const {
    Tensor view = call_.view(tensor);
    if (view.sizes == shape) return view;
    if (view.rank() == 1 && shape.size() > 1 && shape[1] == view.count() &&
        shape.product() == view.count()) {
      for (view = view.with_unit(0); view.rank() < shape.size();) view = view.with_unit(2);
      return view;
    }
    if (shape == shape_ && view.rank() > 2 && view.count() == shape.product() && !view.is_dense() &&
        channels_last(view).is_dense()) {
      const i64 channels = shape[1] * shape[2];
      return {view.data, view.dtype, shape, {shape[3] * channels, shape[2], 1, channels}};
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
  at::MemoryFormat format_;
};

void batch_norm(Call& call) {
  const Queue& queue = call.queue();
  const at::Tensor& x = call.tensor("input");
  const i64 channels = x.size(1);
  Dims per_channel = Dims::filled(static_cast<int>(x.dim()), 1);
  per_channel[1] = channels;
  const NormCall norm(call, dims_of(x.sizes()), per_channel, per_channel);
  const bool backward = call.has("grad_out");
  const bool has_reserve = !backward && call.schema().returns().size() == 4;
  if (!call.flag("training") && !call.flag("train") && !call.flag("update") && !has_reserve) {
    TORCH_CHECK(call.has("running_mean") && call.has("running_var"),
                "running_mean and running_var must be defined in evaluation mode");
    const Tensor scale = norm.temporary();
    map<InverseDeviation>(queue, scale, norm.statistic("running_var"), call.real("eps"));
    if (backward) return norm.backward(norm.statistic("running_mean"), scale, {channels}, false);
    norm.apply(norm.input_like_result(), norm.statistic("running_mean"), scale);
    for (int unused = 0; unused < 2; ++unused) call.result({0}, x.scalar_type());
  } else if (backward) {
    norm.backward(norm.statistic("save_mean"),
                  norm.statistic(call.has("save_var") ? "save_var" : "save_invstd"), {channels});
  } else {
    TORCH_CHECK(x.numel() > 0,
                "input tensor must have at least one element, but got input_sizes = ", x.sizes());
    norm.forward({channels}, call.real("eps"));
    if (has_reserve) call.result({0}, at::kByte);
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
  const NormCall norm(call, dims_of(x.sizes()), statistics, dims_of(normalized), false);
  const bool centred = call.schema().name().find("rms") == std::string::npos;
  if (call.has("grad_out")) {
    return norm.backward(centred ? Input(norm.statistic("mean")) : 0, norm.statistic("rstd"),
                         dims_of(normalized));
  }
  const double epsilon = x.dtype() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                  : std::numeric_limits<float>::epsilon();
  norm.forward(statistics, call.real("eps", epsilon), centred);
}

void group_norm(Call& call) {
  const i64 images = call.integer("N");
  const i64 groups = call.integer("group");
  const i64 channels = call.integer("C");
  TORCH_CHECK(groups > 0 && channels % groups == 0, channels, " channels do not make ", groups,
              " groups");
  const NormCall norm(call, {images, groups, channels / groups, call.integer("HxW")},
                      {images, groups, 1, 1}, {groups, channels / groups, 1});
  if (!call.has("grad_out")) return norm.forward({images, groups}, call.real("eps"));
  norm.backward(norm.statistic("mean"), norm.statistic("rstd"), {channels});
}

const Operators kNormalizationOperators{
    {"native_batch_norm _native_batch_norm_legit native_batch_norm_backward", batch_norm},
    {"_batch_norm_with_update batch_norm_backward", batch_norm},
    {"native_layer_norm native_layer_norm_backward", layer_norm},
    {"_fused_rms_norm. _fused_rms_norm_backward.", layer_norm},
    {"native_group_norm native_group_norm_backward", group_norm},
};

}  // namespace
}  // namespace smalt::shim
