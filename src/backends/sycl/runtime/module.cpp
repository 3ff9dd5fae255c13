// The sycl back end's entry: loads the half that DPC++ built, or says why it cannot.
#include <dlfcn.h>

#include <algorithm>
#include <fstream>
#include <iterator>

#include "backends/sycl/runtime/bridge.hpp"
#include "backends/sycl/runtime/diagnosis.hpp"
#include "smalt/backend/compile_cache.hpp"
#include "smalt/backend/host_compiler.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/error.hpp"

namespace smalt::intel {
namespace {

namespace fs = std::filesystem;

fs::path own_directory() {
  Dl_info module{};
  dladdr(reinterpret_cast<void*>(&own_directory), &module);
  return fs::path(module.dli_fname).parent_path();
}

// The lines of smalt_sycl.txt, which can be read when the library cannot be loaded.
struct Build {
  std::string release;
  std::string compiler;
  std::string headers_digest;  // Empty if it was built together with Smalt.

  fs::path toolchain() const { return fs::path(compiler).parent_path().parent_path(); }
};

const Build& build() {
  static const Build recorded = [] {
    Build read;
    std::ifstream file(own_directory() / "smalt_sycl.txt");
    for (std::string* line : {&read.release, &read.compiler, &read.headers_digest}) {
      std::getline(file, *line);
    }
    return read;
  }();
  return recorded;
}

void* compile(const KernelSource& kernel, const std::string& device) {
  backend::HostBuild recipe{.device = device,
                            .command = {build().compiler},
                            .target_header = "smalt/kernel/target/sycl.hpp"};
  std::istringstream flags(SMALT_DPCPP_FLAGS);
  recipe.flags.assign(std::istream_iterator<std::string>(flags), {});
  recipe.flags.push_back(concat("-Wl,-rpath,", (build().toolchain() / "lib").string()));
  // Files that we have not seen may have changed since the same text was last loaded.
  static std::atomic<u64> unseen = 0;
  const u64 edition = std::hash<std::string>{}(kernel.source + backend::headers_key(kernel)) +
                      (backend::may_read_other_files(kernel) ? ++unseen : 0);
  return backend::build_entry(kernel, recipe, "backends/sycl/runtime/entry.hpp",
                              concat("smalt::intel::Entries<", edition, "UL>::of"));
}

void* find_extension(std::string_view interface) { return backend::extensions().find(interface); }

// Throws the reason if SYCL cannot be started.
void list_devices(backend::Discovery& found) {
  const fs::path path = own_directory() / "smalt_sycl.so";
  if (build().release.empty() || !fs::exists(path)) {
    throw std::runtime_error(
        concat("its module was not built; for an Intel GPU, run `", kInstallCommand, "`"));
  }
  const std::string& digest = build().headers_digest;
  if (!digest.empty() && digest != backend::embedded_headers_digest()) {
    throw std::runtime_error(concat("its module was built for another version of Smalt; run `",
                                    kInstallCommand, "` again"));
  }
  const backend::Library library = [&] {
    try {
      return backend::Library(path);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(explain_load_failure(error.what(), build().release));
    }
  }();
  library.function<void(const Services&, backend::Discovery*)>("smalt_sycl_devices")(
      {build().release, compile, find_extension}, &found);
}

backend::Discovery discover() {
  backend::Discovery found;
  const std::vector<RenderNode> nodes = find_render_nodes();
  try {
    list_devices(found);
  } catch (const std::exception& error) {
    found.problem = error.what();
    // Most laptops have an integrated GPU, whose owners need no warning unless they want it used.
    found.unusable_gpu = build().release.empty() ? std::ranges::any_of(nodes, &RenderNode::discrete)
                                                 : !nodes.empty();
    return found;
  }
  const bool lists_a_gpu =
      !found.devices.empty() && found.devices[0]->info().kind == DeviceKind::gpu;
  found.unusable_gpu = !lists_a_gpu && !nodes.empty();
  if (found.unusable_gpu) {
    found.problem = explain_hidden_gpu(nodes);
  } else if (found.devices.empty()) {
    found.problem = explain_no_device(build().toolchain());
  }
  return found;
}

}  // namespace
}  // namespace smalt::intel

SMALT_BACKEND(smalt::intel::discover)
