#include "backends/cuda/runtime/compiler.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <vector>

#include "backends/cuda/vendor/libraries.hpp"
#include "smalt/backend/compile_cache.hpp"
#include "smalt/backend/environment.hpp"
#include "smalt/error.hpp"
#include "smalt/interrupt.hpp"

namespace smalt::cuda {
namespace {

namespace fs = std::filesystem;

constexpr int kOldestMajor = 12;  // The first with C++20.
constexpr int kNewestMajor = 13;

std::vector<fs::path> candidate_libraries(int driver_major) {
  std::vector<std::string> files;
  for (int major = std::min(driver_major, kNewestMajor); major >= kOldestMajor; --major) {
    files.push_back(concat("libnvrtc.so.", major));
  }
  return library_candidates(files, "cuda_nvrtc");
}

// Before Volta there is no __grid_constant__, which only spares a copy of the arguments.
std::string translation_unit(const KernelSource& kernel) {
  const std::string bounds = kernel.group_size == 0
                                 ? ""
                                 : concat("__launch_bounds__(", kernel.group_size, ", ",
                                          std::max(kernel.groups_per_unit, 1), ") ");
  return concat("#define SMALT_TARGET_HEADER \"smalt/kernel/target/cuda.hpp\"\n",
                "#include \"smalt/kernel.hpp\"\n", kernel.source, "\n#line 1 \"<entry>\"\n",
                "extern \"C\" __global__ void ", bounds, Compiler::entry_name(kernel),
                "(const\n#if __CUDA_ARCH__ >= 700\n__grid_constant__\n#endif\n", kernel.type,
                " kernel) {\n", "  smalt::target::begin(kernel);\n",
                "  smalt::Group group{smalt::target::Member{}};\n  kernel(group);\n}\n");
}

// NVRTC asks now and then whether to give up. No exception may pass through it.
struct Cancellation {
  std::exception_ptr reason;

  static int is_wanted(void* payload, void* /*reserved*/) noexcept {
    std::exception_ptr& reason = static_cast<Cancellation*>(payload)->reason;
    try {
      if (!reason) check_interrupt();
    } catch (...) {
      reason = std::current_exception();
    }
    return reason ? 1 : 0;
  }
};

}  // namespace

// nvrtc.h ships only with the 90 MB library, so these few functions are declared here.
struct Compiler::Nvrtc {
  using Program = void*;

  explicit Nvrtc(const fs::path& path) : library(path) {
    library.function<int(int*, int*)>("nvrtcVersion")(&major, &minor);
    // NVRTC opens its second half by name, which finds nothing in a Python package's folder.
    Dl_info self{};
    if (dladdr(reinterpret_cast<void*>(create), &self) != 0) {
      const fs::path builtins = fs::path(self.dli_fname).parent_path() /
                                concat("libnvrtc-builtins.so.", major, ".", minor);
      dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
    }
  }

  bool knows(int capability) const {
    int count = 0;
    library.function<int(int*)>("nvrtcGetNumSupportedArchs")(&count);
    std::vector<int> known(count);
    library.function<int(int*)>("nvrtcGetSupportedArchs")(known.data());
    return std::ranges::find(known, capability) != known.end();
  }

  // `part` is "CUBIN" or "ProgramLog".
  std::string read(Program program, const std::string& part) const {
    std::size_t size = 0;
    library.function<int(Program, std::size_t*)>(("nvrtcGet" + part + "Size").c_str())(program,
                                                                                       &size);
    std::string bytes(size, '\0');
    library.function<int(Program, char*)>(("nvrtcGet" + part).c_str())(program, bytes.data());
    return bytes;
  }

  using Create = int(Program*, const char*, const char*, int, const char**, const char**);
  using SetFlowCallback = int(Program, int (*)(void*, void*), void*);
  using Compile = int(Program, int, const char**);

