#include "backends/cuda/runtime/driver.hpp"

#include <pthread.h>

#include "smalt/backend/environment.hpp"
#include "smalt/error.hpp"

namespace smalt::cuda {
namespace {

bool forked = false;

Driver load_driver() {
  const backend::Library library("libcuda.so.1");
  Driver table{};
#define SMALT_STRING(name) #name
#define SMALT_LOAD(name) table.name = library.function<decltype(::name)>(SMALT_STRING(name));
  SMALT_CUDA_FUNCTIONS(SMALT_LOAD)
#undef SMALT_LOAD
#undef SMALT_STRING
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return table;
}

}  // namespace

const Driver& driver() {
  static const Driver table = load_driver();
  return table;
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().cuGetErrorString(result, &text);
  const std::string message = concat("CUDA could not ", action, ": ",
                                     text != nullptr ? text : "unknown error", " (", result, ")");
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(message);
  if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
    throw std::runtime_error(concat(
        "this cannot be captured in a CUDA graph, because it needs the host; keep its arrays "
        "on the GPU, and read results after a replay. ",
        message));
  }
  throw std::runtime_error(message);
}

CUcontext Context::handle() {
  if (forked) throw std::runtime_error(kForkedMessage);
  std::call_once(retained_, [&] {
    check(driver().cuDevicePrimaryCtxRetain(&handle_, device_), "open the device");
  });
  return handle_;
}

Context::Scope::Scope(Context& context) {
  CUcontext wanted = context.handle();
  CUcontext current = nullptr;
  check(driver().cuCtxGetCurrent(&current), "read the current context");
  if (current == wanted) return;
  check(driver().cuCtxSetCurrent(wanted), "select the device");
  to_restore_ = current;
}

Context::Scope::~Scope() {
  if (to_restore_) driver().cuCtxSetCurrent(*to_restore_);
}

}  // namespace smalt::cuda
