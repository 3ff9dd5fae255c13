// Copies between pageable host memory and the device.
#pragma once

#include <array>
#include <mutex>
#include <optional>

#include "backends/cuda/runtime/event.hpp"

namespace smalt::cuda {

// A ring of pinned chunks: the CPU's threads fill or drain one while the bus moves another.
class Staging {
 public:
  explicit Staging(Context& context) : context_(context) {}

  void upload(CUstream stream, CUdeviceptr device, const void* host, i64 bytes);
  void download(CUstream stream, void* host, CUdeviceptr device, i64 bytes);

 private:
  static constexpr i64 kChunkBytes = 8 << 20;
  static constexpr int kChunks = 4;

  struct Chunk {
    void* memory = nullptr;
    std::optional<CudaEvent> copied;
  };

  Chunk& next_idle_chunk();

  Context& context_;
  std::mutex mutex_;
  std::array<Chunk, kChunks> chunks_;
  int next_ = 0;
};

}  // namespace smalt::cuda
