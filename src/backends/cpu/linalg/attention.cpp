// Fused attention on the CPU. A thread takes a block of queries through the tiles of keys while all
// of it is in cache. Tiles are of S^T, so each lane of a vector follows one query, and the softmax
// needs no sum across lanes.
#include <algorithm>

#include "backends/cpu/linalg/block_gemm.hpp"
#include "backends/cpu/linalg/tiles.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"
#include "backends/cpu/simd/inline_float.hpp"
#include "smalt/backend/tuned_attention.hpp"
#include "smalt/buffer.hpp"

namespace smalt::cpu {
namespace {

using tensor::AttentionPass;
using tensor::AttentionPhase;

constexpr int kBlockQueries = 128;
constexpr int kTileKeys = 64;

// exp(x), but zero long before the subnormal numbers, which are slow.
SMALT_INLINE float softmax_weight(float x) {
  constexpr float kLowest = -64;
  const float weight = primal(exp(InlineFloat(max(x, kLowest))));
  return x < kLowest ? 0 : weight;
}

// A block in the scratchpad, with room beside it for its form as a GEMM's operand.
class AttentionBlock {
 public:
  static constexpr i64 floats(i64 rows, i64 columns) {
    return 2 * round_up(rows, 2 * kStripWidth) * round_up(columns, 2 * kStripWidth);
  }

  AttentionBlock(Group& group, int rows, int columns)
      : height_(round_up(rows, 2 * kStripWidth)),
        strips_(round_up(strips_for(columns), 2)),
        values_(Strips::dense(group.scratch<float>(floats(rows, columns)).data(), height_)) {}

  const Strips& values() const { return values_; }
  float& at(int row, int column) const {
    return values_.at(row, column / kStripWidth)[column % kStripWidth];
  }
  void clear() const { std::fill_n(values_.words, strips_ * values_.stride, 0.F); }
  const AttentionBlock& load(const Matrix& from) const {
    load_strips(from, values_, round_up(from.rows, kStripWidth));
    return *this;
  }

  GemmOperand as_left(GemmFormat format, int rows, int depth) const {
    if (!format.has_pairs()) return {values_};
    pack_left(values_, round_up(rows, kStripWidth), depth, format, packed());
    return packed();
  }
  GemmOperand as_right(GemmFormat format, int depth, int columns) const {
    if (!format.has_pairs()) return {values_};
    pack_right(values_, depth, strips_for(columns), format, packed());
    return packed();
  }

 private:
  GemmOperand packed() const { return dense_operand(values_.at(0, strips_), height_, strips_); }

  int height_;
  int strips_;
  Strips values_;
};

struct BlockedAttention {
  static constexpr const char* kVariant = "blocked";

  AttentionPass pass;
  AttentionPhase phase;
  GemmFormat format;
  // The queries' phase also sums the keys' gradients, for each of so many shares of the queries of
  // a key's head. The keys' phase adds those up.
  int shares = 1;
  View<float> sums;

  int blocks() const { return ceil_div(pass.queries(), kBlockQueries); }
  int key_strips() const { return strips_for(pass.features()); }
  i64 share_floats() const {
    return i64{round_up(pass.keys(), kStripWidth)} * kStripWidth *
           (key_strips() + strips_for(pass.value_features()));
  }
  i64 tasks() const {
    if (phase == AttentionPhase::forward) return i64{pass.batch} * pass.heads * blocks();
    return i64{pass.batch} * pass.key_heads * (phase == AttentionPhase::queries ? shares : 1);
  }
  i64 scratch_bytes() const {
    const int widest = max(pass.features(), pass.value_features());
    return 4 * (5 * AttentionBlock::floats(widest, kBlockQueries) +
                3 * AttentionBlock::floats(widest, kTileKeys) +
                3 * AttentionBlock::floats(kTileKeys, kBlockQueries));
  }

  void operator()(Group& group) const;
};

class AttentionThread {
 public:
  AttentionThread(const BlockedAttention& kernel, Group& group)
      : pass_(kernel.pass), format_(kernel.format), group_(group) {}

