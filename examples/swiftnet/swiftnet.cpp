// Trains an MLP from a tiny-dpcpp-nn config, on the best device.
#include <iostream>
#include <random>
#include <smalt/model.hpp>
#include <vector>

constexpr int kWidth = 64;
constexpr smalt::i64 kBatch = 8192;
constexpr const char* kConfig = R"({
  "network": {"otype": "SwiftNetMLP", "n_neurons": 64, "n_hidden_layers": 4, "batch_size": 8192},
  "loss": {"otype": "L2"},
  "optimizer": {"otype": "sgd", "learning_rate": 0.5}
})";

int main() try {
  smalt::Model model =
      smalt::create_from_config(kWidth, kWidth, kConfig, {.precision = smalt::DType::bfloat16});

  // Every output should be the product of the first two inputs.
  std::mt19937 random(0);
  std::uniform_real_distribution<float> uniform;
  std::vector<smalt::BFloat16> inputs(kBatch * kWidth);
  std::vector<float> targets(inputs.size());
  for (auto& input : inputs) input = smalt::BFloat16(uniform(random));
  for (std::size_t i = 0; i < targets.size(); ++i) {
    targets[i] = inputs[i / kWidth * kWidth] * inputs[i / kWidth * kWidth + 1];
  }

  const smalt::Queue queue = model.device().queue();
  const smalt::Buffer<smalt::BFloat16> x(queue, inputs);
  const smalt::Buffer<float> y(queue, targets);
  for (int step = 1; step <= 1000; ++step) {
    const smalt::PendingLoss loss =
        model.train_step({x.matrix(kBatch, kWidth), queue}, {y.matrix(kBatch, kWidth), queue});
    if (step == 1 || step % 200 == 0)
      std::cout << "step " << step << " loss " << loss.value() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
