// Requests and replies as bytes, and the checks that whatever was decoded must pass before use.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <utility>

#include "kmeans/checks.hpp"
#include "kmeans/split/messages.hpp"

namespace smalt::kmeans {

inline void require_of_message(bool holds, const char* fault) {
  if (!holds) throw std::runtime_error(concat("a message of a distributed KMeans fit ", fault));
}

// A message is its fields' bytes, and a vector's are preceded by its length.
class Writer {
 public:
  void operator()(const auto&... fields) { (write(fields), ...); }
  std::string bytes;

 private:
  void write(const auto& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  template <class Value>
  void write(const std::vector<Value>& values) {
    write(values.size());
    bytes.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value));
  }
};

class Reader {
 public:
  void operator()(auto&... fields) { (read(fields), ...); }
  std::string_view rest;

 private:
  const char* take(std::size_t count, std::size_t size) {
    require_of_message(count <= rest.size() / size, "is cut short");
    return std::exchange(rest, rest.substr(count * size)).data();
  }
  void read(auto& value) { std::memcpy(&value, take(1, sizeof value), sizeof value); }
  template <class Value>
  void read(std::vector<Value>& values) {
    std::size_t count = 0;
    read(count);
    const char* bytes = take(count, sizeof(Value));
    values.resize(count);
    std::copy_n(bytes, count * sizeof(Value), reinterpret_cast<char*>(values.data()));
  }
};

// What the sender of a message takes the rows to be. It comes first, and reads the same in any
// type.
struct Heading {
  i64 columns = 0;
  DType work = DType::float32;
  u8 weighted = 0;

  bool operator==(const Heading&) const = default;
  std::string text() const {
    return concat(columns, " columns in ", work == DType::float64 ? "float64" : "float32",
                  weighted ? " with" : " without", " weights");
  }
};

std::string encode(const Heading& heading, auto message) {
  Writer writer;
  writer(heading.columns, heading.work, heading.weighted);
  message.visit_fields(writer);
  return std::move(writer.bytes);
}

// Takes the heading from the front of a message.
inline Heading decode_heading(std::string_view& bytes) {
  Reader reader{bytes};
  Heading heading;
  reader(heading.columns, heading.work, heading.weighted);
  bytes = reader.rest;
  return heading;
}

template <class Message>
Message decode(std::string_view bytes) {
  Message message;
  Reader reader{bytes};
  message.visit_fields(reader);
  require_of_message(reader.rest.empty(), "is too long");
  return message;
}

inline bool is_within(i64 value, i64 first, i64 end) { return value >= first && value < end; }

inline void require_sound(const PoolRequest& pool, bool has_script, i64 columns, i64 clusters) {
  constexpr i64 kFarthestUnit = 1 << 10;
  const auto are_candidates = [](const std::vector<i32>& indices, i64 least) {
    return std::ranges::all_of(indices,
                               [&](i64 one) { return is_within(one, least, kMostCandidates); });
  };
  const i64 candidates = std::ssize(pool.candidates) / columns;
  require_of_message(
      is_within(pool.unit, -kFarthestUnit, kFarthestUnit) &&
          is_within(pool.seed_count, 0, clusters + 1) &&
          (pool.seeds.empty() || std::ssize(pool.seeds) == pool.seed_count * columns) &&
          std::ssize(pool.candidates) == candidates * columns && candidates <= kMostCandidates &&
          (pool.drawn.empty() || std::ssize(pool.drawn) == candidates) &&
          are_candidates(pool.kept, 0) && are_candidates(pool.script, -1) &&
          (has_script ? pool.pool_id != 0 && is_within(pool.width, 2, kMostPooledTrials + 2) &&
                            pool.script.size() % pool.width == 0
                      : pool.script.empty()),
      "has a pool of candidates that does not match the rows");
}

