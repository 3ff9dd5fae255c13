#include <mutex>
#include <numeric>

#include "kmeans/algorithm/fit.hpp"
#include "kmeans/split/budget.hpp"
#include "kmeans/split/part.hpp"
#include "kmeans/split/split.hpp"
#include "kmeans/split/wire.hpp"
#include "smalt/frontend/kmeans.hpp"

namespace smalt::kmeans {
namespace {

auto with_type(DType dtype, const auto& work) {
  return dtype == DType::float64 ? work(double{}) : work(float{});
}

template <class T>
class RemoteParts final : public Parts<T> {
 public:
  RemoteParts(const RemoteRows& rows, const Problem& problem) : rows_(rows), problem_(problem) {}

  std::vector<i64> sizes() const override { return rows_.sizes; }
  Reply<T> ask(const Request<T>& request, const std::vector<i64>& parts) override {
    const Heading heading{rows_.columns, dtype_of<T>, problem_.weighted};
    const std::string answer = rows_.ask(encode(heading, request), parts);
    std::string_view bytes = answer;
    require_of_message(decode_heading(bytes) == heading, "is about other rows");
    Reply<T> reply = decode<Reply<T>>(bytes);
    i64 count = 0;
    for (const i64 part : parts) count += rows_.sizes[part];
    if (reply.rows != count) {
      throw std::invalid_argument(concat("blocks ", parts.front(), " to ", parts.back(), " have ",
                                         reply.rows, " rows, but were declared to have ", count));
    }
    require_sound(reply, request, problem_, std::ssize(parts), count);
    return reply;
  }

 private:
  const RemoteRows& rows_;
  Problem problem_;
};

// Returns the result of work(fit, source), and gives the model its centres.
auto coordinate(const RemoteRows& rows, const KMeansOptions& options, KMeans& model,
                const auto& work) {
  for (const i64 size : rows.sizes) require_size(size, rows.columns);
  const i64 count = std::reduce(rows.sizes.begin(), rows.sizes.end());
  require_size(count, rows.columns);
  require_enough_rows(count, options.clusters);
  const Device cpu("cpu");
  const TrimOnExit trim(cpu);
  const Problem problem{count, static_cast<int>(rows.columns), static_cast<int>(options.clusters),
                        rows.dtype, rows.weighted || options.metric == Metric::cosine};
  return with_type(rows.dtype, [&]<class T>(T /*type*/) {
    SplitDataset<T> source(cpu.queue(), problem, std::make_unique<RemoteParts<T>>(rows, problem),
                           options.poll);
    const Survey<T> survey(source);
    Fit<T> fit(survey, options);
    const auto [result, centres] = work(fit, source);
    model.set_centres(Matrix::row_major(centres.data(), options.clusters, rows.columns));
    return result;
  });
}

// A block that does not fit on its device is streamed, and still answers as one part.
template <class T>
class Block final : public RemoteBlock {
 public:
  Block(const Queue& queue, const Input& input, i64 first_row)
      : trim_(queue.device()),
        queue_(queue),
        input_(input),
        first_row_(first_row),
        heading_{input.rows.matrix.columns, dtype_of<T>, problem_of(input, 1).weighted},
        whole_(queue, queue, input, first_row) {}

  std::string answer(std::string_view bytes) override {
    if (const Heading asked = decode_heading(bytes); asked != heading_) {
      throw std::invalid_argument(concat("the block at row ", first_row_, " has ", heading_.text(),
                                         ", but the fit has ", asked.text()));
    }
    const auto request = decode<Request<T>>(bytes);
    require_sound(request, heading_.columns);
    const std::scoped_lock lock(mutex_);
    if (!plan_) {
      plan_.emplace(
          queue_.device(), input_,
          Demands{dtype_of<T>, request.clusters, local_trials({.clusters = request.clusters})});
    }
    ChunkPlan& plan = *plan_;
    require_of_message(request.clusters == plan.demands().clusters, "is of another fit");
    try {
      if (plan.provide_for(request.depth, request.units.is_wide != 0)) let_go();
      Reply<T> reply = plan.retrying(
          [&] {
            return plan.chunks().count() == 1 ? whole_.answer(request, [] {})
                                              : stream(request, plan.chunks());
          },
          [&] { let_go(); });
      // Staying must leave room for a block like this one that does not.
      if (2 * plan.bytes() > spare_memory(queue_.device())) whole_.unload();
      reply.rows = whole_.size();
      return encode(heading_, std::move(reply));
    } catch (...) {
      let_go();
      throw;
    }
  }

