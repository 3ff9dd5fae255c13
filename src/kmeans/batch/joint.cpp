#include "kmeans/batch/joint.hpp"

#include "kernels/kmeans/batch/choose.hpp"
#include "kmeans/algorithm/seeder.hpp"
#include "kmeans/batch/stepper.hpp"
#include "kmeans/compile_ahead.hpp"
#include "kmeans/resident/unit_rows.hpp"
#include "kmeans/split/budget.hpp"
#include "smalt/settings.hpp"

namespace smalt::kmeans {
namespace {

SteppedKernel portable_steps(const DeviceInfo& device, const Kernel& kernel, i64 scratch_bytes) {
  const int groups = device.throughput.needs_many_members() ? 2 : 1;
  return {&kernel, std::min(scratch_bytes, device.scratchpad_bytes),
          device.scratchpad_bytes / groups, groups};
}

template <class T>
void lay_out_seeding(BatchSeeding<T>& seeding, i64 trials, i64 drawn, i64 clusters) {
  seeding.arena.add(seeding.masses, trials * seeding.spans.count());
  seeding.arena.add(seeding.drawn, drawn);
  seeding.arena.add(seeding.seeds, clusters);
}

}  // namespace

template <class T>
JointFits<T>::JointFits(Queue queue, const BatchShape& shape, const KMeansOptions& options)
    : queue_(std::move(queue)), shape_(shape), options_(options) {
  // A draw goes through the spans, and then through one span's rows. Each span also costs a sum
  // over the group, which many members need more rows to repay.
  const bool has_many = queue_.device().info().throughput.needs_many_members();
  spans_ = {shape.rows, has_many ? 1024 : shape.rows <= 2048 ? 64 : 256};
  choose_kernels();
}

template <class T>
void JointFits<T>::choose_kernels() {
  const DeviceInfo& device = queue_.device().info();
  plan_ = {
      .seed = portable_steps(device, kernel_of<SeedGreedily<T>>(), StagedTile<T>::kScratchBytes),
      .iterate = portable_steps(device, kernel_of<IterateFits<T>>(), 0),
      .seeding_span = spans_.length,
      .rows_per_task = Assign<T>::kRowsPerTask};
  if (const auto* tuned = queue_.device().template tuned<TunedBatches<T>>())
    tuned->improve(plan_, device, shape_);
}

template <class T>
std::optional<JointFits<T>> JointFits<T>::plan(const Queue& queue, const KMeansProblems& problems,
                                               const KMeansOptions& options) {
  // One group takes some steps of a problem alone, and they must stay short.
  constexpr i64 kMostCentreValues = 1 << 20;
  constexpr i64 kMostTrials = 64;
  // Up to this, sharing the rounds' launches gains more than pooling the candidates would.
  constexpr i64 kMostSeedingWork = i64{1} << 29;
  constexpr i64 kMostBytes = i64{1} << 30;

  const Matrix& rows = problems.rows.first.matrix;
  if (local_trials(options) > kMostTrials || options.clusters * rows.columns > kMostCentreValues)
    return std::nullopt;
  BatchShape shape{rows.rows, static_cast<int>(rows.columns), static_cast<int>(options.clusters),
                   options.metric == Metric::cosine ? dtype_of<T> : rows.dtype};
  JointFits joint(queue, shape, options);
  if (shape.dtype != dtype_of<T> && !joint.reads_in_place(problems)) {
    joint.shape_.dtype = dtype_of<T>;
    joint.choose_kernels();
  }
  const i64 work = shape.rows * shape.work_per_row();
  const bool pools =
      !problems.initial_centres && options.seeding == KMeansOptions::Seeding::kmeans_plus_plus &&
      pools_candidates({shape.rows, shape.columns, shape.clusters}, dtype_of<T>, options);
  if (rows.rows * rows.columns > joint.plan_.most_values || work > joint.plan_.most_work ||
      (pools && (options.pooled || work > kMostSeedingWork)) ||
      options.starts > kMostBytes / joint.bytes_per_start(Sums::kUsualDepth)) {
    return std::nullopt;
  }

  // Only a budget needs to allow for the deepest sums. Otherwise the allocator has the last word.
  constexpr int kCommonDepth = 3;
  const bool has_budget = !settings().kmeans_memory.get().empty();
  const i64 bytes =
      joint.bytes_per_problem(problems, has_budget ? Sums::kUsualDepth : kCommonDepth);
  // A slice has enough problems that the device is seldom left with a few of them.
  constexpr i64 kProblemsPerUnit = 16;
  constexpr i64 kLeastSliceBytes = i64{64} << 20;
  const DeviceInfo& device = queue.device().info();
  const i64 wanted = std::max(kProblemsPerUnit * device.compute_units * bytes, kLeastSliceBytes);
  i64 room = std::max(std::min({wanted, 2 * kMostBytes, device.memory_bytes / 8}), bytes);
  if (has_budget) room = std::min(room, memory_budget(queue.device()));
  if (room < bytes) return std::nullopt;
  i64 longest = room / bytes;
  if (!device.throughput.runs_behind_host) {
    // One launch may run a slice's fits to their ends, and an interrupt has to wait for it.
    constexpr i64 kMostWorkPerUnit = i64{1} << 23;  // In one pass.
    const i64 fits = device.compute_units * std::max(kProblemsPerUnit, kMostWorkPerUnit / work);
    longest = std::min(longest, ceil_div(fits, options.starts));
  }
  joint.slice_length_ = ceil_div(problems.count, ceil_div(problems.count, longest));
  return joint;
}

// UnitRows takes the rows of all the problems as one matrix.
template <class T>
Tolerated JointFits<T>::tolerated() const {
  if (options_.metric == Metric::cosine) return {.narrow_values = true};
  return {plan_.reads_narrow_rows && shape_.dtype != dtype_of<T>, plan_.reads_rows_with_gaps};
}

template <class T>
bool JointFits<T>::reads_in_place(const KMeansProblems& problems) const {
  return Packed<T>::is_in_place(problems.rows, problems.count, queue_.device().info(), tolerated());
}

template <class T>
i64 JointFits<T>::bytes_per_start(int depth) const {
  constexpr i64 kValue = sizeof(T);
  const i64 centres = i64{shape_.clusters + 1} * (shape_.columns + 1) * kValue;
  const i64 arena = std::max({survey_layout(true).arena.bytes, greedy_layout().arena.bytes,
                              iterate_layout(depth).fits.arena.bytes});
  const i64 numbers = 2 * kValue * (local_trials(options_) + 4) * (shape_.clusters + 16);
  const i64 labels = shape_.rows * i64{sizeof(i32)};
  return 4 * centres + labels + arena + plan_.assigner_bytes + numbers;
}

template <class T>
i64 JointFits<T>::bytes_per_problem(const KMeansProblems& problems, int depth) const {
  const bool is_cosine = options_.metric == Metric::cosine;
  const bool is_copied = !reads_in_place(problems);
  // Besides the copies of a row: its weight and its label, and what the cosine metric adds.
  const i64 per_row = ((is_copied ? 1 : 0) + (is_cosine ? 1 : 0)) * shape_.columns + 4;
  const i64 bytes =
      shape_.rows * per_row * i64{sizeof(T)} + options_.starts * bytes_per_start(depth);
  return bytes + bytes / 8;  // For the allocator's rounding.
}

template <class T>
std::vector<JointResult> JointFits<T>::run(const KMeansProblems& slice, View<T> centres,
                                           View<i32> labels) const {
  const i64 count = slice.count;
  const i64 fits = count * options_.starts;
  compile_kernels(slice.initial_centres.has_value());
  const Packed<T> values(queue_, slice.rows, count, tolerated());
  const Packed<T> weights = slice.weights ? Packed<T>(queue_, *slice.weights, count) : Packed<T>();
  const Packed<T> given =
      slice.initial_centres ? Packed<T>(queue_, *slice.initial_centres, count) : Packed<T>();
  const Buffer<ProblemUnits<T>> units(queue_, count);
  const Buffer<T> origins(queue_, count * shape_.columns);
  const Buffer<i32> bottoms(queue_, count * (shape_.columns + 1));
  Problems<T> problems{shape_.rows,      shape_.columns, shape_.clusters, values.stack(),
                       weights.values(), units.view(),   origins.view(),  bottoms.view()};
  std::optional<UnitRows<T>> unit_rows;
  if (options_.metric == Metric::cosine) {
    Matrix all = problems.values.first;
    all.rows *= count;
    all.column_stride = 1;
    unit_rows.emplace(queue_, Data<T>{all, Matrix::row_major(problems.weights.data(),
                                                             problems.weights.size(), 1)});
    problems.values = {unit_rows->rows().row_range(0, shape_.rows), shape_.rows * shape_.columns};
    problems.weights = unit_rows->weights().template values<const T>();
  }

  survey(problems, given.values());
  const std::vector<ProblemUnits<T>> settled = units.to_host();
  const int depth = std::ranges::max(settled, {}, &ProblemUnits<T>::depth).depth;
  std::vector<JointResult> results(count);
  if (depth == 0) return results;

  const Buffer<T> seeds(queue_, slice.initial_centres ? 0 : fits * problems.centre_values());
  if (seeds.size() > 0 && options_.seeding == KMeansOptions::Seeding::random) {
    seed_at_random(problems, seeds.view());
  } else if (seeds.size() > 0) {
    seed_greedily(problems, seeds.view());
  }

  const i64 rivals = options_.starts > 1 ? fits : 0;
  const Buffer<T> rival_centres(queue_, rivals * problems.centre_values());
  const Buffer<i32> rival_labels(queue_, rivals * shape_.rows);
  const Buffer<SpanCost<Bounded<T>>> costs(queue_, fits * spans_.count());
  const Buffer<i32> iterations(queue_, fits);
  const Outcomes<T> outcomes{rivals > 0 ? rival_centres.view() : centres,
                             rivals > 0 ? rival_labels.view() : labels, costs.view(),
                             iterations.view()};
  iterate(problems, depth, seeds.size() > 0 ? View<const T>(seeds.view()) : given.values(),
          outcomes);

  const Buffer<Summary<T>> summaries(queue_, count);
  const Buffer<i32> targets(queue_, rivals > 0 ? count * shape_.clusters : 0);
  queue_.launch(ChooseStarts<T>{problems, options_.starts, spans_.count(), outcomes,
                                summaries.view(), targets.view(), centres, labels},
                shape_for_tasks(queue_.device().info(), count, fits * shape_.rows));
  if (unit_rows) unit_rows->mend_labels(queue_, labels);
  std::ranges::transform(summaries.to_host(), settled, results.begin(),
                         [](const Summary<T>& summary, const ProblemUnits<T>& in) {
                           if (summary.iterations == 0) return JointResult{};
                           const Total inertia =
                               to_total(summary.inertia) / in.scale / in.scale / in.weight_scale;
                           return JointResult{static_cast<double>(inertia), summary.iterations};
                         });
  poll();
  return results;
}

template <class T>
void JointFits<T>::compile_kernels(bool has_centres) const {
  const bool is_random = options_.seeding == KMeansOptions::Seeding::random;
  const Kernel* seed = is_random ? &kernel_of<SeedAtRandom<T>>() : plan_.seed.kernel;
  if (has_centres) seed = nullptr;
  const CallKind kind{reinterpret_cast<i64>(plan_.iterate.kernel), reinterpret_cast<i64>(seed),
                      shape_.columns, shape_.clusters};
  compile_ahead(queue_.device(), kind, [&](KernelNeeds& kernels) {
    kernels = {plan_.iterate.kernel, seed, &kernel_of<SurveyProblems<T>>()};
    kernels.insert(kernels.end(), plan_.assigner_kernels.begin(), plan_.assigner_kernels.end());
    kernels.push_back(&kernel_of<ChooseStarts<T>>());
  });
}

template <class T>
SurveyProblems<T> JointFits<T>::survey_layout(bool is_weighted) const {
  constexpr i64 kFewestRowsPerLane = 16;
  constexpr i64 kRowsPerLane = 128;
  constexpr i64 kMostSpans = 128;
  const auto tolerance = std::min<double>(options_.tolerance, std::numeric_limits<T>::max());
  SurveyProblems<T> kernel{.starts = options_.starts,
                           .is_cosine = options_.metric == Metric::cosine,
                           .tolerance = static_cast<T>(tolerance),
                           .top = kTop<T>};
  const auto lay_out = [&](typename SurveyProblems<T>::Scan& scan, i64 columns) {
    scan.lanes = std::clamp<i64>(SurveyRows<T>::kSlotsPerTask / columns, 1,
                                 ceil_div(shape_.rows, kFewestRowsPerLane));
    scan.spans = {
        shape_.rows,
        scan.lanes * std::max(kRowsPerLane, round_up(ceil_div(shape_.rows, scan.lanes * kMostSpans),
                                                     kFewestRowsPerLane))};
    kernel.arena.add(scan.stats, scan.spans.count() * scan.lanes * columns);
  };
  lay_out(kernel.of_values, shape_.columns);
  if (is_weighted) lay_out(kernel.of_weights, 1);
  kernel.arena.add(kernel.has_weight, is_weighted ? shape_.rows : 0);
  kernel.arena.add(kernel.sample, SurveyProblems<T>::kSample);
  kernel.arena.add(kernel.measures, 2 * SurveyProblems<T>::kSample);
  return kernel;
}

template <class T>
void JointFits<T>::survey(const Problems<T>& problems, View<const T> given) const {
  using Survey = SurveyProblems<T>;
  constexpr i64 kWorkPerValue = 16;
  Survey kernel = survey_layout(!problems.weights.empty());
  kernel.problems = problems;
  kernel.given = given;
  const auto zeros = Buffer<T>::zeros(queue_, shape_.columns);
  kernel.zeros = zeros.view();
  const i64 count = problems.units.size();
  const Spans spans = kernel.of_values.spans;
  Stepper stepper(queue_, portable_steps(queue_.device().info(), kernel_of<Survey>(), 0), count,
                  {spans.count(), spans.size(0) * shape_.columns * kWorkPerValue});
  stepper.place(kernel.arena);
  if (stepper.is_whole()) return stepper.launch(kernel);
  stepper.launch(kernel, Survey::kRanges, stepper.parts(count));
  stepper.launch(kernel, Survey::kUnits);
  if (kernel.tolerance == 0) return;
  stepper.launch(kernel, Survey::kSpread, stepper.parts(count));
  stepper.launch(kernel, Survey::kTolerance);
}

template <class T>
GreedyArguments<T> JointFits<T>::greedy_layout() const {
  const i64 trials = local_trials(options_);
  GreedyArguments<T> kernel{{.starts = options_.starts, .spans = {shape_.rows, plan_.seeding_span}},
                            static_cast<int>(trials)};
  lay_out_seeding(kernel, trials, 2 * trials, shape_.clusters);
  kernel.arena.add(kernel.closest, shape_.rows);
  kernel.arena.add(kernel.measured, plan_.keeps_measures ? (trials + 1) * shape_.rows : 0);
  kernel.arena.add(kernel.coordinates, round_up(trials + 1, kQuad) * shape_.columns);
  return kernel;
}

template <class T>
void JointFits<T>::seed_greedily(const Problems<T>& problems, View<T> centres) const {
  using Greedy = GreedyArguments<T>;
  constexpr i64 kLongestBatch = 64;
  Greedy kernel = greedy_layout();
  kernel.problems = problems;
  kernel.centres = centres;
  kernel.end_round = shape_.clusters + 1;
  const Buffer<Wide<T>> numbers = uniforms(options_.starts * kernel.uniforms_per_start());
  kernel.uniforms = numbers.view();
  const i64 fits = problems.units.size() * options_.starts;
  const Spans tasks{shape_.rows, plan_.seeding_span * plan_.seeding_spans_per_task};
  Stepper stepper(queue_, plan_.seed, fits,
                  {tasks.count(), tasks.size(0) * kernel.trials * (2 * shape_.columns + 32)});
  stepper.place(kernel.arena, kernel.copy, shape_.rows * shape_.columns);
  if (stepper.is_whole()) return stepper.launch(kernel);

  const i64 parts = stepper.parts(fits);
  kernel.end_round = 0;
  stepper.launch(kernel, Greedy::kWeigh, parts);
  Pacer pacer(queue_.device().info(), kLongestBatch);
  for (i64 round = 0, pause = pacer.next_batch(); round < shape_.clusters; ++round) {
    if (round == pause) {
      queue_.synchronize();
      poll();
      pause += pacer.next_batch();
    }
    kernel.first_round = kernel.end_round++;
    stepper.launch(kernel, Greedy::kDraw, round == 0 ? 1 : kernel.trials);
    stepper.launch(kernel, Greedy::kTry, parts);
  }
  kernel.first_round = kernel.end_round++;
  stepper.launch(kernel, Greedy::kDraw | Greedy::kGather);
}

template <class T>
void JointFits<T>::seed_at_random(const Problems<T>& problems, View<T> centres) const {
  // Equal weights need 1.6 numbers for each seed at most, on average.
  const Buffer<Wide<T>> numbers = uniforms(options_.starts * (4 * shape_.clusters + 64));
  SeedAtRandom<T> kernel{{problems, options_.starts, spans_, numbers.view(), centres}};
  lay_out_seeding(kernel, 1, shape_.clusters, shape_.clusters);
  kernel.arena.add(kernel.held, shape_.rows);
  Stepper stepper(queue_, portable_steps(queue_.device().info(), kernel_of<SeedAtRandom<T>>(), 0),
                  problems.units.size(), {1, shape_.rows});
  stepper.place(kernel.arena);
  stepper.launch(kernel);
}

template <class T>
IterateArguments<T> JointFits<T>::iterate_layout(int depth) const {
  // Enough to keep a group busy, and few enough that one group soon adds up their shifts.
  constexpr int kUpdaters = 1024;
  const i64 clusters = shape_.clusters;
  const i64 centre_values = clusters * shape_.columns;
  const int lanes = queue_.device().info().max_group_size == 1
                        ? 1
                        : std::min(std::clamp(kUpdaters / shape_.clusters, 4, 32), shape_.columns);
  IterateArguments<T> kernel{.fits = {.starts = options_.starts,
                                      .framing = plan_.framing,
                                      .bound = FilterBound<T>::native(shape_.columns),
                                      .most_crowding = plan_.most_crowding},
                             .spans = spans_,
                             .max_iterations = static_cast<int>(std::min<i64>(
                                 options_.max_iterations, std::numeric_limits<i32>::max() - 1)),
                             .is_cosine = options_.metric == Metric::cosine,
                             .lanes = lanes};
  Fits<T>& fits = kernel.fits;
  Arena& arena = fits.arena;
  arena.add(fits.progress, kFitWords);
  arena.add(fits.labels, shape_.rows);
  arena.add(fits.centres, 2 * centre_values);
  arena.add(fits.words, clusters * depth * (shape_.columns + 1));
  arena.add(fits.gaps, shape_.rows);
  if (const Framing& framing = plan_.framing; framing.multiple > 0) {
    arena.add(fits.drifts, clusters + 1);
    arena.add(fits.framed, round_up(clusters, framing.multiple) * framing.pitch);
    arena.add(fits.previous, centre_values);
  }
  arena.add(kernel.updates, clusters * lanes);
  arena.add(kernel.relocations, clusters);
  return kernel;
}

template <class T>
void JointFits<T>::iterate(const Problems<T>& problems, int depth, View<const T> initial,
                           const Outcomes<T>& outcomes) const {
  using Iterate = IterateArguments<T>;
  constexpr i64 kLongestBatch = 16;
  constexpr i64 kValuesPerUpdater = 1024;
  const i64 fits = outcomes.iterations.size();
  const auto finished = Buffer<i32>::zeros(queue_, 1);
  Iterate kernel = iterate_layout(depth);
  kernel.fits.problems = problems;
  kernel.initial = initial;
  kernel.outcomes = outcomes;
  kernel.finished = finished.view();
  const Spans tasks{shape_.rows, plan_.rows_per_task};
  Stepper stepper(queue_, plan_.iterate, fits,
                  {tasks.count(), tasks.size(0) * shape_.work_per_row()}, !plan_.assigner);
  stepper.place(kernel.fits.arena, kernel.fits.copy, shape_.rows * shape_.columns);
  // For a LabelWriter's own table, if a group has the rows to repay clearing it on every pass.
  const i64 parts = stepper.is_whole() ? 1 : stepper.parts(fits);
  if (!plan_.assigner && shape_.rows >= 4 * parts * shape_.clusters)
    stepper.widen_scratch(kernel.fits.words.count * i64{sizeof(i64)});
  if (stepper.is_whole()) return stepper.launch(kernel);

  const i64 slots = i64{queue_.device().info().compute_units} * plan_.iterate.groups_per_unit;
  const i64 by_spans = Sharing::quickest(fits, spans_.count(), slots).parts;
  stepper.launch(kernel, Iterate::kBegin, by_spans);
  stepper.launch(kernel, Iterate::kPrepare);
  const auto assigner = plan_.assigner ? plan_.assigner(queue_, kernel.fits, fits) : nullptr;
  const i64 updaters =
      Sharing::quickest(
          fits,
          std::min<i64>(shape_.clusters, ceil_div(problems.centre_values(), kValuesPerUpdater)),
          slots)
          .parts;
  const i64 passes = i64{kernel.max_iterations} + 1;
  Pacer pacer(queue_.device().info(), kLongestBatch);
  for (i64 pass = 0, running = fits; running > 0;) {
    const i64 searchers = stepper.parts(running);
    for (const i64 end = std::min(pass + pacer.next_batch(), passes); pass < end; ++pass) {
      assigner ? assigner->assign(running) : stepper.launch(kernel, Iterate::kSearch, searchers);
      if (updaters > 1) stepper.launch(kernel, Iterate::kUpdate, updaters);
      stepper.launch(
          kernel, (updaters > 1 ? 0 : Iterate::kUpdate) | Iterate::kConclude | Iterate::kPrepare);
    }
    if (pass == passes) break;
    running = fits - finished.to_host()[0];
    poll();
  }
  stepper.launch(kernel, Iterate::kFinish, by_spans);
}

template <class T>
Buffer<Wide<T>> JointFits<T>::uniforms(i64 count) const {
  std::mt19937 generator(options_.seed);
  std::vector<Wide<T>> numbers(count);
  for (Wide<T>& number : numbers) {
    const double drawn = next_uniform(generator);
    number.high = static_cast<T>(drawn);
    number.low = static_cast<T>(drawn - number.high);
  }
  return {queue_, numbers};
}

template <class T>
void JointFits<T>::poll() const {
  check_interrupt();
  if (options_.poll) options_.poll();
}

template class JointFits<float>;
template class JointFits<double>;

}  // namespace smalt::kmeans
