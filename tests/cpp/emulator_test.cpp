// The emulator's checks on buffers that only C++ can make: fresh, freed, and wrongly described.
// tests/python/test_emulator.py has the bugs that live in a kernel's own source.
#include "smalt/emulator.hpp"

#include "smalt/buffer.hpp"
#include "smalt/error.hpp"
#include "support.hpp"

namespace smalt::testing {
namespace {

struct Arguments {
  View<const int> from;
  View<int> to;
};

const Kernel kCopy({.name = "Copy", .type = "Copy", .source = R"(#line 1 "copy.hpp"
struct Copy {
  smalt::View<const int> from;
  smalt::View<int> to;
  void operator()(smalt::Group& group) const {
    for (const auto i : group.items(from.size())) {
      const int value = from[i];
      to[i] = value;
    }
  }
};
)"});

class Emulated : public ::testing::Test {
 protected:
  void SetUp() override { emulator_.configure({.columns = 3, .rows = 2}); }
  void TearDown() override {
    // Whatever went wrong before, the device still works.
    const Buffer<int> target(queue_, 10);
    copy(ones_.view(), target.view());
    EXPECT_EQ(target.to_host(), std::vector<int>(10, 1));
    emulator_.configure(previous_);
  }

  void copy(View<const int> from, View<int> to) const {
    queue_.launch(kCopy, Arguments{from, to}, {.groups = 2});
  }

  std::string error_of_copy(View<const int> from, View<int> to) const {
    try {
      copy(from, to);
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    return "";
  }

  Queue queue_ = Device("emu").queue();
  Emulator& emulator_ = *queue_.device().extension<Emulator>();
  EmulatorSettings previous_ = emulator_.settings();
  Buffer<int> ones_{queue_, std::vector<int>(10, 1)};
  Buffer<int> fresh_{queue_, 10};
};

TEST_F(Emulated, UseAfterFreeIsLocatedEvenAfterANewAllocation) {
  const View<int> stale = Buffer<int>(queue_, 10).view();
  const Buffer<int> successor(queue_, 10);
  EXPECT_EQ(error_of_copy(ones_.view(), stale),
            "use after free in kernel Copy on emu:\n"
            "  tile (0, 0) of group 0 accesses index 0 of the buffer of 40 bytes at byte 16 of the "
            "arguments\n"
            "    at copy.hpp:7\n"
            "  The buffer was freed before this launch.");
  EXPECT_TRUE(throws<std::runtime_error>([&] { queue_.fill(stale.data(), 0, 4); }, "after free"));
}

TEST_F(Emulated, OneUnwrittenByteIsFoundThroughACopy) {
  queue_.fill(fresh_.data(), 0, 7 * 4 + 3);
  queue_.fill(fresh_.data() + 8, 0, 2 * 4);
  const Buffer<int> second = Buffer<int>::zeros(queue_, 10);
  queue_.copy(second.data(), fresh_.data(), second.bytes());
  EXPECT_EQ(error_of_copy(second.view(), fresh_.view()),
            "read of uninitialised memory in kernel Copy on emu:\n"
            "  tile (1, 0) of group 1 reads index 7 of the buffer of 40 bytes at byte 0 of the "
            "arguments\n"
            "    at copy.hpp:6\n"
            "  Nothing has written it since the buffer was allocated.");
  queue_.fill(reinterpret_cast<u8*>(second.data()) + 31, 0, 1);
  EXPECT_EQ(error_of_copy(second.view(), fresh_.view()), "");
}

TEST_F(Emulated, AViewLongerThanItsBufferIsOutOfBounds) {
  const std::string error = error_of_copy(ones_.view(), {fresh_.data() + 1, 10});
  EXPECT_TRUE(error.starts_with("out-of-bounds access")) << error;
  EXPECT_NE(error.find("tile (0, 1) of group 1 accesses index 9 "), std::string::npos) << error;
  EXPECT_TRUE(
      throws<std::runtime_error>([&] { queue_.fill(fresh_.data(), 0, 41); }, "out-of-bounds"));
}

TEST_F(Emulated, HostMemoryIsOutOfReach) {
  std::vector<int> host(10);
  EXPECT_TRUE(error_of_copy(ones_.view(), {host.data(), 10}).starts_with("invalid address"));
}

TEST_F(Emulated, AMisalignedViewIsRefused) {
  const View<int> shifted = fresh_.view().as<u8>().slice(2, 36).as<int>();
  EXPECT_TRUE(error_of_copy(ones_.view().slice(0, 9), shifted).starts_with("misaligned access"));
}

TEST_F(Emulated, OverlappingViewsRace) {
  EXPECT_TRUE(
      error_of_copy(ones_.view().slice(0, 9), ones_.view().slice(1, 9)).starts_with("data race"));
}

}  // namespace
}  // namespace smalt::testing
