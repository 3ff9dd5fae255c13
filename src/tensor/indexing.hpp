// Operators that take indices or masks. Bad indices are faults: see fault.hpp.
#pragma once

#include <optional>
#include <vector>

#include "kernels/tensor/bags.hpp"
#include "kernels/tensor/indexed.hpp"
#include "tensor/fault.hpp"

namespace smalt::tensor {

// Where each element of a plain tensor lies in an indexed one of the same rank. Along a picked
// dimension an index says. Along another it keeps its place, unless that has size 1.
struct Indices {
  struct Pick {
    Tensor index;  // Broadcasts to the plain tensor's shape.
    int dim = 0;
    int named_dim = dim;  // As the user counts it.
  };

  std::vector<Pick> picks;
  Complaint complaint;  // Without a text, bad indices are skipped in silence.
  bool deterministic = false;
  bool wraps = false;      // Negative indices count from the end.
  i64 ignored = kNoIndex;  // This index gathers zero, and scatters nothing.
};
SMALT_API void gather(const Queue& queue, const Tensor& plain, const Tensor& indexed,
                      const Indices& indices);
SMALT_API void scatter(const Queue& queue, const Tensor& indexed, const Tensor& plain,
                       const Indices& indices, std::optional<Fold> fold);

// The elements of a tensor that are not zero.
class SMALT_API Nonzeros {
 public:
  Nonzeros(const Queue& queue, const Tensor& x);

  // Waits for the device.
  i64 count() const;
  // Fills a dense int64 [rank, capacity] with the first ones' coordinates in `shape`, as far as
  // there are any. It is a fault, if that has a text, that more were found.
  void locate(const Tensor& coordinates, const Dims& shape, const Complaint& overflow = {}) const;
  // A vector of all their offsets. Waits for the device.
  Tensor offsets() const;

 private:
  const Queue& queue_;
  Tensor flags_;
  Buffer<i64> counts_;
};

// The last three are dense results. See the kernel for their meanings.
struct Bagging {
  Tensor table;
  Tensor indices;
  Tensor offsets;
  std::optional<Tensor> weights;
  i64 ignored;
  BagMode mode;
  const char* caller;
  Tensor output;
  Tensor sizes;
  Tensor winners;
};
SMALT_API void pool_bags(const Queue& queue, const Bagging& task);

}  // namespace smalt::tensor
