// Sorting, order statistics, searching and distinct values.
#include <ATen/native/TypeProperties.h>

#include "idioms.hpp"
#include "tensor/order.hpp"

namespace smalt::shim {
namespace {

Tensor sorted_origins(const Call& call, const Tensor& x, int dim) {
  Tensor origins = temporary(call, DType::int64, x.sizes);
  sort(call.queue(), origins, x, dim, false);
  return origins;
}

Tensor picked(const Call& call, const Tensor& x, const Tensor& origins, int dim) {
  return gathered(call, x, {{{origins, dim}}});
}

void sort_or_top(Call& call) {
  const at::Tensor& x = call.tensor();
  const int dim = call.dim(x);
  Tensor lines = call.line(x);
  Dims sizes = dims_of(x.sizes());
  if (call.has("k")) {
    TORCH_CHECK(call.integer("k") >= 0 && call.integer("k") <= lines.sizes[dim],
                "selected index k out of range");
    if (x.dim() > 0) sizes[dim] = call.integer("k");
  }
  const at::Tensor values = call.result(sizes, x.scalar_type());
  const at::Tensor origins = call.result(sizes, at::kLong);
  if (values.is_alias_of(x) || origins.is_alias_of(x))
    lines = filled(call, lines.dtype, lines.sizes, lines);
  sort(call.queue(), call.line(origins), lines, dim,
       call.flag("descending") || call.flag("largest"));
  gather(call.queue(), call.line(values), lines, {{{call.line(origins), dim}}});
}

// The results of an operator that chooses one element of each line.
struct Choice {
  explicit Choice(Call& call) : x(call.line(call.tensor())), dim(call.dim(call.tensor())) {
    const Reduced reduced(call, call.tensor());
    reduced.require_elements();
    if (const at::Tensor* out = call.destination()) at::assert_no_overlap(*out, call.tensor());
    values = with_rank(reduced.result(call.tensor().scalar_type()), 1);
    origins = with_rank(reduced.result(at::kLong), 1);
  }

  void finish(const Call& call) const { gather(call.queue(), values, x, {{{origins, dim}}}); }

