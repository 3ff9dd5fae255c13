// The state of Lloyd's iteration for a batch, and the searches that can run within its kernel. A
// fit is one start of one problem.
#pragma once

#include "kernels/kmeans/batch/problems.hpp"
#include "kernels/kmeans/hamerly.hpp"
#include "kernels/kmeans/update.hpp"

namespace smalt::kmeans {

// What fits have come to. Each array begins with [fit].
template <class T>
struct Outcomes {
  View<T> centres;
  View<i32> labels;
  View<SpanCost<Bounded<T>>> costs;
  View<i32> iterations;  // Zero for one that was given up.
};

// How a NativeSearch wants its centres. They are padded to a multiple of `multiple`; for the others
// see FrameCentres. All zeros suits any other search.
struct Framing {
  int multiple = 0;
  int interleave = 0;
  int pitch = 0;
};

// The words of a fit's progress that follow those of a single fit.
enum FitWord : u8 {
  kIsLastPass = kProgressWords,  // Set for the pass that labels the rows by the final centres.
  kCrowding,                     // What a filter has left to nearest() in this pass. See Fits.
  kFitWords
};

template <class T>
struct Fits {
  Problems<T> problems;
  i64 starts;
  Framing framing;
  FilterBound<T> bound;
  // Ties, or groups far apart, can defeat a filter. An ordinary fit has remedies for that, so a fit
  // whose crowding exceeds this is given up.
  i32 most_crowding;
  Slot<i32> progress;
  Slot<i32> labels;
  Slot<T> centres;  // Two tables. Iteration i reads table i % 2.
  Slot<i64> words;
  Slot<T> gaps;  // These four are a NativeSearch's.
  Slot<T> drifts;
  Slot<T> framed;
  Slot<T> previous;
  Slot<T> copy;  // Of the rows, if they are on chip.
  Arena arena;
};

// One of them.
template <class T>
struct FitState {
  const Fits<T>& fits;
  i64 problem;
  ProblemUnits<T> units;
  View<u8> memory;

  SMALT_INLINE FitState(const Fits<T>& of, i64 fit, View<u8> own)
      : fits(of),
        problem(static_cast<u32>(fit) / static_cast<u32>(of.starts)),
        units(of.problems.units[problem]),
        memory(own) {}

  template <class Value>
  SMALT_INLINE View<Value> operator[](Slot<Value> slot) const {
    return slot.in(memory);
  }
  SMALT_INLINE View<i32> progress() const { return fits.progress.in(memory); }
  SMALT_INLINE bool is_last_pass() const { return progress()[kIsLastPass] != 0; }
  SMALT_INLINE bool is_crowded() const { return progress()[kCrowding] > fits.most_crowding; }
  // The present ones, or those of the next iteration.
  SMALT_INLINE View<T> centres(int ahead = 0) const {
    const i64 size = fits.problems.centre_values();
    return fits.centres.in(memory).slice((progress()[kIterations] + ahead) % 2 * size, size);
  }

  SMALT_INLINE Pass<T> pass() const {
    const Problems<T>& problems = fits.problems;
    const i64 words = i64{problems.clusters} * units.depth * (problems.columns + 1);
    return {problems.data_of(problem, units, fits.copy.in(memory)),
            {centres(), problems.clusters, problems.columns},
            fits.labels.in(memory),
            {fits.words.in(memory).slice(0, is_last_pass() ? 0 : words),
             problems.bottoms_of(problem), units.depth},
            progress()};
  }
  SMALT_INLINE Frame<T> frame() const {
    return {fits.problems.origin_of(problem), units.frame_scale};
  }
};

// A search has these two steps. One group prepares it for new centres, and several may run it.
template <class T>
struct ExhaustiveSteps {
  static constexpr const char* kVariant = "portable";

  static SMALT_INLINE void prepare(const Group& /*group*/, const FitState<T>& /*fit*/) {}
  static SMALT_INLINE void run(const Group& part, const FitState<T>& fit) {
    run_step(part, Assign<T>{fit.pass()});
  }
};

// For a kernel whose arguments are a NativeSearch.
template <class T, class Search>
struct NativeSteps {
  static constexpr const char* kVariant = "filtered";

  static SMALT_INLINE void prepare(const Group& group, const FitState<T>& fit) {
    const Fits<T>& fits = fit.fits;
    const Pass<T> pass = fit.pass();
    run_step(group, FrameCentres<T>{pass, fit.frame(), fits.bound.range, fits.framing.interleave,
                                    fits.framing.pitch, fit[fits.framed]});
    const Data<T> previous{
        Matrix::row_major(fit[fits.previous].data(), pass.centres.count, pass.centres.columns),
        {},
        fit.units.frame_scale,
        1};
    run_step(group, MeasureDrift<T>{pass, previous, fits.bound.distance_floor, fit[fits.drifts]});
  }

  static SMALT_INLINE void run(const Group& part, const FitState<T>& fit) {
    const Fits<T>& fits = fit.fits;
    Search search{};
    arguments_of(search) = {
        fit.pass(), fit.frame(), fits.bound, fit[fits.framed], {fit[fits.gaps], fit[fits.drifts]}};
    run_step(part, search);
  }

 private:
  static SMALT_INLINE NativeSearch<T>& arguments_of(Search& search) {
    if constexpr (requires { search.kernel; }) {
      return search.kernel;  // A back end's wrapper.
    } else {
      return search;
    }
  }
};

}  // namespace smalt::kmeans
