// The kernel language. A kernel is a trivially copyable struct of arguments with
//     void operator()(smalt::Group& group) const;
// that is right for any group size. See docs/kernels.md.
#pragma once

#include "smalt/kernel/group.hpp"         // IWYU pragma: export
#include "smalt/kernel/half.hpp"          // IWYU pragma: export
#include "smalt/kernel/math.hpp"          // IWYU pragma: export
#include "smalt/kernel/matrix.hpp"        // IWYU pragma: export
#include "smalt/kernel/network.hpp"       // IWYU pragma: export
#include "smalt/kernel/random.hpp"        // IWYU pragma: export
#include "smalt/kernel/rows.hpp"          // IWYU pragma: export
#include "smalt/kernel/strided_view.hpp"  // IWYU pragma: export
#include "smalt/kernel/view.hpp"          // IWYU pragma: export
