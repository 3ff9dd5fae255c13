// Plans gathers, scatters, the search for nonzeros, and embedding bags.
#include "tensor/indexing.hpp"

#include <numeric>

#include "tensor/choice.hpp"
#include "tensor/elements.hpp"

namespace smalt::tensor {
namespace {

// One launch of Indexed.
class Transferring {
 public:
  Transferring(const Queue& queue, const Tensor& indexed, const Tensor& plain,
               const Indices& indices)
      : queue_(queue), indices_(indices), unmoved_(indexed) {
    inputs_.reserve(indices.picks.size() + 1);
    inputs_.emplace_back(plain);
    unmoved_.sizes = plain.sizes;
    for (int d = 0; d < plain.rank(); ++d) unmoved_.strides[d] *= indexed.sizes[d] != 1;
    for (const auto& [index, dim, named_dim] : indices.picks) {
      if (broadcast(plain.sizes, index.sizes) != plain.sizes) {
        throw std::invalid_argument(
            concat("indices of shape ", index.sizes, " do not suit elements of ", plain.sizes));
      }
      unmoved_.strides[dim] = 0;
      inputs_.emplace_back(index.dtype == DType::int64 ? index
                                                       : densely(queue, index, DType::int64));
      bounds_.push_back({indexed.sizes[dim], indexed.strides[dim], named_dim});
      if (bounds_.size() > Indexing::kMostIndices) join_last_two();
    }
  }

  // Unless `ordered`, elements that collide race.
  void run(Transfer kind, Fold fold, bool ordered) {
    const bool computes = kind == Transfer::fold || kind == Transfer::add_atomically;
    if (!computes) widen_words();
    const Tensor& plain = inputs_[0].tensor;
    if (ordered && is_serial(queue_)) ordered = !collides_only_within_runs();
    Indexing task{.walk = Axes(plain.sizes, unmoved_, inputs_, ordered ? dims_in_order() : 0)
                              .walk(DType::int64, ordered),
                  .run = 1,
                  .lanes = 1,
                  .owners = ordered,
                  .transfer = kind,
                  .fold = fold,
                  .wraps = indices_.wraps,
                  .ignored = indices_.ignored};
    for (std::size_t k = 0; k < bounds_.size(); ++k) {
      task.bounds[k] = bounds_[k];
      task.walk.operands[0].extent += std::max<i64>(bounds_[k].size - 1, 0) * bounds_[k].stride;
    }
    const LaunchShape shape = divide(task, plain.count());
    const auto launch = [&]<class T>(T) { queue_.launch(Indexed<T>{task}, shape); };
    const std::optional<Watch> watch =
        indices_.complaint.text != nullptr ? std::optional<Watch>(queue_) : std::nullopt;
    if (watch) task.alarm = watch->alarm(indices_.complaint);
    if (computes) {
      with_compute_type(plain.dtype, launch);
    } else if (const int bytes = size_of(plain.dtype); bytes >= 4) {
      bytes == 4 ? launch(float{}) : launch(i64{});
    } else {
      bytes == 1 ? launch(u8{}) : launch(u16{});
    }
    if (watch) watch->finish();
  }

 private:
  // A kernel takes only so many indices, so two become one of offsets.
  void join_last_two() {
    const auto [one, other] = std::pair(bounds_.end()[-2], bounds_.back());
    Dims sizes = Dims::filled(std::max(unmoved_.rank(), 2), 1);
    Dims strides = sizes;
    Indices pair = indices_;
    pair.picks.clear();
    for (const int d : {1, 0}) {
      const Indexing::Bound& bound = d == 0 ? one : other;
      sizes[d] = bound.size;
      strides[d] = bound.stride;
      pair.picks.push_back({inputs_.back().tensor, d, static_cast<int>(bound.dim)});
      inputs_.pop_back();
      bounds_.pop_back();
    }
    const Tensor table = Tensor::empty(queue_, DType::int64, sizes);
    copy(queue_, table, Input::positions(sizes, strides));
    const Tensor offsets = Tensor::empty(queue_, DType::int64, unmoved_.sizes);
    gather(queue_, offsets.rank() < 2 ? offsets.with_unit(0) : offsets, table, pair);
    inputs_.emplace_back(offsets);
    bounds_.push_back({(one.size - 1) * one.stride + (other.size - 1) * other.stride + 1, 1, 0});
  }

