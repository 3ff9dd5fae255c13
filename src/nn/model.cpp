#include "smalt/model.hpp"

#include <array>
#include <functional>
#include <numeric>
#include <random>
#include <utility>

#include "kernels/nn/elementwise.hpp"
#include "nn/trainer.hpp"
#include "smalt/error.hpp"

namespace smalt {
namespace {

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

// One call's two arrays, on the stream of the first that is on the device.
class Call {
 public:
  Call(nn::Trainer& trainer, const ArrayRef& x, const ArrayRef& other, bool is_target)
      : lock_(trainer.mutex),
        workspace_(queue_for(trainer, x, other, is_target)),
        visit_(trainer.home, workspace_.queue()),
        other_visit_(other.queue.value_or(workspace_.queue()), workspace_.queue()),
        x_(StagedArray::input(workspace_.queue(), x, "x")),
        other_(is_target ? StagedArray::input(workspace_.queue(), other, "y")
                         : StagedArray::output(workspace_.queue(), other, "out")),
        input_(x_.matrix()),
        max_level_(trainer.max_level.value_or(nn::kMaxLevels)) {
    if (!is_target) keep_output_apart();
  }

  nn::Workspace& workspace() { return workspace_; }
  const StagedArray& other() const { return other_; }

  nn::Inputs inputs(View<const float> parameters) const {
    return {.x = {{input_}},
            .parameters = {{parameters}},
            .batch = input_.rows,
            .max_level = max_level_};
  }

  // Launches a whole training step, whose loss goes to `slot`.
  void step(nn::Trainer& trainer, i64 slot) {
    const View<float> loss = trainer.losses->view().slice(slot, 1);
    // Each of a row's features comes from a few of the encoding's parameters.
    const nn::Encoding& encoding = trainer.network.encoding();
    const i64 in_use = encoding.parameters_in_use(max_level_);
    const bool sparse = 2 * input_.rows * encoding.width() < in_use;
    // Until the optimizer runs, an interrupt or a fork may drop the step.
    if (std::exchange(trainer.step_is_open, true)) {
      workspace_.queue().fill(trainer.status.data() + nn::kStepRejected, 0, sizeof(i64));
    }
    backward(trainer, loss, trainer.status);
    const detail::Indivisible update;
    trainer.optimizer->step(workspace_, {{trainer.status},
                                         trainer.parameters,
                                         trainer.gradient.view(),
                                         sparse,
                                         trainer.network.mlp_parameters() + in_use});
    workspace_.queue().launch(
        nn::FinishStep{trainer.status, trainer.watch->record(), input_, other_.matrix(), loss},
        {.group_size = 1});
    trainer.step_is_open = false;
  }

  // Leaves the mean loss's gradient in trainer.gradient.
  void backward(nn::Trainer& trainer, View<float> loss, View<i64> status) {
    const Matrix& target = other_.matrix();
    const auto mean = static_cast<float>(1 / static_cast<double>(target.rows * target.columns));
    trainer.network.backward(
        workspace_, inputs(trainer.parameters), {trainer.loss, target, mean, loss, status},
        {.parameters = trainer.gradient.view(), .deterministic = trainer.deterministic});
  }

  // Has the kernels that inference on such rows would have.
  void infer_a_few(const nn::Trainer& trainer) {
    constexpr i64 kRows = 64;
    const nn::Inputs all = inputs(trainer.parameters);
    const nn::Inputs few = all.row_range(0, std::min(kRows, all.rows()));
    trainer.network.forward(workspace_, few,
                            workspace_.matrix(few.rows(), trainer.network.outputs()));
  }

 private:
  static Queue queue_for(nn::Trainer& trainer, const ArrayRef& x, const ArrayRef& other,
                         bool is_target) {
    const char* other_name = is_target ? "y" : "out";
    nn::check_matrix(x.matrix, "x", trainer.network.inputs());
    nn::check_matrix(other.matrix, other_name, trainer.network.outputs(), x.matrix.rows);
    check_device(x, trainer.home.device(), "x");
    check_device(other, trainer.home.device(), other_name);
    if (!is_target && overlaps_itself(other.matrix)) {
      throw std::invalid_argument(concat("out overlaps itself, with strides (",
                                         other.matrix.row_stride, ", ", other.matrix.column_stride,
                                         "); give an array with a place for each value"));
    }
    if (is_target && trainer.mutex.is_reentered()) {
      throw std::runtime_error("a signal's handler cannot train the model that it interrupted");
    }
    if (is_target) trainer.reserve_for_step();
    return x.queue ? *x.queue : other.queue.value_or(trainer.home);
  }

