#include <thread>

#include "cuda_support.hpp"
#include "kernels/all.hpp"
#include "smalt/backend/threads.hpp"
#include "smalt/interrupt.hpp"

namespace smalt::testing {
namespace {

using PortableOnCuda = CompileTest;
SMALT_FOR_EVERY_GPU(PortableOnCuda);

TEST_P(PortableOnCuda, EveryKernelCompiles) {
  std::vector<const Kernel*> kernels;
  PortableKernels::for_each([&]<class Arguments> { kernels.push_back(&kernel_of<Arguments>()); });
  backend::parallel_for(std::ssize(kernels), [&](i64 index) {
    EXPECT_FALSE(compile(kernels[index]->source()).cubin.empty());
  });
}

// What NVRTC refuses is nearly always refused by its front end, which is quick. So this has it
// check every kernel in a function that nothing calls, and for which it makes no code.
TEST_P(PortableOnCuda, EveryKernelIsValidSource) {
  const auto check = [](const std::string& source, const std::vector<std::string>& types) {
    KernelSource all = kernel_of<nn::AdamStep>().source();
    all.source += source + "\ninline void call_each(smalt::Group& group, void* any) {\n";
    for (const std::string& type : types)
      all.source += "(*static_cast<" + type + "*>(any))(group);\n";
    all.source += "}\n";
    compile(all);
  };
  std::vector<std::string> types;
  PortableKernels::for_each(
      [&]<class Arguments> { types.push_back(type_name(typeid(Arguments))); });
  EXPECT_NO_THROW(check("#include \"kernels/all.hpp\"", types));
  const std::string faulty =
      "template <class T> void helper(T x) { x.absent(); }\n"
      "template <class T> struct Faulty { void operator()(smalt::Group&) const { helper(T{}); } };";
  EXPECT_TRUE(throws<std::runtime_error>([&] { check(faulty, {"Faulty<int>"}); }, "class type"));
}

TEST_P(PortableOnCuda, TheWholeLanguageCompiles) {
  const std::string source = R"(
    using namespace smalt;
    struct Everything {
      View<float> reals;
      View<i64> wide;
      Matrix matrix;
      void operator()(Group& group) const {
        const View<double> shared = group.scratch<double>(group.scratch_capacity<double>());
        for (const i64 i : group.each(shared.size())) shared[i] = exp(double{reals[i]});
        group.barrier();
        const double total = group.sum(shared[0]) + group.exclusive_sum(group.rank());
        for (const i64 i : group.items(reals.size())) {
          group.atomic_add(reals, i, group.max(tanh(matrix.load(i, 0))));
          group.atomic_add(wide, i, group.atomic_min(wide, 0, 1));
          group.atomic_compare_exchange(wide, 1, 2, group.atomic_max(wide, 0, 1));
          matrix.store(i, 1, fma(float(total), 2.F, 1.F));
        }
      }
    };)";
  EXPECT_EQ(spilled_bytes(
                compiler(gpu()).compile({.name = "all", .type = "Everything", .source = source})),
            0);
}

TEST_P(PortableOnCuda, AUsersHeadersAreReadOnceEach) {
  const KernelSource kernel{
      .name = "parts",
      .type = "Parts",
      .source = "#include <user/1.hpp>\n#include <user/0.hpp>",
      .headers = {{"user/0.hpp", "#line 1 \"caf\\351.hpp\"\n#pragma once\nstruct Part {};\n"},
                  {"user/1.hpp",
                   "#include <user/0.hpp>\n"
                   "struct Parts : Part { void operator()(smalt::Group&) const {} };\n"}},
  };
  EXPECT_FALSE(compile(kernel).cubin.empty());
}

TEST_P(PortableOnCuda, AnInterruptEndsACompile) {
  const std::string version = compiler(kTuring).version();
  if (version.starts_with("12.") && std::stoi(version.substr(3)) < 8) {
    GTEST_SKIP() << "NVRTC " << version << " cannot be cancelled";
  }
  const InterruptScope scope([](void* /*context*/) { throw std::range_error("interrupted"); });
  check_interrupt();  // Starts the clock.
  std::this_thread::sleep_for(std::chrono::milliseconds(110));
  EXPECT_THROW(compiler(gpu()).compile(kernel_of<nn::AdamStep>().source()), std::range_error);
}

TEST_P(PortableOnCuda, ErrorsNameTheFileAndLine) {
  const KernelSource broken{
      .name = "broken", .type = "int", .source = "#line 7 \"a.hpp\"\nnope x;"};
  EXPECT_TRUE(throws<std::runtime_error>([&] { compile(broken); }, "a.hpp(7)"));
}

}  // namespace
}  // namespace smalt::testing
