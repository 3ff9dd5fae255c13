#include "nn/trainer.hpp"
#include "readers.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace smalt;
  constexpr i64 kLargestModel = 256 << 10;
  fuzz::ignore_warnings();
  try {
    // A valid config may ask for gigabytes. This reads all of it, but allocates little.
    const nn::Trainer small(fuzz::kInputs, fuzz::kOutputs, nn::Config::parse({data, size}),
                            {.device = "cpu"}, kLargestModel);
  } catch (const std::invalid_argument&) {
    return 0;
  }
  fuzz::check_config({data, size});
  return 0;
}
