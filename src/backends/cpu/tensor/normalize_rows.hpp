// Normalisation of dense rows, as of layers and groups. A row is read where it lies, its statistics
// stay in registers, and one visit gives all three of its gradients.
#pragma once

#include "backends/cpu/simd/fold_lanes.hpp"
#include "backends/cpu/tensor/dense.hpp"

namespace smalt::cpu {

// x is [samples, groups, channels, places]. A row is a sample's group, and a parameter has an
// element for each channel of each group.
struct RowShape {
  i64 samples;
  i64 groups;
  i64 channels;
  i64 places;

  i64 length() const { return channels * places; }
};

template <class T>
struct RowParameter {
  const T* values;  // If null, all are the constant.
  T constant;
};

// A thread's runs of one.
template <class T>
class ParameterRuns {
 public:
  explicit ParameterRuns(RowParameter<T> parameter) : values_(parameter.values) {
    if (values_ == nullptr) std::fill_n(constants_, Dense<T>::kRun, parameter.constant);
  }

  const T* at(i64 offset) const { return values_ != nullptr ? values_ + offset : constants_; }

 private:
  const T* values_;
  alignas(64) typename Dense<T>::Buffer constants_;
};

// What the two kernels share. Their loops' bodies take a vector of elements or a single one.
template <class T>
struct RowKernel {
  using Buffer = typename Dense<T>::Buffer;

  RowShape shape;
  Dense<T> x;
  Dense<T> result;
  T* means;  // Null if the deviation is from zero.
  T* scales;
  RowParameter<T> weights;

  // Of one run. The runs' sums are added in double, so a long row is as accurate as a short one.
  class Sum {
   public:
    template <class Terms>
    SMALT_INLINE void add(Terms terms) {
      if constexpr (is_same<Terms, T>) {
        rest_ += terms;
      } else {  // Two chains take turns, to hide the latency of an addition.
        terms += older_;
        older_ = newer_;
        newer_ = terms;
      }
    }
    SMALT_INLINE T total() const {
      return rest_ + fold_lanes<T>(older_ + newer_, [](auto a, auto b) { return a + b; })[0];
    }

   private:
    Vector<T> older_{};
    Vector<T> newer_{};
    T rest_ = 0;
  };

  // Calls body(i, get), where get(run) is the vector or the element at run + i.
  template <class Body>
  static SMALT_INLINE void for_vectors(int count, const Body& body) {
    i64 i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) {
      body(i, [i](const T* run) SMALT_LOOP_BODY { return load(run + i); });
    }
    SMALT_VECTOR_LOOP
    for (; i < count; ++i) body(i, [i](const T* run) SMALT_LOOP_BODY { return run[i]; });
  }
  template <class Values>
  static SMALT_INLINE void put(T* to, Values values) {
    std::memcpy(to, &values, sizeof values);
  }

  // Calls body(offset in x, count, offset in a parameter). A run is of channels if they have one
  // place, and otherwise lies within one.
  template <bool OfChannels, class Body>
  SMALT_INLINE void for_runs(i64 row, i64 group, const Body& body) const {
    const i64 length = OfChannels ? shape.channels : shape.places;
    for (i64 channel = 0; channel < (OfChannels ? 1 : shape.channels); ++channel) {
      for_dense_runs(length, [&](i64 first, int count) SMALT_LOOP_BODY {
        body(row * shape.length() + channel * length + first, count,
             group * shape.channels + (OfChannels ? first : channel));
      });
    }
  }

  // Gives a function from for_vectors' `get` to the parameter's values in that run.
  template <bool OfChannels>
  static SMALT_INLINE auto parameter(const T* from) {
    if constexpr (OfChannels) {
      return [from](auto get) SMALT_LOOP_BODY { return get(from); };
    } else {
      return [value = *from](auto /*get*/) SMALT_LOOP_BODY { return value; };
    }
  }
};

template <class T>
struct NormalizeRows : RowKernel<T> {
  RowParameter<T> biases;
  T epsilon;

  void operator()(Group& group) const {
    this->shape.places == 1 ? normalize<true>(group) : normalize<false>(group);
  }

 private:
  using Base = RowKernel<T>;
  using typename Base::Buffer;

  template <bool OfChannels>
  void normalize(const Group& group) const {
    const RowShape& shape = this->shape;
    const ParameterRuns<T> weight_runs(this->weights);
    const ParameterRuns<T> bias_runs(biases);
    alignas(64) Buffer buffer;
    for (const i64 row : group.items(shape.samples * shape.groups)) {
      T mean = 0;
      if (this->means != nullptr) {
        // Deviations from an element are small where the mean is large, and zero in a constant row.
        const T first = *this->x.read(row * shape.length(), 1, buffer);
        const T centre = is_finite(first) ? first : 0;
        this->means[row] = mean = centre + mean_deviation<1>(row, centre, buffer);
      }
      const T scale = this->scales[row] = 1 / sqrt(mean_deviation<2>(row, mean, buffer) + epsilon);
      const auto apply = [&](i64 at, int count, i64 channel) SMALT_LOOP_BODY {
        const T* const x = this->x.read(at, count, buffer);
        const auto weight = Base::template parameter<OfChannels>(weight_runs.at(channel));
        const auto bias = Base::template parameter<OfChannels>(bias_runs.at(channel));
        this->result.write(at, count, buffer, [&](T* y) SMALT_LOOP_BODY {
          Base::for_vectors(count, [&](i64 i, auto get) SMALT_LOOP_BODY {
            Base::put(y + i, (get(x) - mean) * scale * weight(get) + bias(get));
          });
        });
      };
      this->template for_runs<OfChannels>(row, shape.groups == 1 ? 0 : row % shape.groups, apply);
    }
  }

