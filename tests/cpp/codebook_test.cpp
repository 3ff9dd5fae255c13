#include "smalt/codebook.hpp"

#include "smalt/error.hpp"
#include "support.hpp"

namespace smalt::testing {
namespace {

class CodebookTest : public DeviceTest {
 protected:
  std::vector<float> centres_{10, 0, 4, 0};
  std::vector<float> rows_{1, 7};
  Codebook codebook_{ArrayRef::host(centres_.data(), 4, 1)};
};
SMALT_ON_EVERY_DEVICE(CodebookTest);

TEST_P(CodebookTest, FillsResultsOfAnyLayout) {
  std::vector<float> distances(6);
  std::vector<i32> indices(6);
  codebook_.search(ArrayRef::host(rows_.data(), 2, 1),
                   {Matrix::row_major(distances.data(), 3, 2).transposed()},
                   ArrayRef::host(indices.data(), 2, 3), device_);
  EXPECT_EQ(indices, (std::vector{1, 3, 2, 0, 2, 1}));
  EXPECT_EQ(distances, (std::vector<float>{1, 3, 1, 3, 3, 7}));
}

TEST_P(CodebookTest, ASearchOnAnotherQueueMayOutliveIt) {
  const Queue other = device_.create_queue();
  const Buffer<float> rows(other, rows_);
  const Buffer<float> distances(other, 2);
  const Buffer<i64> indices(other, 2);
  Codebook(ArrayRef::host(centres_.data(), 4, 1))
      .search({rows.matrix(2, 1), other}, {distances.matrix(2, 1), other},
              {indices.matrix(2, 1), other});
  const auto reused = Buffer<float>::zeros(queue_, 4);
  EXPECT_EQ(indices.to_host(), (std::vector<i64>{1, 0}));
  EXPECT_EQ(distances.to_host(), (std::vector<float>{1, 3}));
}

TEST_P(CodebookTest, ResultsThatDoNotFitAreRefusedUnwritten) {
  using std::invalid_argument;
  std::vector<float> distances(10, -1);
  std::vector<i32> indices(10, -1);
  const auto search = [&](i64 rows, i64 columns, i64 k) {
    return [&, rows, columns, k] {
      codebook_.search(ArrayRef::host(rows_.data(), rows, columns),
                       ArrayRef::host(distances.data(), 2, k), ArrayRef::host(indices.data(), 2, k),
                       device_);
    };
  };
  EXPECT_TRUE(throws<invalid_argument>(search(2, 1, 5), "k is 5; it must be from 1 to 4"));
  EXPECT_TRUE(throws<invalid_argument>(search(1, 2, 1), "X has 2 columns"));
  EXPECT_TRUE(throws<invalid_argument>(search(1, 1, 3), "indices is 2 x 3; it must be 1 x 3"));
  const auto floats = ArrayRef::host(distances.data(), 2, 1);
  EXPECT_TRUE(
      throws<TypeError>([&] { codebook_.search(floats, floats, floats, device_); }, "int64"));
  EXPECT_EQ(distances, std::vector<float>(10, -1));
  EXPECT_EQ(indices, std::vector<i32>(10, -1));
}

}  // namespace
}  // namespace smalt::testing
