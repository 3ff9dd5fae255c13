// What kernels compiled for the emulator ask of it. A call that finds a bug does not return.
#pragma once

#include "smalt/kernel/types.hpp"

namespace smalt::target {

struct Site {
  const char* file = "";
  int line = 0;

  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

// Of one element, in bytes.
struct Layout {
  u32 size;
  u32 alignment;
};
template <class T>
inline constexpr Layout layout_of{sizeof(T), alignof(T)};

// Where a tile stands in its launch.
struct Place {
  int rank;
  int size;
  i64 group;
  i64 groups;
  i64 scratchpad_bytes;
};

// A barrier, or a collective: the last tile to arrive calls `fold` on every tile's value.
struct Meeting {
  Site site;
  void (*fold)(void* const* values, int count, void* context) = nullptr;
  void* context = nullptr;
  bool of_team = false;  // It then orders no access.
};

class Machine {
 public:
  // Each of these precedes an access to element `index` of the view {data, size}.
  virtual void load(const void* data, i64 size, i64 index, Layout layout, Site site) = 0;
  virtual void atomic(const void* data, i64 size, i64 index, Layout layout, Site site) = 0;
  // A load, unless the very next call is a store that overwrites the same element.
  virtual void refer(const void* data, i64 size, i64 index, Layout layout, Site site) = 0;
  virtual void store(const void* address, Layout layout, Site site, bool overwrites) = 0;

  virtual void refuse_slice(const void* data, i64 size, i64 first, i64 count, Layout layout,
                            Site site) = 0;
  // `index` is of the first `count` axes.
  virtual void refuse_index(const void* data, const i64* sizes, int rank, const i64* index,
                            int count, Site site) = 0;
  virtual u8* scratch(i64 offset, i64 bytes, Site site) = 0;
  virtual void meet(const Meeting& meeting, void* value) = 0;

 protected:
  ~Machine() = default;
};

// Each library of kernels has its own copy, which its entry points set.
inline Machine* machine = nullptr;

}  // namespace smalt::target
