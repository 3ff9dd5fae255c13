// Rows in parts, as one source. Only sums, masses and a few chosen rows leave a part.
#pragma once

#include "kmeans/split/messages.hpp"

namespace smalt::kmeans {

template <class T>
class SplitDataset final : public Source<T> {
 public:
  SplitDataset(const Queue& queue, const Problem& problem, std::unique_ptr<Parts<T>> parts,
               const std::function<void()>& poll);

  Buffer<T> gather(std::span<const i64> indices) override;
  std::vector<ColumnStats<T>> survey(const SurveyOptions<T>& survey_options) override;
  RowCounts row_counts(int ceiling) override;
  void use(const Units<T>& units) override { units_ = units; }
  std::vector<i64> draw(std::span<const double> uniforms, std::span<const i64> held) override;
  std::unique_ptr<GreedySeeding> greedy_seeding(std::vector<double> uniforms, i64 trials,
                                                bool unbounded) override;
  std::unique_ptr<PooledSeeding> pooled_seeding() override;
  std::unique_ptr<Labelling<T>> labelling() override;

 private:
  class SplitGreedySeeding;
  class SplitLabelling;

  // Rows with their values, in the order in which they were asked for.
  struct Picks {
    std::vector<i64> rows;
    std::vector<T> values;
  };

  Reply<T> ask(Request<T> request) { return ask(std::move(request), every_part_); }
  Reply<T> ask(Request<T> request, std::vector<i64> parts);
  Picks in_order(const Reply<T>& reply) const;
  Picks read(std::span<const i64> indices);
  // Draws with the masses that `request` describes, which sum to `masses` in each part. None are
  // picked if there is no mass.
  Picks pick(Request<T> request, const std::vector<Total>& masses,
             std::span<const double> uniforms);

  std::unique_ptr<Parts<T>> parts_;
  std::vector<i64> first_rows_;
  std::vector<i64> every_part_;
  Units<T> units_;
  i64 last_id_ = 0;  // Of a Snapshot.
};

}  // namespace smalt::kmeans
