// Discrete Fourier transforms of any length, along one dimension of a dense tensor.
//
// A group takes a tile of lines into its workspace, with the lines side by side and the real and
// imaginary parts apart, so that every loop is over adjacent values. Stockham's passes then go back
// and forth between two such planes. A length with a prime factor above 7 becomes a convolution of
// a longer, smooth length (Bluestein's algorithm).
#pragma once

#include "kernels/tensor/complex.hpp"

// No iteration of the loop touches another's values, which GCC cannot prove for so many streams.
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#define SMALT_INDEPENDENT _Pragma("GCC ivdep")
#else
#define SMALT_INDEPENDENT
#endif

namespace smalt::tensor {

// A real line has half a spectrum: its first length / 2 + 1 values.
enum class FourierKind : u8 { complex, from_real, to_real };

inline constexpr int kLargestRadix = 7;

// The radix of the next pass over `length`, or 0 if there is none.
constexpr int radix_for(i64 length) {
  if (length % 4 == 0) return 4;
  for (int radix = 2; radix <= kLargestRadix; ++radix) {
    if (length % radix == 0) return radix;
  }
  return 0;
}

// exp(-2 pi i k / order), as the product of one of about sqrt(order) fine steps and a coarse one.
// So few are quick enough for each group to compute, and no plan has to outlive a call.
template <class T>
class RootsOfUnity {
 public:
  static constexpr i64 table_size(i64 order) { return i64{2} << fine_bits(order); }

  RootsOfUnity(const Group& group, View<Complex<T>> table, i64 order)
      : table_(table), bits_(fine_bits(order)) {
    const i64 fine = i64{1} << bits_;
    for (const i64 i : group.each(order > 0 ? 2 * fine : 0)) {
      table_[i] = exact(i < fine ? i : (i - fine) << bits_, order);
    }
    group.barrier();
  }

  Complex<T> operator()(i64 k) const {
    const i64 fine = i64{1} << bits_;
    const Complex<T> step = table_[k & (fine - 1)];
    return step * static_cast<Complex<T>>(table_[fine + (k >> bits_)]);
  }

  // Whole quarter turns are taken out exactly, which leaves a small angle.
  static Complex<T> exact(i64 k, i64 order) {
    const i64 quarters = (8 * k + order) / (2 * order);
    const T angle = static_cast<T>(4 * k - quarters * order) / static_cast<T>(order) * (kPi<T> / 2);
    Complex<T> rest{smalt::cos(angle), -smalt::sin(angle)};
#ifdef __SYCL_DEVICE_ONLY__
    // SYCL's may be several roundings off, and an error of length would grow with every pass.
    // Elsewhere this correction would add more error than it removes.
    const T excess = smalt::fma(rest.im, rest.im, smalt::fma(rest.re, rest.re, T{-1})) / 2;
    rest = {rest.re - excess * rest.re, rest.im - excess * rest.im};
#endif
    const Complex<T> turned = quarters % 2 == 0 ? rest : Complex<T>{rest.im, -rest.re};
    return quarters % 4 < 2 ? turned : -turned;
  }

 private:
  static constexpr int fine_bits(i64 order) {
    int bits = 0;
    while (i64{1} << 2 * bits < order) ++bits;
    return bits;
  }

  View<Complex<T>> table_;
  int bits_;
};

template <class T>
struct Fourier {
  static constexpr const char* kHeader = "kernels/tensor/fourier.hpp";

  View<const T> input;  // [lines / inner, its length, inner], as is the output.
  View<T> output;
  View<T> workspaces;  // Of workspace_size(), one for each group.
  i64 length;
  i64 padded;  // The length of the passes: the same, or the convolution's.
  i64 lines;
  i64 inner;
  i64 lanes;  // Lines in a tile.
  T scale;
  FourierKind kind;
  bool inverse;

  constexpr i64 workspace_size() const {
    return 4 * padded * lanes + 2 * Roots::table_size(padded) +
           (padded > length ? 2 * padded + 2 * Roots::table_size(2 * length) : 0);
  }

