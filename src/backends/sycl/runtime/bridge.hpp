// The contract between the two halves of the back end: the module, which any compiler builds and
// which plans and diagnoses, and smalt_sycl.so, which DPC++ builds from dpcpp/. That may be built
// later than Smalt, so this file lies among the headers whose digest it must match.
#pragma once

#include "smalt/backend/backend.hpp"

namespace smalt::intel {

// An extension of every SYCL device.
class Hardware {
 public:
  static constexpr const char* kName = "smalt::intel::Hardware";

  virtual ~Hardware() = default;
  // The sub-group size at which XMX units multiply float16 and bfloat16 tiles, or zero.
  virtual int xmx_lanes() const = 0;
};

// What the module gives to `void smalt_sycl_devices(const Services&, backend::Discovery*)`.
struct Services {
  std::string release;  // Of DPC++.
  void* (*compile)(const KernelSource& kernel, const std::string& device);
  void* (*extension)(std::string_view interface);
};

}  // namespace smalt::intel
