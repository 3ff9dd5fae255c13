// A stack of matrices as the kernels of a batch want it.
#pragma once

#include "kernels/kmeans/batch/problems.hpp"
#include "smalt/kmeans_batch.hpp"

namespace smalt::kmeans {

// What a kernel can read besides [problem][row][column] in T.
struct Tolerated {
  bool narrow_values = false;
  bool gaps = false;  // Between rows, and between problems.
};

// The matrices where `queue` can reach them: in place if their layout allows, and else packed.
template <class T>
class Packed {
 public:
  Packed() = default;
  Packed(const Queue& queue, const ArrayStack& stack, i64 count, Tolerated tolerated = {})
      : stack_{stack.first.matrix, stack.stride},
        size_(count * stack_.first.rows * stack_.first.columns) {
    const DeviceInfo& device = queue.device().info();
    if (is_in_place(stack, count, device, tolerated)) return;
    const bool is_reachable = stack.first.queue || device.uses_host_memory;
    if (is_reachable || !has_layout(stack, count, {})) {
      const Queue packer = is_reachable ? queue : Device("cpu").queue();
      Buffer<T> packed(packer, size_);
      packer.launch(PackStack<T>{stack_, packed.view()},
                    shape_for_items(packer.device().info(), size_, 16));
      hold(std::move(packed));
    }
    if (!is_reachable) hold(Buffer<T>(queue, std::span(values().data(), size_)));
  }

  static bool is_in_place(const ArrayStack& stack, i64 count, const DeviceInfo& device,
                          Tolerated tolerated) {
    return has_layout(stack, count, tolerated) && (stack.first.queue || device.uses_host_memory);
  }

  const Stack& stack() const { return stack_; }
  // If nothing else was tolerated.
  View<const T> values() const { return {static_cast<const T*>(stack_.first.data), size_}; }

 private:
  static bool has_layout(const ArrayStack& stack, i64 count, Tolerated tolerated) {
    constexpr i64 kSectorBytes = 32;  // A shorter row would waste most of what a load brings.
    const Matrix& first = stack.first.matrix;
    if (first.dtype != dtype_of<T> && !tolerated.narrow_values) return false;
    if (first.columns > 1 && first.column_stride != 1) return false;
    if (first.row_stride != first.columns)
      return tolerated.gaps && first.columns * size_of(first.dtype) >= kSectorBytes;
    return tolerated.gaps || count == 1 || stack.stride == first.rows * first.columns;
  }

  void hold(Buffer<T> copy) {
    copy_ = std::move(copy);
    const Matrix first = copy_.matrix(stack_.first.rows, stack_.first.columns);
    stack_ = {first, first.rows * first.columns};
  }

  Stack stack_{};
  i64 size_ = 0;
  Buffer<T> copy_;
};

}  // namespace smalt::kmeans
