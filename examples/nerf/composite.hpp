// From samples to pixels by volume rendering, and from the pixels' errors back to the samples.
#pragma once

#include "occupancy.hpp"

// Sums over a ray's samples so far. A sample's weight is the share of the light that ends in it,
// and its place is the logarithm of its reach.
struct Sums {
  Vector colour;
  float opacity;  // Of the weights.
  float moment;   // Of the weights times the places.
  float spread;   // Over all pairs, of both weights times the gap: Mip-NeRF 360's distortion.

  // Returns the sample's weight.
  float add(float thickness, Vector own_colour, float place) {
    const float weight = (1 - opacity) * (1 - smalt::exp(-thickness));
    colour = colour + own_colour * weight;
    spread += 2 * weight * (place * opacity - moment);
    opacity += weight;
    moment += weight * place;
    return weight;
  }
};

struct Composite {
  smalt::View<const int> tally, starts, counts;
  smalt::StridedView<const float, 2> features;
  smalt::View<const float> colours, reaches;
  float growth;
  smalt::View<float> sums;

  void operator()(smalt::Group& group) const {
    for (const auto ray : group.items(tally[0])) {
      Sums total{};
      for (int row = starts[ray], end = row + counts[ray]; row < end; ++row) {
        const float reach = reaches[row];
        total.add(density_of(features(row, 0)) * growth * reach, colours.as<const Vector>()[row],
                  smalt::log(reach));
      }
      sums.as<Sums>()[ray] = total;
    }
  }
};

// The loss is the mean, over the rays, of the squared error plus some of the spread, which clears
// fog. Behind both the picture and the field is a random colour, which only the right opacity
// matches.
struct CompositeBackward {
  smalt::RandomSource source;
  smalt::View<const int> tally, starts, counts;
  smalt::StridedView<const float, 2> features;
  smalt::View<const float> colours, reaches;
  float growth;
  smalt::View<const float> sums;
  smalt::StridedView<const smalt::u8, 2> pixels;
  smalt::View<const smalt::i64> ray_pixels;
  float spread_weight;
  float
      damped_within;  // Few rays cross the space near a camera, so it would fill up with floaters.
  smalt::View<float> errors;
  smalt::View<float> colour_gradients;
  smalt::StridedView<float, 1> density_gradients;  // For its logarithm.

  void operator()(smalt::Group& group) const {
    const int rays = tally[0];
    const int rows = tally[1];
    for (const auto ray : group.items(rays)) differentiate(ray, 1.F / rays);
    for (const auto unused : group.items(density_gradients.size() - rows)) {
      colour_gradients.as<Vector>()[rows + unused] = Vector{};
      density_gradients(rows + unused) = 0;
    }
  }

 private:
  void differentiate(smalt::i64 ray, float share) const {
    auto random = source.generator(ray);
    const Vector background{random.uniform(), random.uniform(), random.uniform()};
    const auto channel = [&](int which) { return pixels(ray_pixels[ray], which) / 255.F; };
    const Vector target =
        background + (Vector{channel(0), channel(1), channel(2)} - background) * channel(3);
    const Sums total = sums.as<const Sums>()[ray];
    const Vector rendered = total.colour + background * (1 - total.opacity);
    const Vector error = rendered - target;
    errors[ray] = error.dot(error) / 3;

    // A thicker sample has more weight, and takes it from all that lies behind. `behind` sums the
    // weights there, each times the loss's slope for it.
    const Vector slope = error * (2 * share / 3);
    float behind = slope.dot(rendered) + 2 * spread_weight * share * total.spread;
    Sums front{};
    for (int row = starts[ray], end = row + counts[ray]; row < end; ++row) {
      const float reach = reaches[row];
      const float place = smalt::log(reach);
      const float thickness = density_of(features(row, 0)) * growth * reach;
      const Vector colour = colours.as<const Vector>()[row];
      const float gaps =
          place * (2 * front.opacity - total.opacity) - (2 * front.moment - total.moment);
      const float weight_slope = slope.dot(colour) + 2 * spread_weight * share * gaps;
      const float weight = front.add(thickness, colour, place);
      behind -= weight * weight_slope;
      const float nearness = smalt::min((reach - 1) / damped_within, 1.F);
      const float damping = nearness * nearness;
      colour_gradients.as<Vector>()[row] = slope * (weight * damping);
      // Where nothing shows through, `behind` is only rounding error, which must not be magnified.
      density_gradients(row) =
          smalt::min(thickness, 16.F) * damping * ((1 - front.opacity) * weight_slope - behind);
    }
  }
};
