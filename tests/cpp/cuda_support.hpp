// Compiling for GPUs that need not be present.
#pragma once

#include <regex>

#include "backends/cuda/compiler.hpp"
#include "backends/cuda/gpu.hpp"
#include "support.hpp"

namespace smalt::testing {

inline constexpr cuda::Gpu kTuring{75, 40, 63 << 10};
inline constexpr cuda::Gpu kAmpere{80, 108, 162 << 10};
inline constexpr cuda::Gpu kHopper{90, 132, 226 << 10};
inline constexpr cuda::Gpu kBlackwell{120, 170, 98 << 10};

// Runs once for each of the GPUs above; follow it with SMALT_FOR_EVERY_GPU.
class CompileTest : public ::testing::TestWithParam<cuda::Gpu> {
 protected:
  static const cuda::Gpu& gpu() { return GetParam(); }

  static cuda::Compiled compile(const KernelSource& kernel) {
    [[maybe_unused]] static const bool kRegistered =
        (backend::add_package_directory(SMALT_SITE_PACKAGES), true);
    constexpr int kAnyDriver = 99;
    return cuda::Compiler(gpu().capability, kAnyDriver).compile(kernel);
  }

  static int spilled_bytes(const cuda::Compiled& compiled) {
    std::smatch found;
    if (!std::regex_search(compiled.log, found, std::regex(R"((\d+) bytes spill stores)"))) {
      throw std::runtime_error("the compiler reported no spill count:\n" + compiled.log);
    }
    return std::stoi(found[1]);
  }
};

#define SMALT_FOR_EVERY_GPU(Fixture)                                                            \
  INSTANTIATE_TEST_SUITE_P(, Fixture, ::testing::Values(kTuring, kAmpere, kHopper, kBlackwell), \
                           [](const auto& gpu) { return concat("sm", gpu.param.capability); })

}  // namespace smalt::testing
