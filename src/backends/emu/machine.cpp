#include "backends/emu/machine.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace smalt::emu {
namespace {

// A spin is this many loads of one element, or atomics that change nothing, with nothing between.
constexpr i64 kLongestSpin = i64{1} << 25;
constexpr i64 kShortSpin = 1024;

bool same_place(Site first, Site second) {
  return first.line == second.line &&
         (first.file == second.file || std::strcmp(first.file, second.file) == 0);
}

bool in_one_library(const void* first, const void* second) {
  Dl_info first_library{};
  Dl_info second_library{};
  return dladdr(first, &first_library) != 0 && dladdr(second, &second_library) != 0 &&
         first_library.dli_fbase == second_library.dli_fbase;
}

u64 bytes_of(const Element& element) {
  u64 value = 0;
  std::memcpy(&value, element.address(), element.layout.size);
  return value;
}

}  // namespace

// Errors do not unwind through the kernel, which could catch them or be noexcept.
template <class Step>
SMALT_INLINE void Machine::guarded(const Step& step) {
  if (++accesses_ == 0) [[unlikely]] {
    scheduler_.pause();
  }
  try {
    return step();
  } catch (...) {
    failure_ = std::current_exception();
  }
  scheduler_.abandon_group();
}

GridCounts Machine::run(const backend::Launch& launch, const EmulatorSettings& settings,
                        const std::function<void()>& meanwhile) {
  reserve_scratchpad(launch.shape.scratch_bytes);
  const int tiles = settings.columns * settings.rows;
  launch_ = &launch;
  settings_ = settings;
  place_ = {0, tiles, 0, launch.shape.groups, launch.shape.scratch_bytes};
  counts_.assign(tiles, {});
  meeting_values_.resize(tiles);
  group_starts_.clear();
  failure_ = suspicion_ = nullptr;
  sites_.make_room();
  scheduler_.prepare(tiles, settings.seed, [this] { run_tile(); });
  clock_.launch = clock_.epoch + kOneEpoch;

  std::vector<i64> groups(launch.shape.groups);
  std::iota(groups.begin(), groups.end(), 0);
  scheduler_.shuffle(groups);
  for (const i64 group : groups) {
    run_group(group, meanwhile);
    if (failure_) std::rethrow_exception(failure_);
  }
  if (suspicion_) std::rethrow_exception(suspicion_);
  return {settings.columns, std::move(counts_)};
}

void Machine::reserve_scratchpad(i64 bytes) {
  if (scratchpad_ == nullptr || scratchpad_->bytes < bytes) {
    if (scratchpad_ != nullptr) memory_.free(std::exchange(scratchpad_, nullptr)->pages.data());
    scratchpad_ = memory_.allocate(bytes, Block::State::scratchpad);
    if (scratchpad_ == nullptr) throw OutOfMemory("emu has no memory left for a scratchpad");
  }
  // Or one kernel's narrow accesses would slow the checks of all that follow.
  scratchpad_->shadow = Shadow(scratchpad_->bytes, true);
}

void Machine::run_group(i64 group, const std::function<void()>& meanwhile) {
  begin_epoch();
  clock_.group = clock_.epoch;
  group_starts_.push_back({clock_.group, group});
  place_.group = group;
  scratchpad_->poison(place_.scratchpad_bytes);
  scratch_arrays_.clear();
  finished_ = 0;
  referred_.block = nullptr;
  const backend::Trap trap = scheduler_.run_group(meanwhile);
  if (trap.kind == backend::Trap::Kind::none) return;
  throw report().trap(actor(last_site_ == 0 ? Site{} : sites_[last_site_]), trap,
                      scheduler_.is_stack_guard(trap.address));
}

void Machine::run_tile() {
  guarded([&] {
    become_current();
    place_.rank = scheduler_.current();
    reinterpret_cast<Entry>(launch_->loaded)(launch_->arguments.data(), place_, *this);
    settle();
    if (finished_++ == 0) first_finished_ = scheduler_.current();
    require_all_arrive();
  });
}

void Machine::begin_epoch() {
  clock_.epoch += kOneEpoch;
  clock_.interleaved = false;
  arrived_ = 0;
  idle_atomics_ = 0;
}

