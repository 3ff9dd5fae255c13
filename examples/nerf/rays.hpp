// From pixels to rays. The scene lies in a cube about the origin.
#pragma once

#include "vector.hpp"

// A row of Views.cameras in scene.py. The lens is OpenCV's.
struct Camera {
  Vector right, down, forward, position;
  float width, height, focal_x, focal_y, centre_x, centre_y;
  float k1, k2, k3, p1, p2;

  // Of the ray through a point of the picture, which is given in pixels.
  Vector direction(float column, float row) const {
    const float seen_x = (column - centre_x) / focal_x;
    const float seen_y = (row - centre_y) / focal_y;
    float x = seen_x;
    float y = seen_y;
    for (int round = 0; round < 12; ++round) {  // Distortion has no inverse in closed form.
      const float r2 = x * x + y * y;
      const float radial = smalt::max(1 + r2 * (k1 + r2 * (k2 + r2 * k3)), 0.25F);
      const float xy = 2 * x * y;
      x = smalt::clamp((seen_x - p1 * xy - p2 * (r2 + 2 * x * x)) / radial, -16.F, 16.F);
      y = smalt::clamp((seen_y - p2 * xy - p1 * (r2 + 2 * y * y)) / radial, -16.F, 16.F);
    }
    return (right * x + down * y + forward).unit();
  }
};

// A point's reach is 1 plus its distance from the camera. Each step along a ray multiplies that by
// 1 + growth, so samples thin out as the pixel's footprint widens.
struct Ray {
  Vector origin, direction;
  float first, last;  // Reaches.
};

// Makes as many rays as the tally asks for. With a negative `view` they go through random pixels
// of all the pictures, and otherwise through that one's, in order from `first_pixel`.
struct CastRays {
  smalt::RandomSource source;
  smalt::View<const float> cameras;
  smalt::View<const smalt::i64> picture_starts;
  smalt::View<const int> tally;
  int view;
  int first_pixel;
  float half_side;
  float growth;
  smalt::View<float> rays;
  smalt::View<smalt::i64> ray_pixels;
  smalt::View<int> counts;  // Cleared, for CountCandidates.

  void operator()(smalt::Group& group) const {
    const auto all = cameras.as<const Camera>();
    for (const auto i : group.items(tally[0])) {
      auto random = source.generator(i);
      const auto chosen = view < 0 ? random.below(all.size()) : view;
      const Camera camera = all[chosen];
      const auto width = static_cast<smalt::i64>(camera.width);
      const auto size = width * static_cast<smalt::i64>(camera.height);
      const auto pixel = view < 0 ? random.below(size) : first_pixel + i;
      const Vector direction = camera.direction(pixel % width + 0.5F, pixel / width + 0.5F);
      Ray ray = clip(camera.position, direction);
      ray.first *= 1 + growth * (view < 0 ? random.uniform() : 0.5F);
      rays.as<Ray>()[i] = ray;
      ray_pixels[i] = picture_starts[chosen] + pixel;
      counts[i] = 0;
    }
  }

 private:
  Ray clip(Vector origin, Vector direction) const {
    float near = 0.1F;
    float far = smalt::infinity<float>();
    const auto between_faces = [&](float from, float speed) {
      const float inverse = 1 / smalt::copysign(smalt::max(smalt::abs(speed), 1e-9F), speed);
      near = smalt::max(near, -from * inverse - half_side * smalt::abs(inverse));
      far = smalt::min(far, -from * inverse + half_side * smalt::abs(inverse));
    };
    between_faces(origin.x, direction.x);
    between_faces(origin.y, direction.y);
    between_faces(origin.z, direction.z);
    return {origin, direction, 1 + near, 1 + far};
  }
};
