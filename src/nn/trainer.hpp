// What a smalt::Model holds.
#pragma once

#include <mutex>

#include "nn/network.hpp"
#include "nn/optimizer.hpp"
#include "smalt/model.hpp"

namespace smalt::nn {

// Every buffer belongs to the device's default queue; other queues visit.
struct Trainer {
  // The parameters start as zeros. A damaged file must not make us allocate more than it could
  // fill, hence the limit.
  Trainer(int inputs, int outputs, const Config& source, const ModelOptions& options,
          i64 state_bytes_limit = std::numeric_limits<i64>::max());

  void assign(std::span<const float> values) const;
  // Makes sure of `gradient`, and of a free slot in `losses`.
  void reserve_for_step();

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

  Buffer<float> gradient;
  // Losses wait on the device, many to a buffer, until somebody reads them.
  std::shared_ptr<Buffer<float>> losses;
  i64 losses_used = 0;
  Rehearsals steps;
  std::mutex mutex;
};

}  // namespace smalt::nn
