// The tuned kernels, for both sub-group sizes and both implementations of Tile.
#include "backends/sycl/dpcpp/kernel_table.hpp"
#include "backends/sycl/kmeans/search.hpp"
#include "backends/sycl/linalg/gemm.hpp"
#include "backends/sycl/linalg/probe.hpp"
#include "backends/sycl/linalg/tile.hpp"
#include "backends/sycl/mlp/fused.hpp"

namespace smalt::intel {

struct SubGroup {
  static constexpr int kSize = kSubGroupSizeOf<void>;

  static int rank() { return static_cast<int>(TileBase::lanes().get_local_linear_id()); }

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

template <int Lanes, bool Xmx>
using TileKernels = KernelList<Probe<Lanes, Xmx>, MlpForward<Lanes, Xmx>, MlpBackward<Lanes, Xmx>,
                               SplitGemm<Lanes, Xmx>, Search<Lanes, Xmx>>;

template <class T>
using KMeansKernels = KernelList<RoundPoints<T>, Resolve<T, kmeans::Solo>, Resolve<T, SubGroup>>;

[[maybe_unused]] const RegisterKernels<decltype(TileKernels<8, false>{} + TileKernels<8, true>{} +
                                                TileKernels<16, false>{} + TileKernels<16, true>{} +
                                                KMeansKernels<float>{} + KMeansKernels<double>{} +
                                                KernelList<PackWeights, PairCentres>{})> kKernels;

}  // namespace
}  // namespace smalt::intel
