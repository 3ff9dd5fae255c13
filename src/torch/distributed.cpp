// torch.distributed for the device's tensors.
//
// Smalt moves no bytes between processes itself. Its back end lends each tensor to one of the
// group's other back ends: to NCCL as a CUDA tensor over the same memory, on the same stream, or to
// gloo as a CPU tensor, which is a copy unless the device's memory is the host's. So timeouts,
// errors and the making of connections are all PyTorch's own.
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/StreamGuard.h>

#include <any>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "call.hpp"
#include "smalt/graph.hpp"
#include "tensor/cuda_streams.hpp"

namespace smalt::shim {
namespace {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using TensorVector = std::vector<at::Tensor>;

c10::Stream current_stream(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(kDeviceType)->getStream(device);
}

// The current stream of one of our devices, as PyTorch's CUDA device knows it. Asking also puts all
// our work so far onto it.
c10::Stream as_cuda_stream(c10::Device device) {
  const Queue queue = current_queue(device);
  const auto* cuda = queue.device().extension<CudaStreams>();
  TORCH_CHECK(cuda != nullptr, "this process group has only NCCL, which cannot reach ", device,
              " (", queue.device().name(), "); call init_process_group() without a backend");
  at::globalContext().lazyInitDevice(at::kCUDA);
  return c10::Stream(c10::Stream::UNSAFE,
                     {at::kCUDA, static_cast<c10::DeviceIndex>(cuda->ordinal(queue.device()))},
                     static_cast<c10::StreamId>(cuda->handle(queue)));
}

// A contiguous tensor's memory, as another device's.
at::Tensor alias_on(c10::Device device, const at::Tensor& tensor) {
  return at::for_blob(tensor.data_ptr(), tensor.sizes())
      .deleter([storage = tensor.storage()](void* /*data*/) {})
      .options(at::TensorOptions(tensor.dtype()).device(device))
      .target_device(device)
      .make_tensor();
}

// The tensors that one call, or one batch of calls, has lent.
class Loan {
 public:
  enum class Use : u8 { read, written, both };

  Loan(c10::Device device, bool to_nccl) : stream_(current_stream(device)), to_nccl_(to_nccl) {
    Recorder::refuse("it communicates with other processes; do that between replays");
  }

  c10::Device device() const { return stream_.device(); }
  const TensorVector& results() const { return results_; }

  // For as long as the result lives, the borrower works on our current stream.
  [[nodiscard]] c10::OptionalStreamGuard share_stream() const {
    return c10::OptionalStreamGuard(to_nccl_ ? std::optional(as_cuda_stream(device()))
                                             : std::nullopt);
  }

  at::Tensor lend(const at::Tensor& tensor, Use use) {
    TORCH_CHECK(tensor.device() == device(),
                "Expected all tensors to be on the same device, but found ", device(), " and ",
                tensor.device());
    const at::AutoDispatchBelowADInplaceOrView unrecorded;
    const bool shares_memory = to_nccl_ || device_at(device().index()).info().uses_host_memory;
    at::Tensor lent = tensor;
    if (!shares_memory || !tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg()) {
      lent =
          at::empty(tensor.sizes(), tensor.options().device(shares_memory ? device() : at::kCPU));
      if (use != Use::written) lent.copy_(tensor);
      if (use != Use::read) copy_back(tensor, lent);
    }
    if (use != Use::read) results_.push_back(tensor);
    if (!shares_memory) return lent;
    in_use_.push_back(lent);
    if (to_nccl_) return alias_on(as_cuda_stream(device()).device(), lent);
    stream_.synchronize();
    return alias_on(at::kCPU, lent);
  }

  TensorVector lend(const TensorVector& tensors, Use use) {
    return c10::fmap(tensors, [&](const at::Tensor& tensor) { return lend(tensor, use); });
  }

  std::vector<TensorVector> lend(const std::vector<TensorVector>& lists, Use use) {
    return c10::fmap(lists, [&](const TensorVector& tensors) { return lend(tensors, use); });
  }

  void copy_back(const at::Tensor& to, const at::Tensor& from) { copies_.emplace_back(to, from); }

