// Which SYCL devices Smalt lists, and what it reads from them.
#pragma once

#include <algorithm>
#include <vector>

#include "backends/sycl/dpcpp/kernel_table.hpp"
#include "backends/sycl/runtime/bridge.hpp"
#include "smalt/backend/environment.hpp"
#include "smalt/error.hpp"

namespace smalt::intel {

namespace query = sycl::info::device;
namespace intel_query = sycl::ext::intel::info::device;
namespace experimental = sycl::ext::oneapi::experimental;

inline bool has_sub_groups_of(const sycl::device& device, std::size_t lanes) {
  return std::ranges::count(device.get_info<query::sub_group_sizes>(), lanes) > 0;
}

inline bool is_level_zero(const sycl::device& device) {
  return device.get_backend() == sycl::backend::ext_oneapi_level_zero;
}

inline bool is_usable(const sycl::device& device) {
  return (is_level_zero(device) || device.get_backend() == sycl::backend::opencl) &&
         (device.is_gpu() || device.is_cpu()) && device.has(sycl::aspect::usm_device_allocations) &&
         device.has(sycl::aspect::fp16) && has_sub_groups_of(device, kSubGroupSizeOf<void>);
}

inline bool is_same_chip(const sycl::device& a, const sycl::device& b) {
  constexpr auto kUuid = sycl::aspect::ext_intel_device_info_uuid;
  return a.has(kUuid) && b.has(kUuid) &&
         a.get_info<intel_query::uuid>() == b.get_info<intel_query::uuid>();
}

// The GPUs, then the CPUs. OpenCL serves only those that Level Zero does not.
inline std::vector<sycl::device> root_devices() {
  std::vector<sycl::device> all = sycl::device::get_devices();
  std::ranges::stable_partition(all, is_level_zero);
  std::ranges::stable_partition(all, &sycl::device::is_gpu);
  std::vector<sycl::device> chosen;
  for (const sycl::device& device : all) {
    const auto repeats = [&](const sycl::device& earlier) {
      return is_level_zero(earlier) && !is_level_zero(device) && is_same_chip(earlier, device);
    };
    if (is_usable(device) && std::ranges::none_of(chosen, repeats)) chosen.push_back(device);
  }
  return chosen;
}

// Empty unless the driver presents several stacks as one device, which by default it does not.
inline std::vector<sycl::device> stacks_of(const sycl::device& device) {
  constexpr auto kByDomain = sycl::info::partition_property::partition_by_affinity_domain;
  if (!device.is_gpu() || device.get_info<query::partition_max_sub_devices>() < 2 ||
      std::ranges::count(device.get_info<query::partition_properties>(), kByDomain) == 0) {
    return {};
  }
  return device.create_sub_devices<kByDomain>(sycl::info::partition_affinity_domain::numa);
}

// An instruction's width is also its sub-group size. A device gives each side of a shape either
// exactly, or as zero with a maximum.
inline MatrixShapes find_matrix_shapes(const sycl::device& device) {
  using experimental::matrix::matrix_type;
  if (!device.has(sycl::aspect::ext_intel_matrix)) return {};
  const auto shapes = device.get_info<experimental::info::device::matrix_combinations>();
  const auto has = [&](matrix_type type, std::size_t lanes) {
    return has_sub_groups_of(device, lanes) && std::ranges::any_of(shapes, [&](const auto& shape) {
             return shape.atype == type && shape.btype == type &&
                    shape.ctype == matrix_type::fp32 && shape.dtype == matrix_type::fp32 &&
                    (shape.msize == 8 || shape.max_msize >= 8) &&
                    (shape.nsize == lanes || shape.max_nsize >= lanes) &&
                    (shape.ksize == 16 || shape.max_ksize >= 16);
           });
  };
  if (has(matrix_type::bf16, 16)) return {16, has(matrix_type::fp16, 16)};
  if (has(matrix_type::bf16, 8) && has(matrix_type::fp16, 8)) return {8, true};
  return {};
}

inline std::string name_of(const sycl::device& device, MatrixShapes shapes) {
  if (shapes.lanes == 0) return "none";
  return concat(device.is_gpu() || shapes.lanes == 8 ? "XMX" : "AMX", ", 8x", shapes.lanes, "x16, ",
                shapes.has_float16 ? "float16 and " : "", "bfloat16");
}

// Level Zero allows more than a device lists only if the user has asked for that.
inline i64 find_largest_allocation(const sycl::device& device) {
  const bool is_relaxed =
      is_level_zero(device) &&
      backend::environment("UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS").value_or("0") != "0";
  return static_cast<i64>(is_relaxed ? device.get_info<query::global_mem_size>()
                                     : device.get_info<query::max_mem_alloc_size>());
}

// Xe-cores, which share local memory as a group does. SYCL counts their vector engines.
inline int count_cores(const sycl::device& device) {
  const auto units = static_cast<int>(device.get_info<query::max_compute_units>());
  if (!device.is_gpu()) return units;
  const int engines = device.has(sycl::aspect::ext_intel_gpu_eu_count_per_subslice)
                          ? device.get_info<intel_query::gpu_eu_count_per_subslice>()
                          : 8;
  return std::max(units / std::max(engines, 1), 1);
}

struct Description {
  DeviceInfo info;
  MatrixShapes matrix_shapes;
  i64 largest_allocation;
  bool has_graphs;
};

// Lets a machine without an Intel GPU test what Smalt does with one. Its XMX kernels then fail the
// self-check.
inline void imitate_gpu(Description& cpu) {
  const auto family = backend::environment("SMALT_SYCL_IMITATE");
  if (!family) return;
  if (family != "dg2") {
    throw std::invalid_argument(
        concat("SMALT_SYCL_IMITATE is '", *family, "'; set it to dg2, or unset it"));
  }
  cpu.info.kind = DeviceKind::gpu;
  cpu.info.description += ", imitating DG2";
  cpu.info.has_float64 = false;
  cpu.matrix_shapes = {8, true};
}

inline Description describe(const sycl::device& device, int number, const std::string& release) {
  // The CPU device allows far more. It is held to a GPU's limits, so that tests on it mean more.
  constexpr i64 kGpuGroupSize = 512;  // What is left if the driver gives a kernel more registers.
  constexpr i64 kGpuLocalBytes = 64 << 10;
  Description result{{},
                     find_matrix_shapes(device),
                     find_largest_allocation(device),
                     device.has(sycl::aspect::ext_oneapi_limited_graph)};
  DeviceInfo& info = result.info;
  info.name = concat("sycl:", number);
  info.description = device.get_info<query::name>();
  info.architecture = is_level_zero(device) ? "Level Zero" : "OpenCL";
  info.kind = device.is_gpu() ? DeviceKind::gpu : DeviceKind::cpu;
  info.memory_bytes = static_cast<i64>(device.get_info<query::global_mem_size>());
  info.compute_units = count_cores(device);
  info.min_group_size = kSubGroupSizeOf<void>;
  info.max_group_size = std::min<i64>(device.get_info<query::max_work_group_size>(), kGpuGroupSize);
  info.scratchpad_bytes = std::min<i64>(device.get_info<query::local_mem_size>(), kGpuLocalBytes) -
                          target::Member::kCollectiveBytes;
  info.has_float64 = device.has(sycl::aspect::fp64);
  if (device.is_cpu()) imitate_gpu(result);
  if (info.kind == DeviceKind::gpu) {
    info.fastest_precision = DType::float16;
    info.throughput = Throughput::of_a_gpu();
  }

  std::string sizes;
  for (const std::size_t size : device.get_info<query::sub_group_sizes>()) {
    sizes += concat(sizes.empty() ? "" : ", ", size);
  }
  info.details = {{"platform", device.get_platform().get_info<sycl::info::platform::name>()},
                  {"driver", device.get_info<query::driver_version>()},
                  {"compiler", "DPC++ " + release},
                  {"sub-group sizes", sizes},
                  {"matrix units", name_of(device, result.matrix_shapes)},
                  {"largest allocation", concat(result.largest_allocation >> 20, " MiB")},
                  {"graphs", result.has_graphs ? "yes" : "no"}};
  return result;
}

}  // namespace smalt::intel
