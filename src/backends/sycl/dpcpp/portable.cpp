#include "backends/sycl/dpcpp/kernel_table.hpp"
#include "kernels/all.hpp"

namespace smalt::intel {
namespace {

[[maybe_unused]] const RegisterKernels<PortableKernels> kKernels;

}  // namespace
}  // namespace smalt::intel
