// Why an Intel GPU is not listed, and the remedy. None of this needs SYCL.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace smalt::intel {

inline constexpr const char* kInstallCommand = "smalt install-sycl";

struct RenderNode {
  std::filesystem::path path;
  bool permitted = true;
  bool discrete = false;
};

// Those of Intel's GPUs, by the kernel's account under `root`.
std::vector<RenderNode> find_render_nodes(const std::filesystem::path& root = "/");

// For the loader's message about the library that DPC++ `release` built, or one that it needs.
std::string explain_load_failure(const std::string& message, const std::string& release);

// For when SYCL runs, but lists none of these GPUs.
std::string explain_hidden_gpu(const std::vector<RenderNode>& nodes);

// For when SYCL runs, lists nothing, and there is no GPU.
std::string explain_no_device(const std::filesystem::path& toolchain);

}  // namespace smalt::intel
