// The CPU's grid encoding. For a block of rows in one level, vectors find every corner's entry and
// weight; the loops that then touch the table do nothing else, so many of their loads overlap.
// Features are linear in both the weights and the table, so jets need only the same loops again,
// for each component of the weights.
#pragma once

#include <bit>
#include <functional>
#include <span>

#include "backends/cpu/simd/block.hpp"
#include "smalt/backend/tuned_networks.hpp"

namespace smalt::cpu {

// kBlockRows rows in one level. Arrays are indexed by the row last, and by a jet's component first.
class GridBlock {
 public:
  static constexpr int kMaxDims = 4;

  static bool serves(const nn::GridPass& pass) {
    return pass.dims >= 2 && pass.dims <= kMaxDims &&
           pass.interpolation != nn::Interpolation::nearest &&
           std::ranges::none_of(pass.levels.data(), pass.levels.data() + pass.levels.size(),
                                [](const nn::GridLevel& level) { return level.mixing == random; });
  }

  GridBlock(const nn::GridPass& pass, int order) : pass_(pass), order_(order) {}

  void locate(int level, int first, int count) {
    level_ = &pass_.levels[level];
    first_column_ = level * pass_.features;
    first_ = first;
    count_ = count;
    alignas(kVectorBytes) float inputs[nn::kMaxPlanes][kMaxDims][kBlockRows];
    for (int s = 0; s <= highest(); ++s) read_inputs(s, {inputs[s][0], pass_.dims, kBlockRows});
    nn::with_order(order_, [&]<int Order> {
      for (int d = 0; d < pass_.dims; ++d) place<Order>(d, inputs);
    });
    level_->mixing == exclusive_or ? mix(std::bit_xor{}) : mix(std::plus{});
    wrap_entries();
  }

  // This and add_table_gradient() prefetch the entries of `next`, which is in the same level.
  void write_features(const GridBlock& next) {
    weigh(-1);
    for (int s = 0; s <= highest(); ++s) {
      if (!pass_.output.has(s)) continue;
      interpolate(s, next);
      store_block({features_[0], pass_.features, kBlockRows}, own_columns(s));
      for (int f = 0; f < pass_.features && s == 0 && pass_.overflow.data != nullptr; ++f) {
        for (int row = 0; row < count_; ++row) {
          pass_.keep_overflow(first_ + row, first_column_ + f, features_[f][row]);
        }
      }
    }
  }

  // Adds to totals[dimension][row].
  void add_input_gradient(float (*totals)[kBlockRows]) {
    read_upstream();
    for (int d = 0; d < pass_.dims; ++d) {
      weigh(d);
      for (int s = 0; s <= highest(); ++s) {
        if (!pass_.output.has(s)) continue;
        interpolate(highest() ^ s, *this);
        for (int f = 0; f < pass_.features; ++f) {
          for (int row = 0; row < kBlockRows; ++row) {
            totals[d][row] += upstream_[s][f][row] * features_[f][row];
          }
        }
      }
    }
  }

  void add_table_gradient(const Group& group, const GridBlock& next) {
    read_upstream();
    u32 largest = 0;  // As bits, which order NaN last.
    for (int f = 0; f < pass_.features && pass_.output.has(0); ++f) {
      for (const float value : upstream_[0][f]) largest = max(largest, bit_cast<u32>(abs(value)));
    }
    pass_.screen(group, bit_cast<float>(largest));
    weigh(-1);
    for (int s = 0; s <= highest(); ++s) {
      if (!pass_.output.has(s)) continue;
      with_features(
          [&]<int Features> { scatter<Features>(weights_[highest() ^ s], upstream_[s], next); });
    }
  }

 private:
  using enum nn::GridLevel::Mixing;
  using Rows = float[kBlockRows];
  static constexpr int kPiece = kStripColumns<float>;

  template <class Body>
  void with_features(const Body& body) const {
    if (pass_.features == 1) body.template operator()<1>();
    if (pass_.features == 2) body.template operator()<2>();
    if (pass_.features == 4) body.template operator()<4>();
    if (pass_.features == 8) body.template operator()<8>();
  }

