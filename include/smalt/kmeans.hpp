// Exact, repeatable k-means. See docs/kmeans.md.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "smalt/array.hpp"
#include "smalt/codebook.hpp"

namespace smalt {

struct KMeansOptions {
  enum class Seeding : u8 { kmeans_plus_plus, random };

  i64 clusters = 8;
  Seeding seeding = Seeding::kmeans_plus_plus;
  i64 local_trials = 0;  // Of k-means++; zero means 2 + ln(clusters).
  // Whether float32 k-means++ pools its candidates; by default, if the problem is large. See
  // docs/internals/seeding.md.
  std::optional<bool> pooled;
  i64 starts = 1;
  i64 max_iterations = 300;
  double tolerance = 1e-4;  // Of the centres' squared shift, relative to the mean variance.
  u32 seed = 0;             // Gives the numbers of numpy.random.RandomState(seed).
  // For `cosine`, distances, inertia and tolerance are those of the rows scaled to unit length. The
  // centres have unit length too: given ones are scaled, and must not be all zeros.
  Metric metric = Metric::euclidean;
  bool float64 = false;  // Works in float64 even on narrower rows, which are read as they are.
  // Replaces seeding: every start's centres. They are on the host, and must outlive the fit.
  std::optional<Matrix> given_centres;

  // All of these are optional, run on the calling thread, and may throw to end the call.
  // Replaces seeding: gives a start's centres, row by row.
  std::function<std::vector<double>()> initial_centres;
  // Replaces `seed`: fills its argument with numbers in [0, 1).
  std::function<void(std::span<double>)> random;
  // Hears of every iteration, at the price of waiting for each.
  std::function<void(const std::string& line)> log;
  // Hears now and then how many of a start's most iterations are done. The two are equal at its
  // end.
  std::function<void(i64 done, i64 most)> progress;
  // Called many times a second during long work.
  std::function<void()> poll;
  // Hears, before the first start, the mean of the rows whose variance scales the tolerance.
  std::function<void(const std::vector<double>& mean)> mean;
};

struct KMeansFit {
  double inertia = 0;
  i64 iterations = 0;
  i64 distinct_labels = 0;
  double shift_threshold = 0;  // The tolerance, in the data's squared units.
};

// Rows are float64, float32, float16 or bfloat16, on the host or on this object's device. Weights
// are one column of such a type, and labels one column of int32. The work is in float64 if the
// rows, the weights or the fitted centres are, and else in float32. It runs on the rows' queue, and
// is done when a call returns. A call that throws leaves the object as it was. Rows beyond the
// device's free memory or SMALT_KMEANS_MEMORY are streamed through it; see docs/scale.md.
class SMALT_API KMeans {
 public:
  using OptionalArray = std::optional<ArrayRef>;

  explicit KMeans(KMeansOptions options = {}, Device device = Device());

  KMeansFit fit(const ArrayRef& rows, const OptionalArray& weights = {},
                const OptionalArray& labels = {});
  // Seeding alone: makes the chosen rows the centres, and returns their indices.
  std::vector<i64> seed(const ArrayRef& rows, const OptionalArray& weights = {});

  void predict(const ArrayRef& rows, const ArrayRef& labels) const;
  // Euclidean distances, rows x clusters, in the work's type.
  void transform(const ArrayRef& rows, const ArrayRef& distances) const;
  // Minus the weighted sum of squared distances to the nearest centres.
  double score(const ArrayRef& rows, const OptionalArray& weights = {}) const;

  // Row-major, on the host, float32 or float64; valid until the centres next change.
  Matrix centres() const;
  // The same centres, prepared for searches.
  const Codebook& codebook() const;
  // Copies a host matrix of either type.
  void set_centres(const Matrix& centres);

 private:
  template <class T>
  void keep(const std::vector<T>& centres, i64 columns);

  KMeansOptions options_;
  Device device_;
  std::optional<Codebook> codebook_;
};

}  // namespace smalt
