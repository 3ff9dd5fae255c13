// The tuned kernels, for every unit that multiplies tiles.
#include "backends/sycl/dpcpp/kernel_table.hpp"

// That has named the target, which the kernels' headers need.
#include "backends/sycl/attention/attention.hpp"
#include "backends/sycl/kmeans/batch.hpp"
#include "backends/sycl/kmeans/marks.hpp"
#include "backends/sycl/linalg/gemm.hpp"
#include "backends/sycl/linalg/probe.hpp"
#include "backends/sycl/linalg/tile.hpp"
#include "backends/sycl/mlp/fused.hpp"
#include "backends/sycl/mlp/jets.hpp"

namespace smalt::intel {

struct SubGroup {
  static constexpr int kSize = kSubGroupSizeOf<void>;

  static int rank() { return TileBase::lane(); }

  // `combine` must be commutative.
  template <class Value, class Combine>
  static SMALT_INLINE Value reduce(Value value, Combine combine) {
    SMALT_UNROLL
    for (int distance = kSize / 2; distance > 0; distance /= 2) {
      value = combine(value, target::from_lane(value, rank() ^ distance));
    }
    return value;
  }
};

namespace {

template <class Unit>
using TileKernels = KernelList<Probe<Unit>, TileGemm<Unit>, TileAttention<Unit>, MlpForward<Unit>,
                               MlpBackward<Unit>, MlpJets<Unit>, Search<Unit>, TileMarks<Unit>>;

template <class T>
using KMeansKernels = KernelList<RoundPoints<T>, Resolve<T, kmeans::Solo>, Resolve<T, SubGroup>,
                                 RoundFits<T>, ResolveFits<T>>;

[[maybe_unused]] const RegisterKernels<
    decltype(TileKernels<Fma<8>>{} + TileKernels<Fma<16>>{} + TileKernels<Xmx<8>>{} +
             TileKernels<Xmx<16>>{} + TileKernels<Amx>{} + KMeansKernels<float>{} +
             KMeansKernels<double>{} + KernelList<PackWeights, PairCentres>{})> kKernels;

}  // namespace
}  // namespace smalt::intel
