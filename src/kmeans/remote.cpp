#include "kmeans/remote.hpp"

#include <cstring>
#include <mutex>
#include <numeric>
#include <utility>

#include "kmeans/budget.hpp"
#include "kmeans/checks.hpp"
#include "kmeans/fit.hpp"
#include "kmeans/part.hpp"
#include "kmeans/seeder.hpp"
#include "kmeans/split.hpp"
#include "smalt/error.hpp"

namespace smalt::kmeans {
namespace {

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
    if (count > rest.size() / size) {
      throw std::runtime_error("a message of a distributed KMeans fit is cut short");
    }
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

std::string encode(auto message) {
  Writer writer;
  message.visit_fields(writer);
  return std::move(writer.bytes);
}

template <class Message>
Message decode(std::string_view bytes) {
  Message message;
  message.visit_fields(Reader{bytes});
  return message;
}

auto with_type(DType dtype, const auto& work) {
  return dtype == DType::float64 ? work(double{}) : work(float{});
}

template <class T>
class RemoteParts final : public Parts<T> {
 public:
  explicit RemoteParts(const RemoteRows& rows) : rows_(rows) {}

  std::vector<i64> sizes() const override { return rows_.sizes; }
  Reply<T> ask(const Request<T>& request, const std::vector<i64>& parts) override {
    return decode<Reply<T>>(rows_.ask(encode(request), parts));
  }

 private:
  const RemoteRows& rows_;
};

// Returns the result of work(source), and gives the model its centres.
auto coordinate(const RemoteRows& rows, const KMeansOptions& options, KMeans& model,
                const auto& work) {
  const i64 count = std::reduce(rows.sizes.begin(), rows.sizes.end());
  require_size(count, rows.columns);
  require_enough_rows(count, options.clusters);
  return with_type(rows.dtype, [&]<class T>(T /*type*/) {
    SplitDataset<T> source(Device("cpu").queue(),
                           {count, static_cast<int>(rows.columns),
                            static_cast<int>(options.clusters), rows.dtype, rows.weighted},
                           std::make_unique<RemoteParts<T>>(rows), options.poll);
    const auto [result, centres] = work(source);
    model.set_centres(Matrix::row_major(centres.data(), options.clusters, rows.columns));
    return result;
  });
}

template <class T>
class Block final : public RemoteBlock {
 public:
  Block(const Queue& queue, const Input& input, i64 first_row)
      : device_(queue.device()), input_(input), part_(queue, queue, input, first_row) {}

  std::string answer(std::string_view bytes) override {
    const auto request = decode<Request<T>>(bytes);
    const DeviceInfo& info = device_.info();
    const Footprint footprint(info, input_, request.clusters,
                              local_trials({.clusters = request.clusters}), dtype_of<T>);
    if (const Spans chunks = plan_chunks(info, input_, footprint); chunks.count() > 1) {
      throw OutOfMemory(concat("a block of ", chunks.rows, " rows is beyond the memory budget of ",
                               info.name, "; rechunk X to at most ", chunks.length, " rows"));
    }
    const std::scoped_lock lock(mutex_);
    try {
      const Reply<T> reply = part_.answer(request, [] {});
      // Staying must leave room for a block like this one that does not.
      if (device_.memory().in_use + 2 * footprint.bytes(part_.size()) > memory_budget(info)) {
        part_.unload();
      }
      return encode(reply);
    } catch (...) {
      part_.unload();
      throw;
    }
  }

 private:
  Device device_;
  Input input_;
  std::mutex mutex_;
  Part<T> part_;
};

}  // namespace

KMeansFit fit_remote(const RemoteRows& rows, const KMeansOptions& options, KMeans& model) {
  return coordinate(rows, options, model, [&](auto& source) { return fit(source, options, {}); });
}

std::vector<i64> seed_remote(const RemoteRows& rows, const KMeansOptions& options, KMeans& model) {
  return coordinate(rows, options, model, [&](auto& source) { return seed(source, options); });
}

std::string merge_replies(const std::vector<std::string>& replies, DType dtype) {
  return with_type(dtype, [&]<class T>(T /*type*/) {
    Reply<T> all;
    for (const std::string& reply : replies) all.merge(decode<Reply<T>>(reply));
    return encode(std::move(all));
  });
}

std::unique_ptr<RemoteBlock> RemoteBlock::create(Device device, const Input& input, i64 first_row) {
  require_input(device, input, false);
  return with_type(input.rows.matrix.dtype,
                   [&]<class T>(T /*type*/) -> std::unique_ptr<RemoteBlock> {
                     return std::make_unique<Block<T>>(input.rows.queue.value_or(device.queue()),
                                                       input, first_row);
                   });
}

}  // namespace smalt::kmeans