  int corners() const { return 1 << pass_.dims; }
  int highest() const { return (1 << order_) - 1; }
  Matrix on_its_side(const Matrix& all) const { return all.row_range(first_, count_).transposed(); }
  Matrix own_columns(int plane) const {
    return on_its_side(pass_.output.plane[plane].column_range(first_column_, pass_.features));
  }

  // Where it can, this reads on into the following row, and fills all of kMaxDims rows.
  void read_inputs(int plane, const Block& to) const {
    if (!pass_.input.has(plane)) return std::fill(to.values, to.values + to.size(), 0.F);
    const Matrix& input = pass_.input.plane[plane];
    if (input.dtype != DType::float32 || input.column_stride != 1 ||
        input.offset(i64{first_} + kBlockRows - 1, kMaxDims) > input.extent()) {
      return load_block(on_its_side(input), to, 0);
    }
    transpose(static_cast<const float*>(input.data) + input.offset(first_, 0), input.row_stride,
              kBlockRows, kMaxDims, to.values, kBlockRows);
  }

  void read_upstream() {
    for (int s = 0; s <= highest(); ++s) {
      if (!pass_.output.has(s)) continue;
      load_block(own_columns(s), {upstream_[s][0], pass_.features, kBlockRows}, 0);
    }
  }

  // Each dimension is a grid of its own, whose plain input lets the loop vectorise.
  template <int Order>
  void place(int d, Rows (*inputs)[kMaxDims]) {
    const nn::GridLevel level{.scale = {level_->scale[d]}};
    nn::GridPass line{.origin = {{pass_.origin.at[d]}}};
    line.interpolation = pass_.interpolation == nn::Interpolation::smoothstep
                             ? nn::Interpolation::smoothstep
                             : nn::Interpolation::linear;
    SMALT_UNROLL
    for (int s = 0; s < 1 << Order; ++s) {
      line.input.plane[s] = Matrix::row_major(inputs[s][d], kBlockRows, 1);
    }
    for (int row = 0; row < kBlockRows; ++row) {
      const nn::GridCell<Order, 1, 1> cell(line, level, row);
      lower_[d][row] = cell.lower(0);
      SMALT_UNROLL
      for (int s = 0; s < 1 << Order; ++s) {
        fractions_[s][d][row] = nn::component(cell.weight(1), s);
        slopes_[s][d][row] = nn::component(cell.weight(1, 0), s);
      }
    }
  }

  // Each dimension doubles the corners.
  template <class Combine>
  void mix(Combine combine) {
    const u32 first_factor = level_->factor[0];
    for (int row = 0; row < kBlockRows; ++row) {
      entries_[0][row] = lower_[0][row] * first_factor;
      entries_[1][row] = entries_[0][row] + first_factor;
    }
    for (int d = 1; d < pass_.dims; ++d) {
      const u32 factor = level_->factor[d];
      for (int corner = 0; corner < 1 << d; ++corner) {
        u32* __restrict below = entries_[corner];
        u32* __restrict above = entries_[corner + (1 << d)];
        for (int row = 0; row < kBlockRows; ++row) {
          const u32 term = lower_[d][row] * factor;
          above[row] = combine(below[row], term + factor);
          below[row] = combine(below[row], term);
        }
      }
    }
  }

  void wrap_entries() {
    const u32 size = level_->entries;
    const std::span entries(reinterpret_cast<u32*>(entries_), corners() * kBlockRows);
    if (std::has_single_bit(size)) {
      for (u32& entry : entries) entry &= size - 1;
      return;
    }
    u32 largest = 0;
    for (u32& entry : entries) {
      entry =
          min(entry, entry - size);  // Enough for the unit cube, and much faster than a division.
      largest = max(largest, entry);
    }
    if (largest < size) return;
    for (u32& entry : entries) entry %= size;
  }

