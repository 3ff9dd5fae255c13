// Each kernel has one bug, which `fixed` mends. The tests find the marked lines by their comments.
#include <smalt/kernel.hpp>

using namespace smalt;

struct PastTheEnd {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    for (const i64 i : group.items(data.size() + !fixed)) {
      data[i] = 1;  // past the end
    }
  }
};

struct BeforeTheStart {
  View<const int> data;
  bool fixed;
  void operator()(Group& group) const {
    const int value = data[group.rank() - !fixed];  // before the start
    group.sum(value);
  }
};

struct PastASlice {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    if (group.index() > 0) return;
    for (const int i : group.each(fixed ? 4 : 5)) data.slice(8, 4)[i] = 1;  // past a slice
  }
};

struct SliceOfTheNextArray {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    const View<int> first = group.scratch<int>(4 * group.size());  // first array
    group.scratch<int>(4);
    first.slice(4 * (group.rank() + !fixed), 4)[0] = 1;  // slice too far
  }
};

struct UninitialisedScratch {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    const View<int> counts = group.scratch<int>(4);  // counts
    // What one group leaves in the scratchpad is of no use to the next.
    for (const int i : group.each(fixed || group.index() == 0 ? 4 : 3)) counts[i] = 0;
    group.barrier();
    if (group.rank() == 5) group.atomic_add(counts, 3, 1);  // uninitialised
  }
};

struct ScratchOverflow {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    group.scratch<u8>(1);
    group.scratch<float>(fixed ? group.scratch_capacity<float>() : 1021);  // overflow
  }
};

// In rank order the reader comes first, and meets memory that nobody has written yet.
struct ReadBeforeWrite {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    const View<int> cell = group.scratch<int>(1);  // cell
    if (group.rank() == 4) cell[0] = 1;            // late write
    if (fixed) group.barrier();
    if (group.rank() == 1) group.atomic_add(data, 0, cell[0]);  // early read
  }
};

// In rank order this one gives the right answer.
struct ReadAfterWrite {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    if (group.index() > 0) return;
    if (group.rank() == 1) data[7] = 1;  // early write
    if (fixed) group.max(0);
    if (group.rank() == 4) data[8] = data[7];  // late read
  }
};

struct WritesOfOneValue {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    if (group.index() > 0 || group.rank() < 4) return;
    if (fixed) {
      group.atomic_max(data, 2, 1);
    } else {
      data[2] = 1;  // same value
    }
  }
};

struct BetweenGroups {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    if (group.index() == 0 && group.rank() == 2) data[3] = 1;  // one group
    group.barrier();
    if (group.index() == !fixed * 2 && group.rank() == 2) data[4] = data[3];  // another group
  }
};

struct AtomicAndRead {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    if (group.index() > 0) return;
    if (group.rank() == 3) group.atomic_add(data, 5, 1);  // atomic
    if (fixed) group.barrier();
    if (group.rank() == 0) data[6] = data[5];  // plain read
  }
};

// The writer was also the cell's first reader, and an atomic orders nothing.
struct WriteAfterSharedRead {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    if (group.index() > 0) return;
    int seen = 0;
    if (group.rank() < 2) seen = data[9];  // shared read
    group.atomic_add(data, 0, seen);
    if (fixed) group.barrier();
    if (group.rank() == 0) data[9] = 1;  // write after
  }
};

struct OverlappingWidths {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    if (group.index() > 0) return;
    if (group.rank() == 0) data.as<double>()[1] = 1;            // wide
    if (group.rank() == 1) data.as<u8>()[fixed ? 16 : 15] = 1;  // narrow
    if (group.rank() == 2) data.as<u8>()[17] = data.as<u16>()[10];
  }
};

// The variable holds a value from before the barrier, so that is when it was read.
struct ReadIntoAuto {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    if (group.index() > 0) return;
    const auto held = data[group.rank() == 5 ? 1 : 20];  // held
    if (fixed) group.barrier();
    if (group.rank() == 2) data[1] = 1;  // overwritten
    group.barrier();
    group.atomic_add(data, 0, held);
  }
};

struct EarlyReturn {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    if (!fixed && group.rank() == 4) return;
    group.barrier();  // not reached by all
  }
};

struct TwoBarriers {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    if (fixed || group.rank() < 5) {
      group.barrier();  // most wait here
    } else {
      group.sum(1);  // one waits here
    }
  }
};

// Tiles may wait for each other, since they take turns at atomics. Groups may not.
struct WaitsForAnotherGroup {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    if (group.index() == !fixed && group.rank() == 5) group.atomic_max(data, 0, 1);
    if (group.index() == 0 && group.rank() == 0) {
      while (group.atomic_add(data, 0, 0) == 0) {  // spin
      }
    }
  }
};

struct WaitsOnAPlainLoad {
  View<int> data;
  bool fixed;
  void operator()(Group& group) const {
    if (group.index() > 0) return;
    if (group.rank() == 5) data[0] = 1;  // flag
    if (fixed) group.barrier();
    const View<const int> flag = data;
    while (flag[0] == 0) {  // poll
    }
  }
};
