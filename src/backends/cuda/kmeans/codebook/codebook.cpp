// Launches the tuned Codebook kernels.
#include "backends/cuda/kmeans/codebook/arguments.cuh"
#include "backends/cuda/kmeans/codebook/sources.hpp"
#include "backends/cuda/kmeans/half_frame.hpp"
#include "backends/cuda/runtime/gpu.hpp"
#include "backends/cuda/runtime/memo.hpp"
#include "smalt/backend/registry.hpp"

namespace smalt::cuda {
namespace {

using kmeans::HalfBlock;

// A row whose region has fewer than k centres rules out none, so regions must be large to repay.
template <class T>
std::optional<kmeans::Regions<T>> regions_of(const Queue& queue, const kmeans::Centres<T>& centres,
                                             T scale) {
  constexpr i64 kCentresPerRegion = 128;
  if (centres.count < 2 * kCentresPerRegion ||
      !kmeans::half_bound(centres.columns + kmeans::kRegionColumns).is_usable()) {
    return std::nullopt;
  }
  const Matrix points = Matrix::row_major(centres.values.data(), centres.count, centres.columns);
  auto regions = kmeans::find_regions<T>({queue, {points, {}, scale, 1}});
  if (regions && kCentresPerRegion * std::ssize(regions->origins) > centres.values.size())
    regions.reset();
  return regions;
}

template <class T>
class TensorCoreFilter final : public kmeans::CentreFilter {
 public:
  TensorCoreFilter(const Queue& queue, const kmeans::Centres<T>& centres,
                   const kmeans::Frame<T>& frame, const std::optional<kmeans::Regions<T>>& regions)
      : count_(centres.count),
        coded_columns_(centres.columns + (regions ? kmeans::kRegionColumns : 0)),
        blocks_(kmeans::half_columns(coded_columns_) / HalfBlock::kColumns),
        frame_(queue, frame, kmeans::half_bound(coded_columns_), regions),
        small_tiles_(shared_kernel(score_source(kSmallTile))),
        large_tiles_(shared_kernel(score_source(kLargeTile))),
        centres_(queue, round_up(i64{count_}, kLargeTile) * blocks_) {
    const i64 padded = centres_.size() / blocks_;
    const auto extremes = Buffer<u32>::zeros(queue, 2);
    const Matrix points = Matrix::row_major(centres.values.data(), count_, centres.columns);
    const RowForm form = RowForm::of(dtype_of<T>, points);
    frame_.round(queue, shared_kernel(rounding_source(form, true)), form.rounding_lanes(),
                 {.points = points,
                  .count = padded,
                  .blocks = centres_.view(),
                  .extremes = extremes.view()});
    queue.download(&extremes_, extremes.data(), extremes.bytes());
  }

  i64 bytes_per_row() const override { return blocks_ * i64{sizeof(HalfBlock)} + 1; }

  // What the copies' padding holds is multiplied, but never stored.
  void score(const Queue& queue, const Matrix& rows, kmeans::Scores& scores) const override {
    const DeviceInfo& device = queue.device().info();
    scores.bound = frame_.bound();
    scores.extremes = extremes_;
    const Buffer<HalfBlock> copies(queue, round_up(rows.rows, kLargeTile) * blocks_);
    const RowForm form = RowForm::of(dtype_of<T>, rows);
    frame_.round(
        queue, *round_rows_.get(form, [&] { return &shared_kernel(rounding_source(form, false)); }),
        form.rounding_lanes(),
        {.points = rows,
         .count = rows.rows,
         .blocks = copies.view(),
         .roundings = scores.roundings});
    const auto groups = [&](i64 tile) {
      return ceil_div(rows.rows, 2 * tile) * ceil_div(i64{count_}, 2 * tile);
    };
    const bool is_large =
        groups(kLargeTile) >= device.compute_units && std::min<i64>(rows.rows, count_) > kSmallTile;
    queue.launch(is_large ? large_tiles_ : small_tiles_,
                 ScoreArguments{copies.view(), centres_.view(), scores.values, scores.pitch,
                                static_cast<int>(rows.rows), count_, blocks_},
                 {groups(is_large ? kLargeTile : kSmallTile), ScoreArguments::kThreads});
  }

 private:
  static constexpr int kSmallTile = 16;
  static constexpr int kLargeTile = ScoreArguments::kLargestTile;

  int count_;
  int coded_columns_;
  int blocks_;
  HalfFrame<T> frame_;
  kmeans::CentreExtremes<float> extremes_{};
  mutable Memo<RowForm, const Kernel*> round_rows_;
  const Kernel& small_tiles_;
  const Kernel& large_tiles_;
  Buffer<HalfBlock> centres_;
};

template <class T>
class CudaCodebook final : public kmeans::TunedCodebook<T> {
 public:
  // A filter takes one launch more than Scan. With very few columns it saves nothing, since both
  // are as quick as their scores can be stored.
  bool prefers_filter(const DeviceInfo& device, const kmeans::Centres<T>& centres,
                      i64 rows) const override {
    constexpr int kFewColumns = 4;
    constexpr i64 kProductsPerLaunch = 1 << 23;
    return centres.columns > kFewColumns && rows > 1 &&
           rows * centres.values.size() > kProductsPerLaunch &&
           Gpu::of(device).matrix_unit() != MatrixUnit::none &&
           kmeans::half_bound(centres.columns).is_usable();
  }

  std::unique_ptr<kmeans::CentreFilter> filter(const Queue& queue,
                                               const kmeans::Centres<T>& centres,
                                               const kmeans::Frame<T>& frame) const override {
    return std::make_unique<TensorCoreFilter<T>>(queue, centres, frame,
                                                 regions_of(queue, centres, frame.scale));
  }

  kmeans::SearchKernel kernel(kmeans::SearchStep step, const Matrix& rows) const override {
    const RowForm form = RowForm::of(dtype_of<T>, rows);
    return {kernels_.get({step, form}, [&] { return &shared_kernel(search_source(step, form)); }),
            form.lanes};
  }

 private:
  mutable Memo<std::pair<kmeans::SearchStep, RowForm>, const Kernel*> kernels_;
};

const backend::RegisterExtension<kmeans::TunedCodebook<float>, CudaCodebook<float>> kCodebook32;
const backend::RegisterExtension<kmeans::TunedCodebook<double>, CudaCodebook<double>> kCodebook64;

}  // namespace
}  // namespace smalt::cuda
