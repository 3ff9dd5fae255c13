// Plans scans, sorts, selections and searches, and finds the places of extremes.
#include "tensor/order.hpp"

#include <bit>

#include "kernels/tensor/order.hpp"
#include "kernels/tensor/sort.hpp"
#include "tensor/choice.hpp"
#include "tensor/elements.hpp"
#include "tensor/indexing.hpp"

namespace smalt::tensor {
namespace {

template <class T>
void scan_in_chunks(const Queue& queue, Scan<T> kernel) {
  const i64 chunks = ceil_div(kernel.length, kernel.chunk);
  const i64 items = kernel.values.size() / kernel.length * chunks;
  const i64 cost = 4 * kernel.values.size() / items;
  const Buffer<T> totals(queue, chunks > 1 ? items : 0);
  kernel.totals = totals.view();
  if (chunks > 1) {
    Scan<T> part = kernel;
    part.results = {};
    launch_items(queue, part, items, cost);
    part.values = part.results = totals.view();
    part.length = chunks;
    scan_in_chunks(queue, part);
  }
  launch_items(queue, kernel, items, cost);
}

// Puts the lines of a tensor in order, as far as is asked.
template <class Key>
class Sorter {
 public:
  using Entry = SortEntry<Key>;

  Sorter(const Queue& queue, const Tensor& x, int dim, bool descending)
      : queue_(queue),
        device_(queue.device().info()),
        dim_(dim),
        dense_(densely(queue, x.transposed(dim, x.rank() - 1), x.dtype)),
        length_(x.sizes[dim]),
        lines_(x.count() / length_) {
    const int bytes = size_of(x.dtype);
    const Key sign = Key{1} << (8 * bytes - 1);
    const int fraction_bits = x.dtype == DType::float16    ? 10
                              : x.dtype == DType::bfloat16 ? 7
                              : x.dtype == DType::float32  ? 23
                                                           : 52;
    keys_ = {dense_.data,
             x.count(),
             length_,
             bytes,
             x.dtype < DType::uint8 ? sign : 0,
             is_floating(x.dtype) ? sign - (Key{1} << fraction_bits) : 0,
             descending ? 2 * sign - 1 : 0};
  }

  Tensor first(i64 count) const {
    constexpr i64 kWorthSelecting = 128;
    if (length_ < kWorthSelecting || length_ < 2 * count) {
      return sorted(keys_, entries(length_)).narrowed(dim_, 0, count);
    }
    // A few long lines are divided among groups, whose choices are then sorted together.
    const i64 parts = std::clamp<i64>(length_ / std::max<i64>(kShortestPart, 16 * count), 1,
                                      ceil_div(i64{device_.compute_units}, lines_));
    const Tensor chosen = entries(parts * count);
    choose(chosen, parts, count, {});
    return sorted({}, chosen).narrowed(dim_, 0, count);
  }

  // One group takes a whole line, so a GPU is better off sorting a few long ones, or short ones.
  bool should_select() const {
    return length_ < i64{1} << 31 && length_ > (is_serial(queue_) ? 32 : 256) &&
           (!device_.throughput.needs_many_members() || length_ < lines_ * 64 * kShortestPart);
  }

  Tensor ranked(const Tensor& ranks) const {
    const Tensor lines = densely(queue_, ranks.transposed(dim_, ranks.rank() - 1), DType::int64);
    const Tensor chosen = entries(1);
    choose(chosen, 1, 1, lines.view<i64>());
    return origins_in(chosen);
  }

 private:
  static constexpr i64 kShortestPart = 4096;

  // Each is a pair of words.
  Tensor entries(i64 length) const {
    Dims sizes = dense_.sizes;
    sizes[sizes.size() - 1] = 2 * length;
    return Tensor::empty(queue_, dtype_of<Key>, sizes);
  }

  static View<Entry> view_of(const Tensor& pairs) { return pairs.view<Key>().template as<Entry>(); }

  Tensor origins_in(Tensor pairs) const {
    const int last = pairs.rank() - 1;
    pairs.sizes[last] /= 2;
    pairs.strides[last] = 2;
    return pairs.transposed(dim_, last);
  }

  void choose(const Tensor& chosen, i64 parts, i64 count, View<const i64> ranks) const {
    const i64 part = length_ / parts;
    if (part >= i64{1} << 31) {
      throw std::invalid_argument(concat("cannot select from lines of ", length_, "; split them"));
    }
    const int digit_bits =
        part >= 2 * kShortestPart && device_.scratchpad_bytes >= 16 << 10 ? 11 : 8;
    const i64 tasks = lines_ * parts;
    queue_.launch(Select<Key>{keys_, view_of(chosen), ranks, parts, count, digit_bits,
                              static_cast<int>(std::bit_width(static_cast<u64>(length_)))},
                  {groups_for(tasks, 16 * part),
                   static_cast<int>(
                       std::clamp<i64>(part / (tasks > device_.compute_units ? 32 : 8), 32, 1024)),
                   i64{sizeof(i32)} << digit_bits});
  }