  // The corners' weights, or their derivatives with respect to input `varied`.
  void weigh(int varied) {
    nn::with_order(order_, [&]<int Order> {
      for (int s = 0; s < 1 << Order; ++s)
        std::fill_n(weights_[s][0], kBlockRows, s == 0 ? 1.F : 0.F);
      for (int d = 0; d < pass_.dims; ++d) split_weights<Order>(d, d == varied);
    });
  }

  // Shares each corner's weight with the one above it in dimension d, by the product rule.
  template <int Order>
  SMALT_INLINE void split_weights(int d, bool varied) {
    const auto& uppers = varied ? slopes_ : fractions_;
    const float whole = varied ? 0 : 1;
    for (int corner = 0; corner < 1 << d; ++corner) {
      // A component needs only lower ones, so the highest is replaced first.
      SMALT_UNROLL
      for (int s = (1 << Order) - 1; s >= 0; --s) {
        for (int row = 0; row < kBlockRows; row += kLanes<float>) {
          const Vector<float> weight = load(&weights_[s][corner][row]);
          const Vector<float> upper = load(&uppers[0][d][row]);
          Vector<float> above = weight * upper;
          Vector<float> below = weight * (whole - upper);
          SMALT_UNROLL
          for (int t = 1; t <= s; ++t) {
            if ((t & s) != t) continue;
            const Vector<float> term =
                load(&weights_[s ^ t][corner][row]) * load(&uppers[t][d][row]);
            above += term;
            below -= term;
          }
          store<float>(&weights_[s][corner + (1 << d)][row], above);
          store<float>(&weights_[s][corner][row], below);
        }
      }
    }
  }

  // One component of the features, by the product rule over the weights and the table.
  void interpolate(int subset, const GridBlock& next) {
    for (int t = 0; t <= subset; ++t) {
      if ((t & subset) != t || pass_.table.plane[t].empty()) continue;
      with_features([&]<int Features> {
        gather<Features>(weights_[subset ^ t], pass_.table.plane[t].data(), t > 0, next);
      });
    }
  }

  // Corners that differ in the first dimension alone nearly always share a cache line, so these two
  // prefetch one of each such pair.
  template <int Features>
  __attribute__((noinline)) void gather(const Rows* weights, const float* table, bool adds,
                                        const GridBlock& next) {
    constexpr int kCount = min(Features, kPiece);
    table += level_->first_entry * Features;
    const int corner_count = corners();
    for (int row = 0; row < kBlockRows; row += kLanes<float>) {
      Vector<float> accumulators[Features] = {};
      SMALT_UNROLL
      for (int f = 0; f < Features; ++f) {
        if (adds) accumulators[f] = load(&features_[f][row]);
      }
      const auto add = [&](int corner) __attribute__((always_inline)) {
        const u32* entries = &entries_[corner][row];
        SMALT_UNROLL
        for (int first = 0; first < Features; first += kCount) {
          Strip<float> strip;
          load_strip<float, kCount>(
              [&](int lane) { return table + u64{entries[lane]} * Features + first; }, strip);
          SMALT_UNROLL
          for (int f = 0; f < kCount; ++f) {
            accumulators[first + f] =
                multiply_add(load(&weights[corner][row]), strip[f], accumulators[first + f]);
          }
        }
      };
      for (int corner = 0; corner < corner_count; corner += 2) {
        const u32* ahead = &next.entries_[corner][row];
        SMALT_UNROLL
        for (int lane = 0; lane < kLanes<float>; ++lane)
          __builtin_prefetch(table + u64{ahead[lane]} * Features);
        add(corner);
        add(corner + 1);
      }
      SMALT_UNROLL
      for (int f = 0; f < Features; ++f) store<float>(&features_[f][row], accumulators[f]);
    }
  }