  void forward(i64 sample, int head, int top) {
    begin(sample, head, top);
    // So few queries would leave most lanes of a GEMM idle.
    constexpr int kFewQueries = 2;
    const bool are_few = queries_ <= kFewQueries;
    const Matrix query = rows_of(pass_.query);
    const GemmOperand queries =
        are_few ? GemmOperand{query_.load(query).values()}
                : query_across_.load(query.transposed()).as_right(format_, features_, queries_);
    std::fill_n(largest_, kBlockQueries, -infinity<float>());
    std::fill_n(totals_, kBlockQueries, 0.F);
    if (are_few) upstream_.clear();  // It serves as their output, by rows.
    for (left_ = 0; next_keys(); left_ += kTileKeys) {
      const Matrix value = keys_of(pass_.value);
      key_.load(keys_of(pass_.key));
      are_few ? find_few_scores()
              : multiply_into(weights_.values(), key_.as_left(format_, keys_, features_), queries,
                              keys_, queries_, features_, false);
      finish_scores();
      advance_softmax(!are_few && left_ > 0);
      if (are_few) {
        add_few_outputs(value);
        continue;
      }
      multiply_into(sums_across_.values(),
                    turned_.load(value.transposed()).as_left(format_, value_features_, keys_),
                    weights_.as_right(format_, keys_, queries_), value_features_, queries_, keys_,
                    left_ > 0);
    }
    for (int row = 0; row < queries_; ++row) {
      const float total = totals_[row];
      factors_[row] = total == 0 ? 0 : pass_.dropout.boost / total;
      pass_.log_totals[number_of(row)] = total == 0 ? 0 : largest_[row] + log(total);
    }
    if (!are_few) return store_across(rows_of(pass_.output));
    scale_few_outputs();
    store_strips(upstream_.values(), rows_of(pass_.output));
  }

  // Stores the queries' gradient, and adds to those of the keys and the values.
  void backward(i64 sample, int head, int top, Strips of_keys, Strips of_values) {
    begin(sample, head, top);
    const Matrix query = rows_of(pass_.query);
    const Matrix upstream = rows_of(pass_.output_gradient);
    const int depth = round_up(queries_, kStripWidth);
    const GemmOperand queries = query_.load(query).as_right(format_, depth, features_);
    const GemmOperand upstreams =
        upstream_.load(upstream).as_right(format_, depth, value_features_);
    const GemmOperand queries_across =
        query_across_.load(query.transposed()).as_right(format_, features_, queries_);
    const GemmOperand upstreams_across =
        upstream_across_.load(upstream.transposed()).as_right(format_, value_features_, queries_);
    find_facts();
    for (left_ = 0; next_keys(); left_ += kTileKeys) {
      const Matrix key = keys_of(pass_.key);
      multiply_into(weights_.values(), key_.load(key).as_left(format_, keys_, features_),
                    queries_across, keys_, queries_, features_, false);
      multiply_into(slopes_.values(),
                    value_.load(keys_of(pass_.value)).as_left(format_, keys_, value_features_),
                    upstreams_across, keys_, queries_, value_features_, false);
      finish_scores();
      pass_.dropout.drops() ? find_slopes<true>() : find_slopes<false>();
      multiply_into(of_values.from(left_, 0), weights_.as_left(format_, keys_, depth), upstreams,
                    keys_, value_features_, depth, true);
      multiply_into(of_keys.from(left_, 0), slopes_.as_left(format_, keys_, depth), queries, keys_,
                    features_, depth, true);
      multiply_into(
          sums_across_.values(), turned_.load(key.transposed()).as_left(format_, features_, keys_),
          slopes_.as_right(format_, keys_, queries_), features_, queries_, keys_, left_ > 0);
    }
    std::fill_n(factors_, kBlockQueries, 1.F);
    store_across(rows_of(pass_.query_gradient));
  }

 private:
  void begin(i64 sample, int head, int top) {
    sample_ = sample;
    head_ = head;
    top_ = top;
    queries_ = min(kBlockQueries, pass_.queries() - top);
    for (int row = 0; row < queries_ && pass_.dropout.drops(); ++row) {
      const tensor::Dropout::Salt salt = pass_.dropout.salt(number_of(row));
      salts_[0][row] = salt.first;
      salts_[1][row] = salt.second;
    }
  }

  bool next_keys() {
    keys_ = min(kTileKeys, pass_.keys_seen(top_ + queries_) - left_);
    return keys_ > 0;
  }

