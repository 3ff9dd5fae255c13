// Launching a user's kernel on other libraries' arrays.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <list>
#include <ranges>

#include "array.hpp"
#include "bindings.hpp"
#include "kernel_arrays.hpp"
#include "smalt/backend/host_compiler.hpp"
#include "smalt/emulator.hpp"
#include "smalt/error.hpp"
#include "smalt/network_kernel.hpp"

namespace smalt::python {
namespace {

using namespace nb::literals;

// Enough for most kernels, and little enough that a GPU stays full.
constexpr i64 kDefaultScratchBytes = 16 << 10;
// In simple operations: a small network, which an item may call many times.
constexpr i64 kCostOfANetwork = 1 << 10;

using Headers = std::map<std::string, std::string>;

struct ViewMember {
  std::string name;
  i64 offset;
  int rank;  // Zero for a View.
  bool writable;
  bool is_output;
};

struct NetworkMember {
  std::string what;
  i64 offset;
};

// How a launch is divided. What is absent is left to the library.
struct LaunchWishes {
  std::optional<i64> groups;
  std::optional<int> group_size;
  std::optional<i64> scratch_bytes;
};

Queue queue_for(const std::vector<Array>& arrays, const Device& device) {
  for (const Array& array : arrays) {
    if (array.queue && array.queue->device() == device) return *array.queue;
  }
  return device.queue();
}

// As View and StridedView lay themselves out.
void describe_array(std::span<std::byte> to, const ViewMember& view, const Array& array, u8* data) {
  std::vector<i64> words{reinterpret_cast<i64>(data)};
  if (view.rank == 0) {
    words.push_back(array.size());
  } else {
    words.insert(words.end(), array.shape.begin(), array.shape.end());
    words.insert(words.end(), array.strides.begin(), array.strides.end());
  }
  std::ranges::copy(std::as_bytes(std::span(words)), to.begin());
}

std::vector<i64> unravelled(i64 number, const std::vector<i64>& shape) {
  std::vector<i64> index(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0; number /= shape[axis]) {
    index[axis] = number % shape[axis];
  }
  return index;
}

class CustomKernel {
 public:
  CustomKernel(const std::string& name, const std::string& type, const std::string& source,
               const Headers& headers, std::vector<ViewMember> views,
               std::vector<NetworkMember> networks)
      : views_(std::move(views)),
        networks_(std::move(networks)),
        kernel_(describe(name, type, source, headers, views_)) {}

