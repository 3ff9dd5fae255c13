// The contract between the two halves of the back end: the module, which any compiler builds and
// which plans and diagnoses, and smalt_sycl.so, which DPC++ builds from dpcpp/. That may be built
// later than Smalt, so this file lies among the headers whose digest it must match.
#pragma once

#include "smalt/backend/backend.hpp"

namespace smalt::intel {

// What a device lists of the shapes that Tile uses: 8 x lanes x 16, summed in float32.
struct MatrixShapes {
  int lanes = 0;  // At which it multiplies bfloat16, or zero.
  bool has_float16 = false;
};

// An extension of every SYCL device.
class Hardware {
 public:
  static constexpr const char* kName = "smalt::intel::Hardware";

  virtual ~Hardware() = default;
  virtual MatrixShapes matrix_shapes() const = 0;
};

// What the module gives to `void smalt_sycl_devices(const Services&, backend::Discovery*)`.
struct Services {
  std::string release;  // Of DPC++.
  void* (*compile)(const KernelSource& kernel, const std::string& device);
  void* (*extension)(std::string_view interface);
};

}  // namespace smalt::intel
