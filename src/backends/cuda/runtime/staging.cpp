#include "backends/cuda/runtime/staging.hpp"

#include <algorithm>

#include "smalt/backend/threads.hpp"

namespace smalt::cuda {

Staging::Chunk& Staging::next_idle_chunk() {
  Chunk& chunk = chunks_.at(next_);
  next_ = (next_ + 1) % kChunks;
  if (chunk.memory == nullptr) {
    check(driver().cuMemHostAlloc(&chunk.memory, kChunkBytes, 0), "allocate pinned memory");
  }
  if (!chunk.copied) chunk.copied.emplace(context_, false);
  chunk.copied->wait();
  return chunk;
}

void Staging::upload(CUstream stream, CUdeviceptr device, const void* host, i64 bytes) {
  const Context::Scope scope(context_);
  const std::scoped_lock lock(mutex_);
  for (i64 first = 0; first < bytes; first += kChunkBytes) {
    const i64 count = std::min(kChunkBytes, bytes - first);
    Chunk& chunk = next_idle_chunk();
    backend::parallel_copy(chunk.memory, static_cast<const u8*>(host) + first, count);
    check(driver().cuMemcpyHtoDAsync(device + first, chunk.memory, count, stream),
          "copy to the device");
    chunk.copied->record(stream);  // NOLINT(bugprone-unchecked-optional-access)
  }
}

void Staging::download(CUstream stream, void* host, CUdeviceptr device, i64 bytes) {
  constexpr i64 kWorthStaging = 1 << 20;
  const Context::Scope scope(context_);
  if (bytes < kWorthStaging) {
    check(driver().cuMemcpyDtoHAsync(host, device, bytes, stream), "copy from the device");
    return check(driver().cuStreamSynchronize(stream), "finish earlier work");
  }
  const std::scoped_lock lock(mutex_);
  const auto start = [&](i64 first) {
    Chunk& chunk = next_idle_chunk();
    check(driver().cuMemcpyDtoHAsync(chunk.memory, device + first,
                                     std::min(kChunkBytes, bytes - first), stream),
          "copy from the device");
    chunk.copied->record(stream);  // NOLINT(bugprone-unchecked-optional-access)
    return &chunk;
  };
  Chunk* arriving = start(0);
  for (i64 first = 0; arriving != nullptr; first += kChunkBytes) {
    Chunk* following = first + kChunkBytes < bytes ? start(first + kChunkBytes) : nullptr;
    arriving->copied->wait();  // NOLINT(bugprone-unchecked-optional-access)
    backend::parallel_copy(static_cast<u8*>(host) + first, arriving->memory,
                           std::min(kChunkBytes, bytes - first));
    arriving = following;
  }
}

}  // namespace smalt::cuda
