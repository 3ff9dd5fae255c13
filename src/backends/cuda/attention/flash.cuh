// Fused attention on the tensor cores, in 16 bits; kernels/attention/pass.hpp has the mathematics.
// Lengths, strides and the causal mask are run-time arguments.
#pragma once

#include "backends/cuda/attention/block.cuh"

namespace smalt::cuda {

template <class T, FlashPlan P>
class FlashWarpgroup : FlashBlock<T, P> {
  using Block = FlashBlock<T, P>;
  using Block::facts_, Block::head_, Block::index_, Block::pass_, Block::sample_, Block::top_;
  using Block::kFeatures, Block::kSide, Block::kValueFeatures;
  using typename Block::Pair, typename Block::Scores;

 public:
  SMALT_INLINE explicit FlashWarpgroup(const FlashArguments& arguments) : Block(arguments) {}

  SMALT_INLINE void forward() const {
    this->load_stationary(this->matrix_of(pass_.query, head_));
    Accumulator<kValueFeatures> output{};
    // For the thread's upper and lower row. A total is of its own columns, until the end.
    float largest[2] = {-infinity<float>(), -infinity<float>()};
    float totals[2] = {};
    const tensor::Dropout::Salt salts[2] = {salt_of(0), salt_of(1)};
    this->stream_keys([&](Pair stage, int left) {
      Scores scores;
      Block::multiply_rows(scores, this->stationary(index_).first(), stage.first());
      Block::await(scores);
      this->finish_scores(scores, stage, left);
      float shifts[2];
      float factors[2];
      SMALT_UNROLL
      for (int half = 0; half < 2; ++half) {
        float most = largest[half];
        SMALT_UNROLL
        for (int i = 2 * half; i < kSide / 2; i += 4) {
          most = fmaxf(most, fmaxf(scores.value[i], scores.value[i + 1]));
        }
        most = fmaxf(most, target::swap_with_lane(most, 1));
        most = fmaxf(most, target::swap_with_lane(most, 2));
        shifts[half] = tensor::softmax_shift(most) * this->score_unit();
        factors[half] = quick_exp2((largest[half] * this->score_unit() - shifts[half]) * kLog2OfE);
        largest[half] = most;
        totals[half] *= factors[half];
      }
      SMALT_UNROLL
      for (int i = 0; i < kSide / 2; ++i) {
        const float weight = this->weight_of(scores.value[i], shifts[i / 2 % 2]);
        totals[i / 2 % 2] += weight;
        scores.value[i] = this->keeps(salts[i / 2 % 2], left + accumulator_column(i)) ? weight : 0;
      }
      SMALT_UNROLL
      for (int i = 0; i < kValueFeatures / 2; ++i) output.value[i] *= factors[i / 2 % 2];
      Fragment<kSide> weights = rounded<T>(scores);
      Block::add_product(output, weights, stage.second());
      Block::await(output);
    });

    float factors[2];
    SMALT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float total = sum_in_quad(totals[half]);
      factors[half] = total == 0 ? 0 : pass_.dropout.boost / total;
      if (lane() % 4 == 0 && row_of(half) < pass_.queries()) {
        pass_.log_totals[number_of(half)] =
            total == 0 ? 0 : largest[half] * this->score_unit() + log(total);
      }
    }
    store_tile<T>(this->matrix_of(pass_.output, head_), top_, output, factors[0], factors[1]);
  }