  template <int Power>
  SMALT_INLINE T mean_deviation(i64 row, T centre, Buffer& buffer) const {
    const i64 length = this->shape.length();
    double total = 0;
    for_dense_runs(length, [&](i64 first, int count) SMALT_LOOP_BODY {
      const T* const x = this->x.read(row * length + first, count, buffer);
      typename Base::Sum sum;
      Base::for_vectors(count, [&](i64 /*i*/, auto get) SMALT_LOOP_BODY {
        const auto deviation = get(x) - centre;
        sum.add(Power == 1 ? deviation : deviation * deviation);
      });
      total += sum.total();
    });
    return static_cast<T>(total * (1 / static_cast<double>(length)));
  }
};

// The formula is at Reduce::differentiate_norm. The result, x's gradient, need not exist.
template <class T>
struct DifferentiateRows : RowKernel<T> {
  Dense<T> gradient;
  i64 share;      // A task takes one group of so many samples,
  T* of_weights;  // and sums these for them: [parts, groups, channels].
  T* of_biases;

  i64 parts() const { return ceil_div(this->shape.samples, share); }

  void operator()(Group& group) const {
    const RowShape& shape = this->shape;
    const ParameterRuns<T> weight_runs(this->weights);
    for (const i64 task : group.items(parts() * shape.groups)) {
      std::fill_n(of_weights + task * shape.channels, shape.channels, 0);
      std::fill_n(of_biases + task * shape.channels, shape.channels, 0);
      const i64 part = task / shape.groups;
      const i64 own = task % shape.groups;
      for (i64 sample = part * share; sample < min((part + 1) * share, shape.samples); ++sample) {
        const i64 row = sample * shape.groups + own;
        shape.places == 1 ? differentiate<true>(row, own, part, weight_runs)
                          : differentiate<false>(row, own, part, weight_runs);
      }
    }
  }

 private:
  using Base = RowKernel<T>;

  template <bool OfChannels>
  SMALT_INLINE void differentiate(i64 row, i64 group, i64 part,
                                  const ParameterRuns<T>& weight_runs) const {
    const RowShape& shape = this->shape;
    const T mean = this->means != nullptr ? this->means[row] : 0;
    const T scale = this->scales[row];
    alignas(64) typename Base::Buffer buffers[2];
    double shifts = 0;
    double tilts = 0;
    const auto summarise = [&](i64 at, int count, i64 channel) SMALT_LOOP_BODY {
      const T* const x = this->x.read(at, count, buffers[0]);
      const T* const g = gradient.read(at, count, buffers[1]);
      const T* const weight = weight_runs.at(channel);
      T* const of_weight = of_weights + part * shape.groups * shape.channels + channel;
      T* const of_bias = of_biases + part * shape.groups * shape.channels + channel;
      typename Base::Sum shift;
      typename Base::Sum tilt;
      Base::for_vectors(count, [&](i64 i, auto get) SMALT_LOOP_BODY {
        auto term = get(g);
        const auto z = (get(x) - mean) * scale;
        if constexpr (OfChannels) {
          Base::put(of_weight + i, get(of_weight) + term * z);
          Base::put(of_bias + i, get(of_bias) + term);
          term *= get(weight);
        }
        shift.add(term);
        tilt.add(term * z);
      });
      if constexpr (!OfChannels) {
        *of_weight += tilt.total();
        *of_bias += shift.total();
      }
      shifts += shift.total() * (OfChannels ? 1 : *weight);
      tilts += tilt.total() * (OfChannels ? 1 : *weight);
    };
    this->template for_runs<OfChannels>(row, group, summarise);
    if (!this->result.exists()) return;

    const double each = 1 / static_cast<double>(shape.length());
    const auto shift = static_cast<T>(this->means != nullptr ? shifts * each : 0);
    const auto tilt = static_cast<T>(tilts * each);
    const auto apply = [&](i64 at, int count, i64 channel) SMALT_LOOP_BODY {
      const T* const x = this->x.read(at, count, buffers[0]);
      const T* const g = gradient.read(at, count, buffers[1]);
      const auto weight = Base::template parameter<OfChannels>(weight_runs.at(channel));
      this->result.write(at, count, buffers[0], [&](T* of_x) SMALT_LOOP_BODY {
        Base::for_vectors(count, [&](i64 i, auto get) SMALT_LOOP_BODY {
          const auto z = (get(x) - mean) * scale;
          Base::put(of_x + i, scale * (get(g) * weight(get) - shift - z * tilt));
        });
      });
    };
    this->template for_runs<OfChannels>(row, group, apply);
  }
};

}  // namespace smalt::cpu
