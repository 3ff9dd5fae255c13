// cuDNN's graph interface. Its header ships only with the library, so the little that is used of it
// is declared here.
#pragma once

#include <deque>
#include <vector>

#include "tensor/tensor.hpp"

namespace smalt::cuda::cudnn {

enum class Type : u8 {
  handle = 0,
  data_type = 1,
  boolean = 2,
  int64 = 3,
  float32 = 4,
  float64 = 5,
  pointer = 6,
  convolution_mode = 7,
  heuristic_mode = 8,
  numerical_note = 11,
  pointwise_mode = 14,
  descriptor = 15,
  reduction = 18,
  distribution = 29,
};

// One attribute of a descriptor. A real number is given as its bits, and a descriptor as its place.
struct Setting {
  int attribute;
  Type type;
  tensor::Dims values;
};

i64 data_type(DType dtype);

// 91900 for 9.19.0. Zero, after one warning, if the library is missing.
i64 version();

// A tensor of a graph.
struct Node {
  i64 descriptor;
  tensor::Dims sizes;
};

// What a plan must keep to.
struct Terms {
  bool deterministic = false;
  bool tensor_cores = true;
  auto operator<=>(const Terms&) const = default;
};

// Only writes its descriptors down, which is cheap. They are made, and a plan is chosen, the first
// time that the same text is run on a device. Plans share no kernels: with the library's dynamic
// shapes, attention's results were wrong from the second shape on (9.19).
class Graph {
 public:
  explicit Graph(Terms terms) : terms_(terms) {}

  // In device memory, aligned to 16 bytes.
  Node stored(const tensor::Tensor& tensor);
  // The same, for the length of one run.
  Node scratch(DType dtype, const tensor::Dims& sizes);
  // One that the library need not store. `layout` has no data.
  Node imagined(const tensor::Tensor& layout);
  Node number(float value);  // For tensors of rank 4.

  // Returns the new descriptor's place.
  i64 describe(int kind, std::initializer_list<Setting> settings);
  void operate(int kind, std::initializer_list<Setting> settings);

  // Both return false if the library has no plan for the graph.
  bool can_run(const Queue& queue) const;
  bool run(const Queue& queue, const Kernel& label);

 private:
  friend class Planner;

  enum class Home : u8 { device, host, nowhere };
  Node add_tensor(const tensor::Tensor& tensor, Home home);

  Terms terms_;
  // For each descriptor its kind and count of settings, and for each of those its attribute, type,
  // count and values.
  std::vector<i64> text_;
  i64 descriptors_ = 0;
  std::vector<i64> operations_;
  std::vector<i64> bound_;  // The descriptors that have addresses.
  std::vector<void*> addresses_;
  std::vector<std::pair<std::size_t, i64>> scratch_;  // A place in `addresses_`, and its bytes.
  std::deque<float> numbers_;
};

}  // namespace smalt::cuda::cudnn
