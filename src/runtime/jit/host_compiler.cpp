#include "smalt/backend/host_compiler.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iterator>
#include <system_error>
#include <thread>
#include <utility>

#include "smalt/backend/compile_cache.hpp"
#include "smalt/error.hpp"
#include "smalt/interrupt.hpp"

namespace smalt::backend {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

[[noreturn]] void fail(int code, const std::string& action) {
  throw std::system_error(code, std::generic_category(), "cannot " + action);
}

std::optional<fs::path> find_program(const std::string& name) {
  const auto runnable = [](const fs::path& path) {
    return access(path.c_str(), X_OK) == 0 && fs::is_regular_file(path);
  };
  if (name.find('/') != std::string::npos) {
    return runnable(name) ? std::optional(fs::absolute(name)) : std::nullopt;
  }
  std::istringstream folders(environment("PATH").value_or("/usr/local/bin:/usr/bin:/bin"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    // The working directory must not supply code.
    if (fs::path path = fs::path(folder) / name; path.is_absolute() && runnable(path)) {
      return path;
    }
  }
  return std::nullopt;
}

// Changes when the compiler is replaced, and costs no process to find out.
std::string identity_of(const std::string& program) {
  struct stat file{};
  stat(program.c_str(), &file);
  utsname system{};
  uname(&system);
  return concat(system.machine, " ", file.st_size, " ", file.st_mtime);
}

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = fs::absolute(environment("TMPDIR").value_or("/tmp")) / "smalt-XXXXXX";
    const std::string parent = fs::path(name).parent_path();
    if (mkdtemp(name.data()) == nullptr) {
      const int code = errno;
      fail(code, concat("compile in ", parent, " (set TMPDIR to a folder that you can write)"));
    }
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  std::string operator/(const fs::path& name) const { return path_ / name; }

 private:
  fs::path path_;
};

void write_file(const fs::path& path, std::string_view text) {
  fs::create_directories(path.parent_path());
  if (!(std::ofstream(path, std::ios::binary) << text << std::flush)) {
    const int code = errno;
    fail(code, concat("write ", path));
  }
}

std::string read_file(const fs::path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

// Whether the command may have succeeded: a process that ignores SIGCHLD never learns. It runs in a
// process group of its own, so that an interrupt can end the programs that it starts too.
bool run(Words command, const std::string& log) {
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_TRUNC,
                                   0600);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  posix_spawnattr_t options;
  posix_spawnattr_init(&options);
  posix_spawnattr_setflags(&options, POSIX_SPAWN_SETPGROUP);
  pid_t child = 0;
  const int code = posix_spawn(&child, arguments[0], &files, &options, arguments.data(), environ);
  posix_spawnattr_destroy(&options);
  posix_spawn_file_actions_destroy(&files);
  if (code != 0) fail(code, "start " + command[0]);
  int status = 0;
  try {
    while (waitpid(child, &status, WNOHANG) == 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      check_interrupt();
    }
  } catch (...) {
    kill(-child, SIGTERM);
    waitpid(child, nullptr, 0);
    throw;
  }
  return status == 0;
}

std::string without(std::string_view text, const std::string& part) {
  std::string rest;
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part)) {
    rest += text.substr(0, at);
    text.remove_prefix(at + part.size());
  }
  return rest += text;
}

// What the compiler writes: a library, or with -E the text that it would compile.
std::string compile(Words command, const KernelSource& kernel, const std::string& unit,
                    const std::string& device) {
  const TemporaryFolder folder;
  const std::string headers = folder / "include/";
  for (const EmbeddedHeader& header : embedded_headers()) {
    write_file(headers + header.path, header.text);
  }
  for (const auto& [name, text] : kernel.headers) write_file(headers + name, text);
  write_file(headers + "kernel.cpp", unit);
  const bool is_text = command.back() == "-E";
  command.insert(command.end(), {"-I" + headers, concat("-ffile-prefix-map=", headers, "="),
                                 headers + "kernel.cpp", "-o", folder / "result"});
  const bool succeeded = run(std::move(command), folder / "log");
  std::string result = read_file(folder / "result");
  if (succeeded && !result.empty()) return is_text ? without(result, headers) : result;
  throw std::runtime_error(concat(kernel.name, " does not compile for ", device, ":\n",
                                  without(read_file(folder / "log"), headers)));
}

}  // namespace