SMALT_INLINE void Machine::become_current() {
  now_ = clock_.epoch | static_cast<Stamp>(scheduler_.current()) << kSiteBits;
  own_counts_ = &counts_[scheduler_.current()];
  last_read_ = nullptr;
  last_site_ = 0;
}

// The block is the one that the view starts in, so that running into the next one shows too.
SMALT_INLINE Machine::Access Machine::locate(const Element& element, Site site) {
  Block* block = memory_.find(element.data);
  if (block == nullptr || element.index < 0 || element.index >= element.size ||
      block->state == Block::State::freed || element.index >= block->bytes ||
      block->offset_of(element.address()) + element.layout.size > block->bytes ||
      (reinterpret_cast<u64>(element.data) & (element.layout.alignment - 1)) != 0) [[unlikely]] {
    require_private(element, block, site);
  }
  last_site_ = sites_.number(site);
  return {element, block, last_site_};
}

// A view may also be of the tile's own variables, or of a constant table.
[[gnu::noinline]] void Machine::require_private(const Element& element, const Block* block,
                                                Site site) const {
  if (block != nullptr || element.index < 0 || element.index >= element.size ||
      !(scheduler_.on_own_stack(element.address()) ||
        in_one_library(element.address(), launch_->loaded))) {
    throw report().bad_address(actor(site), block, element);
  }
}

template <Use kUse>
SMALT_INLINE void Machine::check(const Access& access) {
  if (access.block == nullptr) return;
  if constexpr (kUse == Use::atomic) {
    ++own_counts_->atomics;
  } else {
    ++(kUse == Use::read ? own_counts_->loads : own_counts_->stores);
    idle_atomics_ = 0;
  }
  Shadow& shadow = access.block->shadow;
  const i64 offset = access.block->offset_of(access.element.address());
  const i64 bytes = access.element.layout.size;
  if (settings_.checks) [[likely]] {
    const Hazard hazard = shadow.access<kUse>(offset, bytes, now_ | access.site, clock_);
    if (hazard.kind != Hazard::Kind::none) [[unlikely]] {
      raise(access, kUse, hazard);
    }
  } else if (kUse == Use::write) {
    shadow.mark_written(offset, bytes, kByHost);
  }
  const void* const read = kUse == Use::read ? access.element.address() : nullptr;
  rereads_ = read != nullptr && read == last_read_ ? rereads_ + 1 : 0;
  last_read_ = read;
  // Once one tile has stalled, others that wait as it did should not each take as long.
  if (rereads_ >= kShortSpin && (suspicion_ || rereads_ == kLongestSpin)) [[unlikely]] {
    raise_spin(access);
  }
}

// The tile has moved on, so what it last referred to was a load.
SMALT_INLINE void Machine::settle() {
  if (referred_.block == nullptr) return;
  const Access access = referred_;
  referred_.block = nullptr;
  check<Use::read>(access);
}

[[gnu::noinline]] void Machine::raise(const Access& access, Use use, Hazard hazard) {
  const Actor self = actor(sites_[access.site]);
  if (hazard.kind == Hazard::Kind::race) {
    throw report().race(self, use, *access.block, access.element, actor(hazard.stamp), hazard.use);
  }
  if (!suspicion_)
    suspicion_ =
        std::make_exception_ptr(report().uninitialised(self, use, *access.block, access.element));
  stall();
}

[[gnu::noinline]] void Machine::raise_spin(const Access& access) {
  if (!suspicion_)
    suspicion_ = std::make_exception_ptr(
        report().endless_wait(actor(sites_[access.site]), access.block, access.element));
  stall();
}

// A read that misses a write is a race if that write is on its way, whichever ran first. So the
// reader stops for good, and the other tiles and groups go on to show which bug this is.
void Machine::stall() { scheduler_.wait(); }

Actor Machine::actor(Stamp stamp) const {
  const auto after = std::ranges::upper_bound(group_starts_, stamp, {}, &GroupStart::stamp);
  return {std::prev(after)->group, tile_of(stamp), sites_[site_of(stamp)]};
}

