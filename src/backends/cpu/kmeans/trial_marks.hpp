// The CPU's filter for seeding that takes one round at a time. Every round reads all the rows, so
// they are rounded to 16-bit integers once, and kept in the microkernel's own layout.
#pragma once

#include "backends/cpu/kmeans/filter.hpp"
#include "kernels/kmeans/seeding/marks.hpp"

namespace smalt::cpu {

struct RoundedRows {
  static constexpr int kRows = IntegerScorer::kRows;

  // What a panel has besides its words.
  struct Header {
    IntegerScorer scorer;
    float norms[kRows];
  };

  kmeans::Spans panels;
  i64 columns;
  View<Header> headers;
  View<float> words;

  static constexpr i64 panel_words(i64 columns) { return ceil_div(columns, 2) * kRows; }
  float* words_of(i64 panel) const { return &words[panel * panel_words(columns)]; }
};

template <class T>
struct RoundPanels {
  static constexpr int kRows = RoundedRows::kRows;

  Matrix rows;
  kmeans::Frame<T> frame;
  RoundedRows rounded;

  static constexpr i64 scratch_bytes(i64 columns) {
    return columns * kRows * i64{sizeof(float) + sizeof(T)} + Group::kScratchAlignment;
  }

  void operator()(Group& group) const {
    const i64 size = rows.columns * kRows;
    float* const narrow = group.scratch<float>(size).data();
    T* const framed = group.scratch<T>(size).data();
    for (const i64 panel : group.items(rounded.panels.count())) {
      i32 listed[kRows];
      for (int lane = 0; lane < kRows; ++lane)
        listed[lane] = static_cast<i32>(min(rounded.panels.first(panel) + lane, rows.rows - 1));
      load_panel(rows, listed, kRows, frame.origin.data(), frame.scale, framed);
      std::copy_n(framed, size, narrow);
      RoundedRows::Header& header = rounded.headers[panel];
      IntegerScorer::find_norms(narrow, rows.columns, header.norms);
      header.scorer.round_panel(narrow, rows.columns, header.norms);
      std::copy_n(narrow, RoundedRows::panel_words(rows.columns), rounded.words_of(panel));
    }
  }
};

// Marks the rows that one of the points may be nearer to than `closest`.
template <class T>
struct FilterTrials {
  static constexpr const char* kVariant = "vector int16";
  static constexpr int kRows = RoundedRows::kRows;

  RoundedRows rounded;
  Filter<float> filter;  // Of the points.
  View<const T> closest;
  T to_frame;  // A power of two, by which the distances in `closest` become the frame's.
  View<u8> marks;
  View<i64> counts;  // Of the rows that each group marks.

  void operator()(Group& group) const {
    i64 marked = 0;
    for (const i64 panel : group.items(rounded.panels.count())) {
      const i64 first = rounded.panels.first(panel);
      const auto count = static_cast<int>(rounded.panels.size(panel));
      T padded[kRows];
      const T* squares = &closest[first];
      if (count < kRows) {
        std::fill(std::copy_n(squares, count, padded), padded + kRows, 0);
        squares = padded;
      }
      float least[kRows];
      score(panel, least);
      const float* const norms = rounded.headers[panel].norms;
      const kmeans::FilterBound<float> bound = filter.bound;
      i32 flags[kRows];
      SMALT_VECTORISE
      for (int lane = 0; lane < kRows; ++lane) {
        const float limit = kmeans::mark_threshold(bound, in_frame(squares[lane]), 1,
                                                   static_cast<int>(rounded.columns), norms[lane],
                                                   bound.rounding * norms[lane]);
        flags[lane] = least[lane] > limit ? 0 : 1;
      }
      u8 bytes[kRows];
      int own = 0;
      for (int lane = 0; lane < kRows; ++lane) {
        bytes[lane] = static_cast<u8>(flags[lane]);
        own += lane < count ? flags[lane] : 0;
      }
      std::memcpy(&marks[first], bytes, count);
      marked += own;
    }
    counts[group.index()] = marked;
  }

 private:
  // The upper limit is beyond the filter's range, so a row that meets it is always marked.
  SMALT_INLINE kmeans::Square in_frame(T square) const {
    const T bounded = clamp(square * to_frame * to_frame, T{0x1p-120F}, T{0x1p120F});
    return kmeans::Square::of(static_cast<float>(bounded), 0);
  }

  // Finds each row's least score. The next panel is prefetched between the runs.
  SMALT_INLINE void score(i64 panel, float* least) const {
    constexpr i64 kWordsPerLine = 16;
    const i64 columns = rounded.columns;
    const float* const next = rounded.words_of(min(panel + 1, rounded.panels.count() - 1));
    const int runs = filter.runs();
    float slots[Filter<float>::kCentres * kRows];
    std::ranges::fill(slots, infinity<float>());
    for (i64 run = 0, ahead = 0; run < runs; ++run) {
      for (; ahead * runs < (run + 1) * RoundedRows::panel_words(columns); ahead += kWordsPerLine)
        __builtin_prefetch(next + ahead, 0, 2);
      rounded.headers[panel].scorer.score(rounded.words_of(panel), columns,
                                          &filter.centres[run * IntegerScorer::run_size(columns)],
                                          slots, least);
    }
    for (int slot = 0; slot < Filter<float>::kCentres; ++slot) {
      for (int lane = 0; lane < kRows; lane += kLanes<float>)
        store<float>(least + lane,
                     vector_min(load(least + lane), load(slots + slot * kRows + lane)));
    }
  }
};

}  // namespace smalt::cpu
