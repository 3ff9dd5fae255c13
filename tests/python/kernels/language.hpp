// One kernel for each part of the language. Every device must agree with NumPy on them.
#include <smalt/kernel.hpp>

using namespace smalt;

struct Loops {
  View<int> by_items, by_tasks;  // by_tasks has rows of `width`.
  int width;
  void operator()(Group& group) const {
    for (const i64 i : group.items(by_items.size())) by_items[i] += 1;
    for (const i64 row : group.tasks(by_tasks.size() / width)) {
      for (const int column : group.each(width)) by_tasks[row * width + column] += 1;
    }
  }
};

struct ReverseRows {
  View<float> rows;
  int width;
  void operator()(Group& group) const {
    const View<u8> tags = group.scratch<u8>(3);  // Leaves the next array to be aligned.
    const View<double> row = group.scratch<double>(width);
    for (const int i : group.each(3)) tags[i] = 1;
    for (const i64 task : group.tasks(rows.size() / width)) {
      const View<float> own = rows.slice(task * width, width);
      for (const int i : group.each(width)) row[i] = own[i];
      group.barrier();
      for (const int i : group.each(width))
        own[i] = static_cast<float>(row[width - 1 - i] * tags[i % 3]);
      group.barrier();
    }
  }
};

// For each row: its sum, least, greatest and first greatest's index; and its running sums.
template <class T>
struct Collectives {
  View<const T> rows;
  View<T> summary, running;
  i64 width;

  struct Best {
    T value;
    i64 index;
  };

  void operator()(Group& group) const {
    for (const i64 task : group.tasks(rows.size() / width)) {
      const View<const T> row = rows.slice(task * width, width);
      T total = 0;
      T least = row[0];
      Best best{row[0], 0};
      for (i64 first = 0; first < width; first += group.size()) {
        const i64 i = first + group.rank();
        const T value = i < width ? row[i] : T{0};
        const T before = total + group.exclusive_sum(value);
        total += group.sum(value);
        if (i >= width) continue;
        running[task * width + i] = before;
        least = min(least, value);
        if (value > best.value) best = {value, i};
      }
      least = group.min(least);
      const T greatest = group.max(best.value);
      best = group.reduce(best, [](Best a, Best b) {
        return b.value > a.value || (b.value == a.value && b.index < a.index) ? b : a;
      });
      if (group.rank() != group.size() - 1) continue;
      summary[4 * task] = total;
      summary[4 * task + 1] = least;
      summary[4 * task + 2] = greatest;
      summary[4 * task + 3] = static_cast<T>(best.index);
    }
  }
};

// cells: a sum, a sum by way of the scratchpad, a count, a maximum, a minimum and an exclusive or.
template <class T>
struct Atomics {
  View<const T> values;
  View<T> cells, tickets;
  void operator()(Group& group) const {
    const View<T> shared = group.scratch<T>(1);
    if (group.rank() == 0) shared[0] = 0;
    group.barrier();
    for (const i64 i : group.items(values.size())) {
      group.atomic_add(cells, 0, values[i]);
      group.atomic_add(shared, 0, values[i]);
      tickets[i] = group.atomic_add(cells, 2, 1);
      if constexpr (T(0.5) == 0) {
        group.atomic_max(cells, 3, values[i]);
        group.atomic_min(cells, 4, values[i]);
        for (T expected = 0;;) {
          const T held = group.atomic_compare_exchange(cells, 5, expected, expected ^ values[i]);
          if (held == expected) break;
          expected = held;
        }
      }
    }
    group.barrier();
    if (group.rank() == 0) group.atomic_add(cells, 1, shared[0]);
  }
};

template <class From, class To>
struct Convert {
  View<const From> from;
  View<To> to;
  void operator()(Group& group) const {
    for (const i64 i : group.items(from.size())) to[i] = To(static_cast<float>(from[i]));
  }
};

template <class T>
struct Math {
  View<const T> x;
  View<T> out;
  void operator()(Group& group) const {
    for (const i64 i : group.items(x.size())) {
      const T v = x[i];
      const T results[] = {v * v - T(1), sqrt(v), T(1) / v, floor(v), ceil(v),       rint(v),
                           abs(-v),      exp(v),  exp2(v),  expm1(v), log(v),        log2(v),
                           log1p(v),     sin(v),  cos(v),   tanh(v),  pow(v, T(1.5))};
      i64 at = i;
      for (const T result : results) {
        out[at] = result;
        at += x.size();
      }
    }
  }
};

struct Scalars {
  bool flag;
  double wide;
  i8 tiny;
  Half half;
  View<double> out;
  BFloat16 brain;
  const unsigned int whole;
  i64 large = 0;
  float single{};
  void operator()(Group& group) const {
    const double all[] = {double(flag),  wide,          double(tiny),  double(half),
                          double(brain), double(whole), double(large), double(single)};
    for (const i64 i : group.items(8)) out[i] = all[i];
  }
};

// Each member reverses the row that `picks` names, if any, and adds one to the first value of that.
template <class T, int Count>
struct ReversePicked {
  View<const i32> picks;
  StridedView<const T, 2> from;
  StridedView<T, 2> to;
  void operator()(Group& group) const {
    for (const i64 i : group.padded_items(picks.size())) {
      const i32 row = i < picks.size() ? picks[i] : -1;
      const Floats<Count> loaded = load_row<Count>(group, from, row, row >= 0);
      Floats<Count> reversed;
      for (int c = 0; c < Count; ++c) reversed[c] = loaded[Count - 1 - c];
      store_row(group, to, i, reversed, i < picks.size());
      if (i < picks.size()) to(i, 0) = T(float(T(to(i, 0))) + 1);
    }
  }
};
