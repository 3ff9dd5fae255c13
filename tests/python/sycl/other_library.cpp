// Stands in for PyTorch or dpnp: it owns SYCL queues and memory, and gives them slow work.
#include <sycl/sycl.hpp>

extern "C" {

sycl::queue* make_queue(bool in_order, bool own_context) {
  const sycl::device device(sycl::cpu_selector_v);
  const sycl::context context =
      own_context ? sycl::context(device) : sycl::queue(device).get_context();
  if (!in_order) return new sycl::queue(context, device);
  return new sycl::queue(context, device, sycl::property::queue::in_order{});
}

void* allocate(sycl::queue* queue, long bytes) { return sycl::malloc_shared(bytes, *queue); }

void wait_for(sycl::queue* queue) { queue->wait(); }

// Takes long enough that work which does not wait for it reads the old values.
void slow_copy(sycl::queue* queue, float* to, const float* from, long count) {
  queue->single_task([=] {
    for (volatile int delay = 0; delay < 200'000'000; delay = delay + 1) {
    }
    for (long i = 0; i < count; ++i) to[i] = from[i];
  });
}
}
