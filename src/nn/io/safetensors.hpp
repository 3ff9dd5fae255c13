// The header of a safetensors file of flat arrays.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "smalt/kernel/dtype.hpp"

namespace smalt::nn {

struct Safetensors {
  struct Tensor {
    DType dtype;
    i64 bytes;
    i64 offset = 0;  // From the start of the file. Only `parse` sets it.
  };

  static constexpr i64 kMaxHeaderBytes = 4 << 20;
  // Any header that is within the limit lies in this many of a file's first bytes.
  static constexpr i64 kHeaderSpan = sizeof(u64) + kMaxHeaderBytes;

  // `start` is the file's first kHeaderSpan bytes, or all that it has. Throws
  // std::invalid_argument, naming `what`.
  static Safetensors parse(std::string_view start, i64 file_size, std::string_view what);

  // All that comes before the tensors, with `padding` more spaces than it needs.
  std::string header(i64 padding = 0) const;
  // The tensors' names, in the order in which their bytes follow the header.
  std::vector<std::string> file_order() const;

  std::map<std::string, std::string> metadata;
  std::map<std::string, Tensor> tensors;
};

}  // namespace smalt::nn
