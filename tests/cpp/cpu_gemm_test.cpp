// The CPU's matrix product on its best matrix unit, and on the imitation of AMX.
#include <unistd.h>

#include <cmath>
#include <random>

#include "smalt/profile.hpp"
#include "smalt/settings.hpp"
#include "support.hpp"
#include "tensor/operators.hpp"

namespace smalt::testing {
namespace {

class HostMatrix {
 public:
  HostMatrix(i64 rows, i64 columns, DType dtype, bool column_major)
      : floats_(rows * columns),
        matrix_{floats_.data(),          rows, columns, column_major ? 1 : columns,
                column_major ? rows : 1, dtype} {
    std::minstd_rand random(rows * 1000 + columns);
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (i64 i = 0; i < rows * columns; ++i)
      matrix_.store(i / columns, i % columns, uniform(random));
  }

  const Matrix* operator->() const { return &matrix_; }
  tensor::Tensor tensor() const {
    return {matrix_.data,
            matrix_.dtype,
            {1, matrix_.rows, matrix_.columns},
            {0, matrix_.row_stride, matrix_.column_stride}};
  }
  const std::vector<float>& storage() const { return floats_; }

 private:
  std::vector<float> floats_;
  Matrix matrix_;
};

// Returns the variant that ran.
std::string multiply_on_cpu(const tensor::Product& product) {
  const Profiler profiler;
  tensor::multiply(Device("cpu").queue(), product);
  return profiler.profile().kernels.at(0).variant;
}

std::string variant_for(DType dtype) {
  const std::string set = Device("cpu").info().architecture;
  if (set.ends_with("plain-tiles")) return "tiled plain-tiles";
  if (set == "amx") return "tiled amx";
  return set == "avx512bf16" && dtype == DType::bfloat16 ? "tiled bf16" : "tiled";
}

// Some of the sums, against float64. `digits` is the relative error of rounding the result.
void expect_product(const HostMatrix& result, const HostMatrix& left, const HostMatrix& right,
                    const HostMatrix& addend, double digits, i64 every) {
  for (i64 at = 0; at < result->rows * result->columns; at += every) {
    const i64 row = at / result->columns;
    const i64 column = at % result->columns;
    double sum = addend->load(row, column);
    double squares = sum * sum;
    for (i64 k = 0; k < left->columns; ++k) {
      const double term = double{left->load(row, k)} * right->load(k, column);
      sum += term;
      squares += term * term;
    }
    const double actual = result->load(row, column);
    ASSERT_NEAR(actual, sum, digits * std::abs(sum) + 3e-6 * std::sqrt(squares))
        << row << ", " << column;
  }
}

void check_types_and_layouts() {
  const std::pair<DType, double> types[] = {
      {DType::float32, 0}, {DType::float16, 0x1p-11}, {DType::bfloat16, 0x1p-8}};
  const std::array<i64, 3> sizes[] = {{49, 67, 50}, {50, 530, 81}, {400, 48, 530},
                                      {1, 9, 3},    {3, 1100, 70}, {530, 145, 2}};
  for (const auto& [dtype, digits] : types) {
    for (const auto& [rows, depth, columns] : sizes) {
      for (const int turned : {0b000, 0b011, 0b101, 0b010}) {
        SCOPED_TRACE(concat(dtype, ", ", rows, " x ", depth, " x ", columns, ", turned ", turned));
        const HostMatrix left(rows, depth, dtype, (turned & 1) != 0);
        const HostMatrix right(depth, columns, dtype, (turned & 2) != 0);
        const HostMatrix result(rows, columns, dtype, (turned & 4) != 0);
        const HostMatrix addend(rows, columns, dtype, (turned & 1) != 0);
        const std::string variant =
            multiply_on_cpu({result.tensor(), left.tensor(), right.tensor(), addend.tensor()});
        EXPECT_TRUE(std::min(rows, columns) < 4 || variant == variant_for(dtype)) << variant;
        expect_product(result, left, right, addend, digits, 1 + rows * depth * columns / 20'000);
        if (rows == 400) break;
      }
    }
  }
}

// Splitting a float loses infinities, and the last digits of tiny values.
void check_extremes_on_any_threads() {
  const HostMatrix left(70, 48, DType::float32, false);
  const HostMatrix right(48, 700, DType::float32, false);
  for (int k = 0; k < 48; ++k) {
    left->store(1, k, left->load(1, k) * 0x1p-122F);
    left->store(2, k, left->load(2, k) * 0x1p-58F);
    for (int column = 0; column < 700; ++column) {
      right->store(k, column, right->load(k, column) * (column == 3 ? 0x1p-58F : 0x1p60F));
    }
  }
  left->store(5, 7, infinity<float>());
  std::vector<std::vector<float>> results;
  for (const int threads : {1, 3}) {
    settings().num_threads.set(threads);
    const HostMatrix result(70, 700, DType::float32, false);
    EXPECT_EQ(multiply_on_cpu({result.tensor(), left.tensor(), right.tensor()}),
              variant_for(DType::float32));
    results.push_back(result.storage());
    for (const i64 row : {1, 2, 5}) {
      for (const i64 column : {0, 3, 699}) {
        double sum = 0;
        for (int k = 0; k < 48; ++k) sum += double{left->load(row, k)} * right->load(k, column);
        const auto expected = static_cast<float>(sum);
        const float actual = result->load(row, column);
        EXPECT_TRUE(actual == expected || std::abs(actual / expected - 1) < 1e-5)
            << row << ", " << column << ": " << actual << " for " << expected;
      }
    }
  }
  settings().num_threads.set(std::nullopt);
  EXPECT_EQ(results[0], results[1]);
}

TEST(CpuGemm, MatchesFloat64InEveryTypeAndLayout) { check_types_and_layouts(); }

TEST(CpuGemm, KeepsInfinitiesAndTinyValues) { check_extremes_on_any_threads(); }

// A process chooses its instruction set once, so this starts another unless it has that one.
TEST(CpuGemm, DoesBothOnPlainTiles) {
  const auto passes = [] {
    check_types_and_layouts();
    check_extremes_on_any_threads();
    return !HasFailure() && variant_for(DType::float32) == "tiled plain-tiles";
  };
  const std::string chosen = backend::environment("SMALT_CPU_ISA").value_or("");
  if (chosen.ends_with("plain-tiles")) {
    EXPECT_TRUE(passes());
    return;
  }
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  // The sanitizers' builds have only the generic library.
  const ScopedVariable set("SMALT_CPU_ISA",
                           chosen.starts_with("generic") ? "generic-plain-tiles" : "plain-tiles");
  EXPECT_EXIT(_exit(passes() ? 0 : 1), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace smalt::testing
