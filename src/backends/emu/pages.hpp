// Memory straight from the system.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "smalt/error.hpp"

namespace smalt::emu {

// Zeroed, and backed only once touched.
class Pages {
 public:
  explicit Pages(i64 bytes)
      : bytes_(round_up(bytes, page_bytes())),
        start_(mmap(nullptr, bytes_, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (start_ == MAP_FAILED) throw OutOfMemory(concat("emu cannot map ", bytes, " bytes"));
  }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { munmap(start_, bytes_); }

  static i64 page_bytes() { return sysconf(_SC_PAGESIZE); }

  u8* data() const { return static_cast<u8*>(start_); }
  i64 size() const { return bytes_; }
  bool holds(const void* address) const {
    return reinterpret_cast<u64>(address) - reinterpret_cast<u64>(start_) < u64(bytes_);
  }

  // Gives the memory back, and keeps the addresses.
  void discard() const { madvise(start_, bytes_, MADV_DONTNEED); }

 private:
  i64 bytes_;
  void* start_;
};

}  // namespace smalt::emu
