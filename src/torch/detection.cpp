// The kernels of torchvision's nms and roi_align, which smalt.torch's adapter registers for it.
#include "kernels/tensor/detection.hpp"

#include <ATen/Context.h>

#include "call.hpp"
#include "tensor/planning.hpp"

namespace smalt::shim {
namespace {

// In float32, unless it is float64.
at::Tensor for_detection(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_floating_point(), "expected floating-point values, but got ",
              tensor.scalar_type());
  return tensor.scalar_type() == at::kDouble ? tensor : tensor.to(at::kFloat);
}

template <class T>
void mark_overlaps(Call& call, const Tensor& boxes, View<u64> overlaps) {
  // The greatest T that is not above the threshold, so that comparing with it gives the same.
  const double exact = call.real("iou_threshold");
  const T nearest = static_cast<T>(exact);
  const T threshold = nearest > exact ? std::nextafter(nearest, -infinity<T>()) : nearest;
  launch_items(call.queue(), MarkOverlaps<T>{boxes.view<const T>(), overlaps, threshold},
               overlaps.size(), 8 * kBoxesPerWord);
}

void suppress_boxes(Call& call) {
  const at::Tensor& given = call.tensor("dets");
  const at::Tensor& scores = call.tensor("scores");
  TORCH_CHECK(given.dim() == 2 && given.size(1) == 4 && scores.sizes() == given.sizes().slice(0, 1),
              "nms takes boxes of shape [N, 4] and N scores, but got ", given.sizes(), " and ",
              scores.sizes());
  const at::Tensor order = std::get<1>(scores.sort(/*stable=*/true, 0, /*descending=*/true));
  const at::Tensor boxes = for_detection(given).index_select(0, order).contiguous();
  const i64 count = boxes.size(0);
  if (count == 0) return call.give(order);
  const Buffer<u64> struck = Buffer<u64>::zeros(call.queue(), ceil_div(count, kBoxesPerWord));
  const Buffer<u64> overlaps(call.queue(), count * struck.size());
  const at::Tensor kept = empty_on(call.device(), {count}, at::kBool);
  const auto mark =
      boxes.scalar_type() == at::kDouble ? mark_overlaps<double> : mark_overlaps<float>;
  mark(call, call.view(boxes), overlaps.view());
  call.queue().launch(SuppressBoxes{overlaps.view(), struck.view(), call.view(kept).view<u8>()},
                      {.groups = 1, .group_size = 128});
  call.give(order.masked_select(kept));
}

template <class T>
void launch_roi_align(Call& call, const Tensor& image, const Tensor& pooled,
                      const Tensor& regions) {
  using Pass = typename RoiAlign<T>::Pass;
  const auto strided = [](const Tensor& tensor) {
    return StridedView<T, 4>(static_cast<T*>(tensor.data), tensor.sizes.begin(),
                             tensor.strides.begin());
  };
  const bool may_race = call.queue().device().info().throughput.has_quick_atomics &&
                        !at::globalContext().deterministicAlgorithms();
  const Pass pass = !call.has("grad") ? Pass::forward
                    : may_race        ? Pass::backward_atomically
                                      : Pass::backward_in_order;
  const i64 items = pass == Pass::backward_in_order ? pooled.sizes[1] : pooled.count();
  launch_items(call.queue(),
               RoiAlign<T>{strided(image), strided(pooled), regions.view<const T>(),
                           static_cast<T>(call.real("spatial_scale")),
                           call.integer("sampling_ratio"), call.flag("aligned"), pass},
               items, 200 * pooled.count() / items);
}

// Given the images it pools them, and given the pooled values' gradient it finds the images'.
void align_regions(Call& call) {
  const bool backward = call.has("grad");
  const at::Tensor& given = call.tensor(backward ? "grad" : "input");
  const at::Tensor& rois = call.tensor("rois");
  TORCH_CHECK(given.dim() == 4 && rois.dim() == 2 && rois.size(1) == 5,
              "roi_align takes images of shape [N, C, H, W] and regions of shape [K, 5], but got ",
              given.sizes(), " and ", rois.sizes());
  TORCH_CHECK(given.dtype() == rois.dtype(), "roi_align takes images and regions of one dtype, ",
              "but got ", given.scalar_type(), " and ", rois.scalar_type());
  const at::Tensor from = for_detection(given);
  const at::Tensor regions = for_detection(rois).contiguous();
  const at::Tensor to =
      backward ? from.new_zeros({call.integer("batch_size"), from.size(1), call.integer("height"),
                                 call.integer("width")})
               : from.new_zeros({rois.size(0), from.size(1), call.integer("pooled_height"),
                                 call.integer("pooled_width")});
  if (from.numel() > 0 && to.numel() > 0) {
    const auto launch =
        from.scalar_type() == at::kDouble ? launch_roi_align<double> : launch_roi_align<float>;
    launch(call, call.view(backward ? to : from), call.view(backward ? from : to),
           call.view(regions));
  }
  call.give(to.to(given.scalar_type()));
}

const Operators kDetectionOperators{
    {"smalt_device::nms", suppress_boxes},
    {"smalt_device::roi_align smalt_device::_roi_align_backward", align_regions},
};

}  // namespace
}  // namespace smalt::shim
