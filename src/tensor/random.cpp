// Drawing random numbers, directly or in a graph.
#include "smalt/graph.hpp"
#include "tensor/operators.hpp"
#include "tensor/planning.hpp"

namespace smalt::tensor {
namespace {

// One stream's part in a graph. Each replay draws on from where the stream then stands.
struct ReplayedStream {
  Buffer<RandomStream> origin;
  u64 blocks = 0;

  static ReplayedStream& of(Recorder& recorder, const Queue& queue, RandomStream& stream) {
    std::shared_ptr<void>& attached = recorder.attachment(&stream);
    if (!attached) {
      const Recorder::Pause pause;
      const auto made = std::make_shared<ReplayedStream>(
          ReplayedStream{Buffer<RandomStream>(queue, std::span(&stream, 1))});
      recorder.before_each_replay([made, &stream](const Queue& on) {
        on.upload(made->origin.data(), &stream, sizeof stream);
        stream.first_block += made->blocks;
      });
      attached = made;
    }
    return *static_cast<ReplayedStream*>(attached.get());
  }
};

// Gives a kernel its blocks of the stream.
template <class Kernel>
void take_blocks(const Queue& queue, RandomStream& stream, i64 blocks, Kernel& kernel) {
  kernel.stream = stream;
  if (Recorder* recorder = Recorder::current()) {
    ReplayedStream& replayed = ReplayedStream::of(*recorder, queue, stream);
    kernel.origin = replayed.origin.view();
    kernel.stream.first_block = replayed.blocks;
    replayed.blocks += blocks;
  }
  stream.first_block += blocks;
}

}  // namespace

void draw(const Queue& queue, RandomStream& stream, const Tensor& result, u64 parameter) {
  require_type(queue, result.dtype);
  const auto launch = [&]<class T>(T) {
    const i64 blocks = ceil_div(result.count(), Random<T>::kPerBlock);
    Random<T> kernel{.values = result.view<T>(), .parameter = parameter};
    take_blocks(queue, stream, blocks, kernel);
    const i64 batch = is_serial(queue) ? kSerialRun / Random<T>::kPerBlock : 1;
    launch_items(queue, kernel, ceil_div(blocks, batch), 100 * batch);
  };
  result.dtype == DType::boolean ? launch(u8{}) : with_compute_type(result.dtype, launch);
}

void reserve_draws(const Queue& queue, RandomStream& stream, const Tensor& mark, i64 count) {
  MarkStream kernel{mark.view<i64>().as<RandomStream>()};
  take_blocks(queue, stream, ceil_div(count, Random<float>::kPerBlock), kernel);
  queue.launch(kernel, {});
}

}  // namespace smalt::tensor
