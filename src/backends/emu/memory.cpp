#include "backends/emu/memory.hpp"

#include <algorithm>
#include <cstring>

namespace smalt::emu {
namespace {

constexpr std::size_t kQuarantinedBlocks = 4096;

}  // namespace

Block::Block(i64 size, State initial)
    : pages(size + Pages::page_bytes()),
      bytes(size),
      state(initial),
      shadow(size, initial == State::scratchpad) {}

void Block::poison(i64 count) const { std::memset(pages.data(), 0xff, count); }

Block* Memory::allocate(i64 bytes, Block::State state) {
  if (bytes > capacity_ - in_use_) return nullptr;
  auto block = std::make_unique<Block>(bytes, state);
  block->poison(bytes);
  const void* address = block->pages.data();
  Block* added = blocks_.emplace(address, std::move(block)).first->second.get();
  in_use_ += bytes;
  return added;
}

void Memory::free(const void* address) {
  Block& block = *blocks_.at(address);
  block.state = Block::State::freed;
  block.pages.discard();
  block.shadow.discard();
  in_use_ -= block.bytes;
  quarantine_.push_back(&block);
  quarantined_bytes_ += block.bytes;
  while (quarantine_.size() > kQuarantinedBlocks || quarantined_bytes_ > capacity_) {
    Block* oldest = quarantine_.front();
    quarantine_.pop_front();
    quarantined_bytes_ -= oldest->bytes;
    std::ranges::replace(recent_, oldest, nullptr);
    blocks_.erase(oldest->pages.data());
  }
}

Block* Memory::search(const void* address) {
  const auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) return nullptr;
  Block* block = std::prev(after)->second.get();
  return block->pages.holds(address) ? block : nullptr;
}

Block& Memory::require(const void* address, i64 bytes, const char* action) {
  Block* block = find(address);
  if (block == nullptr) {
    throw std::runtime_error(concat("invalid address on emu: ", action, " ", address,
                                    ", which is not in the device's memory"));
  }
  if (block->state != Block::State::live) {
    throw std::runtime_error(concat("use after free on emu: ", action, " a buffer of ",
                                    block->bytes, " bytes that has been freed"));
  }
  const i64 offset = block->offset_of(address);
  if (bytes > block->bytes - offset) {
    throw std::runtime_error(concat("out-of-bounds access on emu: ", action, " bytes ", offset,
                                    " to ", offset + bytes, " of a buffer of ", block->bytes));
  }
  return *block;
}

}  // namespace smalt::emu