  // Once the borrower's work is ahead of the current stream, this puts the results there too.
  void settle() {
    const std::scoped_lock lock(mutex_);
    const c10::Stream stream = current_stream(device());
    if (stream != stream_) {
      for (const at::Tensor& tensor : in_use_) tensor.record_stream(stream);
    }
    if (copies_.empty()) return copied_.block(stream);
    const at::AutoDispatchBelowADInplaceOrView unrecorded;
    for (const auto& [to, from] : std::exchange(copies_, {})) {
      to.copy_(from);
      if (stream != stream_) to.record_stream(stream);
    }
    copied_.record(stream);
  }

 private:
  c10::Stream stream_;  // On which the tensors were lent.
  bool to_nccl_;
  TensorVector results_;
  TensorVector in_use_;
  std::mutex mutex_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
  c10::Event copied_{kDeviceType};
};

class LentWork final : public c10d::Work {
 public:
  LentWork(WorkPtr work, std::shared_ptr<Loan> loan)
      : Work(-1, work->retrieveOpType()), work_(std::move(work)), loan_(std::move(loan)) {}

  bool isCompleted() override {
    if (!work_->isCompleted()) return false;
    if (!work_->exception()) wait(kNoTimeout);
    return true;
  }
  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  int sourceRank() const override { return work_->sourceRank(); }
  TensorVector result() override { return loan_->results(); }
  void abort() override { work_->abort(); }
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }

  // With NCCL this holds up the current stream, and not the host.
  bool wait(std::chrono::milliseconds timeout) override {
    const auto shared = loan_->share_stream();
    const bool finished = work_->wait(timeout);
    if (finished) loan_->settle();
    return finished;
  }

  // The results are settled on a stream of the pool, so the caller's goes on computing. A future
  // that knows its device orders its callbacks and waiters after that stream.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                                 std::vector{loan_->device()});
    const auto* guard = c10::impl::getDeviceGuardImpl(kDeviceType);
    const c10::Stream side = guard->getStreamFromGlobalPool(loan_->device());
    c10::Event lent(kDeviceType);
    lent.record(current_stream(loan_->device()));
    lent.block(side);
    work_->getFuture()->addCallback([future, side, loan = loan_](c10::ivalue::Future& done) {
      try {
        const c10::StreamGuard on_side(side);
        const auto shared = loan->share_stream();
        done.waitAndThrow();
        loan->settle();
        future->markCompleted(loan->results());
      } catch (const std::exception&) {
        future->setErrorIfNeeded(std::current_exception());
      }
    });
    return future;
  }

 private:
  WorkPtr work_;
  std::shared_ptr<Loan> loan_;
};

class LendingBackend final : public c10d::Backend {
 public:
  LendingBackend(c10::intrusive_ptr<Backend> borrower, bool is_nccl)
      : Backend(borrower->getRank(), borrower->getSize()),
        borrower_(std::move(borrower)),
        is_nccl_(is_nccl) {
    pg_uid_ = borrower_->getGroupUid();
    pg_desc_ = borrower_->getGroupDesc();
  }

