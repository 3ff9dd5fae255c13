#include <smalt/kernel.hpp>

// Has a bug, on purpose.
struct Sum {
  smalt::View<const int> values;
  smalt::View<int> total;

  void operator()(smalt::Group& group) const {
    const int rank = group.rank();
    const auto partial = group.scratch<int>(group.size());
    partial[rank] = 0;
    for (const auto i : group.items(values.size())) partial[rank] += values[i];
    group.barrier();
    for (int step = 1; step < group.size(); step *= 2) {
      if (rank % (2 * step) == 0 && rank + step < group.size()) {
        partial[rank] += partial[rank + step];
      }
    }
    if (rank == 0) group.atomic_add(total, 0, partial[0]);
  }
};
