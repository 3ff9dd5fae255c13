#include "kmeans/split/budget.hpp"

#include <cctype>
#include <charconv>

#include "kmeans/resident/pool.hpp"
#include "kmeans/resident/sampler.hpp"
#include "smalt/settings.hpp"

namespace smalt::kmeans {
namespace {

constexpr const char* kVariable = "SMALT_KMEANS_MEMORY";
constexpr i64 kFewestRows = 256;

std::optional<std::string> chosen_budget() {
  std::string text = settings().kmeans_memory.get();
  return text.empty() ? std::nullopt : std::optional(std::move(text));
}

i64 parse_bytes(const std::string& text) {
  double number = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  std::string unit;
  for (const unsigned char c : std::string_view(stop, end)) {
    if (c != ' ') unit += static_cast<char>(std::toupper(c));
  }
  int shift = 0;
  for (const std::string prefix : {"", "K", "M", "G", "T"}) {
    const bool named = unit == prefix || unit == prefix + "B" || unit == prefix + "IB";
    const double bytes = std::ldexp(number, shift);
    if (error == std::errc{} && named && bytes >= 1 && bytes < 0x1p60)
      return static_cast<i64>(bytes);
    shift += 10;
  }
  throw std::invalid_argument(
      concat(kVariable, " is '", text, "'; set it to a size such as 512M or 8G, or unset it"));
}

i64 row_bytes(const ArrayRef& array) { return array.matrix.columns * size_of(array.matrix.dtype); }

// The allocator rounds a block up by an eighth at most, and by little once it is large.
i64 with_rounding(i64 bytes) { return bytes + std::min<i64>(bytes / 8, 32 << 20); }

template <class T>
Workspace workspace(Device device, const Input& input, const Demands& demands) {
  const auto* tuned = device.tuned<Tuned<T>>();
  if (!tuned) return {};
  return tuned->workspace(device.info(), static_cast<int>(input.rows.matrix.columns),
                          static_cast<int>(demands.clusters));
}

// The greater of what the two methods hold.
Workspace seeding_workspace(Device device, const Matrix& rows, const Demands& demands) {
  const auto columns = static_cast<int>(rows.columns);
  Workspace needs{0, stored_distances(rows, demands.trials) * size_of(demands.work)};
  if (demands.work != DType::float32 || demands.clusters < kFewestPooledClusters) return needs;
  const Workspace pooled =
      PoolScorer::workspace(device, columns, largest_pool(demands.clusters, demands.trials));
  return {pooled.fixed, std::max(needs.per_row, pooled.per_row)};
}

}  // namespace

i64 memory_budget(Device device) {
  const auto text = chosen_budget();
  return text ? parse_bytes(*text) : device.available_memory() / 16 * 15;
}

i64 spare_memory(Device device) {
  const i64 available = device.available_memory() / 16 * 15;
  const auto text = chosen_budget();
  return text ? std::min(available, parse_bytes(*text) - device.memory().in_use) : available;
}

Footprint::Footprint(Device device, const Input& input, const Demands& demands) {
  constexpr i64 kSmallBlocks = 16 << 10;
  constexpr i64 kTablesOfCentres = 5;
  constexpr i64 kWordsPerRow = 5;  // Two sets of labels, a squared distance, and a mark.
  const i64 trials = demands.trials;
  const i64 value = size_of(demands.work);
  const i64 width = input.rows.matrix.columns + 1;
  const Workspace search = demands.work == DType::float64
                               ? workspace<double>(device, input, demands)
                               : workspace<float>(device, input, demands);
  // A split fit has the sums, and one chunk's change to them.
  const i64 cluster =
      width * (i64{2} * demands.depth * i64{sizeof(i64)} + kTablesOfCentres * value) +
      (2 * trials + 8) * value;
  // The survey and the seeding keep a few numbers for every 256 rows or more.
  work_per_row = kWordsPerRow * 4 + ceil_div(width * value, 32) + ceil_div(trials, 16);
  work_per_row += demands.result_bytes + (demands.is_wide ? 3 * value : 0);
  fixed = kSmallBlocks + (trials + 64) * width * value;
  // Seeding ends before a search begins, so the two share their room.
  const Workspace seeding = seeding_workspace(device, input.rows.matrix, demands);
  work_per_row += std::max(search.per_row, seeding.per_row);
  fixed += std::max(search.fixed, seeding.fixed);
  // More than any device has, without overflow.
  fixed += std::min(cluster, (i64{1} << 56) / demands.clusters) * demands.clusters;
  if (input.metric == Metric::cosine) copy_per_row += width * value + 1;
  if (device.info().uses_host_memory) return;
  if (!input.rows.queue) copy_per_row += row_bytes(input.rows);
  if (input.weights && !input.weights->queue) copy_per_row += row_bytes(*input.weights);
}

ChunkPlan::ChunkPlan(Device device, Input input, const Demands& demands)
    : device_(device),
      input_(std::move(input)),
      demands_(demands),
      chunks_{input_.rows.matrix.rows, input_.rows.matrix.rows} {
  plan();
}

bool ChunkPlan::provide_for(int depth, bool is_wide) {
  const Demands before = demands_;
  const i64 length = chunks_.length;
  demands_.depth = std::max(demands_.depth, depth);
  demands_.is_wide = demands_.is_wide || is_wide;
  if (demands_ != before) plan();
  return chunks_.length != length;
}

// Chunks never grow, or a failed allocation might be tried again.
void ChunkPlan::plan() {
  constexpr i64 kWorthAsking = 16 << 20;  // Small calls are quicker than finding what is free.
  const Footprint footprint(device_, input_, demands_);
  const bool is_set = chosen_budget().has_value();
  const i64 whole = with_rounding(footprint.bytes(chunks_.rows));
  if (!is_set && whole < kWorthAsking) return;
  if (!budget_) budget_ = memory_budget(device_);
  const i64 budget = *budget_;
  if (whole <= budget) return;

  const i64 per_row = 2 * footprint.copy_per_row + footprint.work_per_row;
  const i64 most = (budget / 9 * 8 - footprint.fixed) / per_row;
  const i64 fewest = std::min(kFewestRows, chunks_.rows);
  // The bound is generous, so without a setting the allocator has the last word.
  if (most >= fewest) return cut(std::min(most, chunks_.length));
  if (!is_set) return;
  throw OutOfMemory(
      concat(kVariable, " allows ", budget >> 10, "K, but these clusters and columns need ",
             ceil_div(ceil_div(footprint.fixed + fewest * per_row, 8) * 9, 1024), "K; raise it"));
}

bool ChunkPlan::shrink() {
  if (chunks_.length <= kFewestRows) return false;
  // Streaming holds two chunks, so halving the whole would gain nothing.
  cut(chunks_.length / (chunks_.count() == 1 ? 4 : 2));
  return true;
}

void ChunkPlan::cut(i64 most_rows) {
  // Enough to hide a chunk's launches, and little enough that a pass soon overlaps its copies.
  constexpr i64 kLargestChunk = 256 << 20;
  const i64 rows = chunks_.rows;
  const i64 most =
      std::max(std::min(kLargestChunk / row_bytes(input_.rows), most_rows), kFewestRows);
  const i64 span = span_length(device_.info(), rows);
  const i64 unit = span <= most ? span : 1;
  chunks_.length = round_up(ceil_div(rows, ceil_div(rows, most / unit * unit)), unit);
}

}  // namespace smalt::kmeans
