// Plans and launches reductions.
#include "tensor/reduction.hpp"

#include "tensor/divider.hpp"

namespace smalt::tensor {
namespace {

template <class T>
void launch_in(const Queue& queue, const Lines& lines, const Axes& axes) {
  // Across lines, a CPU's run ends with the first dimension, however many lines lie beyond it.
  const bool serial = is_serial(queue);
  const i64 abreast = serial && !axes.starts_marked() ? axes.first_size() : axes.elements(false);
  const bool along = goes_along(serial, axes.starts_marked(), abreast, axes.elements(true));
  const auto& [length, epsilon, momentum] = lines.settings;
  Reduce<T> kernel{{lines.function.number, axes.walk(lines.type, along)},
                   {lines.statistic, lines.fold, along},
                   {},
                   {T(length), T(epsilon), T(momentum)}};
  Walk& walk = kernel.expression.walk;
  if (serial) {
    stack_rows(walk, kSerialRun);
    const Layout& layout = walk.layout;
    find_steady_inputs(walk, along ? 0 : layout.near, along ? layout.near : layout.rank);
  }
  const Choice choice = specialise(queue, Specialisation::Form::reduce, lines.function, lines.type,
                                   walk, kernel.reduction);
  const i64 runs = walk.runs(choice.run);
  const Divider divider(queue.device().info(), along ? walk.far_count : runs, along,
                        choice.largest_group);
  const int width = along ? 1 : static_cast<int>(walk.longest_run(choice.run));

  Buffer<u8> parts;
  i64 part_count = 0;
  const auto launch = [&](const Division& division, bool makes_parts) {
    const i64 values = lines.statistic == Statistic::fold ? 1 : Moments<T, 1>::kValues;
    Buffer<u8> made(queue, makes_parts
                               ? division.splits * division.units * width * values * i64{sizeof(T)}
                               : 0);
    kernel.division = division;
    kernel.division.earlier_splits = std::exchange(part_count, division.splits);
    kernel.division.earlier_parts = parts.view();
    kernel.division.parts = made.view();
    kernel.division.part_width = width;
    const i64 elements = division.units * division.steps * (along ? choice.run : width);
    queue.launch(choice.kernel != nullptr ? *choice.kernel : kernel_of<Reduce<T>>(), kernel,
                 divider.shape_of(division, elements, (along ? 1 : choice.run) * i64{sizeof(T)}));
    parts = std::move(made);
  };

  const Division division = divider.divide(along ? runs : walk.far_count, false);
  launch(division, division.splits > 1);
  if (division.splits == 1) return;
  // Each split that applies the summary merges the parts for itself, once they are few.
  const bool applies = applies_to_elements(lines.statistic);
  while (part_count > (applies ? std::max<i64>(division.share / 4, 1) : 1)) {
    const Division merging = divider.divide(part_count, true);
    launch(merging, applies || merging.splits > 1);
  }
  if (applies) launch(division, false);
}

}  // namespace

void launch_lines(const Queue& queue, const Lines& lines, const Tensor& result, Inputs inputs) {
  u32 reduced = 0;
  for (int d = 0; d < lines.shape.size(); ++d) {
    const int own = d - (lines.shape.size() - lines.per_line.size());
    if (own < 0 || lines.per_line[own] == 1) reduced |= 1U << d;
  }
  const Axes axes(lines.shape, result, inputs, reduced);
  TunedTensors* tuned =
      lines.statistic == Statistic::fold ? serial_kernels(queue, lines.shape.product()) : nullptr;
  if (tuned != nullptr) {
    Expression terms{lines.function.number, axes.walk(lines.type, true)};
    find_steady_inputs(terms.walk, 0, terms.walk.layout.rank);
    const auto divisor = static_cast<i64>(lines.settings.length);
    if (tuned->fold(queue, terms, lines.type, lines.fold, divisor)) return;
  }
  with_compute_type(lines.type, [&]<class T>(T) { launch_in<T>(queue, lines, axes); });
}

void reduce(const Queue& queue, Fold fold, const Function& function, const Tensor& result,
            Inputs inputs, i64 divisor) {
  const Dims shape = common_shape(result, inputs);
  const DType type = type_for(queue, function, result, inputs, DType::int64);
  if (result.count() == 0) return;
  if (shape.product() == 0) {
    return with_compute_type(type, [&]<class T>(T) {
      copy(queue, result, divisor == 0 ? Input(not_a_number<double>()) : Input(identity<T>(fold)));
    });
  }
  launch_lines(
      queue,
      {Statistic::fold, fold, function, type, shape, result.sizes, {static_cast<double>(divisor)}},
      result, inputs);
}

}  // namespace smalt::tensor