  // Rows that move whole do so in words of 8 bytes, if they are aligned to those.
  void widen_words() {
    Tensor& plain = inputs_[0].tensor;
    const int last = plain.rank() - 1;
    const int factor = 8 / size_of(plain.dtype);
    if (is_serial(queue_) || factor == 1 || last < 0) return;
    if (plain.strides[last] != 1 || unmoved_.strides[last] != 1) return;
    i64 offsets = plain.sizes[last];
    for (int d = 0; d < last; ++d) {
      if (plain.sizes[d] > 1) offsets |= plain.strides[d] | unmoved_.strides[d];
    }
    for (std::size_t k = 0; k < bounds_.size(); ++k) {
      const Tensor& index = inputs_[k + 1].tensor;
      offsets |= bounds_[k].stride | (index.rank() > 0 && index.sizes[index.rank() - 1] != 1);
    }
    if (offsets % factor != 0 ||
        (bit_cast<u64>(plain.data) | bit_cast<u64>(unmoved_.data)) % 8 != 0) {
      return;
    }
    for (Tensor* tensor : {&plain, &unmoved_}) {
      tensor->dtype = DType::int64;
      tensor->sizes[last] /= factor;
      for (int d = 0; d < last; ++d) tensor->strides[d] /= factor;
    }
    for (Indexing::Bound& bound : bounds_) bound.stride /= factor;
  }

  // On a CPU one member takes a short row, in order.
  bool collides_only_within_runs() const {
    const Axes axes(unmoved_.sizes, unmoved_, inputs_);
    if (!axes.fits_kernel()) return false;
    const Walk walk = axes.walk(DType::int64);
    const i64* const strides = walk.operands[0].strides;
    const int first = axes.first_size() <= kSerialRun ? 1 : 0;
    return std::count(strides + first, strides + walk.layout.rank, 0) == 0;
  }

  // Those along which elements may collide, and on a CPU also those of adjacent elements.
  u32 dims_in_order() const {
    u32 dims = 0;
    for (int d = 0; d < unmoved_.rank(); ++d) {
      const i64 stride = unmoved_.strides[d];
      const bool is_adjacent = stride == 1 || inputs_[0].tensor.strides[d] == 1;
      if (stride == 0 || (is_adjacent && is_serial(queue_))) dims |= 1U << d;
    }
    return dims;
  }

  LaunchShape divide(Indexing& task, i64 elements) const {
    const DeviceInfo& device = queue_.device().info();
    Walk& walk = task.walk;
    if (is_serial(queue_)) {
      task.run = 4 * kSerialRun;
      // Going down the columns would change the order of elements that collide along both.
      const i64* const strides = walk.operands[0].strides;
      if (task.owners == 0 || strides[0] != 0 || strides[1] != 0) stack_rows(walk, task.run);
      // Every owner reads all the indices, which pays only if each stands for a row.
      if (task.owners > 0 && walk.operands[2].strides[0] == 0 && walk.sizes[0] >= 32 &&
          elements > 4 * device.throughput.least_group_work) {
        task.owners = std::max<i64>(device.compute_units / walk.far_count, 1);
      }
    } else if (task.owners == 0 && walk.sizes[0] >= Indexing::kSharers) {
      // Entering a run costs more than moving an element, but a small launch needs every member.
      const i64 filling = i64{device.compute_units} * device.throughput.members_per_unit;
      task.lanes = Indexing::kSharers;
      task.run = Indexing::kSharers *
                 static_cast<int>(std::clamp<i64>(elements / filling, 1, 4 * Indexing::kMostEach));
    }
    const i64 items =
        task.owners > 0 ? walk.far_count * task.owners : walk.runs(task.run) * task.lanes;
    return shape_for_items(device, items, 8 + 2 * elements / items);
  }

