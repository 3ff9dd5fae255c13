#include "kernel_arrays.hpp"

#include <algorithm>
#include <cstring>

#include "smalt/graph.hpp"

namespace smalt::python {
namespace {

u8* begin_of(const Array& array) { return static_cast<u8*>(array.data); }

// The bytes that an array spans, on the host, whichever device it is on.
class HostImage {
 public:
  HostImage(const std::optional<Queue>& home, u8* begin, i64 bytes)
      : downloaded_(home ? bytes : 0), data_(home ? downloaded_.data() : begin) {
    if (home) home->download(data_, begin, bytes);
  }

  u8* data() const { return data_; }

 private:
  std::vector<u8> downloaded_;
  u8* data_;
};

// What lies between a strided array's elements is not ours to write.
void copy_back(const Queue& queue, const Array& array, u8* copy) {
  const i64 bytes = array.spanned_bytes();
  if (!array.queue && array.is_row_major()) return queue.download(array.data, copy, bytes);
  const HostImage written(queue, copy, bytes);
  const HostImage original(array.queue, begin_of(array), bytes);
  for (i64 index = 0; index < array.size(); ++index) {
    const i64 at = array.byte_offset_of(index);
    std::memcpy(original.data() + at, written.data() + at, size_of(array.dtype));
  }
  if (array.queue) array.queue->upload(array.data, original.data(), bytes);
}

}  // namespace

KernelArrays::KernelArrays(Queue queue, const std::vector<Array>& arrays)
    : queue_(std::move(queue)), arrays_(arrays) {
  const Device device = queue_.device();
  std::vector<std::size_t> away;
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    const Array& array = arrays[index];
    addresses_.push_back(begin_of(array));
    const bool is_reachable =
        array.queue ? array.queue->device() == device : device.info().uses_host_memory;
    if (!is_reachable && array.size() > 0) away.push_back(index);
  }
  std::ranges::sort(away, {}, [&](std::size_t index) { return arrays[index].data; });
  for (auto first = away.begin(), last = first; first != away.end(); first = last) {
    u8* const begin = begin_of(arrays[*first]);
    i64 bytes = 1;
    int widest = 1;
    for (; last != away.end() && begin_of(arrays[*last]) - begin < bytes; ++last) {
      const Array& array = arrays[*last];
      bytes = std::max(bytes, begin_of(array) - begin + array.spanned_bytes());
      widest = std::max(widest, size_of(array.dtype));
    }
    const auto padding = static_cast<i64>(reinterpret_cast<u64>(begin) % widest);
    u8* const copy = copies_.emplace_back(queue_, padding + bytes).data() + padding;
    if (Recorder* recorder = Recorder::current()) recorder->hold_buffer(begin);
    Recorder::repeat(queue_, [=, home = arrays[*first].queue](const Queue& on) {
      on.upload(copy, HostImage(home, begin, bytes).data(), bytes);
    });
    for (auto at = first; at != last; ++at) addresses_[*at] = copy + (addresses_[*at] - begin);
  }
}

void KernelArrays::finish(std::size_t index) const {
  if (addresses_[index] == arrays_[index].data) return;
  Recorder::repeat(queue_, [array = arrays_[index], copy = addresses_[index]](const Queue& on) {
    copy_back(on, array, copy);
  });
}

}  // namespace smalt::python
