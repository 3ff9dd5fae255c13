// The GPUs' float32 pass over stray rows, which the emulator checks for races.
#include "kernels/nn/mlp_float32.hpp"

#include <cmath>

#include "smalt/module.hpp"
#include "support.hpp"

namespace smalt::testing {
namespace {

constexpr int kRows = 150;
constexpr int kInputs = 3;
constexpr int kOutputs = 5;
constexpr int kGroups = 2;
constexpr nn::MlpShape kShape{
    16, 7, 2, kOutputs, nn::Activation::silu, nn::Activation::tanh, true, DType::float16};

// Module's float32 results are what it must give.
class Float32Mlp : public DeviceTest {
 protected:
  Buffer<float> waves(i64 count) const {
    std::vector<float> values(count);
    for (float& value : values) value = std::sin(static_cast<float>(&value - values.data()) * 1.7F);
    return {queue_, values};
  }

  void redo(nn::MlpPass pass, u32 strayed, int rows_at_once) const {
    pass.input = call_.input;
    pass.parameters = call_.parameters;
    const Buffer<u32> reports(queue_, std::vector<u32>{0, strayed, 0});
    const int row_bytes = nn::Float32Mlp::row_bytes(kShape, pass.target.data != nullptr);
    queue_.launch(nn::RedoInFloat32{kShape, pass, reports.view()},
                  {.groups = kGroups, .scratch_bytes = i64{rows_at_once} * row_bytes});
  }

  Module module_{device_,
                 kInputs,
                 kOutputs,
                 std::nullopt,
                 R"({"n_neurons": 7, "n_hidden_layers": 2, "activation": "SiLU",
                     "output_activation": "Tanh", "use_biases": true})",
                 DType::float32};
  Buffer<float> x_ = waves(i64{kRows} * kInputs);
  Buffer<float> parameters_ = waves(module_.n_params());
  ModuleCall call_{queue_, x_.matrix(kRows, kInputs), parameters_.view()};
};
SMALT_ON_EVERY_DEVICE(Float32Mlp);

TEST_P(Float32Mlp, ReplacesOnlyRowsWithANanAndOnlyIfTold) {
  const Buffer<float> exact(queue_, i64{kRows} * kOutputs);
  module_.forward(call_, exact.matrix(kRows, kOutputs));
  const std::vector<float> wanted = exact.to_host();
  std::vector<float> marked(wanted.size(), 9);
  for (int row = 0; row < kRows; row += 37) marked[row * kOutputs + row % kOutputs] = NAN;
  const Buffer<float> output(queue_, marked);
  redo({.output = output.matrix(kRows, kOutputs)}, 0, 10);
  EXPECT_TRUE(std::isnan(output.to_host()[0]));
  redo({.output = output.matrix(kRows, kOutputs)}, 1, 10);
  const std::vector<float> found = output.to_host();
  for (std::size_t i = 0; i < found.size(); ++i) {
    ASSERT_NEAR(found[i], i / kOutputs % 37 == 0 ? wanted[i] : 9, 1e-4) << i;
  }
}

TEST_P(Float32Mlp, ReplacesAllTheGradients) {
  const Buffer<float> upstream = waves(i64{kRows} * kOutputs);
  const Buffer<float> exact_input(queue_, x_.size());
  const Buffer<float> exact_parameters(queue_, parameters_.size());
  module_.backward(call_, upstream.matrix(kRows, kOutputs), exact_input.view(),
                   exact_parameters.view());
  for (const int rows_at_once : {1, 24}) {
    const Buffer<float> of_input = waves(x_.size());
    const Buffer<float> partials = waves(kGroups * kShape.partial_stride());
    redo({.target = upstream.matrix(kRows, kOutputs),
          .input_gradient = of_input.matrix(kRows, kInputs),
          .partials = partials.view()},
         1, rows_at_once);
    const std::vector<float> found = of_input.to_host();
    const std::vector<float> sums = partials.to_host();
    for (i64 i = 0; const float wanted : exact_input.to_host()) {
      ASSERT_NEAR(found[i++], wanted, 1e-4 * (1 + std::abs(wanted)));
    }
    for (i64 i = 0; const float wanted : exact_parameters.to_host()) {
      ASSERT_NEAR(sums[i] + sums[i + kShape.partial_stride()], wanted,
                  1e-4 * (1 + std::abs(wanted)));
      ++i;
    }
  }
}

}  // namespace
}  // namespace smalt::testing
