#include "tensor/fault.hpp"

#include <mutex>

#include "runtime/state.hpp"
#include "smalt/graph.hpp"
#include "tensor/runtime.hpp"

namespace smalt::tensor {
namespace {

// A device's record, which the host can read without asking the device. It is never freed.
struct SharedRecord {
  std::mutex mutex;
  std::atomic<Fault*> fault = nullptr;
  i32* latch = nullptr;

  static SharedRecord& of(Device device) {
    static std::array<SharedRecord, Kernel::kMaxDevices> records;
    return records.at(device.state().ordinal);
  }

  void open(const Queue& queue, PageLocking& locking) {
    const std::scoped_lock lock(mutex);
    if (fault != nullptr) return;
    if (latch == nullptr) latch = static_cast<i32*>(queue.device().backend().allocate(sizeof(i32)));
    void* memory = latch == nullptr ? nullptr : locking.allocate_locked(sizeof(Fault));
    if (memory == nullptr) return;
    rearm(queue);
    fault = new (memory) Fault{};
  }

  void rearm(const Queue& queue) const {
    const Recorder::Pause pause;
    queue.fill(latch, 0, sizeof(i32));
    queue.synchronize();
  }
};

[[noreturn]] void throw_fault(const Fault& fault, bool is_late) {
  std::string text = fault.complaint.text;
  for (const auto& [name, value] : {std::pair<std::string_view, i64>("{value}", fault.value),
                                    {"{limit}", fault.limit},
                                    {"{dim}", fault.dim}}) {
    if (const auto at = text.find(name); at != std::string::npos) {
      text.replace(at, name.size(), std::to_string(value));
    }
  }
  if (is_late) {
    text +=
        concat(" (in an earlier call of ", fault.complaint.caller,
               ", whose results are not to be used; SMALT_DEVICE=cpu raises this at that call)");
  }
  if (fault.complaint.is_about_index) throw std::out_of_range(text);
  throw std::runtime_error(text);
}

}  // namespace

Watch::Watch(const Queue& queue) : queue_(queue) {
  const Device device = queue.device();
  SharedRecord& shared = SharedRecord::of(device);
  if (shared.fault == nullptr && device.info().throughput.runs_behind_host) {
    if (auto* locking = device.extension<PageLocking>()) shared.open(queue, *locking);
  }
  if (shared.fault != nullptr) {
    latch_ = {shared.latch, 1};
    record_ = {shared.fault, 1};
    return;
  }
  own_ = std::make_shared<Buffer<u8>>(Buffer<u8>::zeros(queue, sizeof(Fault) + sizeof(i32)));
  record_ = {reinterpret_cast<Fault*>(own_->data()), 1};
  latch_ = {reinterpret_cast<i32*>(record_.data() + 1), 1};
}

Alarm Watch::alarm(const Complaint& complaint) const {
  return complaint.text == nullptr ? Alarm{} : Alarm{latch_, record_, complaint};
}

void Watch::finish() const {
  if (!own_) return;
  const auto report = [own = own_](const Queue& queue) {
    const Recorder::Pause pause;
    Fault fault{};
    queue.download(&fault, own->data(), sizeof fault);
    if (fault.complaint.text != nullptr) throw_fault(fault, false);
  };
  Recorder* const recorder = Recorder::current();
  if (recorder == nullptr || !recorder->defers()) report(queue_);
  if (recorder != nullptr) recorder->after_each_replay(report);
}

void raise_faults(Device device) {
  SharedRecord& shared = SharedRecord::of(device);
  Fault* const record = shared.fault;
  if (record == nullptr || std::atomic_ref(record->complaint.text).load() == nullptr) return;
  const std::scoped_lock lock(shared.mutex);
  const Fault fault = *record;
  // A kernel that is still writing it has not been waited for, so a later call is soon enough.
  if (fault.checksum != fault.digest()) return;
  *record = {};
  shared.rearm(device.queue());
  throw_fault(fault, true);
}

void require(const Queue& queue, const Tensor& condition, const Complaint& complaint) {
  const Watch watch(queue);
  queue.launch(Require{condition.view<u8>(), watch.alarm(complaint)}, {1, 1});
  watch.finish();
}

}  // namespace smalt::tensor
