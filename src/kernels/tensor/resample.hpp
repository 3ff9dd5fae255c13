// Resizing, average pooling and their gradients. Along each dimension they multiply by a banded
// matrix: one kernel tabulates the three matrices or their transposes, and another applies them.
#pragma once

#include "kernels/tensor/lanes.hpp"
#include "kernels/tensor/windows.hpp"

namespace smalt::tensor {

// Keys's interpolating kernel, up to a distance of 2.
template <class T>
SMALT_INLINE T keys_cubic(T distance, T sharpness) {
  return distance < 1 ? ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
                      : (((distance - 5) * distance + 8) * distance - 4) * sharpness;
}

// The `smooth` ones are stretched to the step, so that shrinking does not alias.
enum class FilterKind : u8 { box, nearest, linear, cubic, smooth_linear, smooth_cubic };

// One dimension's matrix.
template <class T>
struct FilterOf {
  FilterKind kind = FilterKind::nearest;
  Slide slide;  // Its sizes, and a box's windows.
  // Output `o` lies at (o + lead) * step - lag in the input.
  T step = 1;
  T lead = 0;
  T lag = 0;
  bool in_float32 = false;      // That is worked out in float32, whatever the elements' type.
  bool counts_padding = false;  // In a box's divisor, unless that is fixed.
  int fixed_divisor = 0;
};

// Row `o` of a matrix weighs each input `i` from `first` up to `end` by weights[base + i]. Neither
// bound ever falls from one row to the next.
struct alignas(16) Band {
  int first;
  int end;
  int base;
  int divisor;
};

template <class T>
struct BandedMatrix {
  View<Band> rows;
  View<T> weights;
  int taps;  // The most in a row.
};

// T is floating: integers are resampled with the weights of floats.
template <class T>
struct Tabulate {
  static constexpr const char* kHeader = "kernels/tensor/resample.hpp";

  struct Dimension {
    FilterOf<T> filter;
    BandedMatrix<T> matrix;
    BandedMatrix<T> transpose;
  };

  Dimension dimensions[3];
  bool transposes;  // In a second launch.

  void operator()(Group& group) const {
    for (const Dimension& dimension : dimensions) {
      const auto& [filter, matrix, transpose] = dimension;
      const BandedMatrix<T>& made = transposes ? transpose : matrix;
      for (const i64 row : group.items(made.rows.size())) {
        made.rows[row] = transposes ? column(dimension, static_cast<int>(row))
                                    : tabulate(filter, matrix, static_cast<int>(row));
      }
      if (filter.kind != FilterKind::box) continue;
      // A box's weights are alike along a row, so its tables need hold no more than its sides.
      for (const i64 k : group.items(made.weights.size())) {
        made.weights[k] = transposes ? T{1} / static_cast<T>(read(matrix, k).divisor) : T{1};
      }
    }
  }

 private:
  static Band read(const BandedMatrix<T>& matrix, i64 row) { return matrix.rows[row]; }

  static Band tabulate(const FilterOf<T>& filter, const BandedMatrix<T>& matrix, int o) {
    const Slide& slide = filter.slide;
    if (filter.kind == FilterKind::box) {
      const int margin = filter.counts_padding ? slide.padding : 0;
      const int size = min(slide.end(o), slide.input + margin) - max(slide.first(o), -margin);
      const int first = max(slide.first(o), 0);
      return {first, min(slide.end(o), slide.input), -first,
              filter.fixed_divisor != 0 ? filter.fixed_divisor : max(size, 1)};
    }
    T at = (static_cast<T>(o) + filter.lead) * filter.step - filter.lag;
    if (filter.in_float32) {
      at = static_cast<float>(static_cast<T>(o) + filter.lead) * static_cast<float>(filter.step);
    }
    const auto within = [&](T place, int last) {
      return min(static_cast<int>(clamp(place, T{0}, static_cast<T>(last))), last);
    };
    const View<T> weights = matrix.weights.slice(i64{o} * matrix.taps, matrix.taps);
    const int last = slide.input - 1;
    int first = 0;
    int end = 0;
    if (filter.kind == FilterKind::nearest) {
      first = within(static_cast<float>(at), last);
      end = first + 1;
      weights[0] = 1;
    } else if (filter.kind == FilterKind::linear) {
      first = within(at, last);
      end = min(first + 2, slide.input);
      const T fraction = first == last ? 0 : clamp(at - static_cast<T>(first), T{0}, T{1});
      weights[0] = 1 - fraction;
      weights[1] = fraction;
    } else if (filter.kind == FilterKind::cubic) {
      const int below = at < 0 ? -1 : within(at, last);
      const T fraction = min(at - static_cast<T>(below), T{1});
      first = max(below - 1, 0);
      end = min(below + 3, slide.input);
      for (int k = 0; k < 4; ++k) weights[k] = 0;
      for (int k = -1; k <= 2; ++k) {  // Taps outside the input read its edge.
        weights[clamp(below + k, 0, last) - first] += keys_cubic<T>(abs(k - fraction), -0.75F);
      }
    } else {
      const bool cubic = filter.kind == FilterKind::smooth_cubic;
      const T stretch = max(filter.step, T{1});
      const T radius = cubic ? 2 : 1;
      first = within(at - radius * stretch + T{0.5F}, slide.input);
      end = min(within(at + radius * stretch + T{0.5F}, slide.input), first + matrix.taps);
      T total = 0;
      for (int i = first; i < end; ++i) {
        const T distance = min(abs(static_cast<T>(i) + T{0.5F} - at) / stretch, radius);
        const T weight = cubic ? keys_cubic<T>(distance, -0.5F) : 1 - distance;
        weights[i - first] = weight;
        total += weight;
      }
      for (int i = first; total != 0 && i < end; ++i) weights[i - first] /= total;
    }
    return {first, end, o * matrix.taps - first, 1};
  }

