// What a back end may offer in place of the portable KMeans kernels.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>

#include "kernels/kmeans/hamerly.hpp"
#include "smalt/backend/pacer.hpp"
#include "smalt/buffer.hpp"

namespace smalt::kmeans {

// Everything here outlives the Assigner that is made from it.
template <class T>
struct Job {
  Queue queue;
  Data<T> data;
  Frame<T> frame;
  int clusters = 0;
  std::function<void()> poll;  // Never empty. May throw.
  // If present, the Assigner sets it on meeting a row that may not be finite.
  View<i32> nonfinite_flag;
  // If present, every pass has the same centres, and each equals so many earlier ones.
  View<const i32> earlier_copies;

  const DeviceInfo& device() const { return queue.device().info(); }
};

// Does what the Assign kernel does, to the bit, for one job's rows.
template <class T>
class Assigner {
 public:
  virtual ~Assigner() = default;
  virtual void assign(const Pass<T>& pass) = 0;
  // Zero for each cluster whose sums the last pass has left alone. Empty if that is not known.
  virtual View<const u8> touched() const { return {}; }
  // The rows have been overwritten, and the next pass finds them all in no cluster.
  virtual void reload() {}
};

// The portable kernels of these names can be replaced by ones that take the same arguments.
enum class Step : u8 { measure_cost, draw_seeds, try_seeds, transform };

struct Substitute {
  const Kernel* kernel = nullptr;
  i64 scratch_bytes = 0;  // Zero for as much as the portable kernel has.
};

// Device memory, in bytes.
struct Workspace {
  i64 fixed = 0;
  i64 per_row = 0;
};

// A null or empty answer leaves that step to the portable kernel.
template <class T>
class Tuned {
 public:
  static constexpr const char* kName = is_same<T, float> ? "kmeans.float32" : "kmeans.float64";

  virtual ~Tuned() = default;
  virtual std::unique_ptr<Assigner<T>> assigner(const Job<T>& job) const = 0;
  // The most that such an Assigner holds, whatever the values. The memory budget relies on it.
  virtual Workspace workspace(const DeviceInfo& device, int columns, int clusters) const = 0;
  // Those that it is likely to launch, slowest to compile first, so that a back end which compiles
  // at run time does so side by side. The job has no frame yet.
  virtual std::vector<const Kernel*> assigner_kernels(const Job<T>& /*job*/) const { return {}; }
  // Whether that Assigner would heed Job::nonfinite_flag.
  virtual bool flags_nonfinite(const Job<T>& /*job*/) const { return false; }
  virtual Substitute substitute(Step /*step*/, const Job<T>& /*job*/) const { return {}; }
};

// A shape for a kernel that loops over Group::tasks(tasks), and does `work` simple operations.
inline LaunchShape shape_for_tasks(const DeviceInfo& device, i64 tasks, i64 work) {
  LaunchShape shape = shape_for_items(device, std::max<i64>(work, 1));
  shape.groups = std::min(shape.groups, tasks);
  return shape;
}

// Keeps what a NativeSearch reads. The centres are padded to a multiple of `multiple`; for
// `interleave` and `pitch`, see FrameCentres.
template <class T>
class NativeFilter {
 public:
  NativeFilter(const Job<T>& job, int multiple, int interleave, int pitch)
      : job_(job),
        interleave_(interleave),
        pitch_(pitch),
        framed_(job.queue, i64{round_up(job.clusters, multiple)} * pitch),
        previous_(Buffer<T>::zeros(job.queue, job.clusters * job.data.rows.columns)),
        gaps_(Buffer<T>::zeros(job.queue, job.data.rows.rows)),
        drifts_(job.queue, job.clusters + 1) {}

  static Workspace workspace(int columns, int clusters, int multiple, int pitch) {
    const i64 values =
        i64{round_up(clusters, multiple)} * pitch + i64{clusters} * (columns + 1) + 1;
    return {values * i64{sizeof(T)}, sizeof(T)};
  }

  // The search must then visit every row.
  NativeSearch<T> prepare(const Pass<T>& pass) const {
    const auto bound = FilterBound<T>::native(job_.data.columns());
    job_.queue.launch(
        FrameCentres<T>{pass, job_.frame, bound.range, interleave_, pitch_, framed_.view()},
        shape_for_items(job_.device(), framed_.size() / pitch_, pitch_));
    const Data<T> previous{
        previous_.matrix(job_.clusters, job_.data.columns()), {}, job_.frame.scale, 1};
    job_.queue.launch(MeasureDrift<T>{pass, previous, bound.distance_floor, drifts_.view()}, {});
    return {pass, job_.frame, bound, framed_.view(), {gaps_.view(), drifts_.view()}};
  }

 private:
  const Job<T>& job_;
  int interleave_;
  int pitch_;
  Buffer<T> framed_;
  Buffer<T> previous_;
  Buffer<T> gaps_;
  Buffer<T> drifts_;
};

// Scratchpad for a LabelWriter's own table of sums. Zero, for global atomics, if it does not fit or
// a group has too few rows to make up for clearing and flushing it.
template <class T>
i64 local_sums_bytes(const Pass<T>& pass, i64 groups, i64 available) {
  const i64 bytes = pass.sums.words.size() * i64{sizeof(i64)};
  const bool repaid = pass.data.rows.rows >= 4 * groups * pass.centres.count;
  return repaid && bytes <= available ? bytes : 0;
}

// For rows that are compared with every centre, where a compute unit is quick to make that many
// products. Slices begin at whole tiles of every back end.
template <class T>
Slicer row_slicer(const Job<T>& job, i64 products_per_unit, i64 caution = Slicer::kUsualCaution) {
  constexpr i64 kWholeTiles = 384;
  const i64 per_row = job.data.rows.columns * (job.clusters + 16);
  const i64 units = job.device().compute_units;
  return {units * kWholeTiles, units * (products_per_unit / per_row + 1), caution};
}

// Runs the Assign kernel, or one that takes its arguments.
template <class T>
class ExhaustiveAssigner final : public Assigner<T> {
 public:
  ExhaustiveAssigner(const Job<T>& job, const Kernel& kernel)
      : job_(job), kernel_(kernel), slicer_(row_slicer(job, i64{1} << 28)) {}

  void assign(const Pass<T>& pass) override {
    constexpr i64 kMostScratch = 48 << 10;
    slicer_.run(job_.queue, job_.poll, pass.data.rows.rows, [&](i64 first, i64 count) {
      const Pass<T> part = pass.slice(first, count);
      LaunchShape shape = shape_for_tasks(job_.device(), ceil_div(count, Assign<T>::kRowsPerTask),
                                          count * pass.centres.values.size());
      shape.scratch_bytes = local_sums_bytes(
          part, shape.groups, std::min(kMostScratch, job_.device().scratchpad_bytes));
      job_.queue.launch(kernel_, Assign<T>{part}, shape);
    });
  }

 private:
  const Job<T>& job_;
  const Kernel& kernel_;
  Slicer slicer_;
};

}  // namespace smalt::kmeans
