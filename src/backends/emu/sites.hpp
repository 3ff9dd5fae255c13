// Small numbers for source positions, so that one fits in a Stamp.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "backends/emu/shadow.hpp"
#include "smalt/kernel/target/emu_machine.hpp"

namespace smalt::emu {

// Kernels are never unloaded, so their file names last.
class Sites {
 public:
  SMALT_INLINE int number(target::Site site) {
    Recent& recent = recent_[(reinterpret_cast<u64>(site.file) + site.line) % recent_.size()];
    if (recent.file != site.file || recent.line != site.line) [[unlikely]] {
      recent = {site.file, site.line, search(site)};
    }
    return recent.number;
  }

  target::Site operator[](int number) const { return sites_[number]; }

  // Call only between launches: stamps of finished ones are never reported.
  void make_room() {
    if (sites_.size() > kCapacity / 2) *this = {};
  }

 private:
  static constexpr std::size_t kCapacity = 1 << kSiteBits;

  struct Recent {
    const char* file;
    int line;
    int number;
  };

  [[gnu::noinline]] int search(target::Site site) {
    int& number = numbers_[{site.file, site.line}];
    if (number == 0 && sites_.size() < kCapacity) {
      sites_.push_back(site);
      number = static_cast<int>(sites_.size()) - 1;
    }
    return number;
  }

  std::array<Recent, 1024> recent_{};
  std::map<std::pair<const void*, int>, int> numbers_;
  std::vector<target::Site> sites_{{"an unknown line", 0}};
};

}  // namespace smalt::emu
