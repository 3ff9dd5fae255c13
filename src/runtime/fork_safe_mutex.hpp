// A mutex for the runtime's own tables, which a forked child must be able to use.
#pragma once

#include <mutex>

namespace smalt::detail {

// fork() waits until no other thread holds one, so the child finds every table whole and unlocked.
// They nest only from an earlier-made one to a later-made one, and live as long as the process.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
};

}  // namespace smalt::detail
