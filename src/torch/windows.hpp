// Reading the sliding windows of a convolution or a pooling from its arguments.
#pragma once

#include "call.hpp"

namespace smalt::shim {

// Dimension d of an argument that has one value for each, or one for all, or none.
inline i64 setting(const Call& call, std::string_view name, int d, i64 otherwise = 1) {
  if (!call.has(name)) return otherwise;
  const c10::ArrayRef<c10::IValue> values = call[name].toListRef();
  return values.empty() ? otherwise : values.at(values.size() == 1 ? 0 : d).toInt();
}

// Dimension d of `spatial`, which are the last of the windows' three.
inline Slide& slide_at(Windows& windows, int spatial, int d) {
  return *std::array{&windows.z, &windows.y, &windows.x}.at(3 - spatial + d);
}

inline Slide make_slide(i64 input, i64 output, i64 taps, i64 stride, i64 padding, i64 dilation) {
  constexpr i64 kLongest = i64{1} << 30;  // Kernels count along a dimension in 32 bits.
  TORCH_CHECK(stride > 0 && dilation > 0 && padding >= 0,
              "stride and dilation must be positive and padding not ", "negative, but are ", stride,
              ", ", dilation, " and ", padding);
  TORCH_CHECK(std::max({input, output, taps, stride, padding, dilation}) < kLongest &&
                  output * stride + taps * dilation < kLongest,
              "the smalt device slides windows along at most ", kLongest,
              " elements; split the input");
  return {static_cast<int>(input),  static_cast<int>(output),  static_cast<int>(taps),
          static_cast<int>(stride), static_cast<int>(padding), static_cast<int>(dilation)};
}

}  // namespace smalt::shim
