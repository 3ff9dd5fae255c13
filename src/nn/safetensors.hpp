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

  static constexpr u64 kMaxHeaderBytes = 4 << 20;
  // Any header that is within the limit lies in this many of a file's first bytes.
  static constexpr u64 kHeaderSpan = sizeof(u64) + kMaxHeaderBytes;
  enum class Extent : u8 { header, whole };

  // The tensors point into `file`; a header alone gives none. Throws std::invalid_argument, naming
  // `what`.
  static Safetensors parse(std::string_view file, std::string_view what,
                           Extent extent = Extent::whole);
  std::string serialize() const;

  std::map<std::string, std::string> metadata;
  std::map<std::string, Tensor> tensors;
};

}  // namespace smalt::nn