  static Band column(const Dimension& dimension, int i) {
    const auto& [filter, matrix, transpose] = dimension;
    int bounds[2];  // The rows that end by `i`, and those that have begun.
    for (int side = 0; side < 2; ++side) {
      int low = 0;
      for (int high = static_cast<int>(matrix.rows.size()); low < high;) {
        const Band band = read(matrix, (low + high) / 2);
        const bool before = (side == 0 ? band.end : band.first) <= i;
        (before ? low : high) = (low + high) / 2 + before;
      }
      bounds[side] = low;
    }
    const int first = bounds[0];
    const int end = bounds[1];
    if (filter.kind == FilterKind::box) return {first, end, 0, 1};
    // After the weights of all earlier columns, as if each row that has ended were full.
    int start = first * matrix.taps;
    for (int o = first; o < end; ++o) start += i - read(matrix, o).first;
    for (int o = first; o < end; ++o) {
      transpose.weights[start + o - first] = matrix.weights[read(matrix, o).base + i];
    }
    return {first, end, start - first, 1};
  }
};

template <class T>
struct WeightOf {
  using Type = T;
};
template <>
struct WeightOf<i64> {
  using Type = float;
};

template <class T>
struct Resample {
  static constexpr const char* kHeader = "kernels/tensor/resample.hpp";
  using Weight = typename WeightOf<T>::Type;

  // Without rows, it is the identity of size 1.
  struct Matrix {
    View<const Band> rows;
    View<const Weight> weights;
    i64 stride;  // Of the input.

    SMALT_INLINE Band row(int o) const { return rows.empty() ? Band{0, 1, 0, 1} : rows[o]; }
    SMALT_INLINE T weight(const Band& band, int i) const {
      return rows.empty() ? T{1} : static_cast<T>(weights[band.base + i]);
    }
  };

  Elements<T> input;
  Elements<T> output;
  Sweep sweep;
  Matrix z;
  Matrix y;
  Matrix x;

  void operator()(Group& group) const {
    sweep.for_each(group, [&]<int N>(const Lanes<N>& lanes) {
      // A CPU is given floats a dimension at a time, so that most of its loops vectorise.
      constexpr bool kAlongX = target::Member::kSerial && is_real<T>;
      const Band zs = kAlongX ? Band{0, 1, 0, 1} : z.row(lanes.z);
      const Band ys = kAlongX ? Band{0, 1, 0, 1} : y.row(lanes.y);
      const Band xs = x.rows[lanes.x];
      T sums[N];
      for_lanes<N>(lanes.loaded(), [&](int i) { sums[i] = 0; });
      for (int k = zs.first; k < zs.end; ++k) {
        for (int j = ys.first; j < ys.end; ++j) {
          const T outer = kAlongX ? T{1} : z.weight(zs, k) * y.weight(ys, j);
          for (int t = xs.first; t < xs.end; ++t) {
            const T weight = outer * static_cast<T>(x.weights[xs.base + t]);
            const i64 at = k * z.stride + j * y.stride + t * x.stride;
            lanes.load(input, at, [&](int i, T value) { sums[i] += weight * value; });
          }
        }
      }
      const T divisor = static_cast<T>(i64{zs.divisor} * ys.divisor * xs.divisor);
      if (divisor != 1) for_lanes<N>(lanes.loaded(), [&](int i) { sums[i] /= divisor; });
      for_lanes<N>(lanes.count, [&](int i) { output.store(lanes.output_of(i), sums[i]); });
    });
  }
};

}  // namespace smalt::tensor