template <class T>
void require_sound(const Request<T>& request, i64 columns) {
  using enum Question;
  const Question question = request.question;
  require_of_message(question <= labels, "has an unknown question");
  require_of_message(is_within(request.clusters, 1, kMostClusters + 1) &&
                         is_within(request.count, 0, request.clusters + 1) &&
                         is_within(request.depth, 0, Sums::kDeepest<T> + 1) &&
                         is_within(request.survey_options.ceiling, question == row_counts ? 0 : -1,
                                   kSizeClasses<T> + 1),
                     "has a count out of range");
  const auto are_points = [&](const std::vector<T>& values) {
    return std::ssize(values) % columns == 0 &&
           std::ranges::all_of(values, [](T value) { return is_finite(value); });
  };
  const auto are_centres = [&](const Snapshot<T>& centres, bool needed) {
    return are_points(centres.values) && (centres.id != 0 || !needed) &&
           std::ssize(centres.values) == (centres.id == 0 ? 0 : request.clusters * columns);
  };
  const auto is_origin = [&](const std::vector<T>& origin, bool needed) {
    return are_points(origin) && (std::ssize(origin) == columns || (origin.empty() && !needed));
  };
  require_of_message(are_centres(request.centres, question >= assign) &&
                         are_centres(request.previous, question == mapping) &&
                         are_points(request.seeds.values) && are_points(request.candidates) &&
                         (request.candidates.empty() || !request.seeds.values.empty()) &&
                         is_origin(request.units.origin, question >= weigh) &&
                         is_origin(request.survey_options.origin, question == survey),
                     "has points that do not match the rows");
  require_sound(request.pool, question == gains, columns, request.clusters);
  constexpr i64 kFarthestBottom = i64{8} * Real<T>::kBias;
  require_of_message(
      std::ssize(request.bottoms) == (request.depth == 0 ? 0 : columns + 1) &&
          std::ranges::all_of(request.bottoms,
                              [](i64 bottom) { return std::abs(bottom) < kFarthestBottom; }),
      "has sums that do not match the rows");
  for (const T scale :
       {request.units.scale, request.units.bulk_scale, request.units.weight_scale}) {
    require_of_message(scale == power_of_two<T>(leading_exponent(scale)),
                       "has a scale out of range");
  }
}

// For the merged reply of `parts` parts, which have `rows` rows.
template <class T>
void require_sound(const Reply<T>& reply, const Request<T>& request, const Problem& problem,
                   i64 parts, i64 rows) {
  using enum Question;
  const auto when = [&](Question question, i64 size) {
    return request.question == question ? size : 0;
  };
  if (reply.pool.is_stale != 0 && request.question >= potential && request.question <= gains)
    return;
  const i64 found = std::ssize(reply.found);
  const i64 targets = when(candidates, std::ssize(request.pool.targets));
  const i64 slots =
      when(gather, std::ssize(request.rows)) + when(draw, std::ssize(request.draws)) + targets;
  require_of_message(
      std::ssize(reply.stats) == when(survey, problem.columns + 1) &&
          std::ssize(reply.words) ==
              when(gains, std::ssize(request.pool.script)) +
                  when(row_counts, std::max(request.survey_options.ceiling, 1)) +
                  when(assign, i64{request.clusters} * request.depth * (problem.columns + 1)) &&
          std::ssize(reply.totals) ==
              when(weigh, parts * request.trials(problem.columns)) + when(inertia, parts) &&
          found == slots + when(farthest, found) &&
          std::ssize(reply.values) == found * problem.columns &&
          std::ssize(reply.pool.potentials) == when(potential, parts) &&
          std::ssize(reply.pool.drawn) == targets &&
          reply.pool.rejections.size() == request.pool.drawn.size() * request.pool.drawn.size() &&
          std::ssize(reply.labels) == when(labels, rows) &&
          reply.examples.empty() == (request.question != row_counts),
      "is not the size of an answer to its request");

  const auto is_row = [&](i64 row) { return is_within(row, 0, problem.rows); };
  const auto is_label = [&](i64 label) { return is_within(label, 0, request.clusters); };
  std::vector<bool> is_filled(slots);
  const auto is_found = [&](const FoundRow<T>& row) {
    if (!is_row(row.row) || !is_label(row.label) || std::isnan(row.distance)) return false;
    if (request.question == farthest) return true;
    if (!is_within(row.slot, 0, slots) || is_filled[row.slot]) return false;
    is_filled[row.slot] = true;
    return true;
  };
  const auto is_pair = [&](LabelMapping::Pair pair) {
    return is_label(pair.ours) && is_label(pair.theirs);
  };
  require_of_message(
      std::ranges::all_of(reply.found, is_found) && std::ranges::all_of(reply.examples, is_row) &&
          std::ranges::all_of(reply.labels, is_label) && std::ranges::all_of(reply.pairs, is_pair),
      "names a row or a cluster that does not exist");
}

}  // namespace smalt::kmeans
