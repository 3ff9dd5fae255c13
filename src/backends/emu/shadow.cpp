#include "backends/emu/shadow.hpp"

#include <algorithm>

#include "smalt/error.hpp"

namespace smalt::emu {

Shadow::Lane Shadow::make_lane(int shift) const {
  Lane cells(static_cast<Stamp*>(std::calloc((bytes_ >> shift) + 1, sizeof(Stamp))));
  if (!cells)
    throw OutOfMemory(concat("emu has no memory to check a buffer of ", bytes_, " bytes"));
  return cells;
}

void Shadow::split_cells(int shift) {
  decltype(lanes_) finer;
  for (std::size_t index = 0; index < lanes_.size(); ++index) {
    if (!lanes_[index]) continue;
    finer[index] = make_lane(shift);
    for (i64 cell = 0; cell < bytes_ >> shift; ++cell) {
      finer[index][cell] = lanes_[index][cell >> (shift_ - shift)];
    }
  }
  lanes_ = std::move(finer);
  shift_ = shift;
}

bool Shadow::is_written_since(i64 offset, i64 bytes, Stamp since) const {
  for (i64 cell = offset >> shift_; cell << shift_ < offset + bytes; ++cell) {
    const auto is_recent = [&](int lane) { return lanes_[lane] && lanes_[lane][cell] >= since; };
    if (!is_recent(kWrites) && !is_recent(first_lane(Use::atomic))) return false;
  }
  return true;
}

void Shadow::mark_written(i64 offset, i64 bytes, Stamp stamp) {
  fit(offset | bytes);
  std::fill_n(lane(kWrites) + (offset >> shift_), bytes >> shift_, stamp);
}

// The copied stamps are from finished launches, so they race with nothing.
void Shadow::copy_from(Shadow& source, i64 source_offset, i64 offset, i64 bytes) {
  source.fit(source_offset | bytes);
  fit(offset | bytes | 1 << source.shift_);
  const Stamp* const from = source.lane(kWrites);
  Stamp* const to = lane(kWrites);
  for (i64 at = 0; at < bytes; at += 1 << shift_) {
    to[(offset + at) >> shift_] = from[(source_offset + at) >> source.shift_];
  }
}

}  // namespace smalt::emu
