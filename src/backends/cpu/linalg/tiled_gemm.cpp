// A thread takes a tile of the result, and packs blocks of the operands for multiply(BlockGemm).
#include "backends/cpu/linalg/tiled_gemm.hpp"

#include <limits>
#include <optional>
#include <tuple>
#include <utility>

#include "backends/cpu/linalg/block_gemm.hpp"
#include "backends/cpu/linalg/gemv.hpp"
#include "backends/cpu/linalg/tiles.hpp"
#include "backends/cpu/runtime/kernel_table.hpp"

namespace smalt::cpu {
namespace {

// The sums that a split product may not get right: those that an infinity or a tiny value has made
// NaN, and those whose smaller terms may have underflowed.
SMALT_INLINE bool defeats_splitting(float sum) { return !(abs(sum) >= kLeastSplit) && sum != 0; }

// Calls pack(floats, piece, first row, first column) for each piece of the matrix. Pieces are long
// in the direction in which it is contiguous.
template <class Pack>
void in_pieces(const Matrix& from, const Pack& pack) {
  constexpr i64 kShort = 32;
  constexpr i64 kLong = 128;
  alignas(kVectorBytes) float staged[kShort * kLong];
  const bool by_rows = from.column_stride == 1;
  const i64 rows = by_rows ? kShort : kLong;
  const i64 columns = by_rows ? kLong : kShort;
  for (i64 top = 0; top < from.rows; top += rows) {
    for (i64 edge = 0; edge < from.columns; edge += columns) {
      const Matrix piece = from.row_range(top, min(from.rows - top, rows))
                               .column_range(edge, min(from.columns - edge, columns));
      Strips floats = Strips::row_major(static_cast<float*>(piece.data), piece.row_stride);
      if (!by_rows || piece.dtype != DType::float32 ||
          (piece.rows | piece.columns) % kStripWidth != 0) {
        floats = Strips::dense(staged, rows);
        load_strips(piece, floats, round_up(piece.rows, kStripWidth));
      }
      pack(floats, piece, top, edge);
    }
  }
}

// Rows of bfloat16 along K are rows of pairs already. Absent if the matrix is anything else.
std::optional<Matrix> as_pairs(const Matrix& rows) {
  if (rows.dtype != DType::bfloat16 || rows.column_stride != 1 ||
      (rows.columns | rows.row_stride) % 2 != 0 ||
      reinterpret_cast<std::uintptr_t>(rows.data) % sizeof(float) != 0) {
    return std::nullopt;
  }
  return Matrix{rows.data, rows.rows, rows.columns / 2, rows.row_stride / 2};
}

void load_left(const Matrix& from, GemmFormat format, const GemmOperand& to) {
  const i64 height = round_up(from.rows, kTileSide);
  if (!format.has_pairs()) return load_strips(from, to.first, round_up(from.rows + 3, 4));
  if (const auto pairs = as_pairs(from)) return load_strips(*pairs, to.first, height);
  in_pieces(from, [&](Strips floats, const Matrix& piece, i64 top, i64 k) {
    pack_left(floats, static_cast<int>(round_up(piece.rows, kTileSide)),
              static_cast<int>(piece.columns), format, to.from(top, k / 2 / kStripWidth));
  });
}

void load_right(const Matrix& from, GemmFormat format, const GemmOperand& to) {
  if (!format.has_pairs()) return load_strips(from, to.first, from.rows);
  if (const auto pairs = as_pairs(from.transposed())) {
    return load_strips(pairs->transposed(), to.first, format.words(from.rows));
  }
  in_pieces(from, [&](Strips floats, const Matrix& piece, i64 k, i64 edge) {
    pack_right(floats, static_cast<int>(piece.rows), strips_for(piece.columns), format,
               to.from(k / 2, edge / kStripWidth));
  });
}

}  // namespace

// No tile's size changes the order of a sum.
struct TiledGemm {
  static constexpr const char* kVariant = "tiled";
  static constexpr i64 kMostRows = 384;
  static constexpr i64 kMostColumns = Gemv::kMostColumns;
  static constexpr i64 kPanel = 64;  // Columns of the right operand that are packed at a time.
  static constexpr i64 kDepth = 256;

  TiledProduct product;
  GemmFormat format;
  bool is_gemv = false;
  i64 tile_rows = kMostRows;
  i64 tile_columns = kMostColumns;

