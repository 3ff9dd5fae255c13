// Plans elementwise functions and copies.
#include "kernels/tensor/move.hpp"
#include "tensor/choice.hpp"

namespace smalt::tensor {
namespace {

// A transposing run reads a cache line for each element, and the next row's run reads the same
// lines. Cutting long rows into pieces, and taking one piece of every row first, keeps them cached.
void tile_if_transposing(Walk& walk) {
  constexpr i64 kLongestPiece = 96;
  constexpr i64 kShortestPiece = 24;
  Layout& layout = walk.layout;
  const std::span operands = std::span(walk.operands).first(layout.inputs + 1);
  const auto transposes = [](const Operand& operand) {
    return operand.strides[1] == 1 && abs(operand.strides[0]) > 1;
  };
  if (layout.rank < 2 || layout.rank == kMaxRank || walk.sizes[0] <= kSerialRun ||
      std::ranges::none_of(operands, transposes)) {
    return;
  }
  for (i64 piece = kLongestPiece; piece >= kShortestPiece; --piece) {
    if (walk.sizes[0] % piece != 0) continue;
    for (Operand& operand : operands) operand.strides[layout.rank] = piece * operand.strides[0];
    walk.rows *= walk.sizes[layout.rank] = std::exchange(walk.sizes[0], piece) / piece;
    layout.near = ++layout.rank;
    return;
  }
}

// Whether a walk that applies Copy would change no bit.
bool only_moves(const Walk& walk, DType type) {
  const DType stored = walk.layout.formats[0].dtype;
  const Format& input = walk.layout.formats[1];
  return stored != DType::boolean &&
         (input.source == Source::memory ? input.dtype == stored && type == compute_type(stored)
                                         : input.source == Source::constant && !is_floating(type));
}

void launch_move(const Queue& queue, Walk& walk, i64 elements) {
  stack_rows(walk, Move<u8>::kRun);
  const auto launch = [&]<class Word>(Word) {
    queue.launch(Move<Word>{walk}, shape_for_runs(queue, walk.runs(Move<Word>::kRun), elements));
  };
  switch (size_of(walk.layout.formats[0].dtype)) {
    case 1: return launch(u8{});
    case 2: return launch(u16{});
    case 4: return launch(u32{});
    default: return launch(u64{});
  }
}

}  // namespace

void map(const Queue& queue, const Function& function, const Tensor& result, Inputs inputs,
         DType least) {
  require_shape(result.sizes, common_shape(result, inputs), "the result");
  const DType type = type_for(queue, function, result, inputs, least);
  if (result.count() == 0) return;
  const Axes axes(result.sizes, result, inputs);
  if (!axes.fits_kernel() && std::ranges::none_of(inputs, [](const Input& input) {
        return input.source == Source::position;
      })) {
    for (i64 index = 0; index < result.sizes[0]; ++index) {
      std::vector<Input> parts(inputs.begin(), inputs.end());
      for (Input& part : parts) part.tensor = part.tensor.expanded(result.sizes).selected(0, index);
      map(queue, function, result.selected(0, index), parts, least);
    }
    return;
  }
  Map<float> arguments{{function.number, axes.walk(type)}};  // The same for every type.
  Walk& walk = arguments.expression.walk;
  if (is_serial(queue)) {
    const bool moves = function.number == kFunction<Copy>.number && only_moves(walk, type);
    TunedTensors* tuned = serial_kernels(queue, result.count());
    if (moves && tuned != nullptr && tuned->move(queue, walk)) return;
    tile_if_transposing(walk);
    if (moves) return launch_move(queue, walk, result.count());
    stack_rows(walk, kSerialRun);
    find_steady_inputs(walk, 0, walk.layout.rank);
    if (tuned != nullptr && tuned->map(queue, arguments.expression, type)) return;
  }
  Choice choice = specialise(queue, Specialisation::Form::map, function, type, walk);
  if (choice.kernel == nullptr) {
    with_compute_type(type, [&]<class T>(T) { choice.kernel = &kernel_of<Map<T>>(); });
  }
  queue.launch(*choice.kernel, arguments,
               shape_for_runs(queue, walk.runs(choice.run), result.count()));
}

void copy(const Queue& queue, const Tensor& result, const Input& input) {
  const int bytes = size_of(result.dtype);
  if (input.source == Source::constant && input.integer == 0 && bit_cast<i64>(input.real) == 0 &&
      result.is_dense() && !is_serial(queue)) {
    return queue.fill(result.data, 0, result.count() * bytes);
  }
  if (input.source != Source::memory || input.tensor.dtype != result.dtype) {
    const bool truncates = result.dtype == DType::boolean && input.source == Source::constant;
    return map<Copy>(queue, result, truncates ? Input(input.real != 0) : input);
  }
  Tensor to = result;
  Tensor from = input.tensor;
  // A float is only loaded and stored, and its loops are shorter than an i64's.
  to.dtype = from.dtype = bytes == 1   ? DType::uint8
                          : bytes == 2 ? DType::uint16
                          : bytes == 4 ? DType::float32
                                       : DType::int64;
  map<Copy>(queue, to, from);
}

Tensor densely(const Queue& queue, const Tensor& tensor, DType dtype) {
  if (tensor.is_dense() && tensor.dtype == dtype) return tensor;
  Tensor dense = Tensor::empty(queue, dtype, tensor.sizes);
  copy(queue, dense, tensor);
  return dense;
}

}  // namespace smalt::tensor
