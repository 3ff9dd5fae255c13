// The tensor-core search for every fit of a batch. Its kernels differ in their blocks and
// registers, so unlike DirectSearch it cannot be a step within IterateFits.
#pragma once

#include "backends/cuda/kmeans/batch/arguments.cuh"

namespace smalt::cuda {

// What IterateFits is given in its place.
struct SearchedElsewhere {
  static constexpr const char* kVariant = "teams";

  static SMALT_INLINE void prepare(const Group& /*group*/, const auto& /*fit*/) {}
  static SMALT_INLINE void run(const Group& /*part*/, const auto& /*fit*/) {}
};

// Runs one of a single fit's kernels for each fit, on a part of the launch.
template <class T, TensorStep Step, class Kernel>
struct ForEachFit : TensorFits<T> {
  using TensorFits<T>::arena, TensorFits<T>::fits, TensorFits<T>::steps;

  SMALT_INLINE void operator()(Group& group) const {
    const i64 index = steps.task(group);
    const kmeans::FitState<T> fit(fits, index, fits.arena.stored(index));
    if (!kmeans::is_running(fit.progress())) return;
    const View<u8> memory = arena.stored(index);
    Group part = steps.part(group);
    // Each step before the centres are rounded clears their extremes.
    if (Step == TensorStep::round_rows || Step == TensorStep::resolve)
      kmeans::fill(part, this->extremes.in(memory), 0);
    if (Step == TensorStep::resolve && fit.is_crowded()) return;
    bit_cast<Kernel>(arguments(fit, memory))(part);
    if (Step == TensorStep::search) count_crowding(part, fit, lists_in(memory));
  }

 private:
  SMALT_INLINE kmeans::Shortlists lists_in(View<u8> memory) const {
    return {this->entries.in(memory), this->lengths.in(memory).slice(0, this->lists),
            this->capacity};
  }

  SMALT_INLINE auto arguments(const kmeans::FitState<T>& fit, View<u8> memory) const {
    const kmeans::Pass<T> pass = fit.pass();
    if constexpr (Step == TensorStep::round_rows) {
      return kmeans::RoundToHalves<T>{pass.data.rows,        this->roundings.count,
                                      fit.frame(),           this->bound.range,
                                      this->rows.in(memory), this->roundings.in(memory)};
    } else if constexpr (Step == TensorStep::round_centres) {
      const kmeans::Centres<T>& points = pass.centres;
      return kmeans::RoundToHalves<T>{
          Matrix::row_major(points.values.data(), points.count, points.columns),
          this->padded_clusters,
          fit.frame(),
          this->bound.range,
          this->centres.in(memory),
          {},
          this->extremes.in(memory)};
    } else if constexpr (Step == TensorStep::search) {
      return TensorArguments{
          this->rows.in(memory),
          this->centres.in(memory),
          this->roundings.in(memory),
          this->extremes.in(memory).template as<const float>(),
          pass.labels,
          pass.progress,
          this->bound,
          lists_in(memory),
          static_cast<int>(this->roundings.count / TensorArguments::kRowsPerTile)};
    } else {
      return ResolveArguments<T>{pass, lists_in(memory)};
    }
  }

  // Each warp goes through the list that it has written. A row adds a whole number, so the total
  // does not depend on how the rows were shared.
  SMALT_INLINE void count_crowding(const Group& part, const kmeans::FitState<T>& fit,
                                   const kmeans::Shortlists& lists) const {
    using Entry = TensorArguments::Entry;
    __syncwarp();
    const i64 list = (part.index() * part.size() + part.rank()) / 32;
    int crowding = 0;
#pragma unroll 4
    for (const u32 at : Range<u32>(part.rank() % 32, lists.lengths[list], 32)) {
      const View<const u32> words =
          lists.words.slice(list * lists.capacity + at * Entry::kWords, Entry::kWords);
      int candidates = 0;
      Entry{words}.for_each(fits.problems.clusters, [&](int /*centre*/) { ++candidates; });
      crowding += candidates / Crowd::kFewestCandidates;
    }
    if (crowding != 0) part.atomic_add(fit.progress(), kmeans::kCrowding, crowding);
  }
};

}  // namespace smalt::cuda
