#include "readers.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  smalt::fuzz::ignore_warnings();
  smalt::fuzz::check_checkpoint({data, size});
  return 0;
}
