// Mostly here for the sanitizers; tests/python/networks holds the numbers to references.
#include <cmath>
#include <fstream>
#include <locale>
#include <sstream>

#include "../fuzz/readers.hpp"
#include "support.hpp"

namespace smalt::testing {
namespace {

namespace fs = std::filesystem;

std::string contents_of(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

// A file's name starts with "good" if the reader must accept it, and otherwise with "bad".
void replay(const char* reader, bool (*check)(std::string_view)) {
  fuzz::ignore_warnings();
  int files = 0;
  for (const auto& entry : fs::directory_iterator(fs::path(SMALT_FUZZ_CORPUS) / reader)) {
    const fs::path& path = entry.path();
    EXPECT_EQ(check(contents_of(path)), path.filename().string().starts_with("good")) << path;
    ++files;
  }
  EXPECT_GT(files, 0);
  set_warning_handler(nullptr);
}

TEST(FuzzCorpus, Configs) { replay("config", fuzz::check_config); }
TEST(FuzzCorpus, Checkpoints) { replay("checkpoint", fuzz::check_checkpoint); }
TEST(FuzzCorpus, Snapshots) { replay("snapshot", fuzz::check_snapshot); }

// Makes the global locale write 1234.5 as 1.234,5, for a scope.
class GermanNumbers {
 public:
  GermanNumbers() = default;
  GermanNumbers(const GermanNumbers&) = delete;
  GermanNumbers& operator=(const GermanNumbers&) = delete;
  ~GermanNumbers() { std::locale::global(previous_); }

 private:
  struct Punctuation : std::numpunct<char> {
    char do_decimal_point() const override { return ','; }
    char do_thousands_sep() const override { return '.'; }
    std::string do_grouping() const override { return "\3"; }
  };

  std::locale previous_ = std::locale::global({std::locale::classic(), new Punctuation});
};

TEST(ModelFiles, DoNotDependOnTheGlobalLocale) {
  const auto saved = [] {
    return Model(1200, 1, R"({"encoding": {"otype": "Identity", "scale": 0.5},
                              "network": {"n_hidden_layers": 0}})",
                 {.device = "cpu"})
        .to_bytes();
  };
  const std::string expected = saved();
  const GermanNumbers locale;
  EXPECT_TRUE(saved() == expected);
  EXPECT_EQ(Model::from_bytes(expected, "cpu").n_input_dims(), 1200);
}

using ModelTest = DeviceTest;
SMALT_ON_EVERY_DEVICE(ModelTest);

TEST_P(ModelTest, LearnsInEveryPrecisionAndResumesExactly) {
  constexpr i64 kRows = 67;
  std::vector<float> x(2 * kRows);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(i % 17) / 17;
  const ArrayRef rows = ArrayRef::host(x.data(), kRows, 2);
  for (const DType precision : {DType::float16, DType::bfloat16, DType::float32}) {
    Model model(2, 2,
                R"({"encoding": {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 6},
                    "network": {"n_neurons": 16, "n_hidden_layers": 1}, "loss": {"otype": "L2"}})",
                {.device = GetParam(), .precision = precision, .deterministic = true});
    const float first = model.train_step(rows, rows).value();
    Model resumed = Model::from_bytes(model.to_bytes(), GetParam());
    EXPECT_LT(model.train_step(rows, rows).value(), first);
    resumed.train_step(rows, rows);
    EXPECT_EQ(resumed.params(), model.params());
  }
}

TEST_P(ModelTest, TakesTheCallersGradientWeightsAndLearningRate) {
  Model model(1, 1, R"({"encoding": {"otype": "Identity"}, "network": {"n_hidden_layers": 0},
                        "loss": {"otype": "L2"}, "optimizer": {"otype": "SGD", "l2_reg": 0}})",
              {.device = GetParam(), .precision = DType::float32});
  std::vector<float> params(model.n_params());
  params[0] = 3;
  model.set_params(params);
  model.set_learning_rate(0.25);
  float x = 2;
  float dy = 0.5F;
  float result = 0;
  const auto row = [](float& value) { return ArrayRef::host(&value, 1, 1); };
  model.backward(row(x), row(dy), row(result));
  EXPECT_EQ(result, 1.5F);
  Model resumed = Model::from_bytes(model.to_bytes(), GetParam());
  resumed.backward(row(x), row(dy));
  resumed.step();
  EXPECT_EQ(resumed.params()[0], 2.5F);
  model.forward(row(x), row(result));
  EXPECT_EQ(result, 6);
  EXPECT_EQ(model.train_step(row(x), row(x), row(dy)).value(), 8);
}

TEST_P(ModelTest, ThrowsWhenTrainingStalls) {
  Model model(1, 1, R"({"encoding": {"otype": "Identity"}, "network": {"n_hidden_layers": 0},
                        "optimizer": {"otype": "EMA"}})",
              {.device = GetParam()});
  float value = NAN;
  const ArrayRef row = ArrayRef::host(&value, 1, 1);
  for (int step = 0; step < 99; ++step) model.train_step(row, row);
  EXPECT_THROW(model.train_step(row, row).value(), FloatingPointError);
  value = 0.5F;
  for (int step = 0; step < 2; ++step) EXPECT_GT(model.train_step(row, row).value(), 0);
  EXPECT_EQ(model.steps(), 2);
  EXPECT_NE(model.inference_params(), model.params());
}

}  // namespace
}  // namespace smalt::testing
