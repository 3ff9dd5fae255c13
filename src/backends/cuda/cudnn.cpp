// Convolutions through cuDNN. Its header ships only with the library, so the little that is used of
// it is declared here.
#include "backends/cuda/libraries.hpp"
#include "backends/cuda/memo.hpp"
#include "backends/cuda/tensors.hpp"

namespace smalt::cuda {
namespace {

using tensor::Convolution;
using tensor::Tensor;
using Handle = void*;
using Owned = std::shared_ptr<void>;

// The three directions differ in their names, and in which tensors are given and wanted.
constexpr std::array kDirections{"Forward", "BackwardData", "BackwardFilter"};
std::array<const Tensor*, 3> in_call_order(const Convolution& task) {
  if (task.unknown == Convolution::Unknown::output)
    return {&task.image, &task.weight, &task.output};
  if (task.unknown == Convolution::Unknown::image) return {&task.weight, &task.output, &task.image};
  return {&task.image, &task.output, &task.weight};
}

struct Candidate {
  int algorithm;
  int status;
  float milliseconds;
  std::size_t workspace_bytes;
  int deterministic;
  int math;
  std::array<int, 3> unused;
};

using Run = int(Handle, const void*, Handle, const void*, Handle, const void*, Handle, int, void*,
                std::size_t, const void*, Handle, void*);

struct Plan {
  Owned convolution;
  std::array<Owned, 3> tensors;
  Run* run = nullptr;  // Null if the library has no algorithm.
  int algorithm = 0;
  std::size_t workspace_bytes = 0;
};

void require(int status, const char* action) {
  if (status != 0)
    throw std::runtime_error(concat("cuDNN could not ", action, " (status ", status, ")"));
}

class Cudnn {
 public:
  explicit Cudnn(backend::Library library) : library_(std::move(library)) {}

  // `data` is dense, and in the call's order.
  bool convolve(const Queue& queue, const Convolution& task, const std::array<void*, 3>& data) {
    static const Kernel kLabel({"tensor::Convolution", "cuDNN", LibraryCall::kType});
    bool done = false;
    LibraryCall::launch(queue, kLabel, [&](CUstream stream) {
      const std::scoped_lock lock(mutex_);
      Handle& handle = handles_[&queue.device().state()];
      if (handle == nullptr) require(call("cudnnCreate", &handle), "start");
      require(set_stream_(handle, stream), "take the stream");
      const Plan& plan = plans_.get(key_of(handle, task), [&] { return make_plan(handle, task); });
      if (plan.run == nullptr) return;
      const Buffer<u8> workspace(queue, static_cast<i64>(plan.workspace_bytes));
      constexpr float kOne = 1;
      constexpr double kWideOne = 1;
      constexpr double kZero = 0;  // In either type.
      require(
          plan.run(handle,
                   task.image.dtype == DType::float64 ? static_cast<const void*>(&kWideOne) : &kOne,
                   plan.tensors[0].get(), data[0], plan.tensors[1].get(), data[1],
                   plan.convolution.get(), plan.algorithm, workspace.data(), plan.workspace_bytes,
                   &kZero, plan.tensors[2].get(), data[2]),
          "convolve");
      done = true;
    });
    return done;
  }

 private:
  using Key = std::tuple<Handle, DType, Convolution::Unknown, bool, bool, std::array<i64, 4>,
                         std::array<int, 18>>;

  static Key key_of(Handle handle, const Convolution& task) {
    return {handle,
            task.image.dtype,
            task.unknown,
            task.allows_tf32,
            task.deterministic,
            {task.image.sizes[0], task.image.sizes[1], task.output.sizes[1], task.groups},
            bit_cast<std::array<int, 18>>(task.windows)};
  }

  template <class... Arguments>
  int call(const std::string& name, Arguments... arguments) const {
    return library_.function<int(Arguments...)>(name.c_str())(arguments...);
  }

  Owned create(const std::string& kind) const {
    Handle object = nullptr;
    require(call("cudnnCreate" + kind + "Descriptor", &object), "describe a convolution");
    return {object, library_.function<int(Handle)>(("cudnnDestroy" + kind + "Descriptor").c_str())};
  }

