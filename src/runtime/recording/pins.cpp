#include "runtime/recording/pins.hpp"

#include <algorithm>
#include <atomic>
#include <set>
#include <vector>

#include "runtime/fork_safety.hpp"

namespace smalt::detail {
namespace {

struct Pins {
  ForkSafeMutex mutex;
  std::multiset<const void*> addresses;
  std::vector<Block> kept;
};

Pins& pins() {
  static auto* const all = new Pins;  // Never destroyed: buffers may outlive main.
  return *all;
}

std::atomic<bool> any_pins = false;

}  // namespace

void pin(const void* address) {
  const std::scoped_lock lock(pins().mutex);
  pins().addresses.insert(address);
  any_pins = true;
}

void unpin(std::span<const void* const> addresses) noexcept {
  std::vector<Block> kept;  // Each is freed again after the lock is gone, and may come back.
  const std::scoped_lock lock(pins().mutex);
  for (const void* address : addresses) pins().addresses.erase(pins().addresses.find(address));
  any_pins = !pins().addresses.empty();
  kept.swap(pins().kept);
}

bool keep_if_pinned(void* block, const ReturnToCache& give_back) noexcept {
  if (!any_pins) return false;
  const std::scoped_lock lock(pins().mutex);
  const auto first = pins().addresses.lower_bound(block);
  const void* const end = static_cast<u8*>(block) + give_back.bytes;
  if (first == pins().addresses.end() || !std::less()(*first, end)) return false;
  try {
    pins().kept.emplace_back(block, give_back);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a leak is the lesser harm.
  }
  return true;
}

void* take_pinned(const std::set<void*>& among, const QueueState* queue, i64 bytes) {
  const std::scoped_lock lock(pins().mutex);
  const auto found = std::ranges::find_if(pins().kept, [&](const Block& block) {
    const ReturnToCache& home = block.get_deleter();
    return home.queue.get() == queue && home.bytes == bytes && among.contains(block.get());
  });
  if (found == pins().kept.end()) return nullptr;
  void* const block = found->release();
  pins().kept.erase(found);
  return block;
}

}  // namespace smalt::detail
