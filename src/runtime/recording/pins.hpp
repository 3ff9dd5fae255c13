// Keeps blocks that a graph uses from being reused or freed, whoever owned them.
//
// A graph pins every word of its kernels' arguments, as a conservative garbage collector would. A
// number that happens to look like an address only delays a block's return.
#pragma once

#include <set>
#include <span>

#include "smalt/buffer.hpp"

namespace smalt::detail {

// An address stays pinned until it has been unpinned as often.
void pin(const void* address);
void unpin(std::span<const void* const> addresses) noexcept;

// If a pin lies within the block, takes it, and calls `give_back` once none does.
bool keep_if_pinned(void* block, const ReturnToCache& give_back) noexcept;
// Takes back such a block, if one of `among` is of this queue and size. Otherwise null.
void* take_pinned(const std::set<void*>& among, const QueueState* queue, i64 bytes);

}  // namespace smalt::detail
