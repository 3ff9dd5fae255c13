// PyTorch's capture of a CUDA graph. Its own tensors bring the captured stream with them, and this
// gives it to work that has none of those.
#include "array.hpp"
#include "smalt/error.hpp"

namespace smalt::python {

std::optional<Queue> captured_by_pytorch() {
  static const nb::handle kName = PyUnicode_InternFromString("torch.cuda");
  const nb::handle cuda = PyDict_GetItem(PyImport_GetModuleDict(), kName.ptr());
  if (!cuda.is_valid()) return std::nullopt;
  const nb::object is_initialized = nb::getattr(cuda, "is_initialized", nb::none());
  if (is_initialized.is_none() || !nb::cast<bool>(is_initialized())) return std::nullopt;
  // The default stream is never captured, and asking would give this thread a context.
  const nb::object handle = cuda.attr("torch").attr("_C").attr("_cuda_getCurrentRawStream")(-1);
  if (nb::cast<std::uintptr_t>(handle) == 0 ||
      !nb::cast<bool>(cuda.attr("is_current_stream_capturing")())) {
    return std::nullopt;
  }
  const nb::object stream = cuda.attr("current_stream")();
  return Device(concat("cuda:", nb::cast<int>(stream.attr("device_index"))))
      .adopt_queue(nb::cast<std::uintptr_t>(stream.attr("cuda_stream")));
}

std::optional<Queue> captured_by_pytorch(Device device) {
  if (!device.name().starts_with("cuda")) return std::nullopt;
  std::optional<Queue> captured = captured_by_pytorch();
  return captured && captured->device() == device ? captured : std::nullopt;
}

void refuse_if_pytorch_captures(std::string_view reason) {
  if (!captured_by_pytorch()) return;
  throw std::runtime_error(concat("this cannot be captured in a CUDA graph, because ", reason));
}

Array joining_capture(Array array) {
  if (!array.queue) return array;
  if (auto captured = captured_by_pytorch(array.queue->device())) array.queue = std::move(captured);
  return array;
}

namespace {

const Bindings kCaptureBindings([](nb::module_& module) {
  module.def(
      "joining_capture",
      [](nb::typed<nb::object, Array> given) -> nb::typed<nb::object, Array> {
        const Array& array = nb::cast<const Array&>(given);
        if (!array.queue || !captured_by_pytorch(array.queue->device())) return given;
        return nb::cast(joining_capture(array));
      },
      nb::arg("array"));
});

}  // namespace
}  // namespace smalt::python