  // `arguments` is the struct, with its scalars filled in. `arrays` go with the views, and `models`
  // with the networks.
  void launch(const Device& device, std::vector<std::byte> arguments,
              const std::vector<Array>& arrays, const std::vector<const Model*>& models,
              const LaunchWishes& wishes) const {
    const auto& [groups, group_size, scratch_bytes] = wishes;
    for (std::size_t index = 0; index < views_.size(); ++index) {
      check(views_[index], arrays.at(index), device);
    }
    const Queue queue = queue_for(arrays, device);
    std::list<QueueVisit> visits;
    for (const Array& array : arrays) {
      if (array.queue && array.queue->device() == device) visits.emplace_back(*array.queue, queue);
    }

    const KernelArrays staged(queue, arrays);
    i64 longest = 1;
    for (std::size_t index = 0; index < views_.size(); ++index) {
      const ViewMember& view = views_[index];
      describe_array(std::span(arguments).subspan(view.offset), view, arrays[index],
                     staged.address(index));
      longest = std::max(longest, arrays[index].size());
    }
    std::vector<ModelArgument> given;
    for (const NetworkMember& network : networks_) {
      const Model& model = *models.at(given.size());
      given.emplace_back(*reinterpret_cast<detail::NetworkData*>(&arguments.at(network.offset)),
                         model, model.n_input_dims(), model.n_output_dims(), network.what);
    }
    const DeviceInfo& info = device.info();
    LaunchShape shape = shape_for_items(info, longest, given.empty() ? 1 : kCostOfANetwork);
    // Even a small test should show up races between groups.
    if (info.finds_races) {
      shape.groups = std::max<i64>(shape.groups, info.compute_units);
    }
    kernel_.launch_bytes(
        queue, arguments, given,
        {groups.value_or(shape.groups), group_size.value_or(shape.group_size),
         scratch_bytes.value_or(std::min(kDefaultScratchBytes, info.scratchpad_bytes))},
        groups ? Groups::exactly : Groups::at_most);

    if (const auto* emulator = device.extension<Emulator>(); emulator && groups != 0) {
      for (std::size_t index = 0; index < views_.size(); ++index) {
        check_written(*emulator, views_[index], arrays[index], staged.address(index));
      }
    }
    for (std::size_t index = 0; index < views_.size(); ++index) {
      if (views_[index].writable) staged.finish(index);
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
    for (const ViewMember& view : views) kernel.members[view.offset] = {view.name, view.rank};
    return kernel;
  }

  void check(const ViewMember& view, const Array& array, const Device& device) const {
    const auto refuse = [&](const auto&... problem) {
      throw std::invalid_argument(
          concat(kernel_.source().name, "'s argument '", view.name, "' ", problem...));
    };
    if (view.rank == 0 && !array.is_row_major()) {
      refuse(
          "is not contiguous; pass np.ascontiguousarray(it) or it.contiguous(), or declare it as a "
          "StridedView");
    }
    if (view.rank > 0 && std::ssize(array.shape) != view.rank) {
      refuse("has shape ", tuple_text(array.shape), "; give an array with ", view.rank, " axes");
    }
    if (array.queue && array.queue->device() != device && !device.info().finds_races) {
      refuse("is on ", array.queue->device().name(), ", but an earlier one is on ", device.name(),
             "; move them to one device");
    }
  }

  void check_written(const Emulator& emulator, const ViewMember& view, const Array& array,
                     const u8* data) const {
    if (!view.writable || array.size() == 0) return;
    const auto is_written = [&](i64 index) {
      return emulator.last_launch_wrote(data + array.byte_offset_of(index), size_of(array.dtype));
    };
    const auto all = std::views::iota(i64{0}, array.size());
    const std::string& kernel = kernel_.source().name;
    if (view.is_output) {
      const auto first = std::ranges::find_if_not(all, is_written);
      if (first == all.end()) return;
      throw std::runtime_error(
          concat("unwritten output in kernel ", kernel, " on emu:\n  nothing wrote index ",
                 tuple_text(unravelled(*first, array.shape)), " of '", view.name, "', and ",
                 array.size() - static_cast<i64>(std::ranges::count_if(all, is_written)),
                 " of its ", array.size(),
                 " values in all\n  Write them all, or declare it as a View if some may keep their "
                 "values."));
    }
    if (std::ranges::none_of(all, is_written)) {
      warn(concat(kernel, " wrote nothing to '", view.name,
                  "' on emu; if it only reads it, declare its values const"));
    }
  }

  std::vector<ViewMember> views_;
  std::vector<NetworkMember> networks_;
  NetworkKernel kernel_;
};

void launch(const CustomKernel& kernel, const Device& device, const nb::bytes& arguments,
            const std::vector<Array>& arrays, const std::vector<const Model*>& models,
            std::optional<i64> groups, std::optional<int> group_size,
            std::optional<i64> scratch_bytes) {
  const auto* bytes = static_cast<const std::byte*>(arguments.data());
  std::vector<std::byte> copy(bytes, bytes + arguments.size());
  const WithoutGil released;
  kernel.launch(device, std::move(copy), arrays, models, {groups, group_size, scratch_bytes});
}

const Bindings kKernelBindings([](nb::module_& module) {
  module.def(
      "may_read_other_files",
      [](const std::string& source, const Headers& headers) {
        return backend::may_read_other_files({.source = source, .headers = headers});
      },
      "source"_a, "headers"_a);
  nb::class_<ViewMember>(module, "ViewMember")
      .def(nb::init<std::string, i64, int, bool, bool>(), "name"_a, "offset"_a, "rank"_a,
           "writable"_a, "is_output"_a);
  module.attr("NETWORK_BYTES") = sizeof(detail::NetworkData);
  nb::class_<NetworkMember>(module, "NetworkMember")
      .def(nb::init<std::string, i64>(), "what"_a, "offset"_a);
  nb::class_<CustomKernel>(module, "CustomKernel")
      .def(nb::init<std::string, std::string, std::string, Headers, std::vector<ViewMember>,
                    std::vector<NetworkMember>>(),
           "name"_a, "type"_a, "source"_a, "headers"_a, "views"_a, "networks"_a)
      .def("launch", launch, "device"_a, "arguments"_a, "arrays"_a, "models"_a, "groups"_a.none(),
           "group_size"_a.none(), "scratch_bytes"_a.none());
});

}  // namespace
}  // namespace smalt::python