  SMALT_INLINE void differentiate_queries() const {
    const Matrix upstream = this->matrix_of(pass_.output_gradient, head_);
    this->load_stationary(this->matrix_of(pass_.query, head_), &upstream);
    const tensor::QueryFacts facts[2] = {find_facts(upstream, 0), find_facts(upstream, 1)};
    Accumulator<kFeatures> gradient{};
    this->stream_keys([&](Pair stage, int left) {
      Scores weights;
      Scores slopes;
      Block::multiply_rows(weights, this->stationary(index_).first(), stage.first());
      Block::multiply_rows(slopes, this->stationary(index_).second(), stage.second());
      Block::template await<1>(weights);
      this->finish_scores(weights, stage, left);
      SMALT_UNROLL
      for (int i = 0; i < kSide / 2; ++i) {
        weights.value[i] = this->weight_of(weights.value[i], facts[i / 2 % 2].log_total);
      }
      Block::await(slopes);
      SMALT_UNROLL
      for (int i = 0; i < kSide / 2; ++i) {
        const tensor::QueryFacts& own = facts[i / 2 % 2];
        const bool is_kept = this->keeps(own.salt, left + accumulator_column(i));
        slopes.value[i] = this->slope_of(weights.value[i], slopes.value[i], is_kept, own.dot);
      }
      Fragment<kSide> narrow = rounded<T>(slopes);
      Block::add_product(gradient, narrow, stage.first());
      Block::await(gradient);
    });
    store_tile<T>(this->matrix_of(pass_.query_gradient, head_), top_, gradient, pass_.scale,
                  pass_.scale);
  }

  // The tiles here are of S^T, so that P^T and dS^T are left operands as they stand.
  SMALT_INLINE void differentiate_keys() const {
    const Matrix values = this->matrix_of(pass_.value, head_);
    this->load_stationary(this->matrix_of(pass_.key, head_), &values);
    Accumulator<kFeatures> of_keys{};
    Accumulator<kValueFeatures> of_values{};
    stream_queries([&](Pair stage, int first) {
      const auto facts_of = [&](int i) -> const tensor::QueryFacts& {
        const u8* const all = target::shared_memory + (stage.address - this->base_);
        return reinterpret_cast<const tensor::QueryFacts*>(
            all + Block::kFactsOffset)[accumulator_column(i)];
      };
      Scores weights;
      Scores slopes;
      Block::multiply_rows(weights, this->stationary(index_).first(), stage.first());
      if constexpr (P.sums_keys) {
        Block::multiply_rows(slopes, this->stationary(index_).second(), stage.second());
      }
      Block::template await<int{P.sums_keys}>(weights);
      this->finish_scores(weights, stage, first);
      SMALT_UNROLL
      for (int i = 0; i < kSide / 2; ++i) {
        weights.value[i] = this->weight_of(weights.value[i], facts_of(i).log_total);
      }
      if constexpr (P.sums_keys) Block::await(slopes);
      SMALT_UNROLL
      for (int i = 0; i < kSide / 2; ++i) {
        const bool is_kept = this->keeps(facts_of(i).salt, top_ + accumulator_row(i));
        if constexpr (P.sums_keys) {
          slopes.value[i] =
              this->slope_of(weights.value[i], slopes.value[i], is_kept, facts_of(i).dot);
        }
        weights.value[i] = is_kept ? weights.value[i] : 0;
      }
      Fragment<kSide> narrow_weights = rounded<T>(weights);
      Fragment<kSide> narrow_slopes;
      if constexpr (P.sums_keys) narrow_slopes = rounded<T>(slopes);
      if constexpr (P.sums_values) Block::add_product(of_values, narrow_weights, stage.second());
      if constexpr (P.sums_keys) Block::add_product(of_keys, narrow_slopes, stage.first());
      if constexpr (P.sums_values) Block::await(of_values);
      if constexpr (P.sums_keys) Block::await(of_keys);
    });
    if constexpr (P.sums_keys) {
      store_tile<T>(this->matrix_of(pass_.key_gradient, head_), top_, of_keys, pass_.scale,
                    pass_.scale);
    }
    if constexpr (P.sums_values) {
      store_tile<T>(this->matrix_of(pass_.value_gradient, head_), top_, of_values,
                    pass_.dropout.boost, pass_.dropout.boost);
    }
  }

