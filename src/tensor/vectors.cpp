// Plans what optimizers do to each parameter, with many parameters in a launch where the device
// can.
#include "tensor/choice.hpp"

namespace smalt::tensor {
namespace {

Input input_of(const Vectors& vectors, int k) {
  const Vectors::Operand& operand = vectors.operands.at(k);
  if (operand.data == nullptr) return operand.number;
  return Tensor::dense(operand.data, vectors.dtype, {operand.single ? 1 : vectors.size});
}

std::vector<Input> inputs_of(const Vectors& vectors, int count) {
  std::vector<Input> inputs;
  inputs.reserve(count);
  for (int k = 1; k <= count; ++k) inputs.push_back(input_of(vectors, k));
  return inputs;
}

// Gathers vectors into lists, each of which has one kernel.
class Lister {
 public:
  Lister(const Queue& queue, Specialisation::Form form, const Function& function, int inputs)
      : queue_(queue), form_(form), function_(function), inputs_(inputs) {}

  // Calls launch(kernel, list, type, groups) for each list, and alone(vectors) where there is no
  // such kernel.
  template <class Launch, class Alone>
  void run(std::span<const Vectors> all, const Launch& launch, const Alone& alone) {
    const Vectors* first = nullptr;
    Choice choice{};
    const auto flush = [&] {
      if (groups_ > 0) launch(*choice.kernel, list_, compute_type(first->dtype), groups_);
      groups_ = list_.count = 0;
    };
    for (const Vectors& vectors : all) {
      if (vectors.size == 0) continue;
      if (first == nullptr || !are_alike(*first, vectors)) {
        flush();
        first = &vectors;
        choice = choose(vectors);
      }
      if (list_.count == VectorList::kMostParts) flush();
      choice.kernel == nullptr ? alone(vectors) : add(vectors, choice.run);
    }
    flush();
  }

 private:
  bool are_alike(const Vectors& one, const Vectors& other) const {
    for (int k = 1; k <= inputs_; ++k) {
      const Vectors::Operand& a = one.operands.at(k);
      const Vectors::Operand& b = other.operands.at(k);
      if ((a.data == nullptr) != (b.data == nullptr) || a.single != b.single) return false;
    }
    return one.dtype == other.dtype && (one.size < kHugeCount) == (other.size < kHugeCount);
  }

  Choice choose(const Vectors& vectors) const {
    require_type(queue_, vectors.dtype);
    const DType type = compute_type(vectors.dtype);
    Walk walk{.layout = {.inputs = inputs_},
              .sizes = {std::max<i64>(vectors.size, 2)},
              .rows = 1,
              .far_count = 1};
    for (int k = 0; k <= inputs_; ++k) {
      const Vectors::Operand& operand = vectors.operands.at(k);
      walk.layout.formats[k] = k > 0 && operand.data == nullptr
                                   ? Format{type}
                                   : Format{vectors.dtype, Source::memory,
                                            operand.single ? Access::repeated : Access::adjacent};
    }
    return specialise(queue_, form_, function_, type, walk);
  }

  void add(const Vectors& vectors, int run) {
    VectorList::Part& part = list_.parts[list_.count++] = {groups_, true, vectors.size};
    for (int k = 0; k <= inputs_; ++k) {
      const auto& [data, number, single] = vectors.operands.at(k);
      const bool is_vector = data != nullptr && !single && (k > 0 || form_ == kMaps);
      part.operands[k] = data != nullptr || k == 0 ? bit_cast<i64>(data)
                         : vectors.dtype == DType::float64
                             ? bit_cast<i64>(number)
                             : bit_cast<u32>(static_cast<float>(number));
      part.packed = part.packed && (!is_vector || part.operands[k] % 16 == 0);
    }
    groups_ += static_cast<int>(ceil_div(vectors.size, run * VectorList::kRunsPerGroup));
  }

  static constexpr auto kMaps = Specialisation::Form::map_each;

  const Queue& queue_;
  Specialisation::Form form_;
  const Function& function_;
  int inputs_;
  VectorList list_{};
  int groups_ = 0;
};

template <class T>
StepSettings<T> settings_in(const StepSettings<double>& settings) {
  const auto& [rate, rate_decay, weight_decay, epsilon, forgetting, dampening] = settings;
  return {
      T(rate),     T(rate_decay), T(weight_decay), T(epsilon), {T(forgetting[0]), T(forgetting[1])},
      T(dampening)};
}

}  // namespace

void map_each(const Queue& queue, const Function& function, std::span<const Vectors> all) {
  Lister(queue, Specialisation::Form::map_each, function, function.arity)
      .run(
          all,
          [&](const Kernel& kernel, const VectorList& list, DType /*type*/, i64 groups) {
            queue.launch(kernel, list, {groups});
          },
          [&](const Vectors& one) {
            map(queue, function, input_of(one, 0).tensor, inputs_of(one, function.arity));
          });
}

void step(const Queue& queue, Inputs tensors, View<const float> count,
          const StepSettings<double>& settings, const StepOptions& options) {
  const Tensor& parameter = tensors[0].tensor;
  const DType type = compute_type(parameter.dtype);
  require_type(queue, type);
  for (const Input& input : tensors) {
    if (input.source != Source::memory) continue;
    require_shape(input.tensor.sizes, parameter.sizes, "a gradient or an optimizer's state");
    if (!is_floating(type) || compute_type(input.tensor.dtype) != type) {
      throw TypeError(concat("an optimizer cannot update ", parameter.dtype, " with ",
                             input.tensor.dtype, "; give them one floating type"));
    }
  }
  if (parameter.count() == 0) return;
  const Walk walk = Axes(parameter.sizes, parameter, tensors).walk(type);
  const auto launch = [&]<class T>(T) {
    const i64 runs = walk.runs(is_serial(queue) ? kSerialRun : 1);
    queue.launch(OptimizerStep<T>{walk, settings_in<T>(settings), options, count},
                 shape_for_runs(queue, runs, parameter.count()));
  };
  type == DType::float64 ? launch(double{}) : launch(float{});
}

void step_each(const Queue& queue, std::span<const Vectors> all,
               const StepSettings<double>& settings, const StepOptions& options) {
  constexpr int kInputs = VectorList::kMostInputs;
  Lister(queue, Specialisation::Form::step_each, kFunction<Copy>, kInputs)
      .run(
          all,
          [&](const Kernel& kernel, const VectorList& list, DType type, i64 groups) {
            const auto launch = [&]<class T>(T) {
              queue.launch(kernel, StepEach<T, void>{list, settings_in<T>(settings), options},
                           {groups});
            };
            type == DType::float64 ? launch(double{}) : launch(float{});
          },
          [&](const Vectors& one) {
            const auto* count = static_cast<const float*>(one.operands[0].data);
            step(queue, inputs_of(one, kInputs), {count, count != nullptr}, settings, options);
          });
}

}  // namespace smalt::tensor