  Tensor x;
  int dim;
  Tensor values;
  Tensor origins;
};

void kth_value(Call& call) {
  const Choice choice(call);
  const i64 k = call.integer("k");
  TORCH_CHECK(k >= 1 && k <= choice.x.sizes[choice.dim],
              "kthvalue(): selected number k out of range for dimension ", choice.dim);
  select(call.queue(), choice.origins, choice.x, choice.dim, k - 1);
  choice.finish(call);
}

// NaNs sort last. The median is the first of them, and nanmedian is that of the numbers.
void select_median(const Call& call, const Tensor& origins, const Tensor& x, int dim) {
  const i64 length = x.sizes[dim];
  if (!is_floating(x.dtype)) return select(call.queue(), origins, x, dim, (length - 1) / 2);
  const Tensor numbers = temporary(call, DType::int64, origins.sizes);
  reduce(call.queue(), Fold::sum, numbers, mapped<Equal>(call, DType::boolean, x, x));
  const Tensor ranks = mapped<Subtract>(call, DType::int64, numbers, 1, 1);
  map<TruncatedQuotient>(call.queue(), ranks, ranks, 2);
  if (!name_has(call, "nan")) {
    map<Where>(call.queue(), ranks, mapped<Less>(call, DType::boolean, numbers, length), numbers,
               ranks);
  }
  select(call.queue(), origins, x, dim, ranks);
}

void median_along(Call& call) {
  const Choice choice(call);
  select_median(call, choice.origins, choice.x, choice.dim);
  choice.finish(call);
}

void median_of_all(Call& call) {
  const Tensor x = as_vector(call, call.input());
  const Tensor result = call.line(call.result({}, call.tensor().scalar_type()));
  if (x.count() == 0)
    return copy(call.queue(), result, is_floating(x.dtype) ? not_a_number<double>() : 0);
  const Tensor origin = temporary(call, DType::int64, {1});
  select_median(call, origin, x, 0);
  gather(call.queue(), result, x, {{{origin, 0}}});
}

// The last element of the first of the longest runs in a sorted line.
void most_frequent(Call& call) {
  const Queue& queue = call.queue();
  const Choice choice(call);
  const int dim = choice.dim;
  const i64 length = choice.x.sizes[dim];
  const Tensor origins = sorted_origins(call, choice.x, dim);
  const Tensor ordered = picked(call, choice.x, origins, dim);
  const Input places = counting(length, ordered.rank() - 1 - dim);
  const Tensor starts = filled(call, DType::int64, ordered.sizes, 0);
  map<NotEqual>(queue, starts.narrowed(dim, 1, length - 1), ordered.narrowed(dim, 1, length - 1),
                ordered.narrowed(dim, 0, length - 1));
  map<Multiply>(queue, starts, starts, places);
  scan(queue, Fold::maximum, starts, starts, dim);
  const Tensor end = temporary(call, DType::int64, choice.origins.sizes);
  find_extreme(queue, Fold::maximum, temporary(call, DType::int64, end.sizes), end,
               mapped<Subtract>(call, DType::int64, places, starts, 1));
  gather(queue, choice.origins, origins, {{{end, dim}}});
  choice.finish(call);
}

// Two tensors or numbers, in the type in which they are compared.
std::array<Tensor, 2> comparable(const Call& call, const c10::IValue& one,
                                 const c10::IValue& other) {
  at::native::ResultTypeState state;
  for (const c10::IValue* value : {&one, &other}) {
    state = value->isTensor() ? at::native::update_result_type_state(value->toTensor(), state)
                              : at::native::update_result_type_state(value->toScalar(), state);
  }
  const std::optional<DType> dtype = dtype_for(at::native::result_type(state));
  TORCH_CHECK_NOT_IMPLEMENTED(dtype, call.schema().name(), " does not take complex numbers");
  const auto converted_to = [&, type = *dtype](const c10::IValue& value) {
    if (!value.isTensor()) return filled(call, type, {}, constant(value.toScalar()));
    const Tensor given = call.view(value.toTensor());
    return given.dtype == type ? given : densely(call.queue(), given, type);
  };
  return {converted_to(one), converted_to(other)};
}

void search_sorted(Call& call) {
  const bool is_bucketing = call.has("boundaries");
  auto [edges, values] =
      comparable(call, call[is_bucketing ? "boundaries" : "sorted_sequence"], call["self"]);
  const std::string side = call.has("side")     ? call["side"].toStringRef()
                           : call.flag("right") ? "right"
                                                : "left";
  TORCH_CHECK(side == "right" || (side == "left" && !call.flag("right")), "side cannot be '", side,
              "' with right=", call.flag("right"));
  const int last = edges.rank() - 1;
  TORCH_CHECK(
      last == 0 || (!is_bucketing && last > 0 && values.rank() == edges.rank() &&
                    sizes_of(values.sizes).slice(0, last) == sizes_of(edges.sizes).slice(0, last)),
      "boundaries of ", edges.sizes, " must be a vector, or match values of ", values.sizes);
  if (call.has("sorter")) {
    const Tensor sorter = call.input("sorter");
    TORCH_CHECK(sorter.sizes == edges.sizes && sorter.dtype == DType::int64,
                "sorter must be int64, and shaped like the boundaries");
    Indices indices = checked_indices(call, {{sorter, last}});
    indices.complaint.is_about_index = false;
    edges = gathered(call, edges, indices);
  }
  search(call.queue(),
         call.view(call.result(values.sizes, call.flag("out_int32") ? at::kInt : at::kLong)), edges,
         values, side == "right");
}

void is_among(Call& call) {
  const Queue& queue = call.queue();
  auto [x, members] = comparable(call, call.arguments()[0], call.arguments()[1]);
  TORCH_CHECK(x.dtype != DType::boolean, "Unsupported input type encountered for isin(): Bool");
  const Tensor result = call.view(call.result(x.sizes, at::kBool));
  const bool inverts = call.flag("invert");
  members = as_vector(call, members);
  if (members.count() == 0) return copy(queue, result, inverts);
  constexpr i64 kWorthSorting = 64;
  if (members.count() < kWorthSorting || x.count() < kWorthSorting) {
    members = with_rank(members, x.rank() + 1);
    return inverts ? reduce<NotEqual>(queue, Fold::minimum, result, x, members)
                   : reduce<Equal>(queue, Fold::maximum, result, x, members);
  }
  // Any order serves the search, so unsigned integers can be taken as signed.
  if (x.dtype == DType::uint64) x.dtype = members.dtype = DType::int64;
  members = picked(call, members, sorted_origins(call, members, 0), 0);
  const Tensor places = temporary(call, DType::int64, x.sizes);
  search(queue, places,
         is_floating(x.dtype) ? mapped<MinimumNumber>(call, x.dtype, members, infinity<double>())
                              : members,
         x, false);
  map<Minimum>(queue, places, places, members.count() - 1);
  const Tensor nearest = picked(call, members, as_vector(call, places), 0).viewed(x.sizes);
  inverts ? map<NotEqual>(queue, result, nearest, x) : map<Equal>(queue, result, nearest, x);
}

// Integers whose range is no longer than their count, as labels and tokens are, need no sorting:
// each marks its place in the range. Returns false, having done nothing, for others.
bool distinct_by_counting(Call& call, const Tensor& x) {
  constexpr i64 kWorthAWait = 1 << 10;
  constexpr double kExact = 0x1p53;
  if (is_floating(x.dtype) || x.dtype == DType::uint64 || x.count() < kWorthAWait) return false;
  const auto [least, most] = range_of(call, x);
  if (std::max(-least, most) >= kExact || most - least >= static_cast<double>(x.count())) {
    return false;
  }
  const Queue& queue = call.queue();
  const auto first = static_cast<i64>(least);
  const Indices places{
      {{first == 0 && x.dtype == DType::int64 ? x
                                              : mapped<Subtract>(call, DType::int64, x, first, 1),
        0}}};
  const bool counts = call.flag("return_counts");
  const Tensor bins = filled(call, DType::int64, {static_cast<i64>(most) - first + 1}, 0);
  scatter(queue, bins, filled(call, DType::int64, {}, 1).expanded(x.sizes), places,
          counts ? std::optional(Fold::sum) : std::nullopt);
  const Tensor present = Nonzeros(queue, bins).offsets();
  map<Add>(queue, call.view(call.result(present.sizes, call.tensor().scalar_type())), present,
           first, 1);

  const bool inverts = call.flag("return_inverse");
  const Tensor inverse =
      call.view(call.result(inverts ? dims_of(call.tensor().sizes()) : Dims{0}, at::kLong));
  if (inverts) {
    const Tensor numbers = mapped<IsNonzero>(call, DType::int64, bins);
    scan(queue, Fold::sum, numbers, numbers, 0);
    map<Subtract>(queue, numbers, numbers, 1, 1);
    gather(queue, inverse.viewed(x.sizes), numbers, places);
  }
  if (call.schema().returns().size() == 2) return true;
  const Tensor totals = call.view(call.result(counts ? present.sizes : Dims{0}, at::kLong));
  if (counts) gather(queue, totals, bins, {{{present, 0}}});
  return true;
}

// The origins of a lexicographic sort, as a column.
Tensor sorted_rows(const Call& call, const Tensor& rows) {
  if (TunedTensors* tuned = serial_kernels(call.queue(), rows.count())) {
    Tensor origins = temporary(call, DType::int64, {rows.sizes[0], 1});
    if (tuned->sort_rows(call.queue(), origins, rows)) return origins;
  }
  Tensor order = sorted_origins(call, rows.narrowed(1, rows.sizes[1] - 1, 1), 0);
  for (i64 column = rows.sizes[1] - 2; column >= 0; --column) {
    const Tensor origins =
        sorted_origins(call, picked(call, rows.narrowed(1, column, 1), order, 0), 0);
    order = picked(call, order, origins, 0);
  }
  return order;
}

// Serves all of unique's forms. Without a dimension, each element is a row.
void distinct(Call& call) {
  const Queue& queue = call.queue();
  const at::Tensor& x = call.tensor();
  const bool has_dim = call.has("dim");
  const int dim = has_dim ? call.dim(x) : 0;
  const Tensor items = has_dim ? call.view(x.movedim(dim, 0)) : as_vector(call, call.input());
  TORCH_CHECK(items.rank() > 0 && items.sizes.product(1) > 0,
              "unique cannot be applied along dimension ", dim, " of ", x.sizes(),
              ": another is empty");
  const bool sorts = !name_has(call, "consecutive");
  if (sorts && !has_dim && distinct_by_counting(call, items)) return;
  const i64 count = items.sizes[0];
  Tensor rows = reshaped(call, items, {count, items.sizes.product(1)});
  const std::optional<Tensor> order = sorts ? std::optional(sorted_rows(call, rows)) : std::nullopt;
  if (order) rows = picked(call, rows, *order, 0);
  const Tensor starts = filled(call, DType::boolean, {count + 1, 1}, true);  // And the end.
  if (count > 1) {
    reduce<NotEqual>(queue, Fold::maximum, starts.narrowed(0, 1, count - 1),
                     rows.narrowed(0, 1, count - 1), rows.narrowed(0, 0, count - 1));
  }
  const Tensor bounds = Nonzeros(queue, starts).offsets();
  const i64 found = bounds.count() - 1;
  Dims sizes = items.sizes;
  sizes[0] = found;
  const at::Tensor values = empty_on(call.device(), sizes, x.scalar_type());
  gather(queue, call.view(values).viewed({found, rows.sizes[1]}), rows,
         {{{bounds.narrowed(0, 0, found).with_unit(1), 0}}});
  call.give(dim == 0 ? values : values.movedim(0, dim));

  // Along a dimension, PyTorch gives both extras whether or not they were asked for.
  const bool inverts = has_dim || call.flag("return_inverse");
  const Tensor inverse = call.view(call.result(!inverts  ? Dims{0}
                                               : has_dim ? Dims{count}
                                                         : dims_of(x.sizes()),
                                               at::kLong));
  if (inverts) {
    const Tensor numbers =
        order ? temporary(call, DType::int64, {count, 1}) : inverse.viewed({count, 1});
    scan(queue, Fold::sum, numbers, starts.narrowed(0, 0, count), 0);
    map<Subtract>(queue, numbers, numbers, 1, 1);
    if (order) scatter(queue, inverse.viewed({count, 1}), numbers, {{{*order, 0}}}, std::nullopt);
  }
  if (call.schema().returns().size() == 2) return;
  const i64 counted = has_dim || call.flag("return_counts") ? found : 0;
  map<Subtract>(queue, call.view(call.result({counted}, at::kLong)), bounds.narrowed(0, 1, counted),
                bounds.narrowed(0, 0, counted), 1);
}

const Operators kSortingOperators{
    {"sort topk", sort_or_top, Takes::words},
    {"kthvalue.values", kth_value},
    {"median.dim_values nanmedian.dim_values", median_along},
    {"median. nanmedian.", median_of_all},
    {"mode. mode.values", most_frequent},
    {"searchsorted bucketize", search_sorted},
    {"isin", is_among, Takes::words},
    {"_unique. _unique2. unique_dim. unique_consecutive. unique_dim_consecutive.", distinct,
     Takes::words},
};

}  // namespace
}  // namespace smalt::shim
