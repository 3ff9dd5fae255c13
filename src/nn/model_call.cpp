#include "nn/model_call.hpp"

#include <functional>
#include <numeric>

#include "kernels/nn/elementwise.hpp"
#include "kernels/nn/steering.hpp"
#include "smalt/error.hpp"
#include "smalt/graph.hpp"

namespace smalt::nn {
namespace {

// For Trainer::steps.
enum CallKind : u8 { kTrainStep, kWeightedStep, kBackward, kBackwardToInputs };

// Whether the work will be repeated without the host, and so must read its settings on the device.
bool is_recorded(const Queue& queue) {
  return Recorder::current() != nullptr || queue.is_captured();
}

// Two elements coincide if some number of rows spans as much as some number of columns.
bool overlaps_itself(const Matrix& matrix) {
  const i64 unit = std::gcd(matrix.row_stride, matrix.column_stride);
  if (unit == 0) return matrix.rows * matrix.columns > 1;
  return matrix.column_stride / unit < matrix.rows && matrix.row_stride / unit < matrix.columns;
}

// Judges by their first and last bytes alone.
bool may_overlap(const Matrix& a, const Matrix& b) {
  const auto starts_before_end = [](const Matrix& first, const Matrix& second) {
    const u8* end = static_cast<const u8*>(second.data) + second.extent() * size_of(second.dtype);
    return std::less<const void*>()(first.data, end);
  };
  return starts_before_end(a, b) && starts_before_end(b, a);
}

// In pieces, since MapColumns counts in 32 bits.
void copy_matrix(const Workspace& workspace, const Matrix& from, const Matrix& to) {
  const i64 piece = (i64{1} << 30) / to.columns;
  for (i64 first = 0; first < to.rows; first += piece) {
    const i64 rows = std::min(piece, to.rows - first);
    workspace.launch_items(
        MapColumns{.from = from.row_range(first, rows), .to = to.row_range(first, rows)},
        rows * to.columns);
  }
}

void check_weights(const Matrix& weights, i64 rows, int outputs) {
  if (weights.rows != rows || (weights.columns != 1 && weights.columns != outputs)) {
    throw std::invalid_argument(concat("weights has ", weights.rows, " rows of ", weights.columns,
                                       "; give shape (", rows, ",) for a weight for each row, or (",
                                       rows, ", ", outputs, ") for each value"));
  }
  check_matrix(weights, "weights", static_cast<int>(weights.columns));
}

// Checks the arguments, and returns the queue to run on.
Queue prepare_call(Trainer& trainer, const ModelCall::Arguments& given) {
  const Device device = trainer.home.device();
  const int inputs = trainer.network.inputs();
  const int outputs = trainer.network.outputs();
  std::optional<Queue> queue = given.queue;
  if (queue) check_device({{}, queue}, device, "the queue");
  const i64 rows = given.x ? given.x->matrix.rows : 0;
  const auto check = [&](const std::optional<ArrayRef>& array, const char* what, int columns,
                         bool written = false) {
    if (!array) return;
    const Matrix& matrix = array->matrix;
    check_matrix(matrix, what, columns, &array == &given.x ? std::nullopt : std::optional(rows));
    check_device(*array, device, what);
    if (written && overlaps_itself(matrix)) {
      throw std::invalid_argument(concat(what, " overlaps itself, with strides (",
                                         matrix.row_stride, ", ", matrix.column_stride,
                                         "); give an array with a place for each value"));
    }
    if (!queue) queue = array->queue;
  };
  check(given.x, "x", inputs);
  check(given.y, "y", outputs);
  check(given.dy, "dy", outputs);
  check(given.out, "out", outputs, true);
  check(given.dx, "dx", inputs, true);
  if (given.weights) {
    check_weights(given.weights->matrix, rows, outputs);
    check(given.weights, "weights", static_cast<int>(given.weights->matrix.columns));
  }
  if (given.trains && trainer.mutex.is_reentered()) {
    throw std::runtime_error("a signal's handler cannot train the model that it interrupted");
  }
  if (given.trains) trainer.reserve_for_step();
  return queue.value_or(trainer.home);
}

}  // namespace

ModelCall::ModelCall(Trainer& trainer, const Arguments& arguments)
    : trainer_(trainer),
      lock_(trainer.mutex),
      workspace_(prepare_call(trainer, arguments)),
      is_recorded_(is_recorded(workspace_.queue())),
      max_level_(is_recorded_ ? kMaxLevels : trainer.controls->max_level().value_or(kMaxLevels)) {
  const Queue& queue = workspace_.queue();
  if (queue != trainer.home) visits_.emplace_back(trainer.home, queue);
  for (const auto* array :
       {&arguments.y, &arguments.weights, &arguments.dy, &arguments.out, &arguments.dx}) {
    const std::optional<ArrayRef>& other = *array;
    if (other && other->queue && other->queue != queue) visits_.emplace_back(*other->queue, queue);
  }
  batch_ = {stage(arguments.x, "x"),
            arguments.dy ? stage(arguments.dy, "dy") : stage(arguments.y, "y"),
            stage(arguments.weights, "weights")};
  if (batch_.weights.columns == 1) {
    batch_.weights.columns = batch_.target.columns;
    batch_.weights.column_stride = 0;
  }
  if (arguments.out) result_ = StagedArray::output(queue, *arguments.out, "out");
  if (arguments.dx) result_ = StagedArray::output(queue, *arguments.dx, "dx");
  if (arguments.trains && is_recorded_) trainer.sum->note_recording();
}

Matrix ModelCall::stage(const std::optional<ArrayRef>& array, std::string_view what) {
  if (!array) return {};
  return staged_.emplace_back(StagedArray::input(workspace_.queue(), *array, what)).matrix();
}

Inputs ModelCall::inputs(View<const float> parameters) const {
  return {.x = {{batch_.input}},
          .parameters = {{parameters}},
          .batch = batch_.input.rows,
          .max_level = max_level_,
          .level_limit = is_recorded_ ? trainer_.controls->level_limit() : View<const i32>{}};
}

GradientSum::Reach ModelCall::reach() const {
  const Encoding& encoding = trainer_.network.encoding();
  // Each of a row's features comes from a few of the encoding's parameters.
  return {trainer_.network.mlp_parameters() + encoding.parameters_in_use(max_level_),
          2 * batch_.input.rows * encoding.width()};
}

Gradients ModelCall::into_the_sum() const {
  return {.parameters = trainer_.sum->gradient(),
          .deterministic = trainer_.deterministic,
          .status = trainer_.status,
          .accumulate = true};
}

void ModelCall::forward(View<const float> parameters) {
  const StagedArray& result = *result_;  // NOLINT(bugprone-unchecked-optional-access)
  // Kernels write some rows before they have read others.
  if (may_overlap(batch_.input, result.matrix())) {
    const Matrix copy =
        workspace_.matrix(batch_.input.rows, batch_.input.columns, batch_.input.dtype);
    copy_matrix(workspace_, batch_.input, copy);
    batch_.input = copy;
  }
  trainer_.network.forward(workspace_, inputs(parameters), result.matrix());
  result.finish();
}

void ModelCall::backward() {
  if (batch_.input.rows == 0) return;
  const Queue& queue = workspace_.queue();
  Gradients gradients = into_the_sum();
  const Matrix dx = result_ ? result_->matrix() : Matrix{};
  const bool in_place = dx.dtype == DType::float32 && dx.column_stride == 1 &&
                        dx.row_stride == dx.columns && !may_overlap(dx, batch_.input) &&
                        !may_overlap(dx, batch_.target);
  if (result_) gradients.input = in_place ? dx : workspace_.matrix(dx.rows, dx.columns);
  trainer_.sum->add(queue, reach(), [&] {
    trainer_.steps.run(
        queue, result_ ? kBackwardToInputs : kBackward,
        [&] {
          trainer_.network.backward(workspace_, inputs(trainer_.parameters),
                                    {.target = batch_.target, .status = trainer_.status},
                                    gradients);
          queue.launch(SetWord{trainer_.sum->has_gradient(), 1}, {.group_size = 1});
          if (result_ && !in_place) copy_matrix(workspace_, gradients.input, dx);
        },
        [&] { launch_update({}); });
    if (result_) result_->finish();
  });
}

std::vector<float> ModelCall::gradients() {
  const View<float> gradient = workspace_.take<float>(trainer_.parameters.size());
  differentiate_loss({.parameters = gradient, .deterministic = trainer_.deterministic}, {});
  std::vector<float> host(gradient.size());
  workspace_.queue().download(host.data(), gradient.data(), gradient.as<u8>().size());
  return host;
}

// The fused kernels know no weights, so a weighted loss takes a forward pass of its own.
void ModelCall::differentiate_loss(const Gradients& gradients, View<float> loss) {
  const Matrix& target = batch_.target;
  const i64 values = target.rows * target.columns;
  const auto mean = static_cast<float>(1 / static_cast<double>(values));
  const Inputs all = inputs(trainer_.parameters);
  Objective objective{trainer_.loss, target, mean, loss, gradients.status};
  Workspace temporary = workspace_.nested();
  if (batch_.weights.data != nullptr && values > 0) {
    // The number of partial sums depends on no thread count, so neither does the loss.
    constexpr i64 kValuesPerSum = 1 << 10;
    constexpr i64 kMostSums = 1 << 10;
    constexpr i64 kStride = MlpShape::kPadding;
    const i64 count = std::min(ceil_div(values, kValuesPerSum), kMostSums);
    const View<float> sums = temporary.zeros<float>(count * kStride);
    const Matrix outputs = temporary.matrix(target.rows, target.columns);
    objective = {
        Loss::external, temporary.matrix(target.rows, target.columns), mean, {}, gradients.status};
    trainer_.network.forward(temporary, all, outputs);
    temporary.queue().launch(
        WeighLoss{trainer_.loss, outputs, target, batch_.weights, objective.target, sums, kStride},
        {count});
    temporary.queue().launch(
        SumPartials{
            sums, static_cast<int>(count), kStride, mean, false, {}, loss, gradients.status},
        {.scratch_bytes = SumPartials::kScratchBytes});
  }
  trainer_.network.backward(temporary, all, objective, gradients);
}

// `loss` is present in a train_step.
void ModelCall::launch_update(View<float> loss) {
  const GradientSum& sum = *trainer_.sum;
  const GradientSum::Reach reach = sum.reach();
  const Schedule schedule{.status = trainer_.status,
                          .learning_rate = trainer_.controls->rate(),
                          .configured_rate = trainer_.optimizer->learning_rate(),
                          .has_gradient = loss.empty() ? sum.has_gradient() : View<i32>{}};
  const bool sparse = reach.lookups < reach.end - trainer_.network.mlp_parameters();
  trainer_.optimizer->step(workspace_,
                           {schedule, trainer_.parameters, sum.gradient(), sparse, reach.end});
  const FinishStep finish{trainer_.status,
                          trainer_.watch->record(),
                          sum.to_clear(),
                          sum.has_gradient(),
                          sum.loss(),
                          batch_,
                          loss};
  workspace_.launch_items(finish, std::max<i64>(finish.gradient.size(), 1), 1);
}

// Has the kernels that inference on such rows would have, and that of a change of setting.
void ModelCall::rehearse_the_rest() {
  constexpr i64 kRows = 64;
  const Inputs all = inputs(trainer_.parameters);
  const Inputs few = all.row_range(0, std::min(kRows, all.rows()));
  trainer_.network.forward(workspace_, few,
                           workspace_.matrix(few.rows(), trainer_.network.outputs()));
  note_if_rehearsing(workspace_.queue(), kernel_of<SetWord>());
}

bool ModelCall::train_step(View<float> loss) {
  const Queue& queue = workspace_.queue();
  GradientSum& sum = *trainer_.sum;
  std::optional<detail::Indivisible> update;  // Until it begins, an interrupt may drop the step.
  sum.add(queue, reach(), [&] {
    trainer_.steps.run(
        queue, batch_.weights.data != nullptr ? kWeightedStep : kTrainStep,
        [&] { differentiate_loss(into_the_sum(), sum.loss()); },
        [&] {
          launch_update(loss);
          rehearse_the_rest();
        });
    update.emplace();
    launch_update(loss);
  });
  sum.note_step();
  return trainer_.watch->count_step(queue);
}

bool ModelCall::step() {
  const detail::Indivisible update;
  trainer_.sum->recover(workspace_.queue());
  launch_update({});
  trainer_.sum->note_step();
  return trainer_.watch->count_step(workspace_.queue());
}

}  // namespace smalt::nn
