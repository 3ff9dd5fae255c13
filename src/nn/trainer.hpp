// What a smalt::Model holds.
#pragma once

#include "nn/controls.hpp"
#include "nn/gradient_sum.hpp"
#include "nn/network.hpp"
#include "nn/optim/optimizer.hpp"
#include "nn/stall_watch.hpp"
#include "runtime/fork_safety.hpp"
#include "smalt/model.hpp"

namespace smalt::nn {

// Every buffer belongs to the device's default queue; other queues visit.
struct Trainer {
  struct File {
    i64 bytes;
    SavedState saved;
  };

  // The parameters start as zeros. For a model that is being loaded, describe its file: a damaged
  // one must not make us allocate arrays that it could not fill.
  Trainer(int inputs, int outputs, const Config& source, const ModelOptions& options,
          std::optional<File> file = std::nullopt);

  void assign(std::span<const float> values) const;
  View<const float> inference_parameters() const;
  // Makes sure of `sum`, of `watch`, and of a free slot in `losses`.
  GradientSum& reserve_for_step();

  // Being the first member, it dies after every buffer has gone to the device's cache.
  struct CacheTrimmer {
    explicit CacheTrimmer(Device trimmed) : device(trimmed) {}
    CacheTrimmer(const CacheTrimmer&) = delete;
    CacheTrimmer& operator=(const CacheTrimmer&) = delete;
    ~CacheTrimmer() { device.trim_cached_memory(); }

    Device device;
  };

  CacheTrimmer trimmer;
  Queue home;
  DType precision;
  bool deterministic;
  Network network;
  Loss loss;
  State state;
  View<float> parameters;
  View<i64> status;
  std::unique_ptr<Optimizer> optimizer;
  std::string config;  // With its defaults filled in.
  std::shared_ptr<Controls> controls;

  std::unique_ptr<GradientSum> sum;
  // Losses wait on the device, many to a buffer, until somebody reads them.
  std::shared_ptr<Buffer<float>> losses;
  i64 losses_used = 0;
  std::shared_ptr<StallWatch> watch;
  Rehearsals steps;
  detail::CallMutex mutex;
  const KernelPlan* kernel_plan = nullptr;  // Found when a kernel first takes the model.
};

// Throws if the optimizer would change no weight.
void check_trains(const Optimizer& optimizer);

// Throws unless a model with this resolved config and these arrays would load once saved.
void check_fits_a_file(const std::string& config, const State& state);

}  // namespace smalt::nn