  // NOLINTNEXTLINE(readability-const-return-type): PyTorch's signature.
  const std::string getBackendName() const override { return borrower_->getBackendName(); }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return borrower_->getBackendOptions();
  }
  void setTimeout(std::chrono::milliseconds timeout) override { borrower_->setTimeout(timeout); }

  WorkPtr broadcast(TensorVector& tensors, const c10d::BroadcastOptions& options) override {
    return in_place(tensors, Use::both, [&](auto& x) { return borrower_->broadcast(x, options); });
  }
  WorkPtr allreduce(TensorVector& tensors, const c10d::AllreduceOptions& options) override {
    return in_place(tensors, Use::both, [&](auto& x) { return borrower_->allreduce(x, options); });
  }
  WorkPtr allreduce_coalesced(TensorVector& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return in_place(tensors, Use::both,
                    [&](auto& x) { return borrower_->allreduce_coalesced(x, options); });
  }
  WorkPtr reduce(TensorVector& tensors, const c10d::ReduceOptions& options) override {
    return in_place(tensors, Use::both, [&](auto& x) { return borrower_->reduce(x, options); });
  }

  WorkPtr allgather(std::vector<TensorVector>& outputs, TensorVector& inputs,
                    const c10d::AllgatherOptions& options) override {
    return between(inputs.at(0), outputs, inputs, &Backend::allgather, options);
  }
  WorkPtr allgather_coalesced(std::vector<TensorVector>& outputs, TensorVector& inputs,
                              const c10d::AllgatherOptions& options) override {
    return between(inputs.at(0), outputs, inputs, &Backend::allgather_coalesced, options);
  }
  WorkPtr allgather_into_tensor_coalesced(TensorVector& outputs, TensorVector& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return between(inputs.at(0), outputs, inputs, &Backend::allgather_into_tensor_coalesced,
                   options);
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return between_flat(output, input, &Backend::_allgather_base, options);
  }
  WorkPtr gather(std::vector<TensorVector>& outputs, TensorVector& inputs,
                 const c10d::GatherOptions& options) override {
    return between(inputs.at(0), outputs, inputs, &Backend::gather, options);
  }
  WorkPtr scatter(TensorVector& outputs, std::vector<TensorVector>& inputs,
                  const c10d::ScatterOptions& options) override {
    return between(outputs.at(0), outputs, inputs, &Backend::scatter, options);
  }

  WorkPtr reduce_scatter(TensorVector& outputs, std::vector<TensorVector>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return between(outputs.at(0), outputs, inputs, &Backend::reduce_scatter, options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(TensorVector& outputs, TensorVector& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return between(outputs.at(0), outputs, inputs, &Backend::reduce_scatter_tensor_coalesced,
                   options);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return between_flat(output, input, &Backend::_reduce_scatter_base, options);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<i64>& output_sizes,
                        std::vector<i64>& input_sizes,
                        const c10d::AllToAllOptions& options) override {
    return between(input, output, input, &Backend::alltoall_base, output_sizes, input_sizes,
                   options);
  }
  WorkPtr alltoall(TensorVector& outputs, TensorVector& inputs,
                   const c10d::AllToAllOptions& options) override {
    if (is_nccl_) return between(inputs.at(0), outputs, inputs, &Backend::alltoall, options);
    // gloo exchanges only the parts of one tensor.
    return with_loan(inputs.at(0), [&](Loan& loan) {
      const auto flat = [](const at::Tensor& part) { return part.view(-1); };
      const auto count = [](const at::Tensor& part) { return part.numel(); };
      std::vector<i64> output_sizes = c10::fmap(outputs, count);
      std::vector<i64> input_sizes = c10::fmap(inputs, count);
      at::Tensor input = at::cat(c10::fmap(loan.lend(inputs, Use::read), flat));
      at::Tensor output = input.new_empty({c10::sum_integers(output_sizes)});
      const TensorVector parts = output.split_with_sizes(output_sizes);
      for (std::size_t i = 0; i < parts.size(); ++i) {
        loan.copy_back(outputs[i], parts[i].view(outputs[i].sizes()));
      }
      return borrower_->alltoall_base(output, input, output_sizes, input_sizes, options);
    });
  }

  WorkPtr send(TensorVector& tensors, int to, int tag) override {
    return in_place(tensors, Use::read,
                    [&](auto& x) { return held(x, borrower_->send(x, to, tag)); });
  }
  WorkPtr recv(TensorVector& tensors, int from, int tag) override {
    return in_place(tensors, Use::both,
                    [&](auto& x) { return held(x, borrower_->recv(x, from, tag)); });
  }
  WorkPtr recvAnysource(TensorVector& tensors, int tag) override {
    return in_place(tensors, Use::both, [&](auto& x) { return borrower_->recvAnysource(x, tag); });
  }

  WorkPtr barrier(const c10d::BarrierOptions& given) override {
    const c10::Stream stream = current_stream(given.device.value_or(c10::Device(kDeviceType)));
    stream.synchronize();
    c10d::BarrierOptions options = given;
    options.device = is_nccl_ ? as_cuda_stream(stream.device()).device() : at::kCPU;
    options.device_ids.assign(is_nccl_ ? 1 : 0, options.device->index());
    return borrower_->barrier(options);
  }

  // NCCL starts a batch's calls together, without which a ring of sends would deadlock.
  bool supportsCoalescing() const override { return borrower_->supportsCoalescing(); }
  void startCoalescing() override {
    borrower_->startCoalescing();
    is_batching_ = true;
  }
  WorkPtr endCoalescing() override {
    is_batching_ = false;
    const std::shared_ptr<Loan> loan = std::exchange(batch_, nullptr);
    if (loan == nullptr) return borrower_->endCoalescing();
    const auto shared = loan->share_stream();
    return finish(held(loan, borrower_->endCoalescing()), loan);
  }

 private:
  using Use = Loan::Use;

  template <class Start>
  WorkPtr with_loan(const at::Tensor& first, const Start& start) {
    forget_delivered();
    const auto loan = batch_ ? batch_ : std::make_shared<Loan>(first.device(), is_nccl_);
    if (is_batching_) batch_ = loan;
    const auto shared = loan->share_stream();
    const WorkPtr work = start(*loan);
    return is_batching_ ? nullptr : finish(work, loan);
  }

  template <class Start>
  WorkPtr in_place(const TensorVector& tensors, Use use, const Start& start) {
    return with_loan(tensors.at(0), [&](Loan& loan) {
      TensorVector lent = loan.lend(tensors, use);
      return start(lent);
    });
  }

  template <class Outputs, class Inputs, class Method, class... Others>
  WorkPtr between(const at::Tensor& first, const Outputs& outputs, const Inputs& inputs,
                  Method method, Others&... others) {
    return with_loan(first, [&](Loan& loan) {
      Outputs to = loan.lend(outputs, Use::written);
      Inputs from = loan.lend(inputs, Use::read);
      return ((*borrower_).*method)(to, from, others...);
    });
  }

  // NCCL takes the whole as the parts stacked or concatenated, and gloo only as concatenated.
  template <class Method, class Options>
  WorkPtr between_flat(const at::Tensor& output, const at::Tensor& input, Method method,
                       const Options& options) {
    return with_loan(input, [&](Loan& loan) {
      at::Tensor to = loan.lend(output, Use::written).view(-1);
      at::Tensor from = loan.lend(input, Use::read).view(-1);
      return ((*borrower_).*method)(to, from, options);
    });
  }

  // A blocking call to NCCL gives no work, since it went onto the current stream.
  static WorkPtr finish(const WorkPtr& work, const std::shared_ptr<Loan>& loan) {
    if (work) return c10::make_intrusive<LentWork>(work, loan);
    loan->settle();
    return nullptr;
  }

  // NCCL's back end keeps a collective's tensors alive, but leaves a message's to CUDA's allocator,
  // which does not know ours. The caller may drop both the tensor and the work.
  WorkPtr held(std::any tensors, WorkPtr work) {
    if (!is_nccl_ || is_batching_ || !work) return work;
    const std::scoped_lock lock(mutex_);
    return messages_.emplace_back(std::move(work), std::move(tensors)).first;
  }

  void forget_delivered() {
    const std::scoped_lock lock(mutex_);
    std::erase_if(messages_, [](const auto& message) { return message.first->isCompleted(); });
  }

  c10::intrusive_ptr<Backend> borrower_;
  bool is_nccl_;
  bool is_batching_ = false;
  std::shared_ptr<Loan> batch_;
  std::mutex mutex_;
  std::vector<std::pair<WorkPtr, std::any>> messages_;
};

// DistributedDataParallel keeps statistics of its steps' phases, and warns if it has no clock.
class HostTimer final : public c10d::Timer {
 public:
  std::optional<i64> measureDifference(Event start, Event end) override {
    const std::optional<i64> from = getTimestamp(start);
    const std::optional<i64> to = getTimestamp(end);
    return from && to && *from <= *to ? std::optional(*to - *from) : std::nullopt;
  }
};

void join_group(Call& call) {
  if (!c10d::TimerRegistry()->Has(kDeviceType)) {
    c10d::TimerRegistry()->Register(
        kDeviceType, [](c10::Device /*device*/) { return std::make_unique<HostTimer>(); });
  }
  using Type = c10d::ProcessGroup::BackendType;
  const auto group = call["group"].toCustomClass<c10d::ProcessGroup>();
  const bool nccl = call.flag("nccl");
  group->setBackend(
      kDeviceType, Type::CUSTOM,
      c10::make_intrusive<LendingBackend>(group->getBackend(nccl ? Type::NCCL : Type::GLOO), nccl));
}

const Operators kDistributedOperators{{"smalt_device::join_group", join_group}};

}  // namespace
}  // namespace smalt::shim
