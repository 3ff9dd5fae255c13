// One call of a Codebook, whose arguments have been checked.
#pragma once

#include "kmeans/codebook/plan.hpp"

namespace smalt::kmeans {

template <class T>
class Search {
 public:
  Search(Queue queue, const Prepared<T>& prepared, Input input)
      : queue_(std::move(queue)), prepared_(prepared), input_(std::move(input)) {}

  // Without distances it waits for the device, and throws if a row is not finite.
  void nearest(const ArrayRef& indices, const std::optional<ArrayRef>& distances) const;
  void transform(const ArrayRef& distances) const;
  Total inertia() const;

 private:
  // A chunk of rows on the device, as the metric sees them.
  using Chunk = Dataset<T>;

  // What a row takes of the device's memory before it is searched, with its part of these results.
  i64 row_bytes(std::initializer_list<const ArrayRef*> results) const;
  // Calls work(chunk, first row) for chunks of at most `length` rows, or fewer if memory is short.
  template <class Work>
  void for_each_chunk(i64 length, i64 bytes_per_row, const Work& work) const;

  Query<T> query(const Chunk& chunk) const;
  SearchKernel kernel(SearchStep step, const Chunk& chunk) const;
  template <class Arguments>
  void launch(const SearchKernel& tuned, const Arguments& arguments, LaunchShape shape) const;

  void find(const SearchPlan<T>& plan, const Chunk& chunk, Results<T> results) const;
  void find_or_throw(const SearchPlan<T>& plan, Chunk& chunk, const Matrix& labels) const;
  // Tells whether it has set the flag for any row that is not finite.
  bool label(const Chunk& chunk, View<i32> labels, View<i32> nonfinite_flag) const;
  void assign(const Chunk& chunk, const Results<T>& results) const;
  void select(const SearchPlan<T>& plan, const Chunk& chunk, const Results<T>& results) const;
  void transform_by_tiles(Chunk& chunk, const Matrix& distances) const;

  Queue queue_;
  const Prepared<T>& prepared_;
  Input input_;
};

}  // namespace smalt::kmeans
