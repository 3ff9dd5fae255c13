// Who last touched each cell of a block of memory, which is how races and uninitialised reads show.
//
// Groups run one after another, and each barrier starts a new epoch. Two accesses of a launch are
// ordered only if they belong to one group, and to one tile or different epochs. That rule does not
// mention the order in which tiles happened to run, so neither does the verdict.
#pragma once

#include <array>
#include <cstdlib>
#include <memory>

#include "smalt/kernel/types.hpp"

namespace smalt::emu {

// An access's epoch, tile and numbered site, from the highest bits down. Zero means never.
using Stamp = u64;
inline constexpr int kSiteBits = 14;
inline constexpr int kTileBits = 10;
inline constexpr Stamp kOneEpoch = Stamp{1} << (kSiteBits + kTileBits);
inline constexpr Stamp kByHost = 1;

inline int site_of(Stamp stamp) { return static_cast<int>(stamp % (1 << kSiteBits)); }
inline int tile_of(Stamp stamp) { return static_cast<int>(stamp % kOneEpoch >> kSiteBits); }

// When the present launch, group and epoch began.
struct Clock {
  Stamp launch = kOneEpoch;
  Stamp group = kOneEpoch;
  Stamp epoch = kOneEpoch;
  bool interleaved = false;  // Whether a tile has given way within this epoch, as at an atomic.
};

enum class Use : u8 { read, atomic, write };

// An unordered access by someone else; or, for a read, a cell that nobody has written.
struct Hazard {
  enum class Kind : u8 { none, race, uninitialised };
  Kind kind = Kind::none;
  Use use = Use::read;
  Stamp stamp = 0;
};

class Shadow {
 public:
  // A scratchpad is new for each group, so what earlier groups did to it counts for nothing.
  Shadow(i64 bytes, bool is_scratchpad) : bytes_(bytes), is_scratchpad_(is_scratchpad) {}

  // Checks an access and records it.
  template <Use kUse>
  SMALT_INLINE Hazard access(i64 offset, i64 bytes, Stamp now, const Clock& clock) {
    fit(offset | bytes);
    const Stamp born = is_scratchpad_ ? clock.group : kByHost;
    const Stamp since = is_scratchpad_ ? clock.group : clock.launch;
    const auto unordered = [&](Stamp then) {
      return then >= since &&
             (then < clock.group || (then >= clock.epoch && (then ^ now) >> kSiteBits != 0));
    };
    Hazard hazard;
    Stamp* const writes = lane(kWrites);
    for (i64 cell = offset >> shift_, end = (offset + bytes) >> shift_; cell < end; ++cell) {
      if (unordered(writes[cell])) return {Hazard::Kind::race, Use::write, writes[cell]};
      for (const Use other : {Use::read, Use::atomic}) {
        if (other == kUse || !lanes_[first_lane(other)]) continue;
        for (const int index : {first_lane(other), first_lane(other) + 1}) {
          if (lanes_[index] && unordered(lanes_[index][cell])) {
            return {Hazard::Kind::race, other, lanes_[index][cell]};
          }
        }
      }
      if constexpr (kUse == Use::write) {
        writes[cell] = now;
      } else {
        if (writes[cell] < born) hazard.kind = Hazard::Kind::uninitialised;
        // Of many readers, the first shows up any other tile's write. The second is for a write by
        // the first itself, which can come later only if that tile is waiting at an atomic.
        Stamp& first = lane(first_lane(kUse))[cell];
        if (!unordered(first)) {
          first = now;
        } else if (clock.interleaved && first >= clock.epoch) {
          lane(first_lane(kUse) + 1)[cell] = now;
        }
      }
    }
    return hazard;
  }

  // Whether all of a range has been written, or updated atomically, at or after `since`.
  bool is_written_since(i64 offset, i64 bytes, Stamp since) const;
  void mark_written(i64 offset, i64 bytes, Stamp stamp);
  // Makes a range as initialised as the one that it is being copied from.
  void copy_from(Shadow& source, i64 source_offset, i64 offset, i64 bytes);
  void discard() { lanes_ = {}; }

 private:
  struct Free {
    void operator()(Stamp* cells) const { std::free(cells); }
  };
  // One stamp for each cell. There are two each for reads and atomics and one for writes, and each
  // is made on first use.
  using Lane = std::unique_ptr<Stamp[], Free>;
  static constexpr int first_lane(Use use) { return 2 * static_cast<int>(use); }
  static constexpr int kWrites = 4;

  SMALT_INLINE Stamp* lane(int index) {
    if (!lanes_[index]) [[unlikely]] {
      lanes_[index] = make_lane(shift_);
    }
    return lanes_[index].get();
  }
  Lane make_lane(int shift) const;

  // Cells are four bytes wide until something narrower is accessed.
  SMALT_INLINE void fit(i64 boundaries) {
    if ((boundaries & ((1 << shift_) - 1)) != 0) [[unlikely]] {
      split_cells(__builtin_ctzl(boundaries));
    }
  }
  void split_cells(int shift);

  std::array<Lane, kWrites + 1> lanes_;
  i64 bytes_;
  int shift_ = 2;
  bool is_scratchpad_;
};

}  // namespace smalt::emu