  i64 down() const { return ceil_div(product.result.first.rows, tile_rows); }
  i64 across() const { return ceil_div(product.result.first.columns, tile_columns); }
  i64 tiles() const { return product.batch * down() * across(); }

  // Those with which the busiest thread ends first. Large tiles pack less for each product.
  void choose_tiles(i64 threads) {
    const i64 rows = product.result.first.rows;
    const i64 columns = product.result.first.columns;
    const i64 packing = format.products_a_cycle() * (format.is_split() ? 4 : 1) / 2;
    const i64 fewest_down = down();
    const i64 fewest_across = across();
    i64 least = std::numeric_limits<i64>::max();
    for (i64 more_down = 0; more_down < threads; ++more_down) {
      const i64 high = round_up(ceil_div(rows, fewest_down + more_down), kTileSide);
      for (i64 more = 0; more * (more_down + 1) < 2 * threads - 1; ++more) {
        const i64 wide = round_up(ceil_div(columns, fewest_across + more), 2 * kStripWidth);
        const i64 turns =
            ceil_div(product.batch * ceil_div(rows, high) * ceil_div(columns, wide), threads);
        const i64 cost = turns * (high * wide + packing * (min(high, rows) + min(wide, columns)));
        if (cost < least) std::tie(least, tile_rows, tile_columns) = std::tuple(cost, high, wide);
      }
    }
  }

  i64 sums_size() const { return tile_rows * tile_columns; }
  i64 left_size() const { return (tile_rows + kTileSide) * skewed_pitch(kDepth) * format.planes; }
  i64 right_size() const { return kDepth * kPanel * format.planes; }
  i64 scratch_floats() const { return 2 * sums_size() + left_size() + right_size(); }

  void operator()(Group& group) const {
    const TileScope scope(format.unit);
    float* const packed = group.scratch<float>(left_size() + right_size()).data();
    const auto take_sums = [&] {
      return Strips::dense(group.scratch<float>(sums_size()).data(), tile_rows);
    };
    const Strips sums = take_sums();
    const Strips spare = take_sums();
    const i64 depth = product.left.first.columns;
    for (const i64 tile : group.tasks(tiles())) {
      const i64 index = tile / across() / down();
      const i64 top = tile / across() % down() * tile_rows;
      const i64 edge = tile % across() * tile_columns;
      const i64 rows = min(tile_rows, product.result.first.rows - top);
      const i64 columns = min(tile_columns, product.result.first.columns - edge);
      const Matrix left = product.left.part(index, top, rows, 0, depth);
      const Matrix right = product.right.part(index, 0, depth, edge, columns);
      is_gemv ? Gemv::multiply(left, right, sums) : sum_tile(left, right, format, packed, sums);
      const auto part = [&](const Matrices& all) {
        return all.part(index, top, rows, edge, columns);
      };
      // Calls visit(sum, the spare word in its place), for the padding of the last strip too.
      const auto for_each = [&](const auto visit) {
        for (int strip = 0; strip < strips_for(columns); ++strip) {
          float* __restrict const own = sums.at(0, strip);
          const float* __restrict const others = spare.at(0, strip);
          for (i64 i = 0; i < rows * kStripWidth; ++i) visit(own[i], others[i]);
        }
      };
      u32 defeated = 0;
      if (format.is_split())
        for_each([&](float sum, float) { defeated |= defeats_splitting(sum); });
      if (defeated != 0) {  // Only those are replaced, so no sum depends on the others in its tile.
        sum_tile(left, right, {}, packed, spare);
        for_each([](float& sum, float exact) { sum = defeats_splitting(sum) ? exact : sum; });
      }
      if (const float alpha = product.alpha; alpha != 1) {
        for_each([alpha](float& sum, float) { sum *= alpha; });
      }
      if (product.addend.first.data != nullptr) {
        load_strips(part(product.addend), spare, rows);
        for_each([beta = product.beta](float& sum, float addend) { sum += beta * addend; });
      }
      if (product.relu) for_each([](float& sum, float) { sum = sum <= 0 ? 0.F : sum; });
      if (product.gates.first.data != nullptr) {
        load_strips(part(product.gates), spare, rows);
        for_each([](float& sum, float gate) { sum = gate == 0 ? 0.F : sum; });
      }
      round_all_digits(product.rounding, sums.words, sums.stride * strips_for(columns));
      store_strips(sums, part(product.result));
    }
  }

