// The emulated device's memory.
#pragma once

#include <array>
#include <deque>
#include <map>

#include "backends/emu/pages.hpp"
#include "backends/emu/shadow.hpp"

namespace smalt::emu {

// An allocation, or the scratchpad. It shares no page with another, and has a spare one after it.
struct Block {
  enum class State : u8 { live, freed, scratchpad };

  Block(i64 size, State initial);

  i64 offset_of(const void* address) const {
    return static_cast<i64>(reinterpret_cast<u64>(address) - reinterpret_cast<u64>(pages.data()));
  }
  // Fills the first bytes with a pattern that is NaN or -1.
  void poison(i64 count) const;

  Pages pages;
  i64 bytes;
  State state;
  Shadow shadow;
};

class Memory {
 public:
  explicit Memory(i64 capacity) : capacity_(capacity) {}

  // Null when memory has run out.
  Block* allocate(i64 bytes, Block::State state = Block::State::live);
  void free(const void* address);

  // The block, live or lately freed, whose pages hold `address`; or null.
  SMALT_INLINE Block* find(const void* address) {
    Block*& recent = recent_[(reinterpret_cast<u64>(address) >> 12) % recent_.size()];
    if (recent == nullptr || !recent->pages.holds(address)) [[unlikely]] {
      recent = search(address);
    }
    return recent;
  }

  // The live block that holds a whole range. Throws if there is none, and names the `action`.
  Block& require(const void* address, i64 bytes, const char* action);

 private:
  Block* search(const void* address);

  i64 capacity_;
  i64 in_use_ = 0;
  std::map<const void*, std::unique_ptr<Block>> blocks_;
  std::array<Block*, 1024> recent_{};
  // Freed blocks keep their addresses for a while, so that a stale view cannot hit a new buffer.
  std::deque<Block*> quarantine_;
  i64 quarantined_bytes_ = 0;
};

}  // namespace smalt::emu
