// What a front end needs of KMeans besides the class: its limits, and fits of distributed rows.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "smalt/kmeans.hpp"

namespace smalt::kmeans {

// The caller's arrays.
struct Input {
  ArrayRef rows;
  std::optional<ArrayRef> weights;
  Metric metric = Metric::euclidean;
  bool float64 = false;  // Asks for work in float64, even if the arrays are narrower.

  DType work() const {
    const auto is_wide = [](const ArrayRef& array) { return array.matrix.dtype == DType::float64; };
    return float64 || is_wide(rows) || (weights && is_wide(*weights)) ? DType::float64
                                                                      : DType::float32;
  }

  Input slice(i64 first, i64 count) const {
    Input part = *this;
    part.rows.matrix = rows.matrix.row_range(first, count);
    if (part.weights) part.weights->matrix = part.weights->matrix.row_range(first, count);
    return part;
  }
};

// Throws unless a fit of this size is possible. It lets a front end refuse before it converts X.
SMALT_API void require_feasible(i64 rows, i64 columns, i64 clusters);

// SMALT_KMEANS_MEMORY in bytes, or else most of what the device has free.
SMALT_API i64 memory_budget(Device device);

// Rows that lie in other processes. The front end carries the bytes between the two sides, which
// must be of the same build. Each side checks what it is sent.
struct RemoteRows {
  std::vector<i64> sizes;  // Of the blocks, none of them empty.
  i64 columns = 0;
  DType dtype = DType::float32;  // Or float64.
  bool weighted = false;
  // Gives the request to these blocks, and returns what merge_replies makes of their replies.
  std::function<std::string(const std::string& request, const std::vector<i64>& blocks)> ask;
};

// As KMeans::fit and KMeans::seed. The centres are found on the CPU, and left in `model`.
SMALT_API KMeansFit fit_remote(const RemoteRows& rows, const KMeansOptions& options, KMeans& model);
SMALT_API std::vector<i64> seed_remote(const RemoteRows& rows, const KMeansOptions& options,
                                       KMeans& model);

// Of consecutive blocks, in order. The result may be merged again.
SMALT_API std::string merge_replies(const std::vector<std::string>& replies);

// One block's side of one fit. Its rows stay on the device for as long as the budget allows.
class SMALT_API RemoteBlock {
 public:
  // The arrays must outlive the block.
  static std::unique_ptr<RemoteBlock> create(Device device, const Input& input, i64 first_row);
  virtual ~RemoteBlock() = default;

  // Calls from several threads take turns.
  virtual std::string answer(std::string_view request) = 0;
};

}  // namespace smalt::kmeans
