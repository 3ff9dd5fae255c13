// The safetensors format, for flat arrays.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "smalt/kernel/dtype.hpp"

namespace smalt::nn {

struct Safetensors {
  struct Tensor {
    DType dtype;
    std::string_view bytes;
  };

  // The tensors point into `file`. Throws std::invalid_argument, naming `what`.
  static Safetensors parse(std::string_view file, std::string_view what);
  std::string serialize() const;

  std::map<std::string, std::string> metadata;
  std::map<std::string, Tensor> tensors;
};

}  // namespace smalt::nn