  i64 number_of(int row) const { return pass_.query_number(sample_, head_, top_ + row); }
  Matrix rows_of(const tensor::Heads& heads) const {
    return heads.of(sample_, head_).row_range(top_, queries_);
  }
  Matrix keys_of(const tensor::Heads& heads) const {
    return heads.of(sample_, head_ / pass_.sharing()).row_range(left_, keys_);
  }

  void multiply_into(Strips result, const GemmOperand& left, const GemmOperand& right, int rows,
                     int columns, int depth, bool accumulate) const {
    multiply({result, left, right, round_up(rows, kStripWidth), strips_for(columns), depth, format_,
              accumulate});
  }

  // Calls visit(row, query, place in the block) for each element of the first `rows` rows.
  template <class Visit>
  SMALT_INLINE void for_each(const AttentionBlock& block, int rows, const Visit& visit) const {
    const i64 stride = block.values().stride;
    for (int strip = 0, strips = strips_for(queries_); strip < strips; ++strip) {
      for (int row = 0; row < rows; ++row) {
        SMALT_VECTOR_LOOP
        for (int lane = 0; lane < kStripWidth; ++lane) {
          visit(row, strip * kStripWidth + lane, strip * stride + row * kStripWidth + lane);
        }
      }
    }
  }

  // From the products in weights_ to S^T.
  void finish_scores() const {
    float* const scores = weights_.values().words;
    const float scale = pass_.scale;
    if (pass_.is_biased()) {
      const Matrix part = rows_of(pass_.bias).column_range(left_, keys_);
      const float* const bias = bias_.load(part.transposed()).values().words;
      for_each(weights_, keys_,
               [=](int, int, i64 at) { scores[at] = scores[at] * scale + bias[at]; });
    } else {
      for_each(weights_, keys_, [=](int, int, i64 at) { scores[at] *= scale; });
    }
    if (!pass_.causal || left_ + keys_ <= top_ + 1) return;
    for_each(weights_, keys_, [=, lead = left_ - top_](int key, int query, i64 at) {
      scores[at] = key + lead > query ? -infinity<float>() : scores[at];
    });
  }

  // From S^T to the tile's weights, relative to each query's largest score so far.
  void advance_softmax(bool rescales_sums) {
    for (int first = 0; first < queries_; first += kStripWidth) {
      float* const scores = weights_.values().at(0, first / kStripWidth);
      const int keys = keys_;
      float shifts[kStripWidth];
      float totals[kStripWidth];
      std::copy_n(largest_ + first, kStripWidth, shifts);
      for (int key = 0; key < keys; ++key) {
        SMALT_VECTOR_LOOP
        for (int i = 0; i < kStripWidth; ++i)
          shifts[i] = max(shifts[i], scores[key * kStripWidth + i]);
      }
      SMALT_VECTOR_LOOP
      for (int i = 0; i < kStripWidth; ++i) {
        const float before = std::exchange(largest_[first + i], shifts[i]);
        shifts[i] = tensor::softmax_shift(shifts[i]);
        factors_[first + i] = softmax_weight(before - shifts[i]);
        totals[i] = totals_[first + i] * factors_[first + i];
      }
      for (int key = 0; key < keys; ++key) {
        SMALT_VECTOR_LOOP
        for (int i = 0; i < kStripWidth; ++i) {
          float& score = scores[key * kStripWidth + i];
          totals[i] += score = softmax_weight(score - shifts[i]);
        }
      }
      std::copy_n(totals, kStripWidth, totals_ + first);
    }
    if (pass_.dropout.drops()) {
      for_each(weights_, keys_,
               [&, weights = weights_.values().words, dropout = pass_.dropout, left = left_](
                   int key, int query, i64 at) {
                 weights[at] = dropout.keeps({salts_[0][query], salts_[1][query]}, left + key)
                                   ? weights[at]
                                   : 0;
               });
    }
    if (rescales_sums) scale_sums(value_features_);
  }

  void scale_sums(int rows) const {
    for_each(sums_across_, rows, [&, sums = sums_across_.values().words](int, int query, i64 at) {
      sums[at] *= factors_[query];
    });
  }

  void store_across(const Matrix& to) const {
    scale_sums(static_cast<int>(to.columns));
    store_strips(sums_across_.values(), to.transposed());
  }

