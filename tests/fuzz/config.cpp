#include <array>
#include <random>

#include "nn/trainer.hpp"
#include "readers.hpp"

// NOLINTBEGIN(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t capacity);

// Changing bytes nearly always breaks the syntax, so half the time this changes a whole value.
extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t capacity,
                                               unsigned seed) {
  static constexpr std::array kValues{"0",
                                      "1",
                                      "2",
                                      "3",
                                      "7",
                                      "8",
                                      "-1",
                                      "31",
                                      "32",
                                      "33",
                                      "128",
                                      "4096",
                                      "65536",
                                      "2147483647",
                                      "2147483648",
                                      "4294967296",
                                      "1e-45",
                                      "1e-30",
                                      "0.5",
                                      "1.0000001",
                                      "1e10",
                                      "3e38",
                                      "-3e38",
                                      "1e300",
                                      "null",
                                      "true",
                                      "[]",
                                      "{}",
                                      "[{},{}]",
                                      R"("Composite")",
                                      R"("Empty")",
                                      R"("NRC")",
                                      R"("TiledGrid")",
                                      R"("DenseGrid")",
                                      R"("Sum")",
                                      R"("Nearest")",
                                      R"("Rng")",
                                      R"("Adam")"};
  std::minstd_rand random(seed);
  std::string text(data, size);
  const std::size_t colon = text.find(':', random() % (size + 1));
  const std::size_t end = text.find_first_of(",{}[", colon);
  if (random() % 2 == 0 || end == std::string::npos) return LLVMFuzzerMutate(data, size, capacity);
  text.replace(colon + 1, end - colon - 1, kValues.at(random() % kValues.size()));
  return text.copy(data, capacity);
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace smalt;
  constexpr i64 kLargestModel = 256 << 10;
  fuzz::ignore_warnings();
  try {
    // A valid config may ask for gigabytes. This reads all of it, but allocates little.
    const nn::Trainer small(fuzz::kInputs, fuzz::kOutputs, nn::Config::parse_whole({data, size}),
                            {.device = "cpu"}, kLargestModel);
  } catch (const std::invalid_argument&) {
    return 0;
  }
  fuzz::check_config({data, size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