  const Queue& queue_;
  const Indices& indices_;
  Tensor unmoved_;  // The indexed tensor in the plain one's shape, without the picks' strides.
  std::vector<Input> inputs_;
  std::vector<Indexing::Bound> bounds_;
};

void check(const Tensor& indexed, const Tensor& plain, const Indices& indices) {
  u32 picked = 0;
  for (const Indices::Pick& pick : indices.picks) {
    picked |= 1U << pick.dim;
    if (pick.index.dtype != DType::int64 && pick.index.dtype != DType::int32) {
      throw TypeError(concat("indices must be int64 or int32, not ", pick.index.dtype));
    }
  }
  bool fits = indexed.rank() == plain.rank();
  for (int d = 0; fits && d < plain.rank(); ++d) {
    fits = (picked >> d & 1) != 0 || plain.sizes[d] <= indexed.sizes[d] || indexed.sizes[d] == 1;
  }
  if (!fits) {
    throw std::invalid_argument(concat("elements of shape ", plain.sizes, " do not fit in ",
                                       indexed.sizes, " apart from the indexed dimensions"));
  }
  if (indexed.dtype != plain.dtype) {
    throw TypeError(concat("cannot move elements between ", indexed.dtype, " and ", plain.dtype));
  }
}

}  // namespace

void gather(const Queue& queue, const Tensor& plain, const Tensor& indexed,
            const Indices& indices) {
  check(indexed, plain, indices);
  if (plain.count() > 0)
    Transferring(queue, indexed, plain, indices).run(Transfer::gather, {}, false);
}

void scatter(const Queue& queue, const Tensor& indexed, const Tensor& plain, const Indices& indices,
             std::optional<Fold> fold) {
  check(indexed, plain, indices);
  if (plain.count() == 0) return;
  const Throughput& throughput = queue.device().info().throughput;
  if (!fold) {
    const bool ordered = indices.deterministic || !throughput.needs_many_members();
    return Transferring(queue, indexed, plain, indices).run(Transfer::assign, {}, ordered);
  }
  const DType type = compute_type(plain.dtype);
  require_type(queue, type);
  const auto widened = [&](const Tensor& tensor) {
    return tensor.dtype == type ? tensor : densely(queue, tensor, type);
  };
  const Tensor wide = widened(indexed);
  const bool atomic = fold == Fold::sum && !indices.deterministic && throughput.has_quick_atomics;
  Transferring(queue, wide, widened(plain), indices)
      .run(atomic ? Transfer::add_atomically : Transfer::fold, *fold, !atomic);
  if (wide.data != indexed.data) copy(queue, indexed, wide);
}

Nonzeros::Nonzeros(const Queue& queue, const Tensor& x) : queue_(queue), flags_(x) {
  if (size_of(x.dtype) > 1 || !x.is_dense()) {
    flags_ = Tensor::empty(queue, DType::boolean, x.sizes);
    map<IsNonzero>(queue, flags_, x);
  }
  constexpr i64 kMostTiles = 1024;
  const i64 tiles = shape_for_items(queue.device().info(), ceil_div(x.count(), 8), 16).groups;
  counts_ = Buffer<i64>(queue, std::min(tiles, kMostTiles));
  queue.launch(Compact{flags_.view<u8>(), counts_.view()}, {counts_.size()});
}

i64 Nonzeros::count() const {
  const std::vector<i64> counts = counts_.to_host();
  raise_faults(queue_.device());
  return std::reduce(counts.begin(), counts.end());
}

void Nonzeros::locate(const Tensor& coordinates, const Dims& shape,
                      const Complaint& overflow) const {
  if (shape.size() == 0) return;
  Compact kernel{.flags = flags_.view<u8>(),
                 .counts = counts_.view(),
                 .coordinates = coordinates.view<i64>(),
                 .capacity = coordinates.count() / shape.size(),
                 .rank = shape.size()};
  std::ranges::copy(shape, kernel.sizes);
  const std::optional<Watch> watch =
      overflow.text != nullptr ? std::optional<Watch>(queue_) : std::nullopt;
  if (watch) kernel.overflow = watch->alarm(overflow);
  queue_.launch(kernel, {counts_.size()});
  if (watch) watch->finish();
}

Tensor Nonzeros::offsets() const {
  Tensor found = Tensor::empty(queue_, DType::int64, {count()});
  locate(found, {flags_.count()});
  return found;
}

void pool_bags(const Queue& queue, const Bagging& task) {
  const i64 rows = task.table.sizes[0];
  const i64 columns = task.table.sizes[1];
  if (task.sizes.count() == 0) return;
  const Tensor table =
      task.table.strides[1] == 1 ? task.table : densely(queue, task.table, task.table.dtype);
  const Tensor indices = densely(queue, task.indices, DType::int64);
  const Tensor offsets = densely(queue, task.offsets, DType::int64);
  const Tensor weights = task.weights ? densely(queue, *task.weights, compute_type(table.dtype))
                                      : Tensor::dense(nullptr, table.dtype, {0});
  const Staged output(queue, task.output, reachable_type(queue, table.dtype));
  const Watch watch(queue);
  with_floating_type(table.dtype, [&]<class T>(T) {
    const i64 run = is_serial(queue) ? kSerialRun : 1;
    launch_items(
        queue,
        Bags<T>{.table = {table.data, (rows - 1) * table.strides[0] + columns, table.dtype},
                .rows = rows,
                .columns = columns,
                .row_stride = table.strides[0],
                .indices = indices.view<i64>(),
                .offsets = offsets.view<i64>(),
                .weights = weights.view<T>(),
                .ignored = task.ignored,
                .mode = task.mode,
                .output = elements_of<T>(*output),
                .sizes = task.sizes.view<i64>(),
                .winners = task.winners.view<i64>(),
                .bad_index = watch.alarm(
                    {"index {value} is out of bounds for a table of {limit} rows", task.caller}),
                .bad_offset = watch.alarm({"offsets must start at 0 and never decrease or pass the "
                                           "input's length, {limit}, but a bag ends at {value}",
                                           task.caller})},
        task.sizes.count() * ceil_div(std::max<i64>(columns, 1), run),
        (1 + indices.count() / task.sizes.count()) * (8 + std::min(columns, run)));
  });
  watch.finish();
  output.finish();
}

}  // namespace smalt::tensor
