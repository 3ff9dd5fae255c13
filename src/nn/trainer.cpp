#include "nn/trainer.hpp"

#include <algorithm>
#include <cmath>

#include "smalt/error.hpp"
#include "smalt/graph.hpp"

namespace smalt::nn {
namespace {

Loss read_loss(const Config& config, int outputs) {
  using enum Loss;
  const Loss loss = config.choice<Loss>("otype", "RelativeL2",
                                        {{"L2", l2},
                                         {"RelativeL2", relative_l2},
                                         {"RelativeL2Luminance", relative_l2_luminance},
                                         {"L1", l1},
                                         {"RelativeL1", relative_l1},
                                         {"MAPE", mape},
                                         {"SMAPE", smape},
                                         {"CrossEntropy", cross_entropy},
                                         {"Variance", variance},
                                         {"Huber", huber}});
  if (loss == relative_l2_luminance && outputs < 3) {
    config.reject("otype", concat("it needs 3 or more outputs, not ", outputs));
  }
  return loss;
}

std::vector<Segment> segments_of(const Network& network) {
  std::vector<Segment> segments;
  for (const ParameterBlock& block : network.parameter_blocks()) {
    if (block.offset >= network.mlp_parameters()) continue;
    segments.push_back({block.offset, block.rows * std::max<i64>(block.columns, 1)});
  }
  std::ranges::sort(segments, {}, &Segment::first);
  const i64 rest = network.encoding().parameter_count();
  if (rest > 0) segments.push_back({network.mlp_parameters(), rest, false});
  return segments;
}

bool is_swiftnet(const Config& config) { return Mlp::is_swiftnet(config.member("network")); }

}  // namespace

Trainer::Trainer(int inputs, int outputs, const Config& source, const ModelOptions& options,
                 std::optional<File> file)
    : trimmer(Device(options.device)),
      home(trimmer.device.queue()),
      precision(options.precision.value_or(home.device().info().fastest_precision)),
      deterministic(options.deterministic),
      network(home.device(),
              {inputs, outputs, source.member("encoding"),
               is_swiftnet(source) && !source.has("encoding") ? "Identity" : "OneBlob",
               source.member("network"), precision}),
      loss(read_loss(source.member("loss"), outputs)),
      state(home) {
  const auto lay_out = [&](const Config& settings, State& arrays) {
    parameters = arrays.add<float>("params", network.parameter_count());
    status = arrays.add<i64>("status", kStatusSlots);
    optimizer = make_optimizer(settings, {arrays, "optimizer", segments_of(network)},
                               is_swiftnet(source) ? "SGD" : "Adam");
  };
  // A rehearsal finds the config's faults and the model's size before anything large is allocated.
  State counted;
  lay_out(source.member("optimizer"), counted);
  config = source.resolved();
  if (!file) {
    check_trains(*optimizer);
    check_fits_a_file(config, counted);
  } else if (const i64 needed =
                 file->saved == SavedState::all ? counted.bytes() : parameters.as<u8>().size();
             needed > file->bytes) {
    throw std::invalid_argument(concat("the model file is corrupt: its config needs ", needed,
                                       " bytes, and it has ", file->bytes));
  }
  if (const DeviceInfo& device = home.device().info(); counted.bytes() > device.memory_bytes) {
    throw OutOfMemory(concat("the model and its optimizer need ", counted.bytes() >> 20,
                             " MiB, but ", device.name, " has ", device.memory_bytes >> 20,
                             ". Use a smaller model, or an optimizer with less state"));
  }
  source.warn_of_typos();
  lay_out(source.member("optimizer").unread_copy(), state);
  controls = std::make_shared<Controls>(home, optimizer->learning_rate());
}

View<const float> Trainer::inference_parameters() const {
  const View<const float> kept = optimizer->inference_weights();
  return kept.empty() ? parameters : kept;
}

GradientSum& Trainer::reserve_for_step() {
  const detail::Indivisible change;
  const Recorder::Pause pause;
  constexpr i64 kLossSlots = 128;
  if (!sum) sum = std::make_unique<GradientSum>(home, parameters.size(), status);
  if (!watch) watch = std::make_shared<StallWatch>(home, loss);
  if (!losses || losses_used == kLossSlots) {
    losses = std::make_shared<Buffer<float>>(Buffer<float>::zeros(home, kLossSlots));
    losses_used = 0;
  }
  return *sum;
}

void Trainer::assign(std::span<const float> values) const {
  if (std::ssize(values) != parameters.size()) {
    throw std::invalid_argument(
        concat("params has ", values.size(), " values; the model has ", parameters.size()));
  }
  const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
  if (bad != values.end()) {
    throw std::invalid_argument(
        concat("params[", bad - values.begin(), "] is ", *bad, "; every value must be finite"));
  }
  home.upload(parameters.data(), values.data(), static_cast<i64>(values.size_bytes()));
  optimizer->restart_from(home, parameters);
}

void check_trains(const Optimizer& optimizer) {
  if (optimizer.why_idle().empty()) return;
  throw std::invalid_argument(
      concat(optimizer.why_idle(), ", so no weight would ever be trained; change it"));
}

}  // namespace smalt::nn