 private:
  Reply<T> stream(Request<T> request, const Spans& spans) {
    if (!chunks_) chunks_ = std::make_unique<Chunks<T>>(queue_, input_, spans, first_row_, nullptr);
    std::vector<i64> every(spans.count());
    std::iota(every.begin(), every.end(), 0);
    if (request.question == Question::draw) {
      Request<T> weigh = request;
      weigh.question = Question::weigh;
      weigh.candidates.clear();
      const std::vector<Total> masses = chunks_->ask(weigh, every).totals;
      for (Draw& draw : request.draws) {
        if (draw.first_row != first_row_) continue;
        const auto [chunk, within] = locate(masses, draw.uniform);
        draw = {first_row_ + spans.first(chunk), within};
      }
    }
    if (request.question == Question::candidates) {
      Request<T> weigh = request;
      weigh.question = Question::potential;
      const PoolReply weighed = chunks_->ask(weigh, every).pool;
      if (weighed.is_stale != 0) return {.pool = {.is_stale = 1}};
      for (PoolTarget& target : request.pool.targets) {
        if (target.first_row != first_row_) continue;
        const auto [chunk, offset] = locate(weighed.potentials, target.offset);
        target = {first_row_ + spans.first(chunk), offset};
      }
    }
    Reply<T> reply = chunks_->ask(request, every);
    chunks_->unload();
    if (std::vector<Potential>& potentials = reply.pool.potentials; !potentials.empty())
      potentials = {std::accumulate(potentials.begin(), potentials.end(), Potential{})};
    std::vector<Total> totals(reply.totals.size() / every.size());
    for (std::size_t at = 0; at < reply.totals.size(); ++at)
      totals[at % totals.size()] += reply.totals[at];
    reply.totals = std::move(totals);
    return reply;
  }

  void let_go() {
    whole_.unload();
    if (chunks_) chunks_->unload();
    chunks_.reset();
  }

  TrimOnExit trim_;
  Queue queue_;
  Input input_;
  i64 first_row_;
  Heading heading_;
  std::mutex mutex_;
  std::optional<ChunkPlan> plan_;
  Part<T> whole_;
  std::unique_ptr<Chunks<T>> chunks_;
};

}  // namespace

KMeansFit fit_remote(const RemoteRows& rows, const KMeansOptions& options, KMeans& model) {
  return coordinate(rows, options, model,
                    [](auto& fit, auto& source) { return fit.run(source, {}); });
}

std::vector<i64> seed_remote(const RemoteRows& rows, const KMeansOptions& options, KMeans& model) {
  return coordinate(rows, options, model, [](auto& fit, auto& source) { return fit.seed(source); });
}

std::string merge_replies(const std::vector<std::string>& replies) {
  require_of_message(!replies.empty(), "is missing");
  std::string_view first = replies.front();
  const Heading heading = decode_heading(first);
  return with_type(heading.work, [&]<class T>(T /*type*/) {
    auto all = decode<Reply<T>>(first);
    for (std::string_view bytes : std::span(replies).subspan(1)) {
      require_of_message(decode_heading(bytes) == heading, "is about other rows");
      const auto next = decode<Reply<T>>(bytes);
      require_of_message(
          next.stats.size() == all.stats.size() && next.words.size() == all.words.size(),
          "does not match the one before it");
      all.merge(next);
    }
    return encode(heading, std::move(all));
  });
}

std::unique_ptr<RemoteBlock> RemoteBlock::create(Device device, const Input& input, i64 first_row) {
  require_within("a block's first row", first_row, 0, kMostRows);
  return with_type(require_input(device, input, input.float64),
                   [&]<class T>(T /*type*/) -> std::unique_ptr<RemoteBlock> {
                     return std::make_unique<Block<T>>(input.rows.queue.value_or(device.queue()),
                                                       input, first_row);
                   });
}

}  // namespace smalt::kmeans
