#include "smalt/profile.hpp"

#include <atomic>
#include <chrono>
#include <deque>
#include <map>
#include <tuple>

#include "runtime/fork_safety.hpp"
#include "runtime/profile.hpp"

namespace smalt {
namespace detail {
namespace {

using Clock = std::chrono::steady_clock;

struct Timed {
  const Queue& queue;
  const backend::Launch& launch;
  Clock::time_point enqueued;
  Event before;
  Event after;
  GridCounts counts;
};

void add(GridCounts& total, const GridCounts& more) {
  total.columns = more.columns;
  total.tiles.resize(more.tiles.size());
  for (std::size_t rank = 0; rank < more.tiles.size(); ++rank) {
    total.tiles[rank].loads += more.tiles[rank].loads;
    total.tiles[rank].stores += more.tiles[rank].stores;
    total.tiles[rank].atomics += more.tiles[rank].atomics;
    total.tiles[rank].barriers += more.tiles[rank].barriers;
  }
}

}  // namespace

class Recording {
 public:
  explicit Recording(std::function<u64()> tag) : tag_(std::move(tag)) {}

  void record(const Timed& timed) {
    const KernelSource& source = timed.launch.kernel;
    const std::string& device = timed.queue.device().name();
    const auto [kernel, is_new] = kernels_.try_emplace(
        {source.name, source.variant, device, timed.counts.columns, timed.counts.tiles.size()},
        static_cast<int>(kernels_.size()));
    if (is_new) profile_.kernels.push_back({source.name, source.variant, device});
    add(profile_.kernels[kernel->second].counts, timed.counts);

    const int queue =
        queues_.try_emplace(&timed.queue.state(), static_cast<int>(queues_.size())).first->second;
    const double enqueued = std::chrono::duration<double>(timed.enqueued - began_).count();
    const Origin& origin =
        origins_.try_emplace(device, Origin{timed.before, enqueued}).first->second;
    const LaunchProfile launch{.kernel = kernel->second,
                               .queue = queue,
                               .shape = timed.launch.shape,
                               .tag = tag_ ? tag_() : 0};
    pending_.push_back({launch, origin, timed.before, timed.after});
    // Devices have a limited supply of events, but asking after each launch would slow the next.
    constexpr std::size_t kMostPending = 1024;
    while (pending_.size() > kMostPending && pending_.front().after.done()) resolve_oldest();
  }

  void record_fallback(const std::string& name, const std::string& device, double seconds) {
    const auto [kernel, is_new] =
        kernels_.try_emplace({name, "fallback", device, 0, 0}, static_cast<int>(kernels_.size()));
    if (is_new) profile_.kernels.push_back({name, "fallback", device});
    ++profile_.kernels[kernel->second].launches;
    profile_.kernels[kernel->second].seconds += seconds;
  }

  Profile resolve() {
    while (!pending_.empty()) resolve_oldest();
    return profile_;
  }

 private:
  // A device's clock is tied to the host's at its first launch.
  struct Origin {
    Event event;
    double seconds;
  };

  struct Pending {
    LaunchProfile launch;
    const Origin& origin;
    Event before;
    Event after;
  };

  void resolve_oldest() {
    auto [launch, origin, before, after] = pending_.front();
    pending_.pop_front();
    origin.event.wait();
    launch.seconds = after.seconds_since(before);
    launch.start = origin.seconds + before.seconds_since(origin.event);
    ++profile_.kernels[launch.kernel].launches;
    profile_.kernels[launch.kernel].seconds += launch.seconds;
    profile_.launches.push_back(launch);
  }

  std::function<u64()> tag_;
  Clock::time_point began_ = Clock::now();
  Profile profile_;
  std::map<std::tuple<std::string, std::string, std::string, int, std::size_t>, int> kernels_;
  std::map<const QueueState*, int> queues_;
  std::map<std::string, Origin> origins_;
  std::deque<Pending> pending_;
};

namespace {

struct Recordings {
  ForkSafeMutex mutex;  // Guards each recording too.
  std::vector<Recording*> active;
};

Recordings& recordings() {
  static auto* const all = new Recordings;  // Never destroyed: launches may outlive main.
  return *all;
}

std::atomic<int> profilers = 0;

}  // namespace

bool is_profiling() { return profilers.load(std::memory_order_relaxed) > 0; }

void launch_profiled(const Queue& queue, const backend::Launch& launch) {
  const Clock::time_point enqueued = Clock::now();
  const Event before = queue.record_timed();
  queue.backend().launch(launch);
  Timed timed{queue, launch, enqueued, before, queue.record_timed()};
  if (const auto* emulator = queue.device().extension<Emulator>()) {
    timed.counts = emulator->last_counts();
  }
  const std::scoped_lock lock(recordings().mutex);
  for (Recording* recording : recordings().active) recording->record(timed);
}

void profile_fallback(const std::string& name, const std::string& device, double seconds) {
  const std::scoped_lock lock(recordings().mutex);
  for (Recording* recording : recordings().active)
    recording->record_fallback(name, device, seconds);
}

}  // namespace detail

Profiler::Profiler(std::function<u64()> tag)
    : recording_(std::make_unique<detail::Recording>(std::move(tag))) {
  const std::scoped_lock lock(detail::recordings().mutex);
  detail::recordings().active.push_back(recording_.get());
  ++detail::profilers;
}

Profiler::~Profiler() {
  const std::scoped_lock lock(detail::recordings().mutex);
  std::erase(detail::recordings().active, recording_.get());
  --detail::profilers;
}

Profile Profiler::profile() const {
  const std::scoped_lock lock(detail::recordings().mutex);
  return recording_->resolve();
}

}  // namespace smalt
