// The implementations of Tile. Nothing else in the tuned kernels differs between them.
#pragma once

#include <sycl/ext/oneapi/work_group_static.hpp>

#include "backends/sycl/linalg/product.hpp"

namespace smalt::intel {

using SyclBFloat16 = sycl::ext::oneapi::bfloat16;

struct TileBase {
  static sycl::sub_group lanes() { return sycl::ext::oneapi::this_work_item::get_sub_group(); }
  static int lane() { return static_cast<int>(lanes().get_local_linear_id()); }
  // Unlike rank / Lanes, the compiler knows this to be the same in every lane.
  static int sub_group() { return static_cast<int>(lanes().get_group_linear_id()); }
};

// The sums as four joint matrices. The block loads of GPUs with 16 lanes want rows of global memory
// at least 64 bytes apart, and so each may take `Alternate` rows.
template <int Lanes, bool Alternate>
class JointSums : public TileBase {
 public:
  SMALT_INLINE void clear() {
    for_parts([](Sums& part, int /*offset*/) { joint_matrix_fill(lanes(), part, 0.F); });
  }

  SMALT_INLINE void load(float* sums) {
    for_parts([&](Sums& part, int offset) {
      joint_matrix_load(lanes(), part, pointer<float, Space::scratch>(sums + offset), kPitch,
                        Layout::row_major);
    });
  }

  SMALT_INLINE void store(float* sums) {
    for_parts([&](Sums& part, int offset) {
      joint_matrix_store(lanes(), part, pointer<float, Space::scratch>(sums + offset), kPitch,
                         Layout::row_major);
    });
  }

  template <class T, Space Left, Space Right>
  SMALT_INLINE void add_as(u16* left, u16* right) {
    Joint<T, Use::b, kStrip, Lanes, Layout::ext_intel_packed> b;
    joint_matrix_load(lanes(), b, pointer<T, Right>(right), 2 * kStrip);
    for_parts([&](Sums& part, int offset) {
      Joint<T, Use::a, kRows, kStrip, Layout::row_major> a;
      joint_matrix_load(lanes(), a, pointer<T, Left>(left + offset), kPitch);
      joint_matrix_mad(lanes(), part, a, b, part);
    });
  }

 private:
  static constexpr int kRows = kTileRows / 4;  // Of one instruction.
  static constexpr int kPitch = Alternate ? 2 * kStrip : kStrip;

  using Layout = sycl::ext::oneapi::experimental::matrix::layout;
  using Use = sycl::ext::oneapi::experimental::matrix::use;
  template <class T, Use Role, int Rows, int Columns, Layout Order>
  using Joint = sycl::ext::oneapi::experimental::matrix::joint_matrix<sycl::sub_group, T, Role,
                                                                      Rows, Columns, Order>;
  using Sums = Joint<float, Use::accumulator, kRows, Lanes, Layout::dynamic>;

  template <class T, Space Where>
  static SMALT_INLINE auto pointer(void* address) {
    using enum sycl::access::address_space;
    constexpr auto kSpace = Where == Space::global ? global_space : local_space;
    return sycl::ext::oneapi::experimental::static_address_cast<kSpace>(static_cast<T*>(address));
  }

  // An array of them would be kept in memory.
  template <class Visit>
  SMALT_INLINE void for_parts(const Visit& visit) {
    constexpr int kNext = Alternate ? kStrip : kRows * kStrip;
    constexpr int kHalf = 2 * kRows * kStrip;
    visit(first_, 0);
    visit(second_, kNext);
    visit(third_, kHalf);
    visit(fourth_, kHalf + kNext);
  }

