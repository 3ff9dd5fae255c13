// Counting values into bins.
#include "idioms.hpp"
#include "tensor/order.hpp"

namespace smalt::shim {
namespace {

// Sums the weights, or counts, in the bins that the picks name. Those outside count in none.
void fill_bins(const Call& call, const Tensor& bins, std::vector<Indices::Pick> picks,
               const std::optional<Tensor>& weights) {
  const DType type = weights ? compute_type(bins.dtype) : DType::int64;
  const Tensor sums = bins.dtype == type ? bins : temporary(call, type, bins.sizes);
  const Dims sizes = picks[0].index.sizes;
  copy(call.queue(), sums, 0);
  scatter(call.queue(), sums,
          weights ? densely(call.queue(), *weights, type).viewed(sizes)
                  : filled(call, type, {}, 1).expanded(sizes),
          unchecked_indices(std::move(picks)), Fold::sum);
  if (sums.data != bins.data) copy(call.queue(), bins, sums);
}

void count_integers(Call& call) {
  const Tensor x = call.input();
  const char* text = "bincount only supports 1-d non-negative integral inputs, and minlength >= 0";
  TORCH_CHECK(x.rank() == 1 && !is_floating(x.dtype) && x.dtype != DType::boolean &&
                  call.integer("minlength") >= 0,
              text);
  const bool weighs = call.has("weights") && x.count() > 0;
  TORCH_CHECK(!weighs || call.input("weights").sizes == x.sizes,
              "weights must be shaped like the input");
  const auto [least, most] = x.count() > 0 ? range_of(call, x) : std::pair(0.0, -1.0);
  TORCH_CHECK(least >= 0 && most < 0x1p62, text);
  const ScalarType dtype = !weighs                                        ? at::kLong
                           : call.tensor("weights").dtype() == at::kFloat ? at::kFloat
                                                                          : at::kDouble;
  fill_bins(call,
            call.view(call.result({std::max(call.integer("minlength"), static_cast<i64>(most) + 1)},
                                  dtype)),
            {{densely(call.queue(), x, DType::int64), 0}},
            weighs ? std::optional(call.input("weights")) : std::nullopt);
}

void require_range(const Call& call, double low, double high, i64 bins) {
  TORCH_CHECK(bins > 0, call.schema().name(), ": bins must be > 0, but got ", bins);
  TORCH_CHECK(std::isfinite(low) && std::isfinite(high) && low < high, call.schema().name(),
              ": range of [", low, ", ", high, "] is not valid");
}

void count_evenly(Call& call) {
  const Queue& queue = call.queue();
  const Tensor x = as_vector(call, call.input());
  const i64 bins = call.integer("bins");
  auto [low, high] = std::pair(call.real("min"), call.real("max"));
  if (low == high && x.count() > 0) std::tie(low, high) = range_of(call, x);
  if (low == high) std::tie(low, high) = std::pair(low - 1, high + 1);
  require_range(call, low, high, bins);
  const DType type = x.dtype == DType::float64 ? x.dtype : DType::float32;
  const Tensor scaled = mapped<Subtract>(call, type, x, low, 1);
  const Tensor places = mapped<ScaledQuotient>(call, DType::int64, scaled, bins, high - low, 1);
  map<Minimum>(queue, places, places, bins - 1);
  const Tensor inside = temporary(call, DType::boolean, x.sizes);
  map(queue, kFunction<BothWithin>, inside, std::array<Input, 4>{x, x, low, high}, type);
  map<Where>(queue, places, inside, places, -1);
  fill_bins(call, call.view(call.result({bins}, call.tensor().scalar_type())), {{places, 0}},
            std::nullopt);
}

// Points of any number of coordinates, and the edges of their bins.
class Histogram {
 public:
  explicit Histogram(const Call& call) : call_(call) {
    const at::Tensor& x = call.tensor();
    const bool has_rows = name_has(call, "dd");
    require_floating(call, x);
    TORCH_CHECK(!has_rows || (x.dim() >= 2 && x.size(-1) > 0),
                "histogramdd: the input must have rows of coordinates, but is ", x.sizes());
    const i64 width = has_rows ? x.size(-1) : 1;
    points_ = reshaped(call, call.input(), {x.numel() / width, width});
    const c10::IValue& bins = call["bins"];
    const c10::ArrayRef<c10::IValue> each =
        bins.isList() ? bins.toListRef() : c10::ArrayRef<c10::IValue>(bins);
    TORCH_CHECK(std::ssize(each) == width &&
                    (!call.has("range") || std::ssize(call["range"].toListRef()) == 2 * width),
                call.schema().name(), ": bins must have one entry, and range two, for each of ",
                width, " dimensions");
    for (int d = 0; d < width; ++d)
      edges_.push_back(each[d].isTensor() ? given_edges(each[d].toTensor())
                                          : even_edges(d, each[d].toInt()));
  }

