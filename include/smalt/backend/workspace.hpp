// Temporary device memory for one call.
#pragma once

#include <memory>
#include <vector>

#include "kernels/nn/planes.hpp"
#include "smalt/module.hpp"

namespace smalt::nn {

// What it hands out lasts as long as it does. Memory is reused in the queue's order, so it may be
// destroyed as soon as its kernels have been launched.
class Workspace {
 public:
  explicit Workspace(Queue queue, const ScratchAllocator* allocator = nullptr)
      : queue_(std::move(queue)), allocator_(allocator) {}

  // One whose memory can go earlier.
  Workspace nested() const { return Workspace(queue_, allocator_); }

  const Queue& queue() const { return queue_; }
  const DeviceInfo& device() const { return queue_.device().info(); }

  template <class T>
  View<T> take(i64 count) {
    const i64 bytes = count * i64{sizeof(T)};
    void* data = allocator_ != nullptr && bytes > 0
                     ? foreign_.emplace_back((*allocator_)(bytes)).get()
                     : own_.emplace_back(queue_, bytes).data();
    return {static_cast<T*>(data), count};
  }

  template <class T>
  View<T> zeros(i64 count) {
    const View<T> values = take<T>(count);
    queue_.fill(values.data(), 0, count * i64{sizeof(T)});
    return values;
  }

  Matrix matrix(i64 rows, i64 columns, DType dtype = DType::float32, bool column_major = false) {
    void* data = take<u8>(rows * columns * size_of(dtype)).data();
    return {data, rows, columns, column_major ? 1 : columns, column_major ? rows : 1, dtype};
  }

  Planes planes(int order, i64 rows, i64 columns) {
    Planes planes;
    for (int s = 0; s < 1 << order; ++s) planes.plane[s] = matrix(rows, columns);
    return planes;
  }

  // For a kernel that loops over Group::items(count).
  template <class Kernel>
  void launch_items(const Kernel& kernel, i64 count, i64 cost = 4) const {
    queue_.launch(kernel, shape_for_items(device(), count, cost));
  }

 private:
  Queue queue_;
  const ScratchAllocator* allocator_;
  std::vector<Buffer<u8>> own_;
  std::vector<std::shared_ptr<void>> foreign_;
};

// Calls body.template operator()<Order>() with the order as a constant.
template <class Body>
void with_order(int order, const Body& body) {
  static_assert(kMaxOrder == 2);
  if (order == 0) body.template operator()<0>();
  if (order == 1) body.template operator()<1>();
  if (order == 2) body.template operator()<2>();
}

}  // namespace smalt::nn
