// Fits whose rows lie in other processes. The front end carries the bytes between the two sides,
// which must be of the same build. Each side checks what it is sent.
#pragma once

#include <string>
#include <string_view>

#include "kmeans/resident/dataset.hpp"
#include "smalt/kmeans.hpp"

namespace smalt::kmeans {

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
