// What Smalt declares of NVIDIA's libraries is what their headers declare.
#include <gtest/gtest.h>

#include "backends/cuda/vendor/vendor.hpp"

// The libraries' headers need the runtime's, of which the crt folder is a separate package.
#if __has_include(<cuda_runtime_api.h>) && __has_include(<crt/host_defines.h>)
#if __has_include(<cublasLt.h>) && __has_include(<nv/target>)
#include <cublasLt.h>
#endif
#if __has_include(<cufft.h>) && __has_include(<cusolverDn.h>) && __has_include(<nv/target>)
#include <cufft.h>
#include <cusolverDn.h>
#endif
#if __has_include(<cudnn_graph.h>) && __has_include(<cudnn_cnn.h>)
#include <cudnn.h>
#endif
#endif

namespace smalt::testing {
namespace {

namespace vendor = cuda::vendor;

// Values are handed over as ints, so the size matters too.
#define SMALT_CHECK(name, value) \
  static_assert(vendor::name == static_cast<int>(::name) && sizeof(::name) == sizeof(int), #name);

TEST(Vendor, CublasLtIsDeclaredAsInItsHeader) {
#ifdef CUBLAS_VERSION
  SMALT_CUBLASLT_CONSTANTS(SMALT_CHECK)
  using Ours = vendor::cublasLtMatmulHeuristicResult_t;
  using Theirs = ::cublasLtMatmulHeuristicResult_t;
  static_assert(sizeof(Ours) == sizeof(Theirs) && alignof(Ours) == alignof(Theirs));
  static_assert(offsetof(Ours, algo) == offsetof(Theirs, algo));
  static_assert(offsetof(Ours, workspaceSize) == offsetof(Theirs, workspaceSize));
#else
  GTEST_SKIP() << "cublasLt.h is not installed";
#endif
}

TEST(Vendor, CudnnIsDeclaredAsInItsHeader) {
#ifdef CUDNN_VERSION
  SMALT_CUDNN_CONSTANTS(SMALT_CHECK)
#else
  GTEST_SKIP() << "cudnn.h, of version 9 or later, is not installed";
#endif
}

TEST(Vendor, CufftAndCusolverAreDeclaredAsInTheirHeaders) {
#ifdef CUSOLVER_VERSION
  SMALT_CUFFT_CONSTANTS(SMALT_CHECK)
  SMALT_CUSOLVER_CONSTANTS(SMALT_CHECK)
#else
  GTEST_SKIP() << "cufft.h and cusolverDn.h are not installed";
#endif
}

}  // namespace
}  // namespace smalt::testing