// From memory, since every folder may be read-only or forbid execution. The descriptor stays open:
// its path is the library's name to the loader and to debuggers.
fs::path image_path(std::string_view image) {
  const auto path_of = [](int descriptor) {
    return "/proc" / fs::read_symlink("/proc/self") / "fd" / std::to_string(descriptor);
  };
  int descriptor = memfd_create("smalt-kernel", MFD_CLOEXEC);
  // A program may close an earlier library's descriptor, and the loader still knows it by that
  // name.
  while (descriptor >= 0 &&
         dlopen(path_of(descriptor).c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr) {
    close(std::exchange(descriptor, fcntl(descriptor, F_DUPFD_CLOEXEC, descriptor + 1)));
  }
  if (descriptor < 0) fail(errno, "load a compiled kernel");
  try {
    write_file(path_of(descriptor), image);
  } catch (...) {
    close(descriptor);
    throw;
  }
  return path_of(descriptor);
}

Words find_compiler(Words command, std::string_view need) {
  const bool is_given = !command.empty();
  if (!is_given) {
    std::istringstream chosen(environment("CXX").value_or(""));
    command.assign(std::istream_iterator<std::string>(chosen), {});
  }
  const bool named = !command.empty();
  for (const std::string& name : named ? Words{command[0]} : Words{"c++", "g++", "clang++"}) {
    if (const auto path = find_program(name)) {
      command.resize(std::max<std::size_t>(command.size(), 1));
      command[0] = *path;
      return command;
    }
  }
  throw std::runtime_error(
      concat(need, ", and ",
             named ? concat("'", command[0], "' was not found") : "there is none on the PATH",
             is_given ? "" : "; install g++ or clang++, or name one in CXX"));
}

// CXX may hold a wrapper or options, and the other variables add folders to search.
bool may_read_other_files(const KernelSource& kernel) {
  return !is_self_contained(kernel) ||
         environment("CXX").value_or("").find_first_of(" \t") != std::string::npos ||
         environment("CPATH") || environment("CPLUS_INCLUDE_PATH");
}

Library build_library(const KernelSource& kernel, const HostBuild& build) {
  Words command = find_compiler(
      build.command, concat("custom kernels on ", build.device, " need a C++20 compiler"));
  // The floating-point flags are the library's own, so that devices agree.
  command.insert(command.end(), {"-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden",
                                 "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math",
                                 "-Werror=format", "-Werror=return-type"});
  command.insert(command.end(), build.flags.begin(), build.flags.end());
  const std::string target = build.target_header.empty() ? ""
                                                         : concat("#define SMALT_TARGET_HEADER \"",
                                                                  build.target_header, "\"\n");
  const std::string unit = concat(target, "#include \"smalt/kernel.hpp\"\n", kernel.source,
                                  "\n#line 1 \"<entry>\"\n", build.entry);
  std::string key = identity_of(command[0]);
  for (const std::string& word : command) key += " " + word;
  key += concat('\n', unit, headers_key(kernel));
  if (may_read_other_files(kernel)) {
    Words preprocess = command;
    preprocess.emplace_back("-E");
    key += compile(preprocess, kernel, unit, build.device);
  }
  return Library(image_path(
      compile_cached(key, [&] { return compile(command, kernel, unit, build.device); })));
}

void* build_entry(const KernelSource& kernel, HostBuild build, std::string_view header,
                  std::string_view runner) {
  if (kernel.source.empty()) {
    throw std::runtime_error(concat(build.device, " has no kernel ", kernel.type));
  }
  build.entry = concat("#include \"", header, "\"\n",
                       "extern \"C\" [[gnu::visibility(\"default\")]] void* smalt_entry() {\n",
                       "  return reinterpret_cast<void*>(&", runner, "<", kernel.type, ">);\n}\n");
  return build_library(kernel, build).function<void*()>("smalt_entry")();
}

}  // namespace smalt::backend
