// Photographs of a made-up scene, by ray tracing: glossy beads over a round, tiled floor.
#include "rays.hpp"

// A row of the array that still_life.py makes.
struct Bead {
  Vector centre;
  float radius;
  Vector colour;
};

struct Photograph {
  smalt::View<const float> cameras;
  smalt::View<const float> beads;
  float floor_height, floor_radius;
  smalt::Output<smalt::u8, 4> pictures;

  void operator()(smalt::Group& group) const {
    const auto height = pictures.size(1);
    const auto width = pictures.size(2);
    for (const auto i : group.items(pictures.size() / 4)) {
      const auto view = i / width / height;
      const auto row = i / width % height;
      const auto column = i % width;
      const Camera camera = cameras.as<const Camera>()[view];
      Vector sum{};
      float hits = 0;
      for (int corner = 0; corner < 4; ++corner) {
        const Vector direction = camera.direction(column + 0.25F + 0.5F * (corner % 2),
                                                  row + 0.25F + 0.5F * (corner / 2));
        const Surface surface = trace(camera.position, direction);
        if (!surface.is_hit) continue;
        sum = sum + shade(surface, direction);
        hits += 1;
      }
      const Vector mean = sum * (1 / smalt::max(hits, 1.F));
      // A square root is near enough to sRGB's curve.
      const float levels[] = {smalt::sqrt(mean.x), smalt::sqrt(mean.y), smalt::sqrt(mean.z),
                              hits / 4};
      for (int c = 0; c < 4; ++c) {
        pictures(view, row, column, c) =
            static_cast<smalt::u8>(255 * smalt::min(levels[c], 1.F) + 0.5F);
      }
    }
  }

 private:
  struct Surface {
    bool is_hit;
    Vector point, normal, colour;
    float gloss;
  };

  Surface trace(Vector origin, Vector direction) const {
    float nearest = (floor_height - origin.z) / direction.z;
    Surface found = floor_at(origin + direction * nearest);
    if (!found.is_hit) nearest = smalt::infinity<float>();
    const auto all = beads.as<const Bead>();
    for (int i = 0; i < all.size(); ++i) {
      const Bead bead = all[i];
      const Vector offset = bead.centre - origin;
      const float along = offset.dot(direction);
      const float chord = bead.radius * bead.radius - offset.dot(offset) + along * along;
      if (chord <= 0 || along - smalt::sqrt(chord) >= nearest) continue;
      nearest = along - smalt::sqrt(chord);
      const Vector point = origin + direction * nearest;
      found = {true, point, (point - bead.centre).unit(), bead.colour, 0.6F};
    }
    return found;
  }

  Surface floor_at(Vector point) const {
    const float out = smalt::hypot(point.x, point.y) / floor_radius;
    const bool dark = smalt::sin(36 * point.x) * smalt::sin(36 * point.y) > 0;
    const Vector tile = dark ? Vector{0.42F, 0.46F, 0.52F} : Vector{0.86F, 0.83F, 0.76F};
    return {out < 1, point, {0, 0, 1}, out > 0.95F ? Vector{0.05F, 0.07F, 0.12F} : tile, 0};
  }

  // A sun with soft shadows, and a sky that the beads hide in part.
  Vector shade(const Surface& surface, Vector direction) const {
    const Vector sun = Vector{0.45F, -0.35F, 0.82F}.unit();
    float sunlight = smalt::max(surface.normal.dot(sun), 0.F);
    float skylight = 0.75F + 0.25F * surface.normal.z;
    const auto all = beads.as<const Bead>();
    for (int i = 0; i < all.size(); ++i) {
      const Bead bead = all[i];
      const Vector offset = bead.centre - surface.point;
      const float squared = offset.dot(offset);
      const float facing = smalt::max(surface.normal.dot(offset), 0.F) * smalt::rsqrt(squared);
      skylight *= 1 - smalt::min(facing * bead.radius * bead.radius / squared, 1.F);
      const float along = offset.dot(sun);
      if (along <= 0) continue;
      const float miss = smalt::sqrt(smalt::max(squared - along * along, 0.F)) - bead.radius;
      sunlight *= smalt::clamp(0.5F + 7 * miss / along, 0.F, 1.F);
    }
    const float mirrored = smalt::max(surface.normal.dot((sun - direction).unit()), 0.F);
    const float highlight = surface.gloss * sunlight * smalt::pow(mirrored, 40.F);
    return surface.colour * (0.65F * sunlight + 0.5F * skylight) + Vector{1, 1, 1} * highlight;
  }
};
