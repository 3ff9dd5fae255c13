// Plans and launches fused attention.
#include "backends/sycl/attention/attention.hpp"

#include "backends/sycl/linalg/matrix_unit.hpp"
#include "smalt/backend/registry.hpp"
#include "smalt/backend/tuned_attention.hpp"
#include "smalt/buffer.hpp"

namespace smalt::intel {
namespace {

class SyclAttention final : public tensor::TunedAttention {
 public:
  bool takes(Device device, const tensor::AttentionKind& kind) override {
    return size_of(kind.dtype) == 2 && lay_out(device.info(), kind) &&
           MatrixUnit::if_repaid(device);
  }

  void attend(const Queue& queue, const tensor::AttentionKind& kind,
              const tensor::AttentionPass& pass) override {
    constexpr i64 kMostGroups = 1 << 20;
    using enum tensor::AttentionPhase;
    const AttentionLayout layout = lay_out(queue.device().info(), kind).value_or(AttentionLayout{});
    const Buffer<tensor::QueryFacts> facts(queue, pass.is_backward() ? pass.log_totals.size() : 0);
    const auto launch = [&](tensor::AttentionPhase phase) {
      const AttentionArguments arguments{pass, phase, layout, facts.view()};
      queue.launch(MatrixUnit::of(queue.device()).kernel<TileAttention>(), arguments,
                   {std::min(arguments.tasks(), kMostGroups), AttentionLayout::kGroupSize,
                    layout.scratch_bytes()});
    };
    if (!pass.is_backward()) return launch(forward);
    launch(queries);
    launch(keys);
  }

 private:
  // The most rows that fit, since every task reads all of the other side.
  static std::optional<AttentionLayout> lay_out(const DeviceInfo& device,
                                                const tensor::AttentionKind& kind) {
    constexpr i64 kMostFeatures = 1024;
    const i64 depth = round_up(std::max(kind.features, kind.value_features), kStrip);
    for (const int rows : {2 * kTileRows, kTileRows}) {
      const AttentionLayout layout{rows, static_cast<int>(std::min(depth, kMostFeatures))};
      if (layout.scratch_bytes() <= device.scratchpad_bytes) return layout;
    }
    return std::nullopt;
  }
};

const backend::RegisterExtension<tensor::TunedAttention, SyclAttention> kAttention;

}  // namespace
}  // namespace smalt::intel
