// What object detectors need: non-maximum suppression, and RoIAlign (He et al., "Mask R-CNN").
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::tensor {

inline constexpr i64 kBoxesPerWord = 64;

// Marks, for each box, the later ones whose intersection over union with it passes the threshold.
template <class T>
struct MarkOverlaps {
  static constexpr const char* kHeader = "kernels/tensor/detection.hpp";

  View<const T> boxes;  // Left, top, right and bottom, the best box first.
  View<u64> overlaps;   // [box, word]. Words before the box's own are left unset.
  T threshold;

  void operator()(Group& group) const {
    const i64 count = boxes.size() / 4;
    const i64 words = ceil_div(count, kBoxesPerWord);
    // Neighbouring members take the same word, and so read the same later boxes.
    for (const i64 item : group.items(overlaps.size())) {
      const i64 box = item % count;
      const i64 word = item / count;
      if (word < box / kBoxesPerWord) continue;
      const Box own = box_at(box);
      u64 bits = 0;
      const i64 end = min((word + 1) * kBoxesPerWord, count);
      for (i64 later = max(word * kBoxesPerWord, box + 1); later < end; ++later) {
        const Box other = box_at(later);
        const T shared = max(T{0}, min(own.right, other.right) - max(own.left, other.left)) *
                         max(T{0}, min(own.bottom, other.bottom) - max(own.top, other.top));
        if (shared / (own.area() + other.area() - shared) > threshold) {
          bits |= u64{1} << (later % kBoxesPerWord);
        }
      }
      overlaps[box * words + word] = bits;
    }
  }

 private:
  struct Box {
    T left;
    T top;
    T right;
    T bottom;
    T area() const { return (right - left) * (bottom - top); }
  };

  Box box_at(i64 i) const {
    return {boxes[4 * i], boxes[4 * i + 1], boxes[4 * i + 2], boxes[4 * i + 3]};
  }
};

// Keeps each box that no kept box overlaps. One group takes the words in order: every member works
// out which of a word's boxes stay, and they then share the striking out of later ones.
struct SuppressBoxes {
  static constexpr const char* kHeader = "kernels/tensor/detection.hpp";

  View<const u64> overlaps;
  View<u64> struck;  // A bit for each box, zero at first.
  View<u8> kept;

  void operator()(Group& group) const {
    const i64 words = struck.size();
    for (i64 word = 0; word < words; ++word) {
      const i64 first = word * kBoxesPerWord;
      const i64 count = min(kBoxesPerWord, kept.size() - first);
      u64 gone = struck[word];
      for (i64 i = 0; i < count; ++i) gone |= struck_by(first, i, gone, word);
      for (const i64 i : group.each(count)) kept[first + i] = static_cast<u8>(~gone >> i & 1);
      for (const i64 ahead : group.each(words - word - 1)) {
        const i64 later = word + 1 + ahead;
        u64 bits = struck[later];
        for (i64 i = 0; i < count; ++i) bits |= struck_by(first, i, gone, later);
        struck[later] = bits;
      }
      group.barrier();
    }
  }

 private:
  // It loads in any case, so that a loop's loads need not wait for one another.
  u64 struck_by(i64 first, i64 i, u64 gone, i64 word) const {
    const u64 bits = overlaps[(first + i) * struck.size() + word];
    return (gone >> i & 1) != 0 ? 0 : bits;
  }
};

// Each bin of a region is the mean of a grid of bilinear samples.
template <class T>
struct RoiAlign {
  static constexpr const char* kHeader = "kernels/tensor/detection.hpp";

  // The image's gradient is added up by all members at once, or by one for each channel in order.
  enum class Pass : u8 { forward, backward_atomically, backward_in_order };

  StridedView<T, 4> image;   // [image, channel, row, column]
  StridedView<T, 4> pooled;  // [region, channel, row, column]
  View<const T> regions;     // The image's number, left, top, right and bottom.
  T scale;
  i64 samples;  // Along each side of a bin. Unless it is positive, about one to a pixel.
  bool aligned;
  Pass pass;

  void operator()(Group& group) const {
    const i64 channels = pooled.size(1);
    const i64 bins = pooled.size(2) * pooled.size(3);
    const i64 run = pass == Pass::backward_in_order ? pooled.size(0) * bins : 1;
    for (const i64 item : group.items(pooled.size() / run)) {
      for (i64 i = 0; i < run; ++i) {
        const i64 plane = run == 1 ? item / bins : i / bins * channels + item;
        const i64 bin = (run == 1 ? item : i) % bins;
        visit(group, plane / channels, plane % channels, bin / pooled.size(3),
              bin % pooled.size(3));
      }
    }
  }

 private:
  // A bin's samples along one axis. Only those from `first` to `end` can touch the image.
  struct Side {
    T start;
    T length;
    T count;
    i64 first;
    i64 end;
  };

  // The two pixels around a sample, and the second's weight.
  struct Tap {
    bool is_inside;
    i64 pixel[2];
    T weight;
  };

  Side side_of(T from, T to, i64 bin, int axis) const {
    const T shift = aligned ? T(0.5) : T{0};
    const T origin = from * scale - shift;
    const T extent = to * scale - shift - origin;
    const T length = (aligned ? extent : max(extent, T{1})) / static_cast<T>(pooled.size(axis));
    const T start = origin + static_cast<T>(bin) * length;
    if (samples > 0) return {start, length, static_cast<T>(samples), 0, samples};
    // However large a region, the work is bounded by the image's size.
    const T count = ceil(length);
    if (!(count >= 1 && count < T(0x1p40) && abs(start) < T(0x1p40)))
      return {start, length, 1, 0, 0};
    const T pixels = static_cast<T>(image.size(axis));
    const auto first = static_cast<i64>(clamp((-2 - start) * count / length - 1, T{0}, count));
    const i64 most = first + static_cast<i64>(min((pixels + 4) * count / length + 2, count));
    return {start, length, count, first, min(most, static_cast<i64>(count))};
  }

  Tap tap_of(const Side& side, i64 sample, int axis) const {
    const i64 last = image.size(axis) - 1;
    const T place = side.start + (static_cast<T>(sample) + T(0.5)) * side.length / side.count;
    if (!(place >= -1 && place <= static_cast<T>(last + 1))) return {};
    const T inside = clamp(place, T{0}, static_cast<T>(last));
    const auto pixel = static_cast<i64>(inside);
    return {true, {pixel, min(pixel + 1, last)}, inside - static_cast<T>(pixel)};
  }

  void visit(Group& group, i64 region, i64 channel, i64 row, i64 column) const {
    const T number = regions[5 * region];
    const Side down = side_of(regions[5 * region + 2], regions[5 * region + 4], row, 2);
    const Side across = side_of(regions[5 * region + 1], regions[5 * region + 3], column, 3);
    const bool has_image = number >= 0 && number < static_cast<T>(image.size(0));
    const T count = down.count * across.count;
    T total = 0;
    if (pass != Pass::forward) total = pooled(region, channel, row, column) / count;
    for (i64 i = down.first; has_image && i < down.end; ++i) {
      const Tap y = tap_of(down, i, 2);
      for (i64 j = across.first; y.is_inside && j < across.end; ++j) {
        const Tap x = tap_of(across, j, 3);
        if (!x.is_inside) continue;
        SMALT_UNROLL
        for (int corner = 0; corner < 4; ++corner) {
          const T weight = (corner / 2 == 1 ? y.weight : 1 - y.weight) *
                           (corner % 2 == 1 ? x.weight : 1 - x.weight);
          const View<T> pixel =
              image.at(static_cast<i64>(number), channel, y.pixel[corner / 2], x.pixel[corner % 2]);
          if (pass == Pass::forward) {
            total += weight * pixel[0];
          } else if (pass == Pass::backward_in_order) {
            pixel[0] += weight * total;
          } else {
            group.atomic_add(pixel, 0, weight * total);
          }
        }
      }
    }
    if (pass == Pass::forward) pooled(region, channel, row, column) = total / count;
  }
};

}  // namespace smalt::tensor
