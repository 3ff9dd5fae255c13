// Compiling for GPUs that need not be present. To choose the NVRTC, set SMALT_TEST_NVRTC to the
// folder into which `pip install --target` put it.
#pragma once

#include <filesystem>

#include "backends/cuda/runtime/compiler.hpp"
#include "backends/cuda/runtime/gpu.hpp"
#include "smalt/backend/compile_cache.hpp"
#include "support.hpp"

namespace smalt::testing {

inline constexpr cuda::Gpu kPascal{61, 28, 47 << 10};
inline constexpr cuda::Gpu kTuring{75, 40, 63 << 10};
inline constexpr cuda::Gpu kAmpere{80, 108, 162 << 10};
inline constexpr cuda::Gpu kHopper{90, 132, 226 << 10};
inline constexpr cuda::Gpu kBlackwell{120, 170, 98 << 10};

// Runs once for each of the GPUs above; follow it with SMALT_FOR_EVERY_GPU.
class CompileTest : public ::testing::TestWithParam<cuda::Gpu> {
 protected:
  static const cuda::Gpu& gpu() { return GetParam(); }

  // No one NVRTC need know both the oldest GPU and the newest, but each knows those between.
  void SetUp() override {
    const std::string version = compiler(kTuring).version();
    RecordProperty("nvrtc", version);
    const auto major = std::stoi(version);
    const auto minor = std::stoi(version.substr(version.find('.') + 1));
    if ((gpu().capability < 75 && major >= 13) ||
        (gpu().capability >= 100 && major == 12 && minor < 8)) {
      GTEST_SKIP() << "NVRTC " << version << " does not have this GPU";
    }
  }

  // From the cache, unless a kernel's header has changed. An entry is the log, a zero and the code.
  static cuda::Compiled compile(const KernelSource& kernel) {
    const cuda::Compiler nvrtc = compiler(gpu());
    const std::string key =
        concat("test of nvrtc ", nvrtc.version(), " for ", gpu().capability, " ", kernel.type, " ",
               kernel.group_size, " ", kernel.groups_per_unit, "\n", kernel.source,
               backend::headers_key(kernel));
    const std::string entry = backend::compile_cached(key, [&] {
      const cuda::Compiled compiled = nvrtc.compile(kernel);
      return compiled.log + '\0' + compiled.cubin;
    });
    return {entry.substr(entry.find('\0') + 1), entry.substr(0, entry.find('\0'))};
  }

  static int spilled_bytes(const cuda::Compiled& compiled) {
    const std::string& log = compiled.log;
    const std::size_t end = log.find(" bytes spill stores");
    if (end == std::string::npos) {
      throw std::runtime_error("the compiler reported no spill count:\n" + log);
    }
    return std::stoi(log.substr(log.rfind(' ', end - 1)));
  }

  static cuda::Compiler compiler(const cuda::Gpu& gpu) {
    static const int kDriverMajor = [] {
      const auto chosen = backend::environment("SMALT_TEST_NVRTC");
      backend::add_package_directory(chosen.value_or(SMALT_SITE_PACKAGES));
      if (!chosen || std::filesystem::exists(*chosen + "/nvidia/cu13")) return 13;
      if (std::filesystem::exists(*chosen + "/nvidia/cuda_nvrtc")) return 12;
      throw std::runtime_error("SMALT_TEST_NVRTC is " + *chosen + ", which holds no NVRTC");
    }();
    return {gpu.capability, kDriverMajor};
  }
};

#define SMALT_FOR_EVERY_GPU(Fixture)                                                          \
  INSTANTIATE_TEST_SUITE_P(, Fixture,                                                         \
                           ::testing::Values(kPascal, kTuring, kAmpere, kHopper, kBlackwell), \
                           [](const auto& gpu) { return concat("sm", gpu.param.capability); })

}  // namespace smalt::testing
