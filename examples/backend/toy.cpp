// A whole back end, built outside the library. Its device has a memory of its own, like a real
// accelerator, and runs each group of a launch on a host thread.
#include <cstdlib>
#include <kernels/all.hpp>
#include <smalt/backend/host_compiler.hpp>
#include <smalt/backend/immediate_queue.hpp>
#include <smalt/backend/registry.hpp>
#include <smalt/backend/threads.hpp>
#include <smalt/backend/tuned_gemm.hpp>
#include <smalt/interrupt.hpp>

namespace {

using namespace smalt;

constexpr i64 kMemoryBytes = i64{4} << 30;
constexpr i64 kScratchpadBytes = 64 << 10;
constexpr i64 kAlignment = 256;

// A kernel is a struct whose bytes arrive as the arguments. This device's groups have one member,
// which is the default target; smalt/kernel/target.hpp says how to define another.
using Entry = void (*)(const void* arguments, const target::Member& member);

template <class Kernel>
void run_group(const void* arguments, const target::Member& member) {
  Group group(member);
  (*static_cast<const Kernel*>(arguments))(group);
}

// The same, for a user's kernel, which is compiled when it is first launched.
Entry compile(const KernelSource& kernel) {
  const std::string entry =
      "extern \"C\" [[gnu::visibility(\"default\")]]\n"
      "void run_group(const void* arguments, const smalt::target::Member& member) {\n"
      "  smalt::Group group(member);\n"
      "  (*static_cast<const " +
      kernel.type +
      "*>(arguments))(group);\n"
      "}\n";
  return backend::build_library(kernel, {.device = "toy", .flags = {"-O2"}, .entry = entry})
      .function<std::remove_pointer_t<Entry>>("run_group");
}

// The base class supplies copies and events for a queue that finishes each call before it returns.
class ToyQueue final : public backend::ImmediateQueue {
 public:
  void launch(const backend::Launch& launch) override {
    const auto entry = reinterpret_cast<Entry>(launch.loaded);
    backend::parallel_for(launch.shape.groups, [&](i64 group) {
      check_interrupt();  // The caller waits here, so this is where Ctrl-C can end a long launch.
      alignas(kAlignment) u8 scratchpad[kScratchpadBytes];
      entry(launch.arguments.data(),
            {group, launch.shape.groups, scratchpad, launch.shape.scratch_bytes});
    });
  }
};

// A tuned kernel is an ordinary one that knows its device. Here a group is one thread, so this one
// takes a row of the result at a time, and needs no scratchpad.
struct RowGemm {
  static constexpr const char* kVariant = "toy rows";

  linalg::Gemm product;

  void operator()(Group& group) const {
    const Matrix& left = product.left;
    const Matrix& result = product.result;
    for (const i64 row : group.items(result.rows)) {
      for (i64 column = 0; column < result.columns; ++column) {
        float sum = 0;
        for (i64 k = 0; k < left.columns; ++k) {
          sum = multiply_add(left.load(row, k), product.right.load(k, column), sum);
        }
        result.store(row, column, product.accumulate ? result.load(row, column) + sum : sum);
      }
    }
  }
};

// It may decline any call, and the portable kernel then does the work.
class ToyGemm final : public linalg::TunedGemm {
 public:
  bool multiply(const Queue& queue, const linalg::Gemm& product, DType /*precision*/) override {
    if (product.splits > 1) return false;
    queue.launch(RowGemm{product}, shape_for_items(queue.device().info(), product.result.rows));
    return true;
  }
};

const backend::RegisterExtension<linalg::TunedGemm, ToyGemm> kGemm;

class ToyDevice final : public backend::Device {
 public:
  ToyDevice() {
    decltype(PortableKernels{} + KernelList<RowGemm>{})::for_each(
        [this]<class Kernel> { kernels_.add(type_name(typeid(Kernel)), run_group<Kernel>); });
  }

  const DeviceInfo& info() const override { return info_; }

  void* allocate(i64 bytes) override {
    return std::aligned_alloc(kAlignment, round_up(bytes, kAlignment));
  }
  void free(void* block) noexcept override { std::free(block); }

  std::unique_ptr<backend::Queue> create_queue() override { return std::make_unique<ToyQueue>(); }
  std::unique_ptr<backend::Queue> adopt_queue(std::uintptr_t /*native_stream*/) override {
    return create_queue();
  }

  void* load(const KernelSource& kernel) override {
    const Entry built_in = kernels_.find(kernel.type);
    return reinterpret_cast<void*>(built_in != nullptr ? built_in : compile(kernel));
  }

  void* extension(std::string_view interface) override {
    return backend::extensions().find(interface);
  }

 private:
  // The name must be that of the module, smalt_backend_toy.so.
  DeviceInfo info_{.name = "toy",
                   .description = "An example of a back end",
                   .architecture = "serial",
                   .memory_bytes = kMemoryBytes,
                   .compute_units = backend::thread_count(),
                   .scratchpad_bytes = kScratchpadBytes};
  backend::Registry<Entry> kernels_;
};

backend::Discovery discover() {
  backend::Discovery discovery;
  discovery.devices.push_back(std::make_unique<ToyDevice>());
  return discovery;
}

}  // namespace

SMALT_BACKEND(discover)