  backend::Library library;
  Create* create = library.function<Create>("nvrtcCreateProgram");
  Compile* compile = library.function<Compile>("nvrtcCompileProgram");
  int (*destroy)(Program*) = library.function<int(Program*)>("nvrtcDestroyProgram");
  int major = 0;
  int minor = 0;
};

Compiler::Compiler(int capability, int driver_major)
    : architecture_(concat("sm_", capability, capability == 90 ? "a" : "")) {
  if (driver_major < kOldestMajor) {
    throw std::runtime_error(concat("the NVIDIA driver supports only CUDA ", driver_major,
                                    "; install driver 525 or later"));
  }
  for (const fs::path& path : candidate_libraries(driver_major)) {
    try {
      nvrtc_ = std::make_shared<const Nvrtc>(path);
    } catch (const std::runtime_error&) {
      continue;
    }
    version_ = concat(nvrtc_->major, ".", nvrtc_->minor);
    if (nvrtc_->knows(capability)) return;
  }
  constexpr int kOldestCapabilityInCuda13 = 75;
  const int major =
      capability < kOldestCapabilityInCuda13 ? kOldestMajor : std::min(driver_major, kNewestMajor);
  throw std::runtime_error(
      concat(nvrtc_ ? concat("NVRTC ", version_, " cannot compile for ", architecture_)
                    : "NVRTC is not installed",
             "; run: pip install --upgrade ",
             major == 12 ? "nvidia-cuda-nvrtc-cu12" : "'nvidia-cuda-nvrtc<14'"));
}

std::string Compiler::entry_name(const KernelSource& kernel) {
  std::string name = "smalt_" + kernel.name.substr(0, kernel.name.find('<'));
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return name;
}

Compiled Compiler::compile(const KernelSource& kernel) const {
  std::vector<const char*> texts;
  std::vector<const char*> paths;
  for (const backend::EmbeddedHeader& header : backend::embedded_headers()) {
    texts.push_back(header.text);
    paths.push_back(header.path);
  }
  for (const auto& [name, text] : kernel.headers) {
    texts.push_back(text.c_str());
    paths.push_back(name.c_str());
  }
  Nvrtc::Program program = nullptr;
  if (nvrtc_->create(&program, translation_unit(kernel).c_str(), "smalt_kernel.cu",
                     static_cast<int>(texts.size()), texts.data(), paths.data()) != 0) {
    throw std::runtime_error(concat("NVRTC could not start on ", kernel.name));
  }
  const std::unique_ptr<Nvrtc::Program, int (*)(Nvrtc::Program*)> owner(&program, nvrtc_->destroy);
  const std::string architecture = "--gpu-architecture=" + architecture_;
  // Without --no-source-include, headers would be looked for in the working directory.
  std::vector<const char*> options{architecture.c_str(),  "--std=c++20",
                                   "-default-device",     "--fmad=false",
                                   "--no-source-include", "--ptxas-options=-v"};
  // Profilers and sanitizers can then name a user's lines. It adds a sixth to the time.
  if (kernel.variant == "custom") options.push_back("-lineinfo");
  if (std::pair(nvrtc_->major, nvrtc_->minor) >= std::pair(12, 9)) {
    options.push_back("--no-cache");  // NVRTC's own cache would only duplicate ours.
  }
  Cancellation cancellation;
  if (std::pair(nvrtc_->major, nvrtc_->minor) >= std::pair(12, 8)) {
    nvrtc_->library.function<Nvrtc::SetFlowCallback>("nvrtcSetFlowCallback")(
        program, Cancellation::is_wanted, &cancellation);
  }
  const int status = nvrtc_->compile(program, static_cast<int>(options.size()), options.data());
  if (cancellation.reason) std::rethrow_exception(cancellation.reason);
  std::string log = nvrtc_->read(program, "ProgramLog");
  std::erase(log, '\0');
  if (status != 0) {
    throw std::runtime_error(
        concat(kernel.name, " does not compile for ", architecture_, ":\n", log));
  }
  return {nvrtc_->read(program, "CUBIN"), log};
}

std::string Compiler::compile_cached(const KernelSource& kernel) const {
  // NVRTC does not say which other files it read.
  if (!backend::is_self_contained(kernel)) return compile(kernel).cubin;
  return backend::compile_cached(concat("nvrtc ", version_, " ", architecture_, "\n",
                                        translation_unit(kernel), backend::headers_key(kernel)),
                                 [&] { return compile(kernel).cubin; });
}

}  // namespace smalt::cuda
