#include "backends/sycl/linalg/matrix_unit.hpp"

#include <map>
#include <mutex>
#include <random>

#include "backends/sycl/linalg/probe.hpp"
#include "backends/sycl/runtime/bridge.hpp"
#include "smalt/buffer.hpp"
#include "smalt/error.hpp"

namespace smalt::intel {
namespace {

// Small multiples of a power of two, whose products sum exactly in any order.
std::vector<float> probe(const Queue& queue, const Kernel& kernel, DType precision, float unit) {
  constexpr int kSize = ProbeArguments::kSize;
  std::minstd_rand random;
  std::vector<u16> values(2 * kSize);
  for (int i = 0; i < 2 * kSize; ++i) {
    values[i] =
        narrow(precision, (static_cast<float>(random() % 255) - 127) * (i < kSize ? unit : 1));
  }
  const Buffer<u16> operands(queue, values);
  const auto results = Buffer<float>::zeros(queue, 2 * kSize);
  queue.launch(kernel, ProbeArguments{precision, operands.view(), results.view()},
               {1, 64, ProbeArguments::kScratchBytes});
  return results.to_host();
}

}  // namespace

std::optional<std::string> self_check(Device device, const Kernel& candidate,
                                      const Kernel& reference) {
  // KMeans's error bound counts on subnormal halves.
  const std::pair<DType, float> cases[] = {
      {DType::float16, 1.F}, {DType::float16, 0x1p-24F}, {DType::bfloat16, 1.F}};
  const Queue queue = device.create_queue();
  for (const auto& [precision, unit] : cases) {
    const std::vector<float> expected = probe(queue, reference, precision, unit);
    try {
      if (probe(queue, candidate, precision, unit) == expected) continue;
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    return concat("a product of ", unit == 1 ? "" : "subnormal ", precision, " tiles is wrong");
  }
  return std::nullopt;
}

MatrixUnit MatrixUnit::of(Device device) {
  static std::mutex mutex;
  static std::map<std::string, MatrixUnit> known;
  std::unique_lock lock(mutex);
  if (const auto found = known.find(device.name()); found != known.end()) return found->second;

  const int lanes = device.extension<Hardware>()->xmx_lanes();
  const MatrixUnit plain{lanes > 0 ? lanes : 16, false};
  const MatrixUnit xmx{lanes, true};
  const auto fault =
      lanes > 0 ? self_check(device, xmx.kernel<Probe>(), plain.kernel<Probe>()) : std::nullopt;
  const MatrixUnit chosen = known[device.name()] = lanes > 0 && !fault ? xmx : plain;
  lock.unlock();  // The warning's handler may take other locks, such as Python's.
  if (fault) {
    warn(concat("the XMX units of ", device.name(), " failed a self-check (", *fault,
                "), so slower kernels are used; update the GPU's driver"));
  }
  return chosen;
}

}  // namespace smalt::intel
