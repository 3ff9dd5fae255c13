#include "smalt/backend/host.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "runtime/cgroups.hpp"

namespace smalt::backend {
namespace {

const detail::Cgroups& cgroups() {
  static const auto* const groups = new detail::Cgroups;
  return *groups;
}

}  // namespace

int host_processors() {
  cpu_set_t allowed;
  const i64 count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(std::thread::hardware_concurrency());
  return static_cast<int>(
      std::max<i64>(std::min(count, cgroups().processors().value_or(count)), 1));
}

i64 host_memory() {
  const i64 installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(installed, cgroups().memory().value_or(installed));
}

i64 available_host_memory() {
  const auto free = detail::read_field("/proc/meminfo", "MemAvailable:");
  const i64 swap = detail::read_field("/proc/meminfo", "SwapFree:").value_or(0);
  const i64 machine = free ? (*free + swap) << 10 : host_memory();
  return std::min(machine, cgroups().available_memory().value_or(machine));
}

}  // namespace smalt::backend
