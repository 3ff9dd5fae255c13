// The wording of the emulator's errors.
#pragma once

#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "backends/emu/memory.hpp"
#include "smalt/backend/backend.hpp"
#include "smalt/backend/traps.hpp"
#include "smalt/kernel/target/emu_machine.hpp"

namespace smalt::emu {

using target::Layout;
using target::Site;

// Who did something, and where in the source.
struct Actor {
  i64 group;
  int tile;
  Site site;
};

// An element of a view.
struct Element {
  const void* data;
  i64 size;
  i64 index;
  Layout layout;

  const void* address() const {
    return reinterpret_cast<void*>(reinterpret_cast<u64>(data) + u64(index) * layout.size);
  }
};

struct ScratchArray {
  i64 offset;
  i64 bytes;
  Site site;
};

// Each method makes the error for one kind of bug. A null `block` is memory that emu does not own.
class Report {
 public:
  using Error = std::runtime_error;

  Report(const backend::Launch& launch, int columns, std::span<const ScratchArray> scratch)
      : launch_(launch), columns_(columns), scratch_(scratch) {}

  // Works out what is wrong with the element's address.
  Error bad_address(const Actor& actor, const Block* block, const Element& element) const;
  Error bad_slice(const Actor& actor, const Block* block, const Element& first, i64 count) const;
  Error bad_index(const Actor& actor, const Block* block, const void* data,
                  std::span<const i64> index, std::span<const i64> sizes) const;
  Error uninitialised(const Actor& actor, Use use, const Block& block,
                      const Element& element) const;
  Error race(const Actor& actor, Use use, const Block& block, const Element& element,
             const Actor& other, Use other_use) const;
  Error scratch_overflow(const Actor& actor, i64 offset, i64 bytes, i64 device_bytes) const;
  // `waiting` tiles are at `first`'s barrier. `stray` is at another, or has returned if its line
  // is zero. `of_team` says that either is at a call for a whole team instead.
  Error divergence(const Actor& first, int waiting, const Actor& stray, bool of_team) const;
  Error endless_wait(const Actor& actor, const Block* block, const Element& element) const;
  // The site is that of the tile's latest access.
  Error trap(const Actor& actor, const backend::Trap& trap, bool in_stack_guard) const;

 private:
  struct Buffer {
    std::string name;
    const void* start;
    // Of a StridedView.
    std::vector<i64> sizes;
    std::vector<i64> strides;
  };

  Buffer identify(const Block* block, const void* address) const;
  std::string name_of(const Block* block, const Element& element) const;
  std::string line(const Actor& actor, const std::string& deed) const;
  Error error(const char* kind, const std::string& lines, const std::string& remedy) const;

  const backend::Launch& launch_;
  int columns_;
  std::span<const ScratchArray> scratch_;
};

}  // namespace smalt::emu
