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

// Small multiples of a power of two, whose products sum exactly in any order. As float16, half of
// them have more digits than a bfloat16 holds.
std::vector<float> probe(const Queue& queue, const Kernel& kernel, DType precision, float unit) {
  constexpr int kSize = ProbeArguments::kSize;
  std::minstd_rand random;
  std::vector<u16> values(2 * kSize);
  for (int i = 0; i < 2 * kSize; ++i) {
    values[i] =
        narrow(precision, (static_cast<float>(random() % 1023) - 511) * (i < kSize ? unit : 1));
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

  const MatrixShapes shapes = device.extension<Hardware>()->matrix_shapes();
  if (shapes.lanes == 0) return known[device.name()] = {Kind::fma, 16};
  const MatrixUnit listed{shapes.has_float16 ? Kind::xmx : Kind::amx, shapes.lanes};
  const MatrixUnit plain{Kind::fma, shapes.lanes};
  const auto fault = self_check(device, listed.kernel<Probe>(), plain.kernel<Probe>());
  const MatrixUnit chosen = known[device.name()] = fault ? plain : listed;
  lock.unlock();  // The warning's handler may take other locks, such as Python's.
  if (fault) {
    warn(concat("the matrix units of ", device.name(), " failed a self-check (", *fault,
                "), so slower kernels are used; update the device's driver"));
  }
  return chosen;
}

std::optional<MatrixUnit> MatrixUnit::if_repaid(Device device) {
  const MatrixUnit unit = of(device);
  if (unit.kind == Kind::fma && device.info().kind == DeviceKind::gpu) return std::nullopt;
  return unit;
}

}  // namespace smalt::intel