 private:
  static SMALT_INLINE float sum_in_quad(float x) {
    x += target::swap_with_lane(x, 1);
    return x + target::swap_with_lane(x, 2);
  }

  // Of the thread's upper (0) or lower (1) query.
  SMALT_INLINE int row_of(int half) const { return top_ + accumulator_row(2 * half); }
  SMALT_INLINE i64 number_of(int half) const {
    return pass_.query_number(sample_, head_, row_of(half));
  }
  SMALT_INLINE tensor::Dropout::Salt salt_of(int half) const {
    return P.drops ? pass_.dropout.salt(number_of(half)) : tensor::Dropout::Salt{};
  }

  // They are also stored, for the keys' phase.
  SMALT_INLINE tensor::QueryFacts find_facts(const Matrix& upstream, int half) const {
    struct alignas(16) Piece {
      T value[8];
    };
    const Matrix output = this->matrix_of(pass_.output, head_);
    const bool exists = row_of(half) < pass_.queries();
    float dot = 0;
    SMALT_UNROLL
    for (int first = 0; first < kValueFeatures; first += 32) {
      const int column = first + lane() % 4 * 8;
      if (!exists || column >= output.columns) continue;
      const auto piece_of = [&](const Matrix& matrix) {
        const T* const row = static_cast<const T*>(matrix.data) + row_of(half) * matrix.row_stride;
        return bit_cast<Piece>(*reinterpret_cast<const uint4*>(row + column));
      };
      const Piece a = piece_of(upstream);
      const Piece b = piece_of(output);
      SMALT_UNROLL
      for (int i = 0; i < 8; ++i) dot = fma(float{a.value[i]}, float{b.value[i]}, dot);
    }
    const tensor::QueryFacts facts{exists ? pass_.log_totals[number_of(half)] : 0, sum_in_quad(dot),
                                   salt_of(half)};
    if (exists && lane() % 4 == 0) facts_[number_of(half)] = facts;
    return facts;
  }

  // As stream_keys, over the queries of every head that shares this block's keys.
  template <class Work>
  SMALT_INLINE void stream_queries(const Work& work) const {
    const int start = pass_.causal ? this->block_top_ : 0;
    const int turns = pass_.sharing() * ceil_div(max(pass_.queries() - start, 0), kSide);
    int head = head_ * pass_.sharing();
    int next = start;
    const auto load = [&](Pair stage) {
      this->load_streamed(stage, this->matrix_of(pass_.query, head),
                          this->matrix_of(pass_.output_gradient, head), head, next);
      if (threadIdx.x >= kSide) return;
      const bool exists = next + threadIdx.x < pass_.queries();
      copy_piece(
          stage.address + Block::kFactsOffset + threadIdx.x * sizeof(tensor::QueryFacts),
          facts_.data() + (exists ? pass_.query_number(sample_, head, next + threadIdx.x) : 0),
          exists ? sizeof(tensor::QueryFacts) : 0);
    };
    if (turns > 0) load(this->streamed(0));
    await_copies();
#pragma unroll 1
    for (u32 turn = 0; turn < turns; ++turn) {
      const int first = next;
      if ((next += kSide) >= pass_.queries()) {
        next = start;
        ++head;
      }
      if (turn + 1 < turns) load(this->streamed(turn + 1));
      if (top_ < pass_.keys_seen(first + kSide)) work(this->streamed(turn), first);
      await_copies();
    }
  }
};

template <class T, FlashPlan P>
struct FlashAttention {
  FlashArguments arguments;

  SMALT_INLINE void operator()(Group& /*group*/) const {
    using enum tensor::AttentionPhase;
    const FlashWarpgroup<T, P> work(arguments);
    if constexpr (P.phase == forward) work.forward();
    if constexpr (P.phase == queries) work.differentiate_queries();
    if constexpr (P.phase == keys) work.differentiate_keys();
  }
};

}  // namespace smalt::cuda