  const std::vector<Tensor>& edges() const { return edges_; }

  void give_counts(Call& call) const {
    const Queue& queue = call.queue();
    const int rank = static_cast<int>(edges_.size());
    Dims sizes;
    std::vector<Indices::Pick> picks;
    for (const Tensor& edges : edges_) {
      const Tensor values = points_.selected(1, sizes.size());
      const Tensor places = temporary(call, DType::int64, values.sizes);
      search(queue, places, edges, values, true);
      // The last bin holds its right edge too.
      map<Subtract>(
          queue, places, places,
          mapped<Equal>(call, DType::boolean, values, edges.selected(0, edges.count() - 1)), 1);
      map<Subtract>(queue, places, places, 1, 1);
      picks.push_back({with_rank(places, rank), sizes.size()});
      sizes.push_back(edges.count() - 1);
    }
    if (call.has("weight")) {
      require_same_dtype(call, call.tensor(), call.tensor("weight"));
      TORCH_CHECK(call.tensor("weight").numel() == points_.sizes[0], call.schema().name(),
                  ": there must be one weight for each point");
    }
    const Tensor bins = call.view(call.result(sizes, call.tensor().scalar_type()));
    fill_bins(call, bins, std::move(picks),
              call.has("weight") ? std::optional(call.input("weight")) : std::nullopt);
    if (!call.flag("density")) return;
    const Tensor total = temporary(call, compute_type(bins.dtype), {});
    reduce(queue, Fold::sum, total, bins);
    map<Divide>(queue, bins, bins, total);
    for (int d = 0; d < rank; ++d) {
      const Tensor widths = mapped<Subtract>(call, total.dtype, edges_[d].narrowed(0, 1, sizes[d]),
                                             edges_[d].narrowed(0, 0, sizes[d]), 1);
      map<Divide>(queue, bins, bins, with_rank(widths, rank - d));
    }
  }

 private:
  Tensor given_edges(const at::Tensor& edges) const {
    require_same_dtype(call_, call_.tensor(), edges);
    TORCH_CHECK(edges.dim() == 1 && edges.numel() > 0, call_.schema().name(),
                ": edges must be a vector that is not empty, but are ", edges.sizes());
    return call_.view(edges);
  }

  Tensor even_edges(int d, i64 bins) const {
    auto [low, high] = std::pair(0.0, 1.0);
    if (call_.has("range")) {
      const c10::ArrayRef<c10::IValue> range = call_["range"].toListRef();
      std::tie(low, high) = std::pair(range[2 * d].toDouble(), range[2 * d + 1].toDouble());
    } else if (points_.count() > 0) {
      std::tie(low, high) = range_of(call_, points_.selected(1, d));
    }
    if (low == high) std::tie(low, high) = std::pair(low - 0.5, high + 0.5);
    require_range(call_, low, high, bins);
    return densely(call_.queue(), evenly_spaced(call_, low, high, bins + 1), points_.dtype);
  }

  const Call& call_;
  Tensor points_;
  std::vector<Tensor> edges_;
};

void histogram(Call& call) {
  const Histogram counted(call);
  counted.give_counts(call);
  if (call.schema().returns().size() == 1) return;
  give_copy(call, counted.edges()[0], counted.edges()[0].sizes, call.tensor().scalar_type());
}

void histogram_edges(Call& call) {
  const Histogram counted(call);
  c10::List<at::Tensor> all;
  for (const Tensor& edges : counted.edges()) {
    const at::Tensor made = empty_on(call.device(), edges.sizes, call.tensor().scalar_type());
    copy(call.queue(), call.view(made), edges);
    all.push_back(made);
  }
  call.give(all);
}

const Operators kHistogramOperators{
    {"bincount.", count_integers},
    {"histc", count_evenly},
    {"histogram _histogramdd_from_bin_cts. _histogramdd_from_bin_tensors.", histogram},
    {"_histogramdd_bin_edges.", histogram_edges},
};

}  // namespace
}  // namespace smalt::shim
