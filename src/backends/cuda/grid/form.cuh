// What the grid kernels are specialised for. They share GridCell with the portable ones, and its
// choices fold away where the fields that it reads are constants.
#pragma once

#include "kernels/nn/grid_cell.hpp"

namespace smalt::cuda {

inline constexpr int kGridBlockSize = 256;
inline constexpr int kGatheredRows = 256;  // By a block of GridGather.
inline constexpr int kScatteredRun = 8;    // The rows that a set of lanes takes in GridScatter.
// GridSlopes adds this many levels at a time to its result, so a launch that ends after a multiple
// of them changes no bit.
inline constexpr int kLevelsSummed = 4;
// GridStaged keeps copies of a level's sums while they fit in this many floats.
inline constexpr int kCopiedSums = 8192;

// Which planes are present, as bits, and their types.
struct PlanesForm {
  int present = 1;
  DType values = DType::float32;
  DType derivatives = DType::float32;  // Every plane but the first.

  constexpr bool has(int plane) const { return (present >> plane & 1) != 0; }
  constexpr DType dtype(int plane) const { return plane == 0 ? values : derivatives; }
};

struct GridForm {
  int order;
  int dims;
  int features;
  nn::Interpolation interpolation;
  PlanesForm input;
  PlanesForm output;
  bool table_varies = false;  // Along some direction.

  // The lanes that share a row. One load or atomic moves four floats at most, so each half of an
  // entry of eight has lanes of its own.
  constexpr int parts() const { return ceil_div(features, 4); }
  constexpr int lanes() const { return 2 * parts(); }
  constexpr int sets_of_lanes() const { return kGridBlockSize / lanes(); }
  constexpr int scattered_rows() const { return sets_of_lanes() * kScatteredRun; }
};

// GridStaged takes these for a gather too.
struct ScatterArguments {
  nn::GridPass pass;
  bool level_by_level = false;  // Otherwise the levels' blocks alternate.
  // GridStaged and GridScatter are both launched for this many levels, and the rows decide which
  // of them does the work; see rows_are_coherent.
  int contested_levels = 0;
};

// NVRTC 12.0 aborts if a template argument's method is called at run time, so kernels call a
// copy's.
template <PlanesForm Form>
SMALT_INLINE bool has_plane(int plane) {
  constexpr PlanesForm kForm = Form;
  return kForm.has(plane);
}

template <PlanesForm Form>
SMALT_INLINE void fix_planes(nn::Planes& planes) {
  SMALT_UNROLL
  for (int s = 0; s < nn::kMaxPlanes; ++s) {
    constexpr PlanesForm kForm = Form;
    if (!kForm.has(s)) planes.plane[s].data = nullptr;
    if (kForm.has(s) && !planes.has(s)) __builtin_unreachable();
    planes.plane[s].dtype = kForm.dtype(s);
  }
}

// The same pass, with the form's fields as constants that the compiler can see.
template <GridForm Form>
SMALT_INLINE nn::GridPass in_form(nn::GridPass pass) {
  pass.interpolation = Form.interpolation;
  fix_planes<Form.input>(pass.input);
  fix_planes<Form.output>(pass.output);
  if (!Form.table_varies) pass.table = {{pass.table.plane[0]}};
  if (Form.output.values != DType::float16) pass.overflow.data = nullptr;
  return pass;
}

// Calls body(level) with a constant mixing, which must not be the random one.
template <class Body>
SMALT_INLINE void with_mixing(nn::GridLevel level, const Body& body) {
  using enum nn::GridLevel::Mixing;
  const auto as = [&](nn::GridLevel::Mixing known) {
    level.mixing = known;
    body(level);
  };
  level.mixing == exclusive_or ? as(exclusive_or) : as(sum);
}

}  // namespace smalt::cuda