  i64 groups_for(i64 tasks, i64 cost) const {
    const Throughput& throughput = device_.throughput;
    return std::min({tasks, 1 + tasks * cost / std::max<i64>(throughput.least_group_work, 1),
                     i64{device_.compute_units} * throughput.groups_per_unit});
  }

  static LaunchShape shape_for_tiles(i64 groups, i64 tile) {
    return {groups, static_cast<int>(std::max<i64>(tile / BitonicTile<Key>::kHeld, 32)),
            tile * i64{sizeof(Entry)}};
  }

  // Sorts parts of the lines, and returns their width.
  i64 sort_by_network(const SortKeys<Key>& keys, const Tensor& pairs, i64 length) const {
    const i64 capacity =
        std::bit_floor(std::min<i64>(device_.scratchpad_bytes, 32 << 10) / sizeof(Entry));
    const auto power_above = [](i64 count) { return static_cast<i64>(std::bit_ceil<u64>(count)); };
    // A network does more work than merging, which only a CPU can afford to do in small steps.
    const i64 width = std::min(power_above(length), is_serial(queue_) ? 16 : capacity);
    const i64 slots = lines_ * round_up(length, width);
    const i64 tile = std::max<i64>(
        {width, std::min({power_above(slots), capacity, i64{1024}}), BitonicTile<Key>::kHeld});
    queue_.launch(SortParts<Key>{keys, view_of(pairs), length, static_cast<int>(width),
                                 static_cast<int>(tile)},
                  shape_for_tiles(groups_for(ceil_div(slots, tile), 32 * tile), tile));
    return width;
  }

  i64 sort_by_digits(const Tensor& pairs, const Tensor& spare) const {
    constexpr i64 kWidth = 1 << 16;  // Two of these stay in a core's cache.
    launch_items(queue_, SortByDigits<Key>{keys_, view_of(pairs), view_of(spare), kWidth},
                 lines_ * ceil_div(length_, kWidth), 32 * std::min(length_, kWidth));
    return kWidth;
  }

  Tensor sorted(const SortKeys<Key>& keys, Tensor pairs) const {
    const i64 length = pairs.count() / 2 / lines_;
    const bool by_digits = is_serial(queue_) && keys.size > 0;
    Tensor spare = by_digits ? entries(length) : pairs;
    const i64 width =
        by_digits ? sort_by_digits(pairs, spare) : sort_by_network(keys, pairs, length);
    if (!by_digits && width < length) spare = entries(length);
    for (i64 done = width; done < length; done *= 2) {
      const i64 chunk = is_serial(queue_) ? std::min<i64>(2 * done, 1024) : width;
      queue_.launch(
          Merge<Key>{view_of(pairs), view_of(spare), length, done, static_cast<int>(chunk)},
          shape_for_tiles(groups_for(lines_ * ceil_div(length, chunk), 8 * chunk), chunk));
      std::swap(pairs, spare);
    }
    return origins_in(pairs);
  }

