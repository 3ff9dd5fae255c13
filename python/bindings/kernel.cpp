// Launching a user's kernel on other libraries' arrays.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <list>

#include "array.hpp"
#include "bindings.hpp"
#include "smalt/backend/host_compiler.hpp"
#include "smalt/error.hpp"
#include "smalt/graph.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;

// Enough for most kernels, and little enough that a GPU stays full.
constexpr i64 kDefaultScratchBytes = 16 << 10;

using Headers = std::map<std::string, std::string>;

struct ViewMember {
  std::string name;
  i64 offset;
  bool writable;
};

u8* begin_of(const Array& array) { return static_cast<u8*>(array.data); }
i64 bytes_of(const Array& array) { return array.size() * size_of(array.dtype); }

Queue queue_for(const std::vector<Array>& arrays, const Device& device) {
  for (const Array& array : arrays) {
    if (array.queue) return *array.queue;
  }
  return device.queue();
}

// Host arrays as the queue's device can reach them. Those that overlap share one copy, so that a
// kernel sees the same aliasing on every device.
class Staged {
 public:
  Staged(const Queue& queue, const std::vector<Array>& arrays) {
    std::vector<std::size_t> host;
    for (std::size_t index = 0; index < arrays.size(); ++index) {
      addresses_.push_back(begin_of(arrays[index]));
      if (!arrays[index].queue && arrays[index].size() > 0) host.push_back(index);
    }
    if (queue.device().info().uses_host_memory) return;
    std::ranges::sort(host, {}, [&](std::size_t index) { return arrays[index].data; });
    for (auto first = host.begin(), last = first; first != host.end(); first = last) {
      const u8* const begin = begin_of(arrays[*first]);
      i64 bytes = 1;
      int widest = 1;
      for (; last != host.end() && begin_of(arrays[*last]) - begin < bytes; ++last) {
        const Array& array = arrays[*last];
        bytes = std::max(bytes, begin_of(array) - begin + bytes_of(array));
        widest = std::max(widest, size_of(array.dtype));
      }
      const auto padding = static_cast<i64>(reinterpret_cast<u64>(begin) % widest);
      u8* const copy = copies_.emplace_back(queue, padding + bytes).data() + padding;
      Recorder::repeat(queue, [=](const Queue& on) { on.upload(copy, begin, bytes); });
      for (auto at = first; at != last; ++at) addresses_[*at] = copy + (addresses_[*at] - begin);
    }
  }

  u8* address(std::size_t index) const { return addresses_[index]; }

 private:
  std::vector<u8*> addresses_;
  std::vector<Buffer<u8>> copies_;
};

class CustomKernel {
 public:
  CustomKernel(const std::string& name, const std::string& type, const std::string& source,
               const Headers& headers, std::vector<ViewMember> views)
      : views_(std::move(views)), kernel_(describe(name, type, source, headers, views_)) {}

  // `arguments` is the struct, with its scalars filled in. `arrays` go with the views.
  void launch(const Device& device, std::vector<std::byte> arguments,
              const std::vector<Array>& arrays, std::optional<i64> groups,
              std::optional<int> group_size, std::optional<i64> scratch_bytes) const {
    for (std::size_t index = 0; index < views_.size(); ++index) {
      check(views_[index], arrays.at(index), device);
    }
    const Queue queue = queue_for(arrays, device);
    std::list<QueueVisit> visits;
    for (const Array& array : arrays) visits.emplace_back(array.queue.value_or(queue), queue);

    const Staged staged(queue, arrays);
    i64 longest = 1;
    for (std::size_t index = 0; index < views_.size(); ++index) {
      const View<u8> view(staged.address(index), arrays[index].size());
      std::memcpy(&arguments.at(views_[index].offset), &view, sizeof view);
      longest = std::max(longest, view.size());
    }
    const DeviceInfo& info = device.info();
    LaunchShape shape = shape_for_items(info, longest);
    // Even a small test should show up races between groups.
    if (info.finds_races) {
      shape.groups = std::max<i64>(shape.groups, info.compute_units);
    }
    queue.launch_bytes(
        kernel_, arguments,
        {groups.value_or(shape.groups), group_size.value_or(shape.group_size),
         scratch_bytes.value_or(std::min(kDefaultScratchBytes, info.scratchpad_bytes))});

    for (std::size_t index = 0; index < views_.size(); ++index) {
      const Array& array = arrays[index];
      if (views_[index].writable && staged.address(index) != array.data) {
        Recorder::repeat(
            queue, [host = array.data, copy = staged.address(index),
                    bytes = bytes_of(array)](const Queue& on) { on.download(host, copy, bytes); });
      }
    }
    visits.clear();
    std::vector<const Array*> used(arrays.size());
    std::ranges::transform(arrays, used.begin(), [](const Array& array) { return &array; });
    hold_until_done(used);
  }

 private:
  static KernelSource describe(const std::string& name, const std::string& type,
                               const std::string& source, const Headers& headers,
                               const std::vector<ViewMember>& views) {
    KernelSource kernel{
        .name = name, .variant = "custom", .type = type, .source = source, .headers = headers};
    for (const ViewMember& view : views) kernel.argument_names[view.offset] = view.name;
    return kernel;
  }

  void check(const ViewMember& view, const Array& array, const Device& device) const {
    const auto refuse = [&](const auto&... problem) {
      throw std::invalid_argument(
          concat(kernel_.source().name, "'s argument '", view.name, "' ", problem...));
    };
    if (!array.is_row_major()) {
      refuse("is not contiguous; pass np.ascontiguousarray(it) or it.contiguous()");
    }
    if (array.queue && array.queue->device() != device) {
      refuse("is on ", array.queue->device().name(), ", but an earlier one is on ", device.name(),
             "; move them to one device");
    }
  }

  std::vector<ViewMember> views_;
  Kernel kernel_;
};

void launch(const CustomKernel& kernel, const Device& device, const nb::bytes& arguments,
            const std::vector<Array>& arrays, std::optional<i64> groups,
            std::optional<int> group_size, std::optional<i64> scratch_bytes) {
  const auto* bytes = static_cast<const std::byte*>(arguments.data());
  std::vector<std::byte> copy(bytes, bytes + arguments.size());
  const WithoutGil released;
  kernel.launch(device, std::move(copy), arrays, groups, group_size, scratch_bytes);
}

const Bindings kKernelBindings([](nb::module_& module) {
  module.def(
      "may_read_other_files",
      [](const std::string& source, const Headers& headers) {
        return backend::may_read_other_files({.source = source, .headers = headers});
      },
      "source"_a, "headers"_a);
  nb::class_<ViewMember>(module, "ViewMember")
      .def(nb::init<std::string, i64, bool>(), "name"_a, "offset"_a, "writable"_a);
  nb::class_<CustomKernel>(module, "CustomKernel")
      .def(nb::init<std::string, std::string, std::string, Headers, std::vector<ViewMember>>(),
           "name"_a, "type"_a, "source"_a, "headers"_a, "views"_a)
      .def("launch", launch, "device"_a, "arguments"_a, "arrays"_a, "groups"_a.none(),
           "group_size"_a.none(), "scratch_bytes"_a.none());
});

}  // namespace
}  // namespace smalt::python
