#include "backends/emu/report.hpp"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <ranges>

namespace smalt::emu {
namespace {

const char* verb(Use use) {
  if (use == Use::atomic) return "atomically updates";
  return use == Use::read ? "reads" : "writes";
}

std::string position(Site site) { return concat(site.file, ":", site.line); }

// The line itself, as the kernel was loaded with it, or else if its file is on this machine.
std::string quotation(const KernelSource& kernel, Site site) {
  const auto quote = [&](std::istream&& lines) {
    std::string text;
    for (int line = 0; line < site.line && std::getline(lines, text); ++line) {
    }
    const auto start = text.find_first_not_of(" \t");
    return lines && start != std::string::npos ? concat("      ", text.substr(start), "\n") : "";
  };
  const std::string directive = concat("#line 1 \"", site.file, "\"\n");
  for (const auto& [name, text] : kernel.headers) {
    if (text.starts_with(directive))
      return quote(std::istringstream(text.substr(directive.size())));
  }
  return quote(std::ifstream(site.file));
}

// An index that has this offset. Empty if the strides interleave, so that it takes a search.
std::vector<i64> index_at(i64 offset, std::span<const i64> sizes, std::span<const i64> strides) {
  std::vector<int> axes(sizes.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, std::greater(), [&](int axis) { return strides[axis]; });
  std::vector<i64> index(sizes.size());
  for (const int axis : axes) {
    index[axis] = strides[axis] == 0 ? 0 : std::min(offset / strides[axis], sizes[axis] - 1);
    offset -= index[axis] * strides[axis];
  }
  return offset == 0 ? index : std::vector<i64>{};
}

i64 distance(const void* from, const void* to) {
  return static_cast<i64>(reinterpret_cast<u64>(to) - reinterpret_cast<u64>(from));
}

}  // namespace

// A device buffer is known by the argument that points into it, the nearest below `address`.
Report::Buffer Report::identify(const Block* block, const void* address) const {
  if (block == nullptr) return {concat("the memory at ", address), address};
  if (block->state == Block::State::scratchpad) {
    for (const ScratchArray& array : scratch_ | std::views::reverse) {
      const u8* start = block->pages.data() + array.offset;
      if (static_cast<u64>(distance(start, address)) < static_cast<u64>(array.bytes)) {
        const std::string file = std::filesystem::path(array.site.file).filename();
        return {concat("the scratch array from ", file, ":", array.site.line), start};
      }
    }
    return {"the scratchpad", block->pages.data()};
  }
  const std::string size = concat("buffer of ", block->bytes, " bytes");
  Buffer best{"a " + size, nullptr};
  const auto& names = launch_.kernel.members;
  for (i64 offset = 0; offset + 8 <= std::ssize(launch_.arguments); offset += 8) {
    const void* pointer = nullptr;
    std::memcpy(static_cast<void*>(&pointer), &launch_.arguments[offset], sizeof pointer);
    if (!block->pages.holds(pointer) || distance(pointer, address) < 0) continue;
    const auto named = names.find(offset);
    if (best.start == pointer && named != names.end()) {
      best.name += concat(" (also passed as '", named->second.name, "')");
    } else if (distance(best.start, pointer) > 0) {
      best = {named != names.end() ? concat("'", named->second.name, "'")
                                   : concat("the ", size, " at byte ", offset, " of the arguments"),
              pointer};
      if (named == names.end() || named->second.rank == 0) continue;
      const i64 bytes = named->second.rank * i64{sizeof(i64)};
      best.sizes.resize(named->second.rank);
      best.strides.resize(named->second.rank);
      std::memcpy(best.sizes.data(), &launch_.arguments[offset + 8], bytes);
      std::memcpy(best.strides.data(), &launch_.arguments[offset + 8 + bytes], bytes);
    }
  }
  if (best.start == nullptr) best.start = block->pages.data();
  return best;
}

std::string Report::name_of(const Block* block, const Element& element) const {
  const Buffer buffer = identify(block, element.data);
  const i64 first = distance(buffer.start, element.data) / element.layout.size;
  if (const auto index = index_at(first, buffer.sizes, buffer.strides); !index.empty()) {
    return concat("index ", tuple_text(index), " of ", buffer.name);
  }
  if (first == 0) return concat("index ", element.index, " of ", buffer.name);
  return concat("index ", static_cast<i64>(u64(first) + u64(element.index)), " of ", buffer.name,
                " (index ", element.index, " of a slice)");
}

std::string Report::line(const Actor& actor, const std::string& deed) const {
  return concat("  tile (", actor.tile % columns_, ", ", actor.tile / columns_, ") of group ",
                actor.group, " ", deed, "\n",
                actor.site.line == 0 ? ""
                                     : concat("    at ", position(actor.site), "\n",
                                              quotation(launch_.kernel, actor.site)));
}

Report::Error Report::error(const char* kind, const std::string& lines,
                            const std::string& remedy) const {
  return Error(concat(kind, " in kernel ", launch_.kernel.name, " on emu:\n", lines, "  ", remedy));
}

Report::Error Report::bad_address(const Actor& actor, const Block* block,
                                  const Element& element) const {
  const std::string deed = line(actor, "accesses " + name_of(block, element));
  if (element.index < 0 || element.index >= element.size) {
    return error("out-of-bounds access", deed, concat("The view has ", element.size, " values."));
  }
  if (block == nullptr) {
    return error("invalid address", deed,
                 "That is not the device's memory. Copy host data to a Buffer first.");
  }
  if (block->state == Block::State::freed) {
    return error("use after free", deed, "The buffer was freed before this launch.");
  }
  if (reinterpret_cast<u64>(element.data) % element.layout.alignment != 0) {
    return error(
        "misaligned access", deed,
        concat("Its type needs a multiple of ", element.layout.alignment,
               " bytes, but the view starts at byte ", block->offset_of(element.data), "."));
  }
  return error("out-of-bounds access", deed,
               concat("The view is longer than its buffer, which has ", block->bytes, " bytes."));
}

Report::Error Report::bad_slice(const Actor& actor, const Block* block, const Element& first,
                                i64 count) const {
  return error("out-of-bounds access",
               line(actor, concat("slices ", count, " values from ", name_of(block, first))),
               concat("The view has ", first.size, " values."));
}

Report::Error Report::bad_index(const Actor& actor, const Block* block, const void* data,
                                std::span<const i64> index, std::span<const i64> sizes) const {
  const Buffer buffer = identify(block, data);
  const char* part = buffer.sizes.size() > sizes.size() ? "a part of " : "";
  return error("out-of-bounds access",
               line(actor, concat("accesses index ", tuple_text(index), " of ", part, buffer.name)),
               concat("The view has shape ", tuple_text(sizes), "."));
}

Report::Error Report::uninitialised(const Actor& actor, Use use, const Block& block,
                                    const Element& element) const {
  return error("read of uninitialised memory",
               line(actor, concat(verb(use), " ", name_of(&block, element))),
               block.state == Block::State::scratchpad
                   ? "Nothing has written it. Each group's scratchpad starts uninitialised."
                   : "Nothing has written it since the buffer was allocated.");
}

Report::Error Report::race(const Actor& actor, Use use, const Block& block, const Element& element,
                           const Actor& other, Use other_use) const {
  return error("data race",
               line(actor, concat(verb(use), " ", name_of(&block, element))) +
                   line(other, concat(verb(other_use), " it too")),
               actor.group == other.group
                   ? "No barrier lies between the two. Add group.barrier(), or use atomics."
                   : "Nothing orders two groups of a launch. Use atomics, or a second launch.");
}

Report::Error Report::scratch_overflow(const Actor& actor, i64 offset, i64 bytes,
                                       i64 device_bytes) const {
  return error(
      "scratchpad overflow",
      line(actor, concat("asks for a scratch array of ", bytes, " bytes, from byte ", offset)),
      concat("The launch has ", launch_.shape.scratch_bytes, " bytes, of the device's ",
             device_bytes, ". group.scratch_capacity<T>() says what fits."));
}

Report::Error Report::divergence(const Actor& first, int waiting, const Actor& stray,
                                 bool of_team) const {
  const std::string company = waiting > 1 ? concat(", with ", waiting - 1, " more") : "";
  const std::string tiles =
      line(first, (of_team ? "waits at a call" : "waits at a barrier") + company) +
      line(stray,
           stray.site.line == 0 ? "returns without reaching it" : "waits at a different one");
  if (of_team) {
    return error("divergent call", tiles,
                 "Every tile must reach the same calls of a Network and of team_any. Loop over "
                 "group.padded_items(n) and while group.team_any(active), and give the Network "
                 "`active` as its last argument.");
  }
  return error("divergent barrier", tiles,
               "Every tile of a group must reach the same barriers and collectives.");
}

Report::Error Report::endless_wait(const Actor& actor, const Block* block,
                                   const Element& element) const {
  return error("deadlock", line(actor, "spins on " + name_of(block, element)),
               "No running tile changes it. Groups need not run at the same time, so one cannot "
               "wait for another.");
}

Report::Error Report::trap(const Actor& actor, const backend::Trap& trap,
                           bool in_stack_guard) const {
  const auto deed = [&](const std::string& what) {
    return line(actor, what + (actor.site.line == 0 ? "" : ", after its access"));
  };
  if (trap.kind == backend::Trap::Kind::division) {
    return error("division by zero", deed("divides an integer by zero"),
                 "Test the divisor first. The lowest integer divided by -1 fails likewise.");
  }
  if (in_stack_guard) {
    return error("stack overflow", deed("needs more than 1 MiB of stack"),
                 "Recurse less deeply, and keep large arrays in the scratchpad or a buffer.");
  }
  return error("invalid address", deed(concat("follows a pointer to ", trap.address)),
               "Reach memory through views, whose accesses are checked.");
}

}  // namespace smalt::emu