  void operator()(Group& group) const {
    i64 used = group.index() * workspace_size();
    const auto take = [&](i64 count) {
      used += count;
      return workspaces.slice(used - count, count);
    };
    const auto roots_of = [&](i64 order) {
      return Roots(group, take(order > 0 ? 2 * Roots::table_size(order) : 0).template as<Z>(),
                   order);
    };
    const bool convolves = padded > length;
    Plane data{take(padded * lanes), take(padded * lanes)};
    Plane spare{take(padded * lanes), take(padded * lanes)};
    const Roots roots = roots_of(padded);
    const Roots halves = roots_of(convolves ? 2 * length : 0);
    const View<Z> response = take(convolves ? 2 * padded : 0).template as<Z>();
    if (convolves) {
      for (const i64 j : group.each(padded)) {
        const i64 distance = min(j, padded - j);
        data.set(j, distance < length ? conjugate(chirp(halves, distance)) : Z{0});
      }
      transform(group, roots, data, spare, 1);
      for (const i64 j : group.each(padded)) response[j] = data.get(j) / static_cast<T>(padded);
    }
    for (const i64 tile : group.tasks(ceil_div(lines, lanes))) {
      const i64 count = min(lanes, lines - tile * lanes);
      group.barrier();
      for (i64 lane = 0; lane < count; ++lane) load(group, data, tile * lanes + lane, lane, count);
      if (convolves) {
        // The second transform is an inverse one, by way of conjugates.
        update(group, data, count,
               [&](i64 j, Z z) { return j < length ? z * chirp(halves, j) : Z{0}; });
        transform(group, roots, data, spare, count);
        update(group, data, count,
               [&](i64 j, Z z) { return conjugate(z * static_cast<Z>(response[j])); });
      }
      transform(group, roots, data, spare, count);
      if (convolves) {
        update(group, data, count, [&](i64 j, Z z) { return conjugate(z) * chirp(halves, j); });
      }
      for (i64 lane = 0; lane < count; ++lane) store(group, data, tile * lanes + lane, lane, count);
    }
  }

 private:
  using Z = Complex<T>;
  using Roots = RootsOfUnity<T>;

  struct Plane {
    View<T> re;
    View<T> im;

    SMALT_INLINE Z get(i64 at) const { return {re[at], im[at]}; }
    SMALT_INLINE void set(i64 at, Z z) const {
      re[at] = z.re;
      im[at] = z.im;
    }
  };

  // exp(-pi i j^2 / length)
  Z chirp(const Roots& halves, i64 j) const { return halves(j * j % (2 * length)); }

  i64 half_length() const { return length / 2 + 1; }
  i64 start_of(i64 line, i64 stored) const { return line / inner * stored * inner + line % inner; }

  // An inverse transform is the conjugate of the conjugates' forward one.
  void load(const Group& group, Plane data, i64 line, i64 lane, i64 count) const {
    const i64 stored = kind == FourierKind::to_real ? half_length() : length;
    const i64 start = start_of(line, stored);
    const T sign = inverse ? -1 : 1;
    for (const i64 j : group.each(padded)) {
      if (j >= length) {
        data.set(j * count + lane, T{0});
      } else if (kind == FourierKind::from_real) {
        data.set(j * count + lane, Z{input[start + j * inner]});
      } else {
        const i64 at = 2 * (start + (j < stored ? j : length - j) * inner);
        data.set(j * count + lane, {input[at], (j < stored ? sign : -sign) * input[at + 1]});
      }
    }
  }

  void store(const Group& group, Plane data, i64 line, i64 lane, i64 count) const {
    const i64 stored = kind == FourierKind::from_real ? half_length() : length;
    const i64 start = start_of(line, stored);
    const T imaginary_scale = inverse ? -scale : scale;
    for (const i64 j : group.each(stored)) {
      const Z z = data.get(j * count + lane);
      if (kind == FourierKind::to_real) {
        output[start + j * inner] = z.re * scale;
      } else {
        const bool is_real = kind == FourierKind::from_real && (j == 0 || 2 * j == length);
        output[2 * (start + j * inner)] = z.re * scale;
        output[2 * (start + j * inner) + 1] = is_real ? T{0} : z.im * imaginary_scale;
      }
    }
  }

