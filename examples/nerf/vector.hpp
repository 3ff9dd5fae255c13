// Points, directions and colours.
#pragma once

#include <smalt/kernel.hpp>

struct Vector {
  float x, y, z;

  Vector operator+(Vector other) const { return {x + other.x, y + other.y, z + other.z}; }
  Vector operator-(Vector other) const { return {x - other.x, y - other.y, z - other.z}; }
  Vector operator*(float factor) const { return {x * factor, y * factor, z * factor}; }

  float dot(Vector other) const { return x * other.x + y * other.y + z * other.z; }
  Vector unit() const { return *this * (1 / smalt::sqrt(dot(*this))); }
};
