// segment_reduce and its gradient. A CPU walks each segment, and other devices scatter into them.
#include "idioms.hpp"
#include "tensor/order.hpp"

namespace smalt::shim {
namespace {

// Runs of the data along "axis", which is the last dimension of their lengths or offsets.
class Segments {
 public:
  explicit Segments(const Call& call)
      : call_(call), data_(call.input("data")), how_(call["reduce"].toStringRef()) {
    const Queue& queue = call.queue();
    require_floating(call, call.tensor("data"));
    TORCH_CHECK(call.has("lengths") || call.has("offsets"),
                "segment_reduce(): Either lengths or offsets must be defined.");
    const bool has_offsets = call.has("offsets");
    const Tensor given = call.input(has_offsets ? "offsets" : "lengths");
    axis_ = static_cast<int>(c10::maybe_wrap_dim(call.integer("axis"), data_.rank(), false));
    TORCH_CHECK(!is_floating(given.dtype) && given.rank() == axis_ + 1 &&
                    given.sizes[axis_] >= int{has_offsets} &&
                    sizes_of(given.sizes).slice(0, axis_) == sizes_of(data_.sizes).slice(0, axis_),
                "segment_reduce(): lengths or offsets of ", given.sizes, " do not suit axis ",
                axis_, " of ", data_.sizes);
    const i64 count = given.sizes[axis_] - int{has_offsets};
    const i64 length = data_.sizes[axis_];
    Dims sizes = given.sizes;
    sizes[axis_] = count + 1;
    const Tensor& offsets = offsets_ =
        has_offsets ? densely(queue, given, DType::int64) : filled(call, DType::int64, sizes, 0);
    if (!has_offsets) scan(queue, Fold::sum, offsets.narrowed(axis_, 1, count), given, axis_);
    lengths_ = with_rank(mapped<Subtract>(call, DType::int64, offsets.narrowed(axis_, 1, count),
                                          offsets.narrowed(axis_, 0, count), 1),
                         data_.rank());
    if (!has_offsets && !call.flag("unsafe") && !call.has("grad")) {
      require_within(call, lengths_, 0, 0, length,
                     "segment_reduce(): lengths contains a negative value, or too large a one");
      require_within(call, offsets.selected(axis_, count), length, length, length,
                     "segment_reduce(): the lengths must sum to the data's size");
    }
    if (!is_serial(queue)) indices();
  }

  Tensor reduced() const {
    const Fold fold = this->fold();
    Tensor totals = folded(data_, fold, call_.real("initial", identity<double>(fold)));
    // An empty segment's mean is 0 / 0, unless it has a value to start from.
    if (how_ == "mean")
      map<Divide>(call_.queue(), totals, totals,
                  mapped<Maximum>(call_, DType::int64, lengths_, call_.has("initial")));
    return totals;
  }

  Tensor gradient() const {
    const DType type = compute_type(data_.dtype);
    const Fold fold = this->fold();
    const Tensor given = call_.input("grad");
    if (fold == Fold::sum)
      return spread(how_ == "mean" ? mapped<Divide>(call_, type, given, lengths_) : given);
    if (fold != Fold::product) {  // Equal extremes share it; in PyTorch, only if it is positive.
      const Tensor is_extreme =
          mapped<Same>(call_, DType::boolean, data_, spread(call_.input("output")));
      const Tensor shares =
          mapped<Where>(call_, type, mapped<Greater>(call_, DType::boolean, given, 0),
                        folded(is_extreme, Fold::sum, 0), 1);
      return mapped<Where>(call_, type, is_extreme,
                           spread(mapped<Divide>(call_, type, given, shares)), 0);
    }
    // The product of the others is zero if any of them is, and otherwise leaves zeros out.
    const Tensor is_zero = mapped<LogicalNot>(call_, type, data_);
    const Tensor factors = mapped<Where>(call_, type, is_zero, 1, data_);
    const Tensor products = spread(
        mapped<Multiply>(call_, type, given, folded(factors, fold, call_.real("initial", 1))));
    return mapped<ScaledQuotient>(
        call_, type, products,
        mapped<Equal>(call_, type, spread(folded(is_zero, Fold::sum, 0)), is_zero), factors, 1);
  }

 private:
  Fold fold() const {
    if (how_ == "sum" || how_ == "mean") return Fold::sum;
    if (how_ == "prod") return Fold::product;
    TORCH_CHECK(how_.ends_with("max") || how_.ends_with("min"),
                "reduce argument must be either sum, prod, mean, amax or amin, got ", how_);
    return how_.ends_with("max") ? Fold::maximum : Fold::minimum;
  }

  Dims total_sizes() const {
    Dims sizes = data_.sizes;
    sizes[axis_] = lengths_.sizes[axis_];
    return sizes;
  }

  Tensor folded(const Tensor& values, Fold fold, double initial) const {
    Tensor totals = filled(call_, compute_type(data_.dtype), total_sizes(), initial);
    if (TunedTensors* tuned = walker()) {
      const DType stored = is_floating(values.dtype) ? values.dtype : totals.dtype;
      const SegmentWalk walk{densely(call_.queue(), values, stored), totals, offsets_, fold};
      if (tuned->walk_segments(call_.queue(), walk)) return totals;
    }
    scatter(call_.queue(), totals, densely(call_.queue(), values, totals.dtype), indices(), fold);
    return totals;
  }

  Tensor spread(const Tensor& by_segment) const {
    if (TunedTensors* tuned = walker()) {
      TORCH_CHECK(by_segment.sizes == total_sizes() && is_floating(by_segment.dtype),
                  "segment_reduce(): expected a floating gradient and output of ", total_sizes(),
                  ", but got ", by_segment.dtype, " of ", by_segment.sizes);
      const SegmentWalk walk{filled(call_, by_segment.dtype, data_.sizes, 0),
                             densely(call_.queue(), by_segment, compute_type(by_segment.dtype)),
                             offsets_};
      if (tuned->walk_segments(call_.queue(), walk)) return walk.elements;
    }
    return gathered(call_, by_segment, indices());
  }

  TunedTensors* walker() const {
    const bool walks = is_serial(call_.queue()) && data_.count() > 0 && lengths_.count() > 0;
    return walks ? call_.queue().device().tuned<TunedTensors>() : nullptr;
  }

  // Each element's segment.
  const Indices& indices() const {
    if (!indices_.picks.empty()) return indices_;
    Dims sizes = offsets_.sizes;
    sizes[axis_] = data_.sizes[axis_];
    const Tensor numbers = temporary(call_, DType::int64, sizes);
    search(call_.queue(), numbers, offsets_,
           filled(call_, DType::int64, sizes, counting(sizes[axis_])), true);
    map<Subtract>(call_.queue(), numbers, numbers, 1, 1);
    return indices_ = unchecked_indices({{with_rank(numbers, data_.rank()), axis_}});
  }

  const Call& call_;
  Tensor data_;
  std::string how_;
  int axis_ = 0;
  Tensor offsets_;
  Tensor lengths_;
  mutable Indices indices_;  // Without picks until they are needed.
};

void reduce_segments(Call& call) {
  const Segments segments(call);
  const Tensor values = call.has("grad") ? segments.gradient() : segments.reduced();
  give_copy(call, values, values.sizes, call.tensor("data").scalar_type());
}

const Operators kSegmentOperators{{"segment_reduce. _segment_reduce_backward.", reduce_segments}};

}  // namespace
}  // namespace smalt::shim
