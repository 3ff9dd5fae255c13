// The steps around Search for every fit of a batch. Each runs a single fit's kernel on a part of
// its launch.
#pragma once

#include "backends/sycl/kmeans/search.hpp"
#include "kernels/kmeans/batch/fits.hpp"

namespace smalt::intel {

template <class T>
struct TiledFits {
  static constexpr const char* kVariant = "tiled";

  kmeans::Fits<T> fits;
  kmeans::Steps steps;
  float range;
  int depth;
  kmeans::Slot<kmeans::HalfBlock> rows;
  kmeans::Slot<kmeans::RowRounding> roundings;
  kmeans::Slot<kmeans::HalfBlock> centres;
  kmeans::Slot<u16> pairs;
  kmeans::Slot<u32> extremes;
  kmeans::Slot<u32> entries;
  kmeans::Slot<u32> lengths;
  kmeans::Arena arena;

  SMALT_INLINE kmeans::FitState<T> state_of(i64 fit) const {
    return {fits, fit, fits.arena.stored(fit)};
  }
  // One for each of the groups that share the fit.
  SMALT_INLINE kmeans::Shortlists lists_of(i64 fit) const {
    const View<u8> memory = arena.stored(fit);
    const i64 tiles_each = ceil_div(roundings.count / HalfOperands::kRows, steps.parts);
    return {entries.in(memory), lengths.in(memory).slice(0, steps.parts),
            tiles_each * HalfOperands::kRows * Shortlist::kWords};
  }
};

// Makes the copies of the rows, or with one group for each fit those of the centres.
template <class T>
struct RoundFits : TiledFits<T> {
  bool of_rows;

  void operator()(Group& group) const {
    const i64 index = this->steps.task(group);
    const kmeans::FitState<T> fit = this->state_of(index);
    if (!kmeans::is_running(fit.progress())) return;
    const Group part = this->steps.part(group);
    const View<u8> memory = this->arena.stored(index);
    const kmeans::Pass<T> pass = fit.pass();
    RoundPoints<T> round{pass.data.rows, this->roundings.count, fit.frame(),
                         this->range,    this->rows.in(memory), this->roundings.in(memory)};
    if (!of_rows) {
      round.points = as_matrix(pass.centres);
      round.count = this->pairs.count / this->depth;
      round.blocks = this->centres.in(memory);
      round.roundings = {};
      round.extremes = this->extremes.in(memory);
      kmeans::fill(part, round.extremes, 0);
    }
    part.barrier();
    kmeans::run_step(part, round);
    if (!of_rows)
      kmeans::run_step(part, PairCentres{round.blocks, this->pairs.in(memory), this->depth});
  }
};

template <class T>
struct ResolveFits : TiledFits<T> {
  void operator()(Group& group) const {
    const i64 index = this->steps.task(group);
    kmeans::run_step(this->steps.part(group),
                     Resolve<T, SubGroup>{this->state_of(index).pass(), this->lists_of(index)});
  }
};

}  // namespace smalt::intel
