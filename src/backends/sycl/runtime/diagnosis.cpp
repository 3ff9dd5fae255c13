#include "backends/sycl/runtime/diagnosis.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <optional>

#include "smalt/backend/environment.hpp"
#include "smalt/error.hpp"

namespace smalt::intel {
namespace {

namespace fs = std::filesystem;

std::string first_line(const fs::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

bool mentions(const std::string& text, const char* word) {
  return text.find(word) != std::string::npos;
}

std::optional<std::string> load_failure(const std::string& library) {
  try {
    const backend::Library loaded(library);
    return std::nullopt;
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

std::optional<std::string> old_standard_library(const std::string& message) {
  if (!mentions(message, "`GLIBCXX_") && !mentions(message, "`CXXABI_")) return std::nullopt;
  return concat("this process's libstdc++ is too old (", message,
                "); update it, or name a newer one in LD_PRELOAD");
}

std::optional<std::string> hiding_variable() {
  for (const char* name : {"ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK"}) {
    if (const auto value = backend::environment(name)) {
      return concat(name, "=", *value, " may hide the devices; unset it");
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<RenderNode> find_render_nodes(const fs::path& root) {
  constexpr const char* kIntel = "0x8086";
  constexpr const char* kIntegratedSlot = "0000:00:02.0";
  std::vector<RenderNode> nodes;
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(root / "sys/class/drm", missing)) {
    const std::string name = entry.path().filename();
    const fs::path card = entry.path() / "device";
    if (!name.starts_with("renderD") || first_line(card / "vendor") != kIntel) continue;
    const fs::path node = root / "dev/dri" / name;
    const bool permitted = access(node.c_str(), R_OK | W_OK) == 0;
    if (!permitted && errno == ENOENT) continue;  // A container that was not given this GPU.
    nodes.push_back({node, permitted, fs::canonical(card, missing).filename() != kIntegratedSlot});
  }
  std::ranges::sort(nodes, {}, &RenderNode::path);
  return nodes;
}

std::string explain_load_failure(const std::string& message, const std::string& release) {
  if (const auto reason = old_standard_library(message)) return *reason;
  if (mentions(message, "undefined symbol: _ZN") && mentions(message, "sycl")) {
    return concat("this process has loaded an older SYCL runtime than Smalt's, ", release, " (",
                  message, "); run `", kInstallCommand, "`, which builds for the installed one");
  }
  return concat("the SYCL runtime of DPC++ ", release, " is missing (", message, "); run `",
                kInstallCommand, "`");
}

std::string explain_hidden_gpu(const std::vector<RenderNode>& nodes) {
  for (const RenderNode& node : nodes) {
    if (node.permitted) continue;
    return concat("no permission to open the GPU at ", node.path.string(),
                  "; join the render and video groups with `sudo usermod -aG render,video $USER`, "
                  "and log in again");
  }
  const std::string gpu = concat("the GPU at ", nodes.at(0).path.string());
  for (const char* library : {"libze_loader.so.1", "libze_intel_gpu.so.1"}) {
    if (const auto failure = load_failure(library)) {
      return old_standard_library(*failure).value_or(
          concat(gpu, " has no Level Zero runtime (", *failure,
                 "); install it, as libze1 and libze-intel-gpu1 on Ubuntu"));
    }
  }
  return hiding_variable().value_or(
      concat("the Level Zero driver does not support ", gpu, "; update the driver and the kernel"));
}

std::string explain_no_device(const fs::path& toolchain) {
  std::error_code missing;
  for (const auto& driver : fs::directory_iterator(toolchain / "etc/OpenCL/vendors", missing)) {
    if (const auto failure = load_failure(first_line(driver))) {
      return old_standard_library(*failure).value_or(
          concat("an OpenCL runtime is missing (", *failure, "); run `", kInstallCommand, "`"));
    }
  }
  return hiding_variable().value_or(
      "there is no Intel GPU, and SYCL finds no OpenCL runtime for the CPU; OCL_ICD_FILENAMES can "
      "name one");
}

}  // namespace smalt::intel