  Plan describe(const Convolution& task) const {
    constexpr std::array kDataTypes{2, 9, 0, 1};  // In the order of DType.
    constexpr int kRowMajor = 0;
    constexpr int kCrossCorrelation = 1;
    const auto& [z, y, x] = task.windows;
    const int flat = z.input == 1 && z.output == 1 && z.taps == 1 && z.padding == 0;
    const int type = kDataTypes.at(static_cast<int>(task.image.dtype));
    Plan plan{create("Convolution")};
    require(call("cudnnSetConvolutionNdDescriptor", plan.convolution.get(), 3 - flat,
                 std::array{z.padding, y.padding, x.padding}.data() + flat,
                 std::array{z.stride, y.stride, x.stride}.data() + flat,
                 std::array{z.dilation, y.dilation, x.dilation}.data() + flat, kCrossCorrelation,
                 int{task.image.dtype == DType::float64}),
            "describe a convolution");
    require(call("cudnnSetConvolutionGroupCount", plan.convolution.get(),
                 static_cast<int>(task.groups)),
            "describe a convolution");
    for (int i = 0; i < 3; ++i) {
      const Tensor* tensor = in_call_order(task).at(i);
      std::vector<int> sizes(tensor->sizes.begin(), tensor->sizes.end());
      if (flat != 0) sizes.erase(sizes.begin() + 2);
      const bool filter = tensor == &task.weight;
      const Handle described = (plan.tensors.at(i) = create(filter ? "Filter" : "Tensor")).get();
      require(filter ? call("cudnnSetFilterNdDescriptor", described, type, kRowMajor, 5 - flat,
                            sizes.data())
                     : call("cudnnSetTensorNdDescriptorEx", described, kRowMajor, type, 5 - flat,
                            sizes.data()),
              "describe a tensor");
    }
    return plan;
  }

  // Takes the first of the library's suggestions that keeps to the task's terms.
  Plan make_plan(Handle handle, const Convolution& task) const {
    constexpr int kTensorCores = 1;
    constexpr int kNoTf32 = 3;
    constexpr std::size_t kMostWorkspace = std::size_t{1} << 30;
    const bool exact = task.image.dtype == DType::float32 && !task.allows_tf32;
    const std::string direction = kDirections.at(static_cast<int>(task.unknown));
    Plan plan = describe(task);
    const auto ask = [&](const char* what, auto... results) {
      return call("cudnnGetConvolution" + direction + what, handle, plan.tensors[0].get(),
                  plan.tensors[1].get(), plan.convolution.get(), plan.tensors[2].get(),
                  results...) == 0;
    };
    const auto set_math = [&](int math) {
      require(call("cudnnSetConvolutionMathType", plan.convolution.get(), exact ? kNoTf32 : math),
              "choose a precision");
    };
    set_math(size_of(task.image.dtype) == 2 ? kTensorCores : 0);
    std::array<Candidate, 16> candidates{};
    int count = 0;
    if (!ask("Algorithm_v7", static_cast<int>(candidates.size()), &count, candidates.data()))
      return plan;
    for (const Candidate& candidate : std::span(candidates).first(count)) {
      if (candidate.status != 0 || (task.deterministic && candidate.deterministic == 0)) continue;
      set_math(candidate.math);
      if (!ask("WorkspaceSize", candidate.algorithm, &plan.workspace_bytes) ||
          plan.workspace_bytes > kMostWorkspace)
        continue;
      plan.algorithm = candidate.algorithm;
      plan.run = library_.function<Run>(("cudnnConvolution" + direction).c_str());
      break;
    }
    return plan;
  }

  backend::Library library_;
  int (*set_stream_)(Handle, CUstream) = library_.function<int(Handle, CUstream)>("cudnnSetStream");
  std::mutex mutex_;  // A handle serves one thread at a time.
  std::map<const void*, Handle> handles_;
  Memo<Key, Plan> plans_;
};

Cudnn* cudnn() {
  static Cudnn* const loaded = [] {
    const auto library = optional_library(std::array<std::string, 1>{"libcudnn.so.9"}, "cudnn",
                                          "install PyTorch for CUDA, or nvidia-cudnn-cu13");
    return library ? new Cudnn(*library) : nullptr;
  }();
  return loaded;
}

}  // namespace

bool convolve_with_cudnn(const Queue& queue, const Convolution& convolution) {
  constexpr i64 kLargest = 0x7fffffff;
  const auto [first, second, result] = in_call_order(convolution);
  if (cudnn() == nullptr || std::max({first->count(), second->count(), result->count()}) > kLargest)
    return false;
  const auto usable = [&](const Tensor& tensor, bool given) {
    if (tensor.is_dense() && reinterpret_cast<u64>(tensor.data) % 16 == 0) return tensor;
    Tensor aligned = Tensor::empty(queue, tensor.dtype, tensor.sizes);
    if (given) copy(queue, aligned, tensor);
    return aligned;
  };
  const std::array tensors{usable(*first, true), usable(*second, true), usable(*result, false)};
  if (!cudnn()->convolve(queue, convolution, {tensors[0].data, tensors[1].data, tensors[2].data}))
    return false;
  if (tensors[2].data != result->data) copy(queue, *result, tensors[2]);
  return true;
}

}  // namespace smalt::cuda
