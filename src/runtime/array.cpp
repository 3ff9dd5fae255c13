#include "smalt/array.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "smalt/error.hpp"
#include "smalt/graph.hpp"

namespace smalt {
namespace {

bool is_row_major(const Matrix& matrix) {
  return (matrix.columns <= 1 || matrix.column_stride == 1) &&
         (matrix.rows <= 1 || matrix.row_stride == matrix.columns);
}

i64 packed_bytes(const Matrix& matrix) {
  return matrix.rows * matrix.columns * size_of(matrix.dtype);
}

Matrix packed_like(const Matrix& matrix, void* data) {
  return {data, matrix.rows, matrix.columns, matrix.columns, 1, matrix.dtype};
}

void copy_on_host(const Matrix& to, const Matrix& from) {
  const i64 size = size_of(from.dtype);
  const i64 run = to.column_stride == 1 && from.column_stride == 1 ? from.columns : 1;
  for (i64 row = 0; row < from.rows; ++row) {
    for (i64 column = 0; column < from.columns; column += run) {
      std::memcpy(static_cast<u8*>(to.data) + to.offset(row, column) * size,
                  static_cast<const u8*>(from.data) + from.offset(row, column) * size,
                  static_cast<std::size_t>(run * size));
    }
  }
}

// Calls move(strided, packed, device) for blocks of rows, through a bounded host buffer.
template <class Move>
void in_packed_blocks(const Matrix& host, const Matrix& device, const Move& move) {
  constexpr i64 kBlockBytes = 4 << 20;
  const i64 row_bytes = host.columns * size_of(host.dtype);
  const i64 block_rows = std::clamp<i64>(kBlockBytes / row_bytes, 1, host.rows);
  std::vector<u8> packed(static_cast<std::size_t>(block_rows * row_bytes));
  for (i64 first = 0; first < host.rows; first += block_rows) {
    const Matrix block = host.row_range(first, std::min(block_rows, host.rows - first));
    move(block, packed_like(block, packed.data()), device.row_range(first, block.rows).data);
  }
}

// The device's matrix is packed.
void upload_matrix(const Queue& queue, const Matrix& device, const Matrix& host) {
  if (is_row_major(host)) return queue.upload(device.data, host.data, packed_bytes(host));
  in_packed_blocks(host, device, [&](Matrix block, Matrix packed, void* to) {
    copy_on_host(packed, block);
    queue.upload(to, packed.data, packed_bytes(packed));
  });
}

void download_matrix(const Queue& queue, const Matrix& host, const Matrix& device) {
  if (is_row_major(host)) return queue.download(host.data, device.data, packed_bytes(host));
  in_packed_blocks(host, device, [&](Matrix block, Matrix packed, const void* from) {
    queue.download(packed.data, from, packed_bytes(packed));
    copy_on_host(block, packed);
  });
}

}  // namespace

void check_device(const ArrayRef& array, Device device, std::string_view what) {
  if (array.queue && array.queue->device() != device) {
    throw std::invalid_argument(concat(what, " is on ", array.queue->device().name(),
                                       ", but the work runs on ", device.name(),
                                       "; move it there or to the host"));
  }
}

StagedArray::StagedArray(Queue queue, const ArrayRef& array, std::string_view what)
    : queue_(std::move(queue)), original_(array.matrix), matrix_(array.matrix) {
  if (std::min({matrix_.rows, matrix_.columns, matrix_.row_stride, matrix_.column_stride}) < 0) {
    throw std::invalid_argument(concat(what, " has a negative size or stride; pass a plain copy"));
  }
  if (matrix_.data == nullptr && matrix_.extent() > 0) {
    throw std::invalid_argument(concat(what, " has ", matrix_.rows, " rows but a null pointer"));
  }
  const Device device = queue_.device();
  check_device(array, device, what);
  if (array.queue || device.info().uses_host_memory) return;
  copy_ = Buffer<u8>(queue_, packed_bytes(original_));
  matrix_ = packed_like(original_, copy_.data());
}

StagedArray StagedArray::input(const Queue& queue, const ArrayRef& array, std::string_view what) {
  StagedArray staged(queue, array, what);
  if (staged.copy_.size() == 0) return staged;
  Recorder::repeat(queue, [copy = staged.matrix_, host = array.matrix](const Queue& on) {
    upload_matrix(on, copy, host);
  });
  return staged;
}

StagedArray StagedArray::output(const Queue& queue, const ArrayRef& array, std::string_view what) {
  return {queue, array, what};
}

void StagedArray::finish() const {
  if (copy_.size() == 0) return;
  Recorder::repeat(queue_, [copy = matrix_, host = original_](const Queue& on) {
    download_matrix(on, host, copy);
  });
}

}  // namespace smalt
