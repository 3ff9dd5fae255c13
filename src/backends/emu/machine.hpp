// The emulated chip: runs a launch, and checks everything that its tiles do.
#pragma once

#include <exception>
#include <vector>

#include "backends/emu/entry.hpp"
#include "backends/emu/report.hpp"
#include "backends/emu/scheduler.hpp"
#include "backends/emu/sites.hpp"
#include "smalt/emulator.hpp"

namespace smalt::emu {

class Machine final : public target::Machine {
 public:
  explicit Machine(Memory& memory) : memory_(memory) {}

  // Throws at the first bug, and leaves memory as the kernel had it then.
  // `meanwhile` is called now and then, and may throw too.
  GridCounts run(const backend::Launch& launch, const EmulatorSettings& settings,
                 const std::function<void()>& meanwhile);

  Stamp start_of_last_launch() const { return clock_.launch; }

  void load(const void* data, i64 size, i64 index, Layout layout, Site site) override;
  void atomic(const void* data, i64 size, i64 index, Layout layout, Site site) override;
  void refer(const void* data, i64 size, i64 index, Layout layout, Site site) override;
  void store(const void* address, Layout layout, Site site, bool overwrites) override;
  void refuse_slice(const void* data, i64 size, i64 first, i64 count, Layout layout,
                    Site site) override;
  void refuse_index(const void* data, const i64* sizes, int rank, const i64* index, int count,
                    Site site) override;
  u8* scratch(i64 offset, i64 bytes, Site site) override;
  void meet(const target::Meeting& meeting, void* value) override;

 private:
  // An element whose address is known to be good. A tile's own variables have no block.
  struct Access {
    Element element;
    Block* block;
    int site;
  };

  struct GroupStart {
    Stamp stamp;
    i64 group;
  };

  void reserve_scratchpad(i64 bytes);
  void run_group(i64 group, const std::function<void()>& meanwhile);
  void run_tile();
  void begin_epoch();
  void become_current();
  template <class Step>
  void guarded(const Step& step);

  Access locate(const Element& element, Site site);
  void require_private(const Element& element, const Block* block, Site site) const;
  template <Use kUse>
  void check(const Access& access);
  void settle();
  void raise(const Access& access, Use use, Hazard hazard);
  void raise_spin(const Access& access);
  void stall();
  void watch_for_endless_wait(const Access& access);
  void require_all_arrive() const;

  Actor actor(Site site) const { return {place_.group, scheduler_.current(), site}; }
  Actor actor(Stamp stamp) const;
  Report report() const { return {*launch_, settings_.columns, scratch_arrays_}; }

  Memory& memory_;
  Scheduler scheduler_;
  Sites sites_;
  Clock clock_;
  Block* scratchpad_ = nullptr;

  // The launch.
  const backend::Launch* launch_ = nullptr;
  EmulatorSettings settings_;
  target::Place place_{};
  std::vector<TileCounts> counts_;
  std::vector<GroupStart> group_starts_;
  std::exception_ptr failure_;
  std::exception_ptr suspicion_;  // Why a tile first stalled: the error, unless a race shows.

  u16 accesses_ = 0;  // It pauses each time that this wraps.

  // The group.
  std::vector<ScratchArray> scratch_arrays_;
  target::Meeting meeting_;
  std::vector<void*> meeting_values_;
  int arrived_ = 0;
  int first_arrived_ = 0;
  int finished_ = 0;
  int first_finished_ = 0;

  // The running tile.
  Stamp now_ = 0;
  TileCounts* own_counts_ = nullptr;
  int last_site_ = 0;  // Of its latest access, or zero.
  const void* last_read_ = nullptr;
  i64 rereads_ = 0;
  Access referred_{};  // Not yet known to be a load or a store, if it has a block.

  // The latest atomic's bytes as it found them, and how long all atomics have changed nothing.
  Element watched_{};
  u64 watched_value_ = 0;
  i64 idle_atomics_ = 0;
};

}  // namespace smalt::emu