void Machine::load(const void* data, i64 size, i64 index, Layout layout, Site site) {
  guarded([&] {
    settle();
    check<Use::read>(locate({data, size, index, layout}, site));
  });
}

void Machine::refer(const void* data, i64 size, i64 index, Layout layout, Site site) {
  guarded([&] {
    settle();
    referred_ = locate({data, size, index, layout}, site);
  });
}

void Machine::store(const void* address, Layout layout, Site site, bool overwrites) {
  guarded([&] {
    const bool referred = referred_.block != nullptr && referred_.element.address() == address;
    const Access access = referred ? referred_ : locate({address, 1, 0, layout}, site);
    if (referred && overwrites) referred_.block = nullptr;
    settle();
    check<Use::write>(access);
  });
}

void Machine::atomic(const void* data, i64 size, i64 index, Layout layout, Site site) {
  guarded([&] {
    settle();
    const Access access = locate({data, size, index, layout}, site);
    if (scheduler_.others_ready()) {
      clock_.interleaved = true;
      scheduler_.yield();
      become_current();
    }
    check<Use::atomic>(access);
    watch_for_endless_wait(access);
  });
}

void Machine::watch_for_endless_wait(const Access& access) {
  if (idle_atomics_ > 0 && bytes_of(watched_) != watched_value_) idle_atomics_ = 0;
  watched_ = access.element;
  watched_value_ = bytes_of(watched_);
  if (++idle_atomics_ < kLongestSpin) return;
  if (suspicion_) std::rethrow_exception(suspicion_);
  throw report().endless_wait(actor(sites_[access.site]), access.block, access.element);
}

void Machine::refuse_slice(const void* data, i64 size, i64 first, i64 count, Layout layout,
                           Site site) {
  guarded([&] {
    settle();
    throw report().bad_slice(actor(site), memory_.find(data), {data, size, first, layout}, count);
  });
}

void Machine::refuse_index(const void* data, const i64* sizes, int rank, const i64* index,
                           int count, Site site) {
  guarded([&] {
    settle();
    throw report().bad_index(actor(site), memory_.find(data), data, std::span(index, count),
                             std::span(sizes, rank));
  });
}

u8* Machine::scratch(i64 offset, i64 bytes, Site site) {
  guarded([&] {
    settle();
    if (bytes < 0 || (bytes > 0 && bytes > place_.scratchpad_bytes - offset)) {
      throw report().scratch_overflow(actor(site), offset, bytes, settings_.scratchpad_bytes);
    }
    const bool known = std::ranges::any_of(scratch_arrays_, [&](const ScratchArray& array) {
      return array.offset == offset && array.bytes == bytes;
    });
    if (!known) scratch_arrays_.push_back({offset, bytes, site});
  });
  return scratchpad_->pages.data() + offset;
}

void Machine::meet(const target::Meeting& meeting, void* value) {
  guarded([&] {
    settle();
    if (!meeting.of_team) ++own_counts_->barriers;
    if (arrived_ == 0) {
      meeting_ = meeting;
      first_arrived_ = scheduler_.current();
    } else if (!same_place(meeting.site, meeting_.site) || meeting.fold != meeting_.fold ||
               meeting.of_team != meeting_.of_team) {
      throw report().divergence({place_.group, first_arrived_, meeting_.site}, arrived_,
                                actor(meeting.site), meeting.of_team || meeting_.of_team);
    }
    meeting_values_[scheduler_.current()] = value;
    if (++arrived_ == place_.size) {
      if (meeting.fold != nullptr) meeting.fold(meeting_values_.data(), arrived_, meeting.context);
      settle();
      arrived_ = 0;
      if (!meeting.of_team) begin_epoch();
      scheduler_.wake_all();
    }
    if (meeting.of_team) clock_.interleaved = true;
    require_all_arrive();
    scheduler_.wait();
    become_current();
  });
}

void Machine::require_all_arrive() const {
  if (arrived_ > 0 && arrived_ + finished_ == place_.size) [[unlikely]] {
    throw report().divergence({place_.group, first_arrived_, meeting_.site}, arrived_,
                              {place_.group, first_finished_, {}}, meeting_.of_team);
  }
}

}  // namespace smalt::emu
