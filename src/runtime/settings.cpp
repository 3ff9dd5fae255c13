#include "smalt/settings.hpp"

#include <algorithm>
#include <cstdlib>

#include "runtime/fork_safety.hpp"
#include "smalt/backend/environment.hpp"
#include "smalt/backend/host.hpp"
#include "smalt/backend/threads.hpp"

namespace smalt {
namespace {

using backend::environment_flag;

detail::ForkSafeMutex& text_mutex() {
  static auto* const mutex = new detail::ForkSafeMutex;
  return *mutex;
}

// joblib, Dask and torchrun share a machine between their workers through OMP_NUM_THREADS. It is
// OpenMP's variable, so it may be a list, and one that makes no sense is not ours to refuse.
int initial_threads() {
  if (const auto chosen =
          backend::environment_integer("SMALT_NUM_THREADS", 1, backend::kMaxThreads)) {
    return static_cast<int>(*chosen);
  }
  const long openmp =
      std::strtol(backend::environment("OMP_NUM_THREADS").value_or("").c_str(), nullptr, 10);
  const int processors = backend::host_processors();
  return openmp > 0 ? static_cast<int>(std::min<long>(openmp, processors)) : processors;
}

}  // namespace

std::string TextSetting::get() const {
  return given().value_or(backend::environment(variable_).value_or(""));
}

std::optional<std::string> TextSetting::given() const {
  const std::scoped_lock lock(text_mutex());
  return given_;
}

void TextSetting::set(std::optional<std::string> value) {
  const std::scoped_lock lock(text_mutex());
  given_ = std::move(value);
}

Settings& settings() {
  static auto* const all = new Settings{
      .strict = Setting<bool>([] { return environment_flag("SMALT_STRICT"); },
                              Setting<bool>::Read::each_time),
      .portable = Setting<bool>([] { return environment_flag("SMALT_PORTABLE"); }),
      .trace = Setting<bool>([] { return environment_flag("SMALT_TRACE"); }),
      .verify = Setting<bool>([] { return environment_flag("SMALT_VERIFY"); }),
      .print_compiled = Setting<bool>([] { return environment_flag("SMALT_PRINT_COMPILED"); }),
      .cuda_mma_sync = Setting<bool>([] { return environment_flag("SMALT_CUDA_MMA_SYNC"); }),
      .tcnn_float16 = Setting<bool>([] { return environment_flag("SMALT_TCNN_FLOAT16"); }),
      .num_threads = Setting<int>(initial_threads),
      .cache_dir = TextSetting("SMALT_CACHE_DIR"),
      .kmeans_memory = TextSetting("SMALT_KMEANS_MEMORY")};
  return *all;
}

}  // namespace smalt