  void find_few_scores() const {
    std::fill_n(weights_.values().words, keys_ * kStripWidth, 0.F);
    for (int row = 0; row < queries_; ++row) {
      for (int key = 0; key < keys_; ++key) {
        float lanes[kStripWidth] = {};
        for (int strip = 0; strip < strips_for(features_); ++strip) {
          const float* const a = query_.values().at(row, strip);
          const float* const b = key_.values().at(key, strip);
          SMALT_VECTOR_LOOP
          for (int i = 0; i < kStripWidth; ++i)
            lanes[i] = smalt::multiply_add(a[i], b[i], lanes[i]);
        }
        SMALT_UNROLL
        for (int half = kStripWidth / 2; half > 0; half /= 2) {
          for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
        }
        weights_.at(key, row) = lanes[0];
      }
    }
  }

  void add_few_outputs(const Matrix& value) const {
    value_.load(value);
    scale_few_outputs();
    for (int row = 0; row < queries_; ++row) {
      for (int strip = 0; strip < strips_for(value_features_); ++strip) {
        float sums[kStripWidth];
        std::copy_n(upstream_.values().at(row, strip), kStripWidth, sums);
        for (int key = 0; key < keys_; ++key) {
          const float weight = weights_.at(key, row);
          const float* const values = value_.values().at(key, strip);
          SMALT_VECTOR_LOOP
          for (int i = 0; i < kStripWidth; ++i)
            sums[i] = smalt::multiply_add(weight, values[i], sums[i]);
        }
        std::copy_n(sums, kStripWidth, upstream_.values().at(row, strip));
      }
    }
  }

  void scale_few_outputs() const {
    for (int row = 0; row < queries_; ++row) {
      for (int i = 0; i < value_features_; ++i) upstream_.at(row, i) *= factors_[row];
    }
  }

  // Leaves each query's logarithm in largest_, and its dot in totals_.
  void find_facts() {
    std::fill_n(largest_, kBlockQueries, 0.F);
    std::fill_n(totals_, kBlockQueries, 0.F);
    std::copy_n(&pass_.log_totals[number_of(0)], queries_, largest_);
    const float* const output =
        sums_across_.load(rows_of(pass_.output).transposed()).values().words;
    for_each(sums_across_, value_features_,
             [&, upstream = upstream_across_.values().words](int, int query, i64 at) {
               totals_[query] += output[at] * upstream[at];
             });
  }

  // From S^T and V dO^T to dropout(P)^T and scale * dS^T.
  template <bool Drops>
  void find_slopes() const {
    float* const weights = weights_.values().words;
    float* const slopes = slopes_.values().words;
    for_each(weights_, keys_,
             [&, dropout = pass_.dropout, scale = pass_.scale, left = left_](int key, int query,
                                                                             i64 at) {
               const float weight = softmax_weight(weights[at] - largest_[query]);
               float kept = 1;
               if (Drops)
                 kept = dropout.keeps({salts_[0][query], salts_[1][query]}, left + key)
                            ? dropout.boost
                            : 0;
               weights[at] = weight * kept;
               slopes[at] = weight * (slopes[at] * kept - totals_[query]) * scale;
             });
  }

  const AttentionPass& pass_;
  GemmFormat format_;
  Group& group_;
  int features_ = pass_.features();
  int value_features_ = pass_.value_features();
  int widest_ = max(features_, value_features_);

  // Those "across" have a column for each query. `turned_` is K^T or V^T.
  AttentionBlock query_{group_, kBlockQueries, widest_};
  AttentionBlock upstream_{group_, kBlockQueries, widest_};
  AttentionBlock query_across_{group_, widest_, kBlockQueries};
  AttentionBlock upstream_across_{group_, widest_, kBlockQueries};
  AttentionBlock sums_across_{group_, widest_, kBlockQueries};
  AttentionBlock key_{group_, kTileKeys, widest_};
  AttentionBlock value_{group_, kTileKeys, widest_};
  AttentionBlock turned_{group_, widest_, kTileKeys};
  AttentionBlock weights_{group_, kTileKeys, kBlockQueries};
  AttentionBlock slopes_{group_, kTileKeys, kBlockQueries};
  AttentionBlock bias_{group_, kTileKeys, kBlockQueries};