  template <class Change>
  void update(const Group& group, Plane data, i64 count, const Change& change) const {
    group.barrier();
    for (const i64 j : group.each(padded)) {
      for (i64 at = j * count; at < (j + 1) * count; ++at) data.set(at, change(j, data.get(at)));
    }
    group.barrier();
  }

  // Leaves the result in `data`.
  void transform(const Group& group, const Roots& roots, Plane& data, Plane& spare,
                 i64 count) const {
    group.barrier();
    for (i64 done = 1; done < padded;) {
      const int radix = radix_for(padded / done);
      const Pass pass{data, spare, padded / done / radix, done, done * count};
      if (radix == 2) pass.template run<2>(group, roots);
      if (radix == 3) pass.template run<3>(group, roots);
      if (radix == 4) pass.template run<4>(group, roots);
      if (radix == 5) pass.template run<5>(group, roots);
      if (radix == 7) pass.template run<7>(group, roots);
      group.barrier();
      spare = data;
      data = pass.to;
      done *= radix;
    }
  }

  // Splits `width` interleaved transforms into Radix times as many, each of length `rest`.
  struct Pass {
    Plane from;
    Plane to;
    i64 rest;
    i64 done;  // The product of the earlier radices.
    i64 width;

    template <int Radix>
    void run(const Group& group, const Roots& roots) const {
      Z turns[Radix];
      for (int k = 0; k < Radix; ++k) turns[k] = roots(k * rest * done);
      // The members share out the longer of the two loops.
      const bool shares_width = target::Member::kSerial || width >= rest;
      for (const i64 p : shares_width ? Range<i64>(0, rest, 1) : group.each(rest)) {
        Z twiddles[Radix];
        SMALT_UNROLL
        for (int k = 1; k < Radix; ++k) twiddles[k] = roots(k * p * done);
        const i64 step = shares_width ? group.size() : 1;
        SMALT_INDEPENDENT
        for (i64 q = shares_width ? group.rank() : 0; q < width; q += step) {
          Z z[Radix];
          SMALT_UNROLL
          for (int k = 0; k < Radix; ++k) z[k] = from.get(q + width * (p + k * rest));
          butterfly<Radix>(z, turns);
          SMALT_UNROLL
          for (int k = 0; k < Radix; ++k) {
            to.set(q + width * (Radix * p + k), k == 0 ? z[0] : z[k] * twiddles[k]);
          }
        }
      }
    }
  };

  // The transform of Radix values, in place. Values k and Radix - k meet the same cosines and
  // opposite sines, so their sum and difference halve the work.
  template <int Radix>
  static SMALT_INLINE void butterfly(Z (&z)[Radix], const Z (&turns)[Radix]) {
    const auto times_i = [](Z w) { return Z{-w.im, w.re}; };
    if constexpr (Radix == 2) {
      const Z difference = z[0] - z[1];
      z[0] = z[0] + z[1];
      z[1] = difference;
    } else if constexpr (Radix == 4) {
      const Z even[2] = {z[0] + z[2], z[0] - z[2]};
      const Z odd[2] = {z[1] + z[3], times_i(z[3] - z[1])};
      z[0] = even[0] + odd[0];
      z[1] = even[1] + odd[1];
      z[2] = even[0] - odd[0];
      z[3] = even[1] - odd[1];
    } else {
      const Z first = z[0];
      Z sums[Radix / 2 + 1];
      Z differences[Radix / 2 + 1];
      SMALT_UNROLL
      for (int j = 1; j <= Radix / 2; ++j) {
        sums[j] = z[j] + z[Radix - j];
        differences[j] = z[j] - z[Radix - j];
        z[0] = z[0] + sums[j];
      }
      SMALT_UNROLL
      for (int k = 1; k <= Radix / 2; ++k) {
        Z even = first + sums[1] * turns[k].re;
        Z odd = differences[1] * turns[k].im;
        SMALT_UNROLL
        for (int j = 2; j <= Radix / 2; ++j) {
          even = even + sums[j] * turns[j * k % Radix].re;
          odd = odd + differences[j] * turns[j * k % Radix].im;
        }
        z[k] = even + times_i(odd);
        z[Radix - k] = even - times_i(odd);
      }
    }
  }
};

}  // namespace smalt::tensor
