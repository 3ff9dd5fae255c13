#include "kmeans/codebook/plan.hpp"

#include <bit>
#include <numeric>

namespace smalt::kmeans {
namespace {

// Whole tiles of rows, on every back end.
constexpr i64 kTileRows = 192;
constexpr i64 kSmallestGroup = 32;

// The fewest rows for the assignment step. Its saving for a row is that of a few hundred scores,
// plus one for each centre. That has to make up for rounding the centres, and it needs a tile of
// rows for each compute unit.
i64 rows_worth_assigning(const DeviceInfo& device, i64 count, i64 columns) {
  constexpr i64 kScoresPerSelection = 200;
  constexpr i64 kScoresPerRoundedValue = 16;
  constexpr i64 kRowsPerUnit = 64;
  return kScoresPerRoundedValue * columns * count / (count + kScoresPerSelection) +
         kRowsPerUnit * device.compute_units;
}

// Scores save nothing if most centres are wanted, or if a small group can measure them all at once.
bool scores_repay(const DeviceInfo& device, i64 count, i64 columns, i64 k) {
  const i64 few_centres = std::min<i64>(kSmallestGroup, device.max_group_size);
  constexpr i64 kFewValues = 256;
  return 2 * count > 3 * k && (count > few_centres || count * columns > kFewValues);
}

// A multiple of a cache's stride would put the rows of a tile in one set.
i64 pitch_for(i64 count) {
  const i64 padded = round_up(count, Scores::kPadding);
  return padded % 256 == 0 ? padded + Scores::kPadding : padded;
}

}  // namespace

template <class T>
SearchPlan<T>::SearchPlan(Device device, const Prepared<T>& prepared, i64 rows, int k,
                          i64 row_bytes) {
  constexpr i64 kCachedValuesPerUnit = 128 << 10;
  constexpr i64 kLeastRowsPerUnit = 48;
  constexpr i64 kQuickProductsPerUnit = 1 << 28;
  const DeviceInfo& info = device.info();
  const Centres<T>& centres = prepared.centres();
  const i64 units = info.compute_units;
  const auto fitting = [&](i64 most) {
    most = std::min(most, kMostChunkBytes / std::max<i64>(row_bytes + search_bytes, 1));
    return std::max<i64>(most < kTileRows ? most : most / kTileRows * kTileRows, 1);
  };

  search_bytes = sizeof(i32);
  if (const auto* assigners = device.tuned<Tuned<T>>()) {
    search_bytes += assigners->workspace(info, centres.columns, centres.count).per_row;
  }
  // Where launches are cheap, a chunk stays in the cache for the pass that measures the distances.
  const i64 fewest = rows_worth_assigning(info, centres.count, centres.columns);
  const i64 cached = std::max(units * kCachedValuesPerUnit / (centres.columns + 2), 16 * fewest);
  chunk_rows = fitting(info.throughput.runs_behind_host ? rows + kTileRows : cached);
  const auto* tuned = device.tuned<TunedCodebook<T>>();
  const i64 most_rows = std::min(rows, chunk_rows);
  if (k == 1 && (most_rows >= fewest ||
                 (tuned != nullptr && tuned->prefers_assigner(info, centres, most_rows)))) {
    method = Method::assign;
    return;
  }

  if (!scores_repay(info, centres.count, centres.columns, k)) {
    method = Method::measure_all;
  } else if (tuned != nullptr && tuned->prefers_filter(info, centres, rows)) {
    method = Method::filter;
    filter = prepared.filter(*tuned);
  }
  pitch = method == Method::measure_all ? 0 : pitch_for(centres.count);
  search_bytes = pitch * i64{sizeof(float)};
  if (filter != nullptr) search_bytes += i64{sizeof(RowRounding)} + filter->bytes_per_row();
  // The rows and their scores are read twice, so they should stay in the cache.
  i64 most = units * std::max(kCachedValuesPerUnit / (pitch + centres.columns), kLeastRowsPerUnit);
  if (filter != nullptr && filter->row_sets() > 1)
    most = std::max(most, filter->row_sets() * 2 * kLeastRowsPerUnit);
  if (filter == nullptr)
    most = std::min(most, units * kQuickProductsPerUnit / centres.values.size());
  chunk_rows = fitting(most);
}

template <class T>
LaunchShape plan_selection(const Queue& queue, SelectNearest<T>& kernel, int team_size,
                           Buffer<u8>& memory) {
  constexpr i64 kLargestGroup = 256;
  constexpr i64 kSlotsPerResult = 4;  // Then an eighth more than k survive.
  constexpr i64 kMostSpareSlots = 2048;
  constexpr i64 kGroupsPerUnit = 128;
  const DeviceInfo& device = queue.device().info();
  const i64 rows = kernel.data.rows.rows;
  const i64 count = kernel.centres.count;
  const i64 k = kernel.results.k();
  const i64 padded = round_up(count, Scores::kPadding);
  const bool has_scores = !kernel.scores.values.empty();

  LaunchShape shape =
      shape_for_tasks(device, rows, rows * (count + (k + 4) * (kernel.centres.columns + 64)) / 4);
  shape.group_size = kSmallestGroup;
  if (device.throughput.needs_many_members()) {
    // Many rows keep the device busy with small groups. A long list limits how many can be
    // resident.
    const i64 share = device.compute_units * i64{device.throughput.members_per_unit} / 2 / rows;
    const i64 useful = std::max(count / 4, 2 * k * team_size);
    const i64 size =
        std::clamp(std::max(std::min(share, useful), k / 2), kSmallestGroup, kLargestGroup);
    shape.group_size = static_cast<int>(std::bit_floor<u64>(size));
    shape.groups = std::min(rows, device.compute_units * kGroupsPerUnit);
  }
  const i64 members = std::min(shape.group_size, device.max_group_size);
  // With many centres, more slots spare most scores their second look.
  const i64 wanted =
      std::max({kSlotsPerResult * k, 4 * members, std::min(count / 32, kMostSpareSlots)});
  const i64 slots = round_up(wanted, std::lcm(4 * members, Scores::kPadding));
  kernel.slots = static_cast<int>(has_scores ? std::min(slots, padded) : 0);
  kernel.capacity = static_cast<int>(std::min(round_up(2 * k + 32, Scores::kPadding), padded));
  if (kernel.scratch_bytes() > device.scratchpad_bytes) {
    shape.groups = std::clamp(kMostChunkBytes / kernel.group_bytes(), i64{1},
                              std::min(shape.groups, 2 * i64{device.compute_units}));
    memory = Buffer<u8>(queue, shape.groups * kernel.group_bytes());
    kernel.memory = memory.view();
  }
  shape.scratch_bytes = kernel.scratch_bytes();
  return shape;
}

template struct SearchPlan<float>;
template struct SearchPlan<double>;
template LaunchShape plan_selection(const Queue&, SelectNearest<float>&, int, Buffer<u8>&);
template LaunchShape plan_selection(const Queue&, SelectNearest<double>&, int, Buffer<u8>&);

}  // namespace smalt::kmeans
