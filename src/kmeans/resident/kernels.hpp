// The kernels that a fit of a Dataset will launch.
#pragma once

#include "kernels/kmeans/update.hpp"
#include "kmeans/algorithm/seeder.hpp"
#include "kmeans/compile_ahead.hpp"
#include "kmeans/resident/pool.hpp"
#include "kmeans/resident/sampler.hpp"

namespace smalt::kmeans {

inline void list_pooled_kernels(const Job<float>& job, KernelNeeds& kernels) {
  MeasuringKernels measuring;
  if (const auto* tuned = job.queue.device().tuned<TunedSeeding>()) {
    measuring = tuned->measuring_kernels(job.data.columns());
    const KernelNeeds marking = tuned->marker_kernels(job);
    kernels.insert(kernels.end(), marking.begin(), marking.end());
  }
  kernels.insert(kernels.end(),
                 {measuring.try_candidates, measuring.find_rejections, &kernel_of<WeighRows>(),
                  &kernel_of<DrawCandidates>(), &kernel_of<ChooseTrials>()});
}

// Compiles them side by side. Unless it `iterates`, the fit ends with its seeding.
template <class T>
void compile_for_fit(const Dataset<T>& dataset, const KMeansOptions& options, bool iterates) {
  enum Seeding : u8 { kGiven, kRandom, kInRounds, kPooled };
  const Problem& problem = dataset.problem();
  Seeding seeding = pools_candidates(problem, dtype_of<T>, options) ? kPooled : kInRounds;
  if (options.seeding == KMeansOptions::Seeding::random) seeding = kRandom;
  if (options.given_centres || options.initial_centres) seeding = kGiven;

  const CallKind kind{static_cast<i64>(std::bit_width<u64>(problem.rows)),
                      problem.columns,
                      problem.clusters,
                      static_cast<i64>(problem.dtype),
                      sizeof(T),
                      2 * seeding + (iterates ? 1 : 0)};
  compile_ahead(dataset.queue().device(), kind, [&](KernelNeeds& kernels) {
    if (iterates) {
      if (dataset.tuned()) kernels = dataset.tuned()->assigner_kernels(dataset.job());
      kernels.insert(kernels.end(),
                     {dataset.substitute(Step::measure_cost).kernel, &kernel_of<UpdateCentres<T>>(),
                      &kernel_of<ConcludeIteration<T>>()});
    }
    if constexpr (is_same<T, float>) {
      if (seeding == kPooled) list_pooled_kernels(dataset.job(), kernels);
    }
    if (seeding == kInRounds) Sampler<T, Bounded<T>>(dataset, local_trials(options)).list(kernels);
    if (seeding == kInRounds || seeding == kRandom) {
      kernels.insert(kernels.end(),
                     {dataset.substitute(Step::draw_seeds).kernel, &kernel_of<WeighSpans<T>>()});
    }
    kernels.insert(kernels.end(), {&kernel_of<SurveyRows<T>>(), &kernel_of<ReduceStats<T>>(),
                                   &kernel_of<GatherRows<T>>()});
  });
}

}  // namespace smalt::kmeans
