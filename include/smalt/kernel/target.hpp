// Selects the machine that kernels are being compiled for. A back end names its own header in
// SMALT_TARGET_HEADER, which defines, in namespace smalt::target:
//
//   Site         a source position, made by Site::here() as a default argument
//   element      element(data, size, index, site): what View's operator[] returns
//   check_slice  check_slice(data, size, first, count, site): called by View::slice
//   check_axes   check_axes(data, sizes, rank, index, count, site): called by StridedView
//   math         a namespace with <cmath>'s functions, overloaded for float and double
//   Member       one member of a running group; target/serial.hpp is the smallest example
//
// target/unchecked.hpp supplies the first four for real hardware.
#pragma once

#ifdef SMALT_TARGET_HEADER
#include SMALT_TARGET_HEADER
#else
#include "smalt/kernel/target/serial.hpp"  // IWYU pragma: export
#endif
