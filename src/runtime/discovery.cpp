#include "runtime/discovery.hpp"

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <list>
#include <sstream>
#include <tuple>

#include "runtime/state.hpp"
#include "smalt/backend/environment.hpp"
#include "smalt/error.hpp"

namespace smalt::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kModulePrefix = "smalt_backend_";

struct Module {
  std::string name;
  fs::path path;  // Empty if it was not built.
  std::string problem;
  bool may_have_gpu = true;
  bool loaded = false;
  bool unusable_gpu = false;
  std::atomic<bool> warning_due = false;
  std::list<DeviceState> devices;
};

std::vector<fs::path> module_directories() {
  std::vector<fs::path> directories;
  std::istringstream extra(backend::environment("SMALT_BACKEND_PATH").value_or(""));
  for (std::string entry; std::getline(extra, entry, ':');) {
    if (entry.empty()) continue;
    if (fs::path(entry).is_relative()) {  // Or the working directory could supply code.
      throw std::invalid_argument(
          concat("SMALT_BACKEND_PATH holds '", entry, "'; give each folder as an absolute path"));
    }
    directories.emplace_back(entry);
  }
  directories.push_back(backend::module_directory());
  return directories;
}

class Modules {
 public:
  static Modules& instance() {
    static auto* const modules = new Modules;  // Never destroyed: buffers may outlive main.
    return *modules;
  }

  std::list<Module>& all() { return modules_; }

  Module* find(std::string_view name) {
    const auto found = std::ranges::find(modules_, name, &Module::name);
    return found == modules_.end() ? nullptr : &*found;
  }

  std::list<DeviceState>& devices_of(Module& module) {
    const std::scoped_lock lock(mutex_);
    if (!module.loaded && !module.path.empty()) {
      try {
        load(module);
      } catch (const std::exception& error) {
        module.problem = error.what();
      }
      module.loaded = true;
    }
    return module.devices;
  }

  // Loads no module.
  std::vector<DeviceState*> devices_so_far() {
    const std::scoped_lock lock(mutex_);
    std::vector<DeviceState*> found;
    for (Module& module : modules_) {
      for (DeviceState& device : module.devices) found.push_back(&device);
    }
    return found;
  }

 private:
  Modules() {
    for (const char* name : {"cpu", "cuda", "sycl", "emu"}) add(name);
    find("cpu")->may_have_gpu = find("emu")->may_have_gpu = false;
    for (const fs::path& directory : module_directories()) {
      std::error_code missing;
      for (const auto& file : fs::directory_iterator(directory, missing)) {
        const fs::path& path = file.path();
        const std::string stem = path.stem();
        if (path.extension() != ".so" || !stem.starts_with(kModulePrefix)) continue;
        const std::string name = stem.substr(kModulePrefix.size());
        Module& module = find(name) != nullptr ? *find(name) : add(name);
        if (module.path.empty()) module.path = path;
      }
    }
  }

  Module& add(const std::string& name) {
    Module& module = modules_.emplace_back();
    module.name = name;
    module.problem = "its module was not built; see docs/backends.md for how to add it";
    return module;
  }

  void load(Module& module) {
    const backend::Library library(module.path);
    const int version = library.function<int()>("smalt_interface_version")();
    if (version != backend::kInterfaceVersion) {
      throw std::runtime_error(concat(module.path.string(), " was built for interface version ",
                                      version, ", but this Smalt has ", backend::kInterfaceVersion,
                                      "; rebuild it"));
    }
    backend::Discovery discovery;
    library.function<void(backend::Discovery*)>("smalt_discover")(&discovery);
    module.problem = discovery.problem;
    module.warning_due = module.unusable_gpu = discovery.unusable_gpu && !module.problem.empty();
    for (auto& device : discovery.devices) {
      if (device_count_ == Kernel::kMaxDevices) break;
      module.devices.emplace_back(std::move(device), device_count_++);
    }
  }

  ForkSafeMutex mutex_;
  std::list<Module> modules_;
  int device_count_ = 0;
};

std::string available_names() {
  std::string names = "auto";
  for (const Device& device : devices()) names += ", " + device.name();
  return names;
}

DeviceState& named_device(const std::string& name, std::string_view origin) {
  Modules& modules = Modules::instance();
  Module* module = modules.find(name.substr(0, name.find(':')));
  if (module == nullptr) {
    throw std::invalid_argument(
        concat("unknown device '", name, "'", origin, "; choose from ", available_names()));
  }
  for (DeviceState& device : modules.devices_of(*module)) {
    const std::string& actual = device.backend->info().name;
    if (actual == name || actual == name + ":0" || actual + ":0" == name) return device;
  }
  if (module->devices.empty()) {
    throw std::runtime_error(concat("device '", name, "'", origin, " is not available: ",
                                    module->problem, ". Available now: ", available_names()));
  }
  throw std::invalid_argument(
      concat("there is no device '", name, "'", origin, "; choose from ", available_names()));
}

DeviceState& best_device(DeviceNeeds needs) {
  Modules& modules = Modules::instance();
  for (Module& module : modules.all()) {
    if (!module.may_have_gpu) continue;
    DeviceState* best = nullptr;
    for (DeviceState& device : modules.devices_of(module)) {
      const DeviceInfo& info = device.backend->info();
      if (info.kind != DeviceKind::gpu || (needs.float64 && !info.has_float64)) continue;
      if (best == nullptr || info.compute_units > best->backend->info().compute_units) {
        best = &device;
      }
    }
    if (best != nullptr) return *best;
    if (module.warning_due.exchange(false)) {
      warn(concat("a GPU is present, but ", module.name, " cannot use it: ", module.problem));
    }
  }
  return named_device("cpu", "");
}

}  // namespace

DeviceState& select_device(std::string_view name, DeviceNeeds needs) {
  std::string_view origin;
  std::string chosen(name);
  if (chosen == "auto") {
    chosen = backend::environment("SMALT_DEVICE").value_or("auto");
    origin = " (from SMALT_DEVICE)";
  }
  if (chosen == "auto") return best_device(needs);
  DeviceState& device = named_device(chosen, origin);
  if (needs.float64 && !device.backend->info().has_float64) {
    throw std::invalid_argument(concat("device '", chosen, "'", origin,
                                       " has no float64; use float32 data, or choose 'cpu'"));
  }
  return device;
}

}  // namespace smalt::detail

namespace smalt {

std::vector<Device> devices() {
  auto& modules = detail::Modules::instance();
  std::vector<Device> found;
  for (auto& module : modules.all()) {
    for (auto& device : modules.devices_of(module)) found.emplace_back(device);
  }
  return found;
}

void empty_cache() {
  for (auto* device : detail::Modules::instance().devices_so_far()) device->allocator.release();
}

std::vector<MissingBackend> missing_backends() {
  auto& modules = detail::Modules::instance();
  std::vector<MissingBackend> missing;
  for (auto& module : modules.all()) {
    // A back end may offer a CPU, and still miss the GPU that it was installed for.
    if (modules.devices_of(module).empty() || module.unusable_gpu) {
      missing.push_back({module.name, module.problem});
    }
  }
  return missing;
}

}  // namespace smalt
