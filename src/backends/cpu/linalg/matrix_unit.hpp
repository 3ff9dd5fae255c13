// What a processor multiplies matrices with, and the form in which that takes its operands.
#pragma once

#include <algorithm>
#include <string>

#include "backends/cpu/simd/vector.hpp"
#include "smalt/launch.hpp"

namespace smalt::cpu {

enum class MatrixUnit : u8 {
  vectors,       // Multiply-adds of floats.
  dot_products,  // AVX-512's, of bfloat16 pairs.
  tiles,         // AMX's, of the same pairs; see tiles.hpp.
};

// The best that the device has. The first call on a processor with AMX asks Linux for its use.
MatrixUnit matrix_unit(const DeviceInfo& device);

// AMX reads subnormal numbers as zeros, and the last plane of a float below this may be one.
inline constexpr float kLeastSplit = 0x1p-102F;

// An operand is a matrix of 32-bit words. Each is a float or a pair of bfloat16 values, neighbours
// along K, the summed dimension. Pairs hold 8 of a float's 24 bits, so an operand may be split into
// up to three planes of them, whose sum it is.
struct GemmFormat {
  MatrixUnit unit = MatrixUnit::vectors;
  int planes = 1;
  bool marks_tiny =
      false;  // Splitting then turns what is below kLeastSplit, but not zero, into NaN.

  // The fastest for large operands that have the digits of `precision`. Two planes take four
  // products and three take six, which only tiles do faster than one product of floats.
  static GemmFormat of(MatrixUnit best, DType precision) {
    if (precision == DType::bfloat16) return {best, 1};
    if (best != MatrixUnit::tiles) return {};
    return {best, precision == DType::float16 ? 2 : 3};
  }

  bool has_pairs() const { return unit != MatrixUnit::vectors; }
  bool is_split() const { return planes > 1; }
  // Multiply-adds of a core, roughly, packing included.
  int products_a_cycle() const {
    if (unit == MatrixUnit::tiles) return is_split() ? 48 : 192;
    return std::max(2 * kLanes<float>, 16);
  }
  // Along K, padding included.
  int words(i64 depth) const {
    if (unit == MatrixUnit::tiles) return static_cast<int>(round_up(depth, 32) / 2);
    return static_cast<int>(has_pairs() ? ceil_div(depth, 2) : depth);
  }
};

// The kernel under a variant that tells profiles which unit it ran on.
template <class Arguments>
const Kernel& kernel_on(MatrixUnit unit) {
#ifdef __AVX512F__
  constexpr const char* kSuffixes[] = {"", " bf16", " amx"};
#else
  constexpr const char* kSuffixes[] = {"", " bf16", " plain-tiles"};
#endif
  static constinit KernelSlot slots[3];
  const int index = static_cast<int>(unit);
  if (const Kernel* kept = slots[index].load()) return *kept;
  const std::string variant = Arguments::kVariant + std::string(kSuffixes[index]);
  return keep_kernel(slots[index], typeid(Arguments), nullptr, variant.c_str());
}

}  // namespace smalt::cpu
