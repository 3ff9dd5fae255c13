// Plans elementwise functions, reductions and optimizer steps.
#include "smalt/backend/tuned_tensors.hpp"
#include "tensor/planning.hpp"

namespace smalt::tensor {
namespace {

DType wider(DType one, DType other) {
  if (one == DType::float64 || other == DType::float64) return DType::float64;
  return is_floating(one) || is_floating(other) ? DType::float32 : DType::int64;
}

DType type_for(const Queue& queue, const Function& function, const Tensor& result, Inputs inputs,
               DType least) {
  if (std::ssize(inputs) != function.arity) {
    throw std::invalid_argument(concat(function.name, " takes ", function.arity, " inputs"));
  }
  DType type = wider(least, result.dtype);
  for (const Input& input : inputs) {
    if (input.source == Source::memory) type = wider(type, input.tensor.dtype);
  }
  if (function.domain == Domain::real || function.domain == Domain::floating) {
    type = wider(type, DType::float32);
  }
  if (function.domain == Domain::integral && is_floating(type)) {
    throw TypeError(concat(function.name, " takes integers, not ", type));
  }
  require_type(queue, type);
  return type;
}

Dims common_shape(const Tensor& result, Inputs inputs) {
  Dims shape = result.sizes;
  for (const Input& input : inputs) shape = broadcast(shape, input.tensor.sizes);
  return shape;
}

// The kernel for a walk, and how many elements one of its members takes at a time.
struct Choice {
  const Kernel* kernel;
  int run;
};

// A specialised kernel moves 16 bytes of its widest operand at a time, in one access if aligned.
Specialisation specialisation_for(const Function& function, DType type, const Walk& walk,
                                  std::optional<Reduction> reduction, i64 split_stride) {
  Specialisation plan{
      .function = function, .type = type, .layout = walk.layout, .reduction = reduction};
  int widest = 2;
  for (const Format& format : std::span(plan.layout.formats).first(plan.layout.inputs + 1)) {
    if (format.source == Source::memory && format.access != Access::repeated) {
      widest = std::max(widest, size_of(format.dtype));
    }
  }
  plan.run = 16 / widest;
  if (plan.run == 8 && walk.sizes[0] % 8 != 0) plan.run = 4;
  if (walk.sizes[0] < plan.run) plan.run = 1;
  plan.whole_runs = walk.sizes[0] % plan.run == 0;
  for (int k = 0; plan.whole_runs && plan.run > 1 && k <= plan.layout.inputs; ++k) {
    Format& format = plan.layout.formats[k];
    if (format.source != Source::memory || format.access != Access::adjacent) continue;
    const Operand& operand = walk.operands[k];
    i64 offsets = reinterpret_cast<i64>(operand.data) / size_of(format.dtype) + operand.start;
    for (int d = 1; d < plan.layout.rank; ++d) offsets |= operand.strides[d];
    if ((offsets | (k == 0 ? split_stride : 0)) % plan.run == 0) format.access = Access::packed;
  }
  return plan;
}

Choice choose(const Queue& queue, const Function& function, DType type, const Walk& walk,
              std::optional<Reduction> reduction, i64 split_stride = 0) {
  auto* tuned = queue.device().tuned<TunedTensors>();
  if (tuned != nullptr && !is_serial(queue)) {
    const Specialisation plan = specialisation_for(function, type, walk, reduction, split_stride);
    if (const Kernel* kernel = tuned->specialise(plan)) return {kernel, plan.run};
  }
  Choice choice{nullptr, is_serial(queue) ? kSerialRun : 1};
  with_compute_type(type, [&]<class T>(T) {
    choice.kernel = reduction ? &kernel_of<Reduce<T>>() : &kernel_of<Map<T>>();
  });
  return choice;
}

// Has no kernel unless the device specialises, and the walk is of constants and packed vectors.
Choice choose_for_each(const Queue& queue, const Function& function, DType type, const Walk& walk) {
  auto* tuned = queue.device().tuned<TunedTensors>();
  Specialisation plan = specialisation_for(function, type, walk, {}, 0);
  plan.for_each = true;
  const auto suits = [](const Format& format) {
    return format.access == Access::packed || format.source == Source::constant;
  };
  if (tuned == nullptr || plan.layout.rank > 1 || function.arity > MapEach<float>::kMostInputs ||
      !std::all_of(plan.layout.formats, plan.layout.formats + function.arity + 1, suits)) {
    return {};
  }
  return {tuned->specialise(plan), plan.run};
}

LaunchShape shape_for_runs(const Queue& queue, i64 runs, i64 elements) {
  constexpr i64 kCostOfARun = 32;
  return shape_for_items(queue.device().info(), runs, kCostOfARun + elements / runs);
}

// A CPU splits by the shape alone, which also bounds the length of each float sum. A GPU splits
// until it is full.
i64 count_splits(const Queue& queue, const Walk& walk, int run, bool along, int group_size) {
  constexpr i64 kLongestSum = 256;
  constexpr i64 kShortestSum = 8;
  const DeviceInfo& device = queue.device().info();
  const i64 steps = along ? ceil_div(walk.runs(run), group_size) : walk.far_count;
  const i64 members = along ? walk.far_count * group_size : walk.runs(run);
  const i64 filling = device.throughput.needs_many_members()
                          ? i64{device.compute_units} * device.throughput.members_per_unit / members
                          : 1;
  return std::max(ceil_div(steps, kLongestSum), std::min(filling, steps / kShortestSum));
}

}  // namespace

void map(const Queue& queue, const Function& function, const Tensor& result, Inputs inputs,
         DType least) {
  require_shape(result.sizes, common_shape(result, inputs), "the result");
  const DType type = type_for(queue, function, result, inputs, least);
  if (result.count() == 0) return;
  const Axes axes(result.sizes, result, inputs);
  if (!axes.fits_kernel() && std::ranges::none_of(inputs, [](const Input& input) {
        return input.source == Source::position;
      })) {
    for (i64 index = 0; index < result.sizes[0]; ++index) {
      std::vector<Input> parts(inputs.begin(), inputs.end());
      for (Input& part : parts) part.tensor = part.tensor.expanded(result.sizes).selected(0, index);
      map(queue, function, result.selected(0, index), parts, least);
    }
    return;
  }
  const Map<float> arguments{{function.number, axes.walk(type)}};  // The same for every type.
  const Walk& walk = arguments.expression.walk;
  const auto [kernel, run] = choose(queue, function, type, walk, std::nullopt);
  queue.launch(*kernel, arguments, shape_for_runs(queue, walk.runs(run), result.count()));
}

void map_each(const Queue& queue, const Function& function, std::span<const Tensor> results,
              Inputs inputs) {
  using Batch = MapEach<float>;  // The same for every type.
  Batch batch{};
  const Kernel* kernel = nullptr;
  i64 groups = 0;
  const auto flush = [&] {
    if (groups > 0) queue.launch(*kernel, batch, {groups});
    groups = batch.count = 0;
  };
  for (const Tensor& result : results) {
    const Inputs own = inputs.subspan((&result - results.data()) * function.arity, function.arity);
    require_shape(result.sizes, common_shape(result, own), "the result");
    const DType type = type_for(queue, function, result, own, DType::int64);
    if (result.count() == 0) continue;
    const Walk walk = Axes(result.sizes, result, own).walk(type);
    const Choice choice = choose_for_each(queue, function, type, walk);
    if (choice.kernel == nullptr) {
      map(queue, function, result, own);
      continue;
    }
    if (choice.kernel != kernel || batch.count == Batch::kMostParts) flush();
    kernel = choice.kernel;
    Batch::Part& part = batch.parts[batch.count++] = {groups, result.count()};
    for (int k = 0; k <= function.arity; ++k) {
      const Operand& operand = walk.operands[k];
      part.operands[k] = operand.data != nullptr ? bit_cast<i64>(operand.data) : operand.start;
    }
    groups += ceil_div(walk.runs(choice.run), Batch::kRunsPerGroup);
  }
  flush();
}

void copy(const Queue& queue, const Tensor& result, const Input& input) {
  const int bytes = size_of(result.dtype);
  if (input.source == Source::constant && input.integer == 0 && bit_cast<i64>(input.real) == 0 &&
      result.is_dense() && !is_serial(queue)) {
    return queue.fill(result.data, 0, result.count() * bytes);
  }
  if (input.source != Source::memory || input.tensor.dtype != result.dtype) {
    const bool truncates = result.dtype == DType::boolean && input.source == Source::constant;
    return map<Copy>(queue, result, truncates ? Input(input.real != 0) : input);
  }
  Tensor to = result;
  Tensor from = input.tensor;
  // A float is only loaded and stored, and its loops are shorter than an i64's.
  to.dtype = from.dtype = bytes == 1   ? DType::uint8
                          : bytes == 2 ? DType::uint16
                          : bytes == 4 ? DType::float32
                                       : DType::int64;
  map<Copy>(queue, to, from);
}

Tensor densely(const Queue& queue, const Tensor& tensor, DType dtype) {
  if (tensor.is_dense() && tensor.dtype == dtype) return tensor;
  Tensor dense = Tensor::empty(queue, dtype, tensor.sizes);
  copy(queue, dense, tensor);
  return dense;
}

void reduce(const Queue& queue, Fold fold, const Function& function, const Tensor& result,
            Inputs inputs, i64 divisor) {
  const Dims shape = common_shape(result, inputs);
  const DType type = type_for(queue, function, result, inputs, DType::int64);
  if (result.count() == 0) return;
  if (shape.product() == 0) {
    return with_compute_type(type, [&]<class T>(T) {
      copy(queue, result, divisor == 0 ? Input(not_a_number<double>()) : Input(identity<T>(fold)));
    });
  }
  u32 reduced = 0;
  for (int d = 0; d < shape.size(); ++d) {
    const int own = d - (shape.size() - result.rank());
    if (own < 0 || result.sizes[own] == 1) reduced |= 1U << d;
  }
  constexpr i64 kWorthAGroup = 32;
  const Axes axes(shape, result, inputs, reduced);
  const bool along = axes.elements(true) >= kWorthAGroup &&
                     (axes.starts_marked() || axes.elements(false) < kWorthAGroup / 4);
  Reduce<float> arguments{
      {function.number, axes.walk(type, along)}, {fold, along}, {1, 0, divisor}};
  Walk& walk = arguments.expression.walk;
  Choice choice = choose(queue, function, type, walk, arguments.reduction);

  const DeviceInfo& device = queue.device().info();
  constexpr i64 kRunsPerMember = 4;
  const int group_size = static_cast<int>(
      std::clamp<i64>(round_up(walk.runs(choice.run) / kRunsPerMember, 32), device.min_group_size,
                      std::max(device.min_group_size, std::min(device.max_group_size, 256))));
  const i64 splits = count_splits(queue, walk, choice.run, along, group_size);
  Tensor parts;
  if (splits > 1) {
    Dims sizes = result.sizes;
    sizes.insert(0, splits);
    parts = Tensor::empty(queue, type, sizes);
    walk = Axes(shape, parts.selected(0, 0), inputs, reduced).walk(type, along);
    walk.operands[0].extent = parts.count();
    arguments.splits = {splits, result.count(), 1};
    choice = choose(queue, function, type, walk, arguments.reduction, result.count());
  }
  const i64 tasks = (along ? walk.far_count : walk.runs(choice.run)) * splits;
  LaunchShape launch = shape_for_runs(queue, tasks, shape.product());
  if (along && !is_serial(queue)) {
    constexpr i64 kGroupsPerUnit = 64;
    launch = {std::min(tasks, device.compute_units * kGroupsPerUnit), group_size};
  }
  queue.launch(*choice.kernel, arguments, launch);
  if (splits > 1) reduce(queue, fold, kFunction<Copy>, result, std::array{Input(parts)}, divisor);
}

void step(const Queue& queue, Inputs tensors, const StepSettings<double>& settings,
          const StepOptions& options) {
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
    const auto& [rate, rate_decay, weight_decay, epsilon, forgetting, dampening] = settings;
    const StepSettings<T> typed{T(rate),
                                T(rate_decay),
                                T(weight_decay),
                                T(epsilon),
                                {T(forgetting[0]), T(forgetting[1])},
                                T(dampening)};
    const i64 runs = walk.runs(is_serial(queue) ? kSerialRun : 1);
    queue.launch(OptimizerStep<T>{walk, typed, options},
                 shape_for_runs(queue, runs, parameter.count()));
  };
  type == DType::float64 ? launch(double{}) : launch(float{});
}

}  // namespace smalt::tensor
