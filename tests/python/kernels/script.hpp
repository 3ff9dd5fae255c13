// Makes the accesses that a script lists, so that tests can try many patterns with one compilation.
#include <smalt/kernel.hpp>

using namespace smalt;

struct Script {
  View<const int> steps;  // Rows of: group, epoch, rank, action, width in bytes, index.
  View<u8> memory;
  int epochs;

  template <class T>
  void perform(Group& group, int action, int index) const {
    const View<T> cells = memory.as<T>();
    if (action == 0) static_cast<void>(cells[index]);
    if (action == 1) cells[index] = 1;
    if constexpr (sizeof(T) >= 4) {
      if (action == 2) group.atomic_add(cells, index, 1);
    }
  }

  void operator()(Group& group) const {
    for (int epoch = 0; epoch < epochs; ++epoch) {
      for (i64 first = 0; first < steps.size(); first += 6) {
        const View<const int> step = steps.slice(first, 6);
        if (step[0] != group.index() || step[1] != epoch || step[2] != group.rank()) continue;
        if (step[4] == 1) perform<u8>(group, step[3], step[5]);
        if (step[4] == 2) perform<u16>(group, step[3], step[5]);
        if (step[4] == 4) perform<u32>(group, step[3], step[5]);
        if (step[4] == 8) perform<u64>(group, step[3], step[5]);
      }
      group.barrier();
    }
  }
};