  // Kernels write some rows before they have read others.
  void keep_output_apart() {
    if (!may_overlap(input_, other_.matrix())) return;
    const Matrix copy = workspace_.matrix(input_.rows, input_.columns, input_.dtype);
    workspace_.launch_items(nn::MapColumns{.from = input_, .to = copy}, copy.rows * copy.columns);
    input_ = copy;
  }

  std::scoped_lock<detail::CallMutex> lock_;
  nn::Workspace workspace_;
  QueueVisit visit_;
  QueueVisit other_visit_;
  StagedArray x_;
  StagedArray other_;
  Matrix input_;
  int max_level_;
};

template <class T>
std::vector<Plain<T>> read(nn::Trainer& trainer, View<T> values) {
  const std::scoped_lock lock(trainer.mutex);
  std::vector<Plain<T>> host(values.size());
  trainer.home.download(host.data(), values.data(), values.size() * i64{sizeof(T)});
  return host;
}

}  // namespace

float PendingLoss::value() const {
  if (!buffer_) return 0;
  const float loss = buffer_->to_host().at(slot_);
  watch_->report();
  return loss;
}

Model::Model(int n_input_dims, int n_output_dims, std::string_view config,
             const ModelOptions& options)
    : Model(std::make_unique<nn::Trainer>(n_input_dims, n_output_dims,
                                          nn::Config::parse_whole(config), options)) {
  trainer_->assign(trainer_->network.initial_parameters(options.seed));
}

Model::Model(std::unique_ptr<nn::Trainer> trainer) : trainer_(std::move(trainer)) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

int Model::n_input_dims() const { return trainer_->network.inputs(); }

int Model::n_output_dims() const { return trainer_->network.outputs(); }

i64 Model::n_params() const { return trainer_->parameters.size(); }

Device Model::device() const { return trainer_->home.device(); }

DType Model::precision() const { return trainer_->precision; }

const std::string& Model::config() const { return trainer_->config; }

PendingLoss Model::train_step(const ArrayRef& x, const ArrayRef& y) {
  nn::Trainer& trainer = *trainer_;
  nn::check_trains(*trainer.optimizer);  // One that does not can only have come from a file.
  PendingLoss loss;
  bool stalled = false;
  {
    Call call(trainer, x, y, true);
    if (x.matrix.rows == 0) return {};
    const i64 slot = trainer.losses_used++;
    const Queue& queue = call.workspace().queue();
    trainer.steps.run(
        queue, 0, [&] { call.step(trainer, slot); }, [&] { call.infer_a_few(trainer); });
    const detail::Indivisible counting;
    stalled = trainer.watch->count_step(queue);
    loss = {trainer.losses, slot, trainer.watch};
  }
  // The home queue now follows the step, so an error leaves no work on the caller's arrays.
  if (stalled) trainer.watch->report();
  return loss;
}

std::vector<float> Model::gradients(const ArrayRef& x, const ArrayRef& y) const {
  Call call(*trainer_, x, y, true);
  call.backward(*trainer_, {}, {});
  std::vector<float> host(n_params());
  call.workspace().queue().download(host.data(), trainer_->gradient.data(),
                                    trainer_->gradient.bytes());
  return host;
}

void Model::inference(const ArrayRef& x, const ArrayRef& out) const {
  Call call(*trainer_, x, out, false);
  trainer_->network.forward(call.workspace(), call.inputs(trainer_->inference_parameters()),
                            call.other().matrix());
  call.other().finish();
}

std::vector<float> Model::params() const { return read(*trainer_, trainer_->parameters); }

std::vector<float> Model::inference_params() const {
  return read(*trainer_, trainer_->inference_parameters());
}

void Model::set_params(std::span<const float> values) {
  const std::scoped_lock lock(trainer_->mutex);
  const detail::Indivisible change;
  trainer_->assign(values);
}

std::optional<int> Model::max_level() const {
  const std::scoped_lock lock(trainer_->mutex);
  return trainer_->max_level;
}

void Model::set_max_level(std::optional<int> levels) {
  nn::checked_max_level(trainer_->network.encoding(), levels);
  const std::scoped_lock lock(trainer_->mutex);
  trainer_->max_level = levels;
}

i64 Model::steps() const { return read(*trainer_, trainer_->status).at(nn::kStepsDone); }

i64 Model::skipped_steps() const { return read(*trainer_, trainer_->status).at(nn::kStepsSkipped); }

Model create_from_config(int n_input_dims, int n_output_dims, std::string_view config,
                         ModelOptions options) {
  std::array<u32, 2> words{};
  std::seed_seq{static_cast<u32>(options.seed)}.generate(words.begin(), words.end());
  options.seed = words.front();
  return {n_input_dims, n_output_dims, config, options};
}

}  // namespace smalt
