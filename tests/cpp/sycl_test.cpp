// The sycl back end's diagnoses and self-check, which need no SYCL.
#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>

#include "backends/sycl/linalg/matrix_unit.hpp"
#include "backends/sycl/runtime/diagnosis.hpp"
#include "smalt/error.hpp"

namespace smalt::intel {
namespace {

namespace fs = std::filesystem;

::testing::AssertionResult says(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos ? ::testing::AssertionSuccess()
                                              : ::testing::AssertionFailure() << text;
}

TEST(Diagnosis, FindsTheRenderNodesOfIntelGpus) {
  const fs::path root = fs::path(::testing::TempDir()) / concat("smalt-drm-", getpid());
  const auto add = [&](const char* node, const char* slot, const char* vendor, bool passed_in) {
    const fs::path card = root / "sys/devices" / slot;
    for (const fs::path& folder : {card, root / "sys/class/drm" / node, root / "dev/dri"}) {
      fs::create_directories(folder);
    }
    std::ofstream(card / "vendor") << vendor << "\n";
    fs::create_directory_symlink(card, root / "sys/class/drm" / node / "device");
    if (passed_in) std::ofstream(root / "dev/dri" / node) << "";
  };
  add("card0", "0000:00:02.0", "0x8086", true);
  add("renderD128", "0000:00:02.0", "0x8086", true);
  add("renderD129", "0000:01:00.0", "0x10de", true);
  add("renderD130", "0000:03:00.0", "0x8086", true);
  add("renderD131", "0000:04:00.0", "0x8086", false);
  fs::permissions(root / "dev/dri/renderD130", fs::perms::none);

  const std::vector<RenderNode> nodes = find_render_nodes(root);
  fs::remove_all(root);
  ASSERT_EQ(nodes.size(), 2U);
  EXPECT_EQ(nodes[0].path.filename(), "renderD128");
  EXPECT_TRUE(nodes[0].permitted && !nodes[0].discrete);
  EXPECT_EQ(nodes[1].path.filename(), "renderD130");
  EXPECT_TRUE(nodes[1].discrete);
  EXPECT_EQ(nodes[1].permitted, geteuid() == 0);
  EXPECT_TRUE(find_render_nodes(root).empty());
}

TEST(Diagnosis, NamesTheGroupsToJoin) {
  const std::string text = explain_hidden_gpu({{"renderD128", true}, {"renderD129", false}});
  EXPECT_TRUE(says(text, "no permission to open the GPU at renderD129"));
  EXPECT_TRUE(says(text, "render and video groups"));
  EXPECT_FALSE(says(explain_hidden_gpu({{"renderD128", true}}), "permission"));
}

TEST(Diagnosis, TellsAnOlderRuntimeFromAMissingOne) {
  EXPECT_TRUE(says(explain_load_failure("x.so: undefined symbol: _ZN4sycl3_V15queue1fEv", "2025.3"),
                   "older SYCL runtime than Smalt's, 2025.3"));
}

TEST(Amx, TheTermsOfAnyTwoHalvesSumToTheirProduct) {
  for (const u16 other : {0x0000, 0x0001, 0x3c00, 0xbfff, 0x7bff, 0xfc00}) {
    for (u32 bits = 0; bits <= 0xffff; ++bits) {
      const auto own = static_cast<u16>(bits);
      double sum = 0;
      for (int term = 0; term < Amx::kTerms; ++term) {
        sum += double{bit_cast<BFloat16>(Amx::part(own, term, (term & 1) != 0))} *
               bit_cast<BFloat16>(Amx::part(other, term, (term & 2) != 0));
      }
      const double product = double{bit_cast<Half>(own)} * bit_cast<Half>(other);
      ASSERT_TRUE(sum == product || (std::isnan(sum) && std::isnan(product)))
          << own << " " << other;
    }
  }
}

// Takes ProbeArguments, and gives the sum of two operands as its only result.
Kernel fake_probe(const char* condition) {
  return Kernel({.name = "Fake",
                 .type = "Fake",
                 .source = concat(R"(#include "backends/sycl/linalg/probe.hpp"
      struct Fake : smalt::intel::ProbeArguments {
        void operator()(smalt::Group&) const {
          if ()",
                                  condition, ") results[0] = operands[0] + operands[1]; } };")});
}

TEST(SelfCheck, NoticesAFaultInOneType) {
  const Device cpu("cpu");
  const Kernel reference = fake_probe("true");
  EXPECT_EQ(self_check(cpu, fake_probe("1"), reference), std::nullopt);
  EXPECT_EQ(self_check(cpu, fake_probe("precision == smalt::DType::float16"), reference),
            "a product of bfloat16 tiles is wrong");
}

}  // namespace
}  // namespace smalt::intel
