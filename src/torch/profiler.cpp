// Shows the device's kernels in torch.profiler, as a plug-in of Kineto, the library under it.
#include "device.hpp"

#if __has_include(<kineto/libkineto.h>)

#define FMT_HEADER_ONLY
#define KINETO_NAMESPACE libkineto
#include <ATen/Context.h>
#include <kineto/libkineto.h>
#include <kineto/output_base.h>
#include <kineto/time_since_epoch.h>

#include "smalt/profile.hpp"
#include "tensor/cuda_streams.hpp"

namespace smalt::shim {
namespace {

using libkineto::ActivityType;

// Kineto's numbers for the operators and annotations that this thread is within.
thread_local std::vector<u64> open_scopes;

class KernelTrace final : public libkineto::IActivityProfilerSession {
 public:
  void start() override {
    began_ = libkineto::timeSinceEpoch(std::chrono::system_clock::now());
    profiler_.emplace([] { return open_scopes.empty() ? 0 : open_scopes.back(); });
  }

  void stop() override {
    if (profiler_) profile_ = profiler_->profile();
    profiler_.reset();
    open_scopes.clear();
  }

  void pushCorrelationId(u64 id) override { open_scopes.push_back(id); }
  void popCorrelationId() override {
    if (!open_scopes.empty()) open_scopes.pop_back();
  }
  void pushUserCorrelationId(u64 id) override { pushCorrelationId(id); }
  void popUserCorrelationId() override { popCorrelationId(); }

  void processTrace(libkineto::ActivityLogger& logger) override {
    processTrace(logger, [](i32 /*id*/) { return nullptr; }, 0, 0);
  }

  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback scope,
                    i64 /*start*/, i64 /*end*/) override {
    for (const LaunchProfile& launch : profile_.launches) {
      const KernelProfile& kernel = profile_.kernels[launch.kernel];
      buffer_->emplace_activity(buffer_->span, ActivityType::CONCURRENT_KERNEL, kernel.name);
      libkineto::GenericTraceActivity& activity = *buffer_->activities.back();
      activity.id = static_cast<i32>(buffer_->activities.size());
      activity.resource = launch.queue;
      activity.startTime = began_ + std::llround(1e9 * launch.start);
      activity.endTime = activity.startTime + std::llround(1e9 * launch.seconds);
      activity.linked = scope(static_cast<i32>(launch.tag));
      activity.addMetadataQuoted("back end", kernel.device);
      activity.addMetadataQuoted("variant", kernel.variant);
      activity.log(logger);
    }
  }

  // A trace has one row for each queue.
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override {
    return std::make_unique<libkineto::DeviceInfo>(
        libkineto::DeviceInfo{0, libkineto::kExceedMaxPid, "smalt", "kernels"});
  }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override {
    return std::move(buffer_);
  }
  std::vector<std::string> errors() override { return {}; }

 private:
  i64 began_ = 0;
  std::optional<Profiler> profiler_;
  Profile profile_;
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ =
      std::make_unique<libkineto::CpuTraceBuffer>();
};

class KernelTracer final : public libkineto::IActivityProfiler {
 public:
  const std::string& name() const override { return name_; }
  const std::set<ActivityType>& availableActivities() const override { return activities_; }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      const std::set<ActivityType>& wanted, const libkineto::Config& /*config*/) override {
    // A PyTorch with CUDA sees every CUDA kernel of the process through CUPTI, ours among them.
    const bool is_seen = at::hasCUDA() && device_at(0).extension<CudaStreams>() != nullptr;
    if (is_seen || !wanted.contains(ActivityType::CONCURRENT_KERNEL)) return nullptr;
    return std::make_unique<KernelTrace>();
  }

  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      i64 /*start*/, i64 /*duration*/, const std::set<ActivityType>& wanted,
      const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  std::string name_ = "smalt";
  std::set<ActivityType> activities_{ActivityType::CONCURRENT_KERNEL};
};

}  // namespace

void install_profiler() {
  libkineto::api().registerProfilerFactory([] { return std::make_unique<KernelTracer>(); });
}

}  // namespace smalt::shim

#else

void smalt::shim::install_profiler() {}  // This PyTorch was built without torch.profiler.

#endif
