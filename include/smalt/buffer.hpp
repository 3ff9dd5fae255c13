// Owned device memory.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "smalt/kernel/matrix.hpp"
#include "smalt/kernel/view.hpp"
#include "smalt/queue.hpp"

namespace smalt {

namespace detail {
struct SMALT_API ReturnToCache {
  std::shared_ptr<QueueState> queue;
  i64 bytes = 0;
  void operator()(void* block) const noexcept;
};
using Block = std::unique_ptr<void, ReturnToCache>;
SMALT_API Block allocate(const Queue& queue, i64 count, i64 element_bytes);
}  // namespace detail

// `size` uninitialised values, aligned to 256 bytes. A freed buffer is reused only by later work
// on its own queue, so it may be destroyed while that queue's kernels still use it.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Queue& queue, i64 size) : block_(detail::allocate(queue, size, sizeof(T))) {}
  Buffer(const Queue& queue, std::span<const T> host)
      : Buffer(queue, static_cast<i64>(host.size())) {
    queue.upload(data(), host.data(), bytes());
  }

  static Buffer zeros(const Queue& queue, i64 size) {
    Buffer buffer(queue, size);
    queue.fill(buffer.data(), 0, buffer.bytes());
    return buffer;
  }

  T* data() const { return static_cast<T*>(block_.get()); }
  i64 bytes() const { return block_ ? block_.get_deleter().bytes : 0; }
  i64 size() const { return bytes() / i64{sizeof(T)}; }

  View<T> view() const { return {data(), size()}; }
  Matrix matrix(i64 rows, i64 columns) const { return Matrix::row_major(data(), rows, columns); }

  // Waits for the buffer's queue.
  std::vector<T> to_host() const {
    std::vector<T> host(static_cast<std::size_t>(size()));
    if (block_) Queue(block_.get_deleter().queue).download(host.data(), data(), bytes());
    return host;
  }

 private:
  detail::Block block_;
};

}  // namespace smalt
