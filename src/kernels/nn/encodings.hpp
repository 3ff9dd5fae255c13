// The encodings that have no parameters. Each is a struct that takes kInputs inputs at a time and
// passes each of their features to emit(slot, value).
#pragma once

#include "kernels/nn/mlp.hpp"
#include "kernels/nn/planes.hpp"

namespace smalt::nn {

// Those that treat each input alone.
struct ScalarFeatures {
  static constexpr int kInputs = 1;
  enum class Kind : u8 { identity, frequency, triangle_wave, one_blob };

  Kind kind = Kind::identity;
  int count = 1;  // Of frequencies or bins.
  InputMap map;

  constexpr int width() const { return kind == Kind::frequency ? 2 * count : count; }

  template <class Real, class Emit>
  SMALT_INLINE void operator()(const Real* inputs, const Emit& emit) const {
    if (kind == Kind::one_blob && count >= 4) return sparse_blob(inputs[0], emit);
    // So large an input is a whole number of periods, and its octaves might overflow.
    const bool periodic = kind == Kind::frequency || kind == Kind::triangle_wave;
    const Real x =
        periodic && abs(primal(inputs[0])) > 0x1p60F ? inputs[0] - primal(inputs[0]) : inputs[0];
    float octave = 1;
    for (int slot = 0; slot < width(); ++slot) {
      emit(slot, feature(x, slot, octave));
      if (kind != Kind::frequency || slot % 2 == 1) octave *= 2;
    }
  }

 private:
  template <class Real>
  SMALT_INLINE Real feature(Real x, int slot, float octave) const {
    switch (kind) {
      case Kind::identity: return map(x);
      case Kind::frequency: {
        // Whole turns go first, exactly, so high frequencies lose no accuracy.
        const Real half_turns = x * octave;
        const Real angle = (half_turns - 2 * rint(0.5F * primal(half_turns))) * 3.14159265358979F;
        return slot % 2 == 0 ? sin(angle) : cos(angle);
      }
      case Kind::triangle_wave: {
        const Real phase = x * (0.5F * octave) + 0.25F * static_cast<float>(slot);
        const Real centred = phase - floor(primal(phase)) - 0.5F;
        return centred * (primal(centred) < 0 ? -4.F : 4.F) - 1.F;
      }
      default: return blob(x, slot);
    }
  }

  // A blob touches three neighbouring bins at most, so the others need no arithmetic.
  template <class Real, class Emit>
  SMALT_INLINE void sparse_blob(Real x, const Emit& emit) const {
    const bool near = abs(primal(x)) < 4;
    const int first = near ? static_cast<int>(floor(primal(x) * static_cast<float>(count))) - 1 : 0;
    for (int i = 0; i < 3; ++i) emit((first + i) & (count - 1), blob(x, (first + i) & (count - 1)));
    for (int i = 0; i < count; ++i) {
      if (((i - first) & (count - 1)) >= 3) emit(i, Real(0.F));
    }
  }

  // The mass of a quartic kernel, one bin in radius and repeated at x - 1 and x + 1, within a bin.
  template <class Real>
  SMALT_INLINE Real blob(Real x, int bin) const {
    const auto bins = static_cast<float>(count);
    Real mass(is_finite(primal(x)) ? 0.F : quiet_nan());
    for (int image = -1; image <= 1; ++image) {
      const Real edge = x * -bins + static_cast<float>(bin + image * count);
      if (primal(edge) >= 1 || primal(edge) <= -2) continue;
      mass = mass + (integral(edge + 1.F) - integral(edge));
    }
    return mass;
  }

  template <class Real>
  static SMALT_INLINE Real integral(Real u) {
    if (abs(primal(u)) >= 1) return Real(copysign(0.5F, primal(u)));
    const Real square = u * u;
    return u * ((square * 0.1875F - 0.625F) * square + 0.9375F);
  }
};

// Real spherical harmonics of 2 * input - 1, as polynomials, so the vector need not be a unit one.
struct HarmonicFeatures {
  static constexpr int kInputs = 3;
  static constexpr int kMaxDegree = 8;

  int degree = 1;
  float norm[kMaxDegree * (kMaxDegree + 1) / 2] =
      {};  // For band l and order m, at l(l + 1) / 2 + m.

  constexpr int width() const { return degree * degree; }

  template <class Real, class Emit>
  SMALT_INLINE void operator()(const Real* inputs, const Emit& emit) const {
    const Real x = inputs[0] * 2.F - 1.F;
    const Real y = inputs[1] * 2.F - 1.F;
    const Real z = inputs[2] * 2.F - 1.F;
    Real cosine(1.F);  // The real and imaginary parts of (x + iy)^m.
    Real sine(0.F);
    float diagonal = 1;
    for (int m = 0; m < degree; ++m) {
      Real legendre(diagonal);
      Real previous(0.F);
      for (int l = m; l < degree; ++l) {
        const Real radial = legendre * norm[l * (l + 1) / 2 + m];
        emit(l * l + l + m, radial * cosine);
        if (m > 0) emit(l * l + l - m, radial * sine);
        const Real next =
            (z * legendre * static_cast<float>(2 * l + 1) - previous * static_cast<float>(l + m)) *
            (1 / static_cast<float>(l + 1 - m));
        previous = legendre;
        legendre = next;
      }
      const Real turned = cosine * x - sine * y;
      sine = cosine * y + sine * x;
      cosine = turned;
      diagonal *= static_cast<float>(-2 * m - 1);
    }
  }
};

// A slice is one run of kInputs inputs.
template <class Features, int Order>
struct Encode {
  static constexpr const char* kHeader = "kernels/nn/encodings.hpp";

  RowSlices work;
  Features features;
  Planes input;
  Planes output;

  void operator()(Group& group) const {
    work.for_each(group, [&](int slice) {
      return [&, slice](int row) {
        Jet<Order> x[Features::kInputs];
        for (int i = 0; i < Features::kInputs; ++i) {
          x[i] = input.load<Order>(row, slice * Features::kInputs + i);
        }
        features(x, [&](int slot, Jet<Order> value) {
          output.store(row, slice * features.width() + slot, value);
        });
      };
    });
  }
};

// Adds to the input gradient. A slice is one input.
template <class Features, int Order>
struct EncodeBackward {
  static constexpr const char* kHeader = "kernels/nn/encodings.hpp";

  RowSlices work;
  Features features;
  Planes input;
  Planes output_gradient;
  Matrix input_gradient;

  void operator()(Group& group) const {
    using Real = Jet<Order>;
    work.for_each(group, [&](int column) {
      return [&, column](int row) {
        const int run = column / Features::kInputs;
        Dual<Real> x[Features::kInputs];
        for (int i = 0; i < Features::kInputs; ++i) {
          const int source = run * Features::kInputs + i;
          x[i] = {input.load<Order>(row, source), Real(source == column ? 1.F : 0.F)};
        }
        float total = input_gradient.load(row, column);
        features(x, [&](int slot, Dual<Real> value) {
          const Real upstream = output_gradient.load<Order>(row, run * features.width() + slot);
          total += highest(upstream * value.slope);
        });
        input_gradient.store(row, column, total);
      };
    });
  }
};

}  // namespace smalt::nn