  // The block of queries, and the tile of keys.
  i64 sample_ = 0;
  int head_ = 0;
  int top_ = 0;
  int queries_ = 0;
  int left_ = 0;
  int keys_ = 0;

  float largest_[kBlockQueries] = {};
  float totals_[kBlockQueries] = {};
  float factors_[kBlockQueries] = {};
  u32 salts_[2][kBlockQueries] = {};
};

void BlockedAttention::operator()(Group& group) const {
  const TileScope tiles(format.unit);
  AttentionThread thread(*this, group);
  const i64 rows = round_up(pass.keys(), kStripWidth);
  const i64 floats = share_floats();
  for (const i64 task : group.tasks(tasks())) {
    if (phase == AttentionPhase::forward) {  // A causal mask leaves the last block most work.
      const i64 head = task / blocks();
      thread.forward(head / pass.heads, static_cast<int>(head % pass.heads),
                     static_cast<int>(blocks() - 1 - task % blocks()) * kBlockQueries);
      continue;
    }
    const i64 key_head = phase == AttentionPhase::queries ? task / shares : task;
    const i64 sample = key_head / pass.key_heads;
    const int own = static_cast<int>(key_head % pass.key_heads);
    float* const first = &sums[(phase == AttentionPhase::queries ? task : task * shares) * floats];
    const Strips of_keys = Strips::dense(first, rows);
    const Strips of_values = of_keys.from(0, key_strips());
    if (phase == AttentionPhase::queries) {
      std::fill_n(first, floats, 0.F);
      for (i64 block = task % shares; block < i64{pass.sharing()} * blocks(); block += shares) {
        thread.backward(sample, own * pass.sharing() + static_cast<int>(block / blocks()),
                        static_cast<int>(block % blocks()) * kBlockQueries, of_keys, of_values);
      }
      if (shares > 1) continue;
    }
    for (int share = 1; share < shares; ++share) {
      for (i64 i = 0; i < floats; ++i) first[i] += first[share * floats + i];
    }
    store_strips(of_keys, pass.key_gradient.of(sample, own));
    store_strips(of_values, pass.value_gradient.of(sample, own));
  }
}

class CpuAttention final : public tensor::TunedAttention {
 public:
  bool takes(Device /*device*/, const tensor::AttentionKind& kind) override {
    constexpr i64 kMostFeatures = 1 << 12;
    return max(kind.features, kind.value_features) <= kMostFeatures;
  }

  void attend(const Queue& queue, const tensor::AttentionKind& kind,
              const AttentionPass& pass) override {
    constexpr i64 kWorthAThread = 1 << 19;
    // The shares follow the shape alone, so no sum's order depends on the number of threads.
    constexpr i64 kEnoughTasks = 48;
    constexpr i64 kMostShares = 16;
    const DeviceInfo& device = queue.device().info();
    BlockedAttention kernel{pass, AttentionPhase::forward};
    if (kind.dtype == DType::bfloat16)
      kernel.format = GemmFormat::of(matrix_unit(device), kind.dtype);
    const i64 work = i64{pass.batch} * pass.heads * round_up(pass.queries(), 4) * pass.keys() *
                     (pass.features() + pass.value_features());
    const auto launch = [&](AttentionPhase phase) {
      kernel.phase = phase;
      queue.launch(
          kernel_on<BlockedAttention>(kernel.format.unit), kernel,
          {clamp(work / kWorthAThread, i64{1}, kernel.tasks()), 1, kernel.scratch_bytes()});
    };
    if (!pass.is_backward()) return launch(AttentionPhase::forward);
    const i64 heads = i64{pass.batch} * pass.key_heads;
    kernel.shares = static_cast<int>(std::min(
        {ceil_div(kEnoughTasks, heads), i64{pass.sharing()} * kernel.blocks(), kMostShares}));
    const Buffer<float> sums(queue, heads * kernel.shares * kernel.share_floats());
    kernel.sums = sums.view();
    launch(AttentionPhase::queries);
    if (kernel.shares > 1) launch(AttentionPhase::keys);
  }
};

const RegisterKernels<KernelList<BlockedAttention>> kAttentionKernels;
const backend::RegisterExtension<tensor::TunedAttention, CpuAttention> kAttention;

}  // namespace
}  // namespace smalt::cpu