 private:
  void sum_tile(const Matrix& left, const Matrix& right, GemmFormat form, float* packed,
                Strips sums) const {
    const i64 step = form.has_pairs() && !form.is_split() ? 2 * kDepth : kDepth;
    const i64 words = round_up(form.words(min(step, left.columns)), kStripWidth);
    const i64 rows = form.unit == MatrixUnit::tiles ? round_up(left.rows, kTileSide) : left.rows;
    const GemmOperand block{Strips::row_major(packed, skewed_pitch(words)),
                            tile_rows * skewed_pitch(words)};
    const GemmOperand panel{Strips::dense(packed + left_size(), words), words * kPanel};
    const auto panel_at = [&](i64 k, i64 edge) {
      return right.row_range(k, min(step, right.rows - k))
          .column_range(edge, min(kPanel, right.columns - edge));
    };
    PrefetchQueue upcoming;
    for (i64 k = 0; k < left.columns; k += step) {
      load_left(left.column_range(k, min(step, left.columns - k)), form, block);
      for (i64 edge = 0; edge < right.columns; edge += kPanel) {
        const Matrix part = panel_at(k, edge);
        load_right(part, form, panel);
        upcoming.clear();
        if (edge + kPanel < right.columns) {
          upcoming.add(panel_at(k, edge + kPanel));
        } else if (k + step < left.columns) {
          upcoming.add(panel_at(k + step, 0));
          upcoming.add(left.column_range(k + step, min(step, left.columns - k - step)));
        }
        multiply({.result = sums.from(0, edge / kStripWidth),
                  .left = block,
                  .right = panel,
                  .rows = static_cast<int>(rows),
                  .strips = strips_for(part.columns),
                  .depth = static_cast<int>(part.rows),
                  .format = form,
                  .accumulate = k > 0,
                  .upcoming = &upcoming});
      }
    }
  }
};

namespace {

const RegisterKernels<KernelList<TiledGemm>> kTiledKernel;

// Packing pays only if each value is then used often enough.
GemmFormat format_for(const TiledProduct& product, const DeviceInfo& device) {
  const Matrix& left = product.left.first;
  const Matrix& right = product.right.first;
  const DType stored = left.dtype == right.dtype ? left.dtype : DType::float32;
  const DType digits = stored == DType::float32 ? product.precision : stored;
  const i64 shortest =
      min(min(left.columns, right.columns), product.rows_are_a_batch ? left.columns : left.rows);
  if (digits == DType::bfloat16 ? left.columns < 8 : shortest < 48) return {};
  GemmFormat format = GemmFormat::of(matrix_unit(device), digits);
  format.marks_tiny = true;
  return format;
}

}  // namespace

void TiledProduct::launch(const Queue& queue) const {
  const DeviceInfo& device = queue.device().info();
  const Matrix& sums = result.first;
  const bool has_few_columns = sums.columns <= Gemv::kMostRows &&
                               Gemv::serves(left.first.transposed()) &&
                               (rows_are_a_batch || sums.columns < sums.rows);
  const bool has_few_rows =
      sums.rows <= Gemv::kMostRows && Gemv::serves(right.first) && !rows_are_a_batch;
  TiledGemm kernel{.product = *this, .is_gemv = has_few_columns || has_few_rows};
  if (!kernel.is_gemv) kernel.format = format_for(*this, device);
  if (kernel.is_gemv ? has_few_columns : sums.column_stride != 1 && sums.row_stride == 1) {
    TiledProduct& turned = kernel.product;
    std::swap(turned.left, turned.right);
    for (Matrices* each :
         {&turned.result, &turned.left, &turned.right, &turned.addend, &turned.gates}) {
      each->first = each->first.transposed();
    }
  }
  constexpr i64 kWorthAThread = 1 << 20;
  // With few rows or columns, packing the other operand is most of the work.
  const i64 work = batch * max(result.first.rows, i64{kTileSide}) *
                   max(result.first.columns, i64{kTileSide}) * left.first.columns;
  const i64 threads = clamp(work / kWorthAThread, i64{1}, i64{device.compute_units});
  kernel.choose_tiles(threads);
  queue.launch(kernel_on<TiledGemm>(kernel.format.unit), kernel,
               {threads == 1 ? 1 : min(kernel.tiles(), 64 * threads), 1,
                kernel.scratch_floats() * i64{sizeof(float)}});
}

}  // namespace smalt::cpu
