// Discrete Fourier transforms of any length, along one dimension of a dense tensor.
//
// A group takes a tile of lines into its workspace, with the lines side by side and the real and
// imaginary parts apart, so that every loop is over adjacent values. Stockham's passes then go back
// and forth between two such planes. A length with a prime factor above 7 becomes a convolution of
// a longer, smooth length (Bluestein's algorithm). A real line of even length is taken as half as
// many complex points, whose spectrum one more pass turns into its own.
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
  i64 padded;  // The length of the passes: points(), or the convolution's.
  i64 lines;
  i64 inner;
  i64 lanes;  // Lines in a tile.
  T scale;
  FourierKind kind;
  bool inverse;

  // Whether two real values make each point. `inner` is then 1.
  constexpr bool is_paired() const { return kind != FourierKind::complex && length % 2 == 0; }
  constexpr i64 points() const { return is_paired() ? length / 2 : length; }

  constexpr i64 workspace_size() const {
    return 4 * plane_size() + 2 * Roots::table_size(padded) + 2 * Roots::table_size(2 * points()) +
           (padded > points() ? 2 * padded : 0);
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
    const i64 points = this->points();
    const bool convolves = padded > points;
    Plane data{take(plane_size()), take(plane_size())};
    Plane spare{take(plane_size()), take(plane_size())};
    const Roots roots = roots_of(padded);
    const Roots halves = roots_of(convolves || is_paired() ? 2 * points : 0);
    const View<Z> response = take(convolves ? 2 * padded : 0).template as<Z>();
    if (convolves) {
      for (const i64 j : group.each(padded)) {
        const i64 distance = min(j, padded - j);
        data.set(j, distance < points ? conjugate(chirp(halves, distance)) : Z{0});
      }
      transform(group, roots, data, spare, 1);
      for (const i64 j : group.each(padded)) response[j] = data.get(j) / static_cast<T>(padded);
    }
    for (const i64 tile : group.tasks(ceil_div(lines, lanes))) {
      const i64 count = min(lanes, lines - tile * lanes);
      group.barrier();
      load(group, data, tile * lanes, count);
      if (is_paired() && kind == FourierKind::to_real) pair_up(group, halves, data, spare, count);
      if (convolves) {
        // The second transform is an inverse one, by way of conjugates.
        for (const i64 at : group.each((padded - points) * count))
          data.set(points * count + at, Z{0});
        multiply(group, data, points, count, false, [&](i64 j) { return chirp(halves, j); });
        transform(group, roots, data, spare, count);
        multiply(group, data, padded, count, true,
                 [&](i64 j) { return conjugate(static_cast<Z>(response[j])); });
      }
      transform(group, roots, data, spare, count);
      if (convolves)
        multiply(group, data, points, count, true, [&](i64 j) { return chirp(halves, j); });
      if (is_paired() && kind == FourierKind::from_real) pair_up(group, halves, data, spare, count);
      store(group, data, tile * lanes, count);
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

  // Half a spectrum has one value more than its paired line has points.
  constexpr i64 plane_size() const { return (padded + 1) * lanes; }

  // exp(-pi i j^2 / points)
  Z chirp(const Roots& halves, i64 j) const { return halves(j * j % (2 * points())); }

  i64 half_length() const { return length / 2 + 1; }

  // Calls move(place in a plane, place in the tensor) for the values of `count` lines, of
  // `stored` each. A processor takes a few from each line in turn, so that both stay in its cache.
  template <class Move>
  SMALT_INLINE void for_each_value(const Group& group, i64 first, i64 count, i64 stored,
                                   const Move& move) const {
    constexpr i64 kRun = target::Member::kSerial ? 16 : 1;
    const i64 first_start = first / inner * stored * inner + first % inner;
    const i64 first_left = inner - first % inner;  // Lines until the next block of `inner`.
    for (const i64 run : group.each(ceil_div(stored, kRun))) {
      const i64 end = min(run * kRun + kRun, stored);
      for (i64 lane = 0, start = first_start, left = first_left; lane < count; ++lane, ++start) {
        for (i64 j = run * kRun; j < end; ++j) move(j * count + lane, start + j * inner);
        if (--left > 0) continue;
        left = inner;
        start += (stored - 1) * inner;
      }
    }
  }

  // An inverse transform is the conjugate of the conjugates' forward one.
  void load(const Group& group, Plane data, i64 first, i64 count) const {
    if (kind == FourierKind::from_real && !is_paired()) {
      return for_each_value(group, first, count, length,
                            [&](i64 to, i64 at) { data.set(to, Z{input[at]}); });
    }
    const T sign = inverse ? -1 : 1;
    for_each_value(
        group, first, count, kind == FourierKind::to_real ? half_length() : points(),
        [&](i64 to, i64 at) { data.set(to, {input[2 * at], sign * input[2 * at + 1]}); });
    if (kind != FourierKind::to_real) return;
    make_ends_real(group, data, count);
    for (const i64 j : group.each(is_paired() ? 0 : length / 2)) {
      for (i64 lane = 0; lane < count; ++lane) {
        data.set((length - 1 - j) * count + lane, conjugate(data.get((j + 1) * count + lane)));
      }
    }
  }

  void store(const Group& group, Plane data, i64 first, i64 count) const {
    if (kind == FourierKind::to_real && !is_paired()) {
      return for_each_value(group, first, count, length,
                            [&](i64 from, i64 at) { output[at] = data.re[from] * scale; });
    }
    const bool is_half = kind == FourierKind::from_real;
    if (is_half) make_ends_real(group, data, count);
    const T real_scale = is_half && is_paired() ? scale / 2 : scale;
    const T imaginary_scale = inverse ? -real_scale : real_scale;
    for_each_value(group, first, count, is_half ? half_length() : points(), [&](i64 from, i64 at) {
      output[2 * at] = data.re[from] * real_scale;
      output[2 * at + 1] = data.im[from] * imaginary_scale;
    });
  }

  // The values of half a spectrum that are their own mirror images.
  void make_ends_real(const Group& group, Plane data, i64 count) const {
    group.barrier();
    for (const i64 lane : group.each(count)) {
      data.im[lane] = 0;
      if (is_paired()) data.im[points() * count + lane] = 0;
    }
    group.barrier();
  }

  // With a value a and its mirror image's conjugate b, a + b is twice the spectrum of a line's even
  // values and (a - b) / i that of its odd ones, which one butterfly joins. The same arithmetic
  // turns the conjugate of half a spectrum back into that of the points' spectrum.
  void pair_up(const Group& group, const Roots& halves, Plane& data, Plane& spare,
               i64 count) const {
    const i64 points = this->points();
    const i64 period = kind == FourierKind::from_real ? points : 0;
    const Plane from = data;
    const Plane to = spare;
    for (const i64 k : group.each(points / 2 + 1)) {
      const Z turn = halves(k);
      const i64 mirror = points - k;
      const i64 source = k == 0 ? points - period : mirror;
      SMALT_INDEPENDENT
      for (i64 lane = 0; lane < count; ++lane) {
        const Z a = from.get(k * count + lane);
        const Z b = conjugate(from.get(source * count + lane));
        const Z odd = (a - b) * Z{turn.im, -turn.re};
        to.set(k * count + lane, a + b + odd);
        to.set(mirror * count + lane, conjugate(a + b - odd));
      }
    }
    group.barrier();
    data = to;
    spare = from;
  }

  // Multiplies point j of each line, or its conjugate, by factor(j).
  template <class Factor>
  void multiply(const Group& group, Plane data, i64 points, i64 count, bool conjugates,
                const Factor& factor) const {
    const T sign = conjugates ? -1 : 1;
    group.barrier();
    for (const i64 j : group.each(points)) {
      const Z by = factor(j);
      SMALT_INDEPENDENT
      for (i64 at = j * count; at < (j + 1) * count; ++at)
        data.set(at, Z{data.re[at], sign * data.im[at]} * by);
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