  const Queue& queue_;
  const DeviceInfo& device_;
  int dim_;
  Tensor dense_;
  i64 length_;
  i64 lines_;
  SortKeys<Key> keys_;
};

template <class Body>
void with_sorter(const Queue& queue, const Tensor& x, int dim, bool descending, const Body& body) {
  if (size_of(x.dtype) == 8) return body(Sorter<u64>(queue, x, dim, descending));
  if (x.sizes[dim] >= i64{1} << 32) {
    return body(Sorter<u64>(queue,
                            densely(queue, x, is_floating(x.dtype) ? DType::float64 : DType::int64),
                            dim, descending));
  }
  body(Sorter<u32>(queue, x, dim, descending));
}

// On a CPU, if the dimensions that `wanted` lacks are neighbours.
bool find_first_places(const Queue& queue, Tensor positions, Tensor x, Tensor wanted) {
  int end = x.rank();
  while (end > 0 && wanted.sizes[end - 1] == x.sizes[end - 1]) --end;
  int begin = end;
  while (begin > 0 && wanted.sizes[begin - 1] == 1) --begin;
  i64 inner = x.sizes.product(end);
  if (x.sizes.product(0, begin) * inner != wanted.count()) return false;
  if (end == 0) inner = 1;
  if (inner > 1 && x.strides[end - 1] == 1 && x.sizes.product(begin, end - 1) == 1) {
    for (Tensor* each : {&positions, &x, &wanted}) *each = each->transposed(end - 1, x.rank() - 1);
    inner = 1;
  }
  const DType type = compute_type(x.dtype);
  const Tensor lines = densely(queue, x, type);
  const Tensor values = densely(queue, wanted, type);
  const Staged places(queue, positions, DType::int64);
  with_compute_type(type, [&]<class T>(T) {
    const FindFirst<T> kernel{lines.view<T>(), values.view<T>(), places->view<i64>(), inner};
    launch_items(queue, kernel, kernel.items(), x.count() / kernel.items());
  });
  places.finish();
  return true;
}

}  // namespace

void scan(const Queue& queue, Fold fold, const Tensor& result, const Tensor& x, int dim,
          bool logarithms) {
  if (result.count() == 0) return;
  // Large logarithms in float32 would lose the small differences that their gradients need.
  const bool widens = logarithms && queue.device().info().has_float64;
  const Staged results(queue, result, widens ? DType::float64 : compute_type(result.dtype));
  const bool is_ready = x.is_dense() && x.dtype == results->dtype;
  if (!is_ready) copy(queue, *results, x);
  const i64 inner = result.sizes.product(dim + 1);
  // Chunks bound the length of a float sum. Along columns, the rows of one must stay in a cache.
  const i64 chunk = is_serial(queue) && inner > 1                      ? 8
                    : is_serial(queue) && !is_floating(results->dtype) ? 4096
                    : is_serial(queue) || x.sizes[dim] <= 64           ? 64
                                                                       : 16;
  with_compute_type(results->dtype, [&]<class T>(T) {
    scan_in_chunks<T>(queue, {(is_ready ? x : *results).view<T>(),
                              results->view<T>(),
                              {},
                              result.sizes[dim],
                              inner,
                              chunk,
                              fold,
                              logarithms});
  });
  results.finish();
}

void running_extreme(const Queue& queue, Fold fold, const Tensor& values, const Tensor& places,
                     const Tensor& x, int dim) {
  if (x.count() == 0) return;
  if (TunedTensors* tuned = serial_kernels(queue)) {
    const DType type = compute_type(x.dtype);
    const Staged extremes(queue, values, type);
    const Staged found(queue, places, DType::int64);
    if (tuned->running_extreme(queue, fold, *extremes, *found, densely(queue, x, type), dim)) {
      extremes.finish();
      return found.finish();
    }
  }
  scan(queue, fold, values, x, dim);
  const Tensor is_reached = Tensor::empty(queue, DType::boolean, x.sizes);
  map<Same>(queue, is_reached, x, values);
  Dims steps = Dims::filled(x.rank(), 0);
  steps[dim] = 1;
  map<Multiply>(queue, places, is_reached, Input::positions(x.sizes, steps));
  scan(queue, Fold::maximum, places, places, dim);
}

void sort(const Queue& queue, const Tensor& origins, const Tensor& x, int dim, bool descending) {
  if (origins.count() == 0) return;
  with_sorter(queue, x, dim, descending,
              [&](const auto& sorter) { copy(queue, origins, sorter.first(origins.sizes[dim])); });
}

void select(const Queue& queue, const Tensor& origins, const Tensor& x, int dim,
            const Input& ranks) {
  if (origins.count() == 0) return;
  const Tensor wanted = Tensor::empty(queue, DType::int64, origins.sizes);
  copy(queue, wanted, ranks);
  with_sorter(queue, x, dim, false, [&](const auto& sorter) {
    if (sorter.should_select()) return copy(queue, origins, sorter.ranked(wanted));
    gather(queue, origins, densely(queue, sorter.first(x.sizes[dim]), DType::int64),
           {{{wanted, dim}}});
  });
}

void find_extreme(const Queue& queue, Fold fold, const Tensor& values, const Tensor& positions,
                  const Tensor& x) {
  reduce(queue, fold, values, x);
  if (values.count() == 0) return;
  if (is_serial(queue) && find_first_places(queue, positions, x, values)) return;
  const Tensor is_extreme = Tensor::empty(queue, DType::boolean, x.sizes);
  map<Same>(queue, is_extreme, x, values);
  Dims reduced = x.sizes;
  for (int d = 0; d < x.rank(); ++d) reduced[d] = values.sizes[d] == 1 ? x.sizes[d] : 1;
  const Tensor order = Tensor::dense(nullptr, DType::int64, reduced);
  reduce<Where>(queue, Fold::minimum, positions, is_extreme,
                Input::positions(order.sizes, order.strides), order.count());
}

void search(const Queue& queue, const Tensor& counts, const Tensor& edges, const Tensor& values,
            bool passes_equal) {
  if (counts.count() == 0) return;
  const DType type = compute_type(edges.dtype);
  require_type(queue, type);
  const Tensor dense_edges = densely(queue, edges, type);
  const Tensor dense_values = densely(queue, values, type);
  const Staged found(queue, counts, DType::int64);
  TunedTensors* tuned = serial_kernels(queue, values.count());
  if (tuned != nullptr && tuned->search(queue, *found, dense_edges, dense_values, passes_equal)) {
    return found.finish();
  }
  const int last = edges.rank() - 1;
  with_compute_type(type, [&]<class T>(T) {
    launch_items(
        queue,
        Search<T>{dense_edges.view<T>(), dense_values.view<T>(), found->view<i64>(),
                  edges.sizes[last], values.count() / edges.sizes.product(0, last), passes_equal},
        values.count(), 64);
  });
  found.finish();
}

}  // namespace smalt::tensor