  Sums first_, second_, third_, fourth_;
};

template <int Lanes, Space Left, Space Right>
class Tile<Xmx<Lanes>, Left, Right>
    : public JointSums<Lanes, Lanes == 16 && Left == Space::global> {
 public:
  SMALT_INLINE Tile() { this->clear(); }

  SMALT_INLINE void add(DType precision, u16* left, u16* right) {
    if (precision == DType::float16) {
      this->template add_as<sycl::half, Left, Right>(left, right);
    } else {
      this->template add_as<SyclBFloat16, Left, Right>(left, right);
    }
  }
};

// A sub-group's sums, and one term's operands. It is local memory beyond the scratchpad, of which a
// CPU has plenty.
struct AmxMemory {
  float sums[kTileRows * kStrip];
  u16 left[kTileRows * kStrip];
  u16 right[kStrip * kStrip];
};
static sycl::ext::oneapi::experimental::work_group_static<AmxMemory[kMostSubGroups]> amx_memory;

// Each joint matrix here is loaded, used and stored with no branch in between. Intel's CPU runtime
// (2025.3) may never finish compiling a kernel in which one outlives a branch, and that includes
// the zeros of joint_matrix_fill, which it moves out of loops. `make check-xmx` guards this.
template <Space Left, Space Right>
class Tile<Amx, Left, Right> : public TileBase {
 public:
  SMALT_INLINE Tile() : own_((*&amx_memory)[sub_group()]) {
    for (int row = 0; row < kTileRows; ++row) own_.sums[row * kStrip + lane()] = 0;
    sycl::group_barrier(lanes());
  }

  SMALT_INLINE void add(DType precision, u16* left, u16* right) {
    if (precision != DType::float16) return add_term<Left, Right>(left, right);
    for (int term = 0; term < Amx::kTerms; ++term) {
      split(left, own_.left, term, (term & 1) != 0);
      split(right, own_.right, term, (term & 2) != 0);
      sycl::group_barrier(lanes());
      add_term<Space::scratch, Space::scratch>(own_.left, own_.right);
    }
  }

  SMALT_INLINE void store(float* sums) {
    Sums joint;
    joint.load(own_.sums);
    joint.store(sums);
    sycl::group_barrier(lanes());
  }

 private:
  // Its rows alternate as those of Xmx<16> do, so that a run on a CPU tests that order.
  using Sums = JointSums<Amx::kLanes, Left == Space::global>;

  template <Space TermLeft, Space TermRight>
  SMALT_INLINE void add_term(u16* left, u16* right) {
    Sums joint;
    joint.load(own_.sums);
    joint.template add_as<SyclBFloat16, TermLeft, TermRight>(left, right);
    joint.store(own_.sums);
    sycl::group_barrier(lanes());
  }

  template <int Size>
  static SMALT_INLINE void split(const u16* halves, u16 (&parts)[Size], int term, bool is_low) {
    for (int first = 0; first < Size; first += Amx::kLanes) {
      parts[first + lane()] = Amx::part(halves[first + lane()], term, is_low);
    }
  }

  AmxMemory& own_;
};

// A lane keeps one column of the sums and of the right operand, and lends the others its columns
// of the left one.
template <int Lanes, Space Left, Space Right>
class Tile<Fma<Lanes>, Left, Right> : public TileBase {
 public:
  SMALT_INLINE void add(DType precision, const u16* left, const u16* right) {
    SMALT_UNROLL
    for (int first = 0; first < kStrip; first += Lanes) {
      float factors[Lanes];
      SMALT_UNROLL
      for (int k = 0; k < Lanes; k += 2) {
        const u32 pair = reinterpret_cast<const u32*>(right + (first + k) * kStrip)[lane()];
        factors[k] = widen(precision, static_cast<u16>(pair));
        factors[k + 1] = widen(precision, static_cast<u16>(pair >> 16));
      }
      SMALT_UNROLL
      for (int row = 0; row < kTileRows; ++row) {
        const float own = widen(precision, left[row * kStrip + first + lane()]);
        SMALT_UNROLL
        for (int k = 0; k < Lanes; ++k) {
          sums_[row] = fma(sycl::group_broadcast(lanes(), own, k), factors[k], sums_[row]);
        }
      }
    }
  }

  SMALT_INLINE void store(float* sums) const {
    SMALT_UNROLL
    for (int row = 0; row < kTileRows; ++row) sums[row * kStrip + lane()] = sums_[row];
  }

 private:
  static SMALT_INLINE float widen(DType precision, u16 bits) {
    return precision == DType::float16 ? static_cast<float>(bit_cast<Half>(bits))
                                       : static_cast<float>(bit_cast<BFloat16>(bits));
  }

  float sums_[kTileRows] = {};
};

}  // namespace smalt::intel