  template <int Features>
  __attribute__((noinline)) void scatter(const Rows* weights, const Rows* gradients,
                                         const GridBlock& next) const {
    constexpr int kCount = min(Features, kPiece);
    constexpr int kTogether = 4;  // Every grid here has a multiple of this many corners.
    float* const table = pass_.table_gradient.data() + level_->first_entry * Features;
    for (int first = 0; first < Features; first += kCount) {
      for (int corner = 0; corner < corners(); corner += kTogether) {
        for (int row = 0, count = count_; row < count; ++row) {
          auto upstream = load_piece<float, 1>(&gradients[first][row]);
          SMALT_UNROLL
          for (int f = 1; f < kCount; ++f) upstream[f] = gradients[first + f][row];
          SMALT_UNROLL
          for (int i = 0; i < kTogether; ++i) {
            if (i % 2 == 0)
              __builtin_prefetch(table + u64{(next.entries_ + corner)[i][row]} * Features);
            float* entry = table + u64{(entries_ + corner)[i][row]} * Features + first;
            const auto sum =
                load_piece<float, kCount>(entry) + (weights + corner)[i][row] * upstream;
            std::memcpy(entry, &sum, kCount * sizeof(float));
          }
        }
      }
    }
  }

  alignas(kVectorBytes) u32 lower_[kMaxDims][kBlockRows];
  Rows fractions_[nn::kMaxPlanes][kMaxDims];  // The upper corners' weights.
  Rows slopes_[nn::kMaxPlanes][kMaxDims];
  u32 entries_[1 << kMaxDims][kBlockRows];  // Counted from the start of the level.
  Rows weights_[nn::kMaxPlanes][1 << kMaxDims];
  Rows features_[nn::kMaxGridFeatures];
  Rows upstream_[nn::kMaxPlanes][nn::kMaxGridFeatures];
  const nn::GridPass& pass_;
  int order_;
  const nn::GridLevel* level_ = nullptr;
  int first_column_ = 0;  // Of the level's part of the output.
  int first_ = 0;
  int count_ = 0;
};

// A task is pass.work.block_rows rows: of one level, or for the input gradient of them all.
struct BlockedGrid {
  static constexpr const char* kVariant = "vector";

  nn::GridPass pass;
  nn::GridTask task;
  int order;

  i64 tasks() const {
    return task == nn::GridTask::input_gradient ? pass.work.blocks() : pass.work.tasks();
  }

  void operator()(Group& group) const {
    const nn::RowSlices& work = pass.work;
    for (const i64 index : group.tasks(tasks())) {
      const int start = static_cast<int>(index % work.blocks()) * work.block_rows;
      const int end = start + min(work.block_rows, work.rows - start);
      if (task != nn::GridTask::input_gradient) {
        run_level(group, static_cast<int>(index / work.blocks()), start, end);
        continue;
      }
      for (int first = start; first < end; first += kBlockRows) {
        add_input_gradient(first, min(kBlockRows, end - first));
      }
    }
  }

 private:
  void run_level(const Group& group, int level, int start, int end) const {
    GridBlock blocks[2] = {{pass, order}, {pass, order}};
    GridBlock* next = blocks;
    next->locate(level, start, min(kBlockRows, end - start));
    for (int following = start + kBlockRows; following - kBlockRows < end;
         following += kBlockRows) {
      GridBlock* const block = next;
      if (following < end) {
        next = block == blocks ? blocks + 1 : blocks;
        next->locate(level, following, min(kBlockRows, end - following));
      }
      task == nn::GridTask::forward ? block->write_features(*next)
                                    : block->add_table_gradient(group, *next);
    }
  }

  void add_input_gradient(int first, int count) const {
    GridBlock block(pass, order);
    alignas(kVectorBytes) float totals[GridBlock::kMaxDims][kBlockRows];
    const Matrix gradient = pass.input_gradient.row_range(first, count).transposed();
    load_block(gradient, {totals[0], pass.dims, kBlockRows}, 0);
    for (int level = 0; level < pass.work.slices; ++level) {
      block.locate(level, first, count);
      block.add_input_gradient(totals);
    }
    store_block({totals[0], pass.dims, kBlockRows}, gradient);
  }
};

}  // namespace smalt::cpu
