// Gives each SYCL device its memory, queues and kernels.
#include <cstdlib>
#include <mutex>

#include "backends/sycl/dpcpp/describe.hpp"
#include "backends/sycl/dpcpp/graph.hpp"
#include "backends/sycl/dpcpp/queue.hpp"
#include "backends/sycl/runtime/bridge.hpp"

namespace smalt::intel {
namespace {

// Every queue that Smalt has given work to.
class LiveQueues {
 public:
  static LiveQueues& instance() {
    static auto* const queues = new LiveQueues;  // Never destroyed: buffers may outlive main.
    return *queues;
  }

  std::unique_ptr<backend::Queue> add(const sycl::queue& queue) {
    auto shared = std::make_shared<sycl::queue>(queue);
    const std::scoped_lock lock(mutex_);
    std::erase_if(queues_, [](const auto& each) { return each.expired(); });
    queues_.push_back(shared);
    return std::make_unique<SyclQueue>(std::move(shared));
  }

  // Waits for those of one device, or for all.
  void drain(const sycl::device* device) {
    std::unique_lock lock(mutex_);
    const auto queues = queues_;
    lock.unlock();
    for (const auto& each : queues) {
      const auto queue = each.lock();
      if (queue && (device == nullptr || queue->get_device() == *device)) queue->wait();
    }
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<sycl::queue>> queues_;
};

template <class Body>
void clean_up(const Body& body) noexcept {
  try {
    attempt(body, "clean up");
  } catch (const std::exception&) {  // The next call reports it.
  }
}

class SyclDevice final : public backend::Device, public Hardware {
 public:
  SyclDevice(const sycl::device& device, sycl::context context, int number, Services services)
      : device_(device),
        context_(std::move(context)),
        services_(std::move(services)),
        description_(describe(device, number, services_.release)) {}

  const DeviceInfo& info() const override { return description_.info; }

  void* allocate(i64 bytes) override {
    // Drivers differ on a larger one: some refuse it, and some give kernels wrong addresses in it.
    if (bytes > description_.largest_allocation) {
      throw OutOfMemory(concat(info().name, " cannot allocate ", ceil_div(bytes, 1 << 20),
                               " MiB in one piece: its largest allocation is ",
                               description_.largest_allocation >> 20,
                               " MiB. Use a smaller batch or model, or split the array"));
    }
    return attempt([&] { return sycl::aligned_alloc_device(256, bytes, device_, context_); },
                   "allocate memory");
  }

  void free(void* block) noexcept override {
    clean_up([&] {
      LiveQueues::instance().drain(&device_);
      sycl::free(block, context_);
    });
  }

  std::unique_ptr<backend::Queue> create_queue() override {
    return LiveQueues::instance().add(attempt(
        [&] {
          return sycl::queue(context_, device_, rethrow_first, sycl::property::queue::in_order{});
        },
        "create a queue"));
  }

  // A native stream is the address of a sycl::queue.
  std::unique_ptr<backend::Queue> adopt_queue(std::uintptr_t native_stream) override {
    if (native_stream == 0) return create_queue();
    const auto& queue = *reinterpret_cast<const sycl::queue*>(native_stream);
    if (!owns_stream(native_stream) || !queue.is_in_order()) {
      throw std::invalid_argument(concat(info().name, " needs an in-order SYCL queue on that ",
                                         "device, in its platform's default context"));
    }
    return LiveQueues::instance().add(queue);
  }

  std::unique_ptr<backend::Graph> create_graph() override {
    if (!description_.has_graphs) return nullptr;
    return attempt([&] { return std::make_unique<SyclGraph>(context_, device_); }, "begin a graph");
  }

  void* load(const KernelSource& kernel) override {
    // The driver would refuse it too, less clearly, but an imitated GPU would not.
    if (!info().has_float64 && kernel.type.find("double") != std::string::npos) {
      throw std::invalid_argument(concat(info().name, " has no float64, which ", kernel.name,
                                         " needs; use float32 data, or choose 'cpu'"));
    }
    if (const Entry entry = kernels().find(kernel.type)) return reinterpret_cast<void*>(entry);
    return services_.compile(kernel, info().name);
  }

  void* extension(std::string_view interface) override {
    if (interface == Hardware::kName) return static_cast<Hardware*>(this);
    return services_.extension(interface);
  }

  MatrixShapes matrix_shapes() const override { return description_.matrix_shapes; }

  bool owns_stream(std::uintptr_t queue) const override {
    const auto& other = *reinterpret_cast<const sycl::queue*>(queue);
    return other.get_device() == device_ && other.get_context() == context_;
  }

 private:
  sycl::device device_;
  sycl::context context_;
  Services services_;
  Description description_;
};

void discover(const Services& services, backend::Discovery& found) {
  const auto add = [&](const sycl::device& device, const sycl::context& context) {
    const auto number = static_cast<int>(found.devices.size());
    found.devices.push_back(std::make_unique<SyclDevice>(device, context, number, services));
  };
  for (const sycl::device& root : root_devices()) {
    const std::vector<sycl::device> stacks = stacks_of(root);
    // A queue gets the default context, where PyTorch and dpnp also keep their arrays.
    if (stacks.empty()) add(root, sycl::queue(root).get_context());
    for (const sycl::device& stack : stacks) add(stack, sycl::context(stack));
  }
  // The runtime crashes if it is unloaded under running kernels.
  std::atexit([] { clean_up([] { LiveQueues::instance().drain(nullptr); }); });
}

}  // namespace
}  // namespace smalt::intel

extern "C" SMALT_API void smalt_sycl_devices(const smalt::intel::Services& services,
                                             smalt::backend::Discovery* found) {
  smalt::intel::attempt([&] { smalt::intel::discover(services, *found); }, "list its devices");
}
