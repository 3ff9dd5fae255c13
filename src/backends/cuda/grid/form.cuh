// What the grid kernels are specialised for. They share GridCell with the portable ones, and its
// choices fold away where the fields that it reads are constants.
#pragma once

#include "kernels/nn/grid_cell.hpp"

namespace smalt::cuda {

inline constexpr int kGatheredRows = 256;  // By a block of GridGather, of as many threads.

struct GridForm {
  int order;
  int dims;
  int features;
  nn::Interpolation interpolation;
  DType input;
  DType output;

  static constexpr GridForm of(const nn::GridPass& pass, int order) {
    return {.order = order,
            .dims = pass.dims,
            .features = pass.features,
            .interpolation = pass.interpolation,
            .input = pass.input.plane[0].dtype,
            .output = pass.output.plane[0].dtype};
  }
};

// The same pass, with the form's fields as constants that the compiler can see.
template <GridForm Form>
SMALT_INLINE nn::GridPass in_form(nn::GridPass pass) {
  pass.interpolation = Form.interpolation;
  pass.input.plane[0].dtype = Form.input;
  pass.output.plane[0].dtype = Form.output;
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
