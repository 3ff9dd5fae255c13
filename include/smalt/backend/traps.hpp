// Turns a processor's traps in a user's kernel into results, where they would end the process.
#pragma once

#include "smalt/export.hpp"
#include "smalt/kernel/types.hpp"

namespace smalt::backend {

struct Trap {
  enum class Kind : u8 { none, division, address };

  Kind kind = Kind::none;
  const void* address = nullptr;  // That could not be reached.
};

// Which traps to catch. After a bad address only a device that checked every store can go on.
enum class Catching : u8 { division, everything };

SMALT_API Trap run_trapped(Catching catching, void (*body)(const void*), const void* context);

// Calls body(). A trap leaves it without running destructors.
template <class Body>
Trap run_trapped(Catching catching, const Body& body) {
  return run_trapped(
      catching, [](const void* context) { (*static_cast<const Body*>(context))(); }, &body);
}

}  // namespace smalt::backend
