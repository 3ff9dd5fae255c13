// Indexing a mutable view must mean on the emulator what it means on hardware.
// The comments give what each line must emit.
#include <smalt/kernel.hpp>

using namespace smalt;

struct Pair {
  float distance;
  int label;
};

struct References {
  View<float> out;

  void operator()(Group& group) const {
    const View<float> real = group.scratch<float>(4);
    const View<int> whole = group.scratch<int>(4);
    const View<Half> half = group.scratch<Half>(2);
    const View<Pair> pairs = group.scratch<Pair>(2);
    const View<bool> flags = group.scratch<bool>(1);
    if (group.index() != 0 || group.rank() != 0) return;
    int next = 0;
    const auto emit = [&](float value) { out[next++] = value; };

    real[0] = 1.5F;
    real[1] = real[2] = 2;
    auto first = real[0];
    real[0] = real[1];
    real[1] = first;
    emit(real[0]), emit(real[1]);  // 2, 1.5

    first += 1;
    auto second = first;
    second = real[0];
    second++;
    emit(first), emit(second), emit(real[0]), emit(real[1]);  // 2.5, 3, 2, 1.5

    whole[0] = real[1];
    whole[0] <<= 3;
    whole[0] *= 0.5;
    whole[1] = whole[0]++;
    whole[2] = --whole[1];
    emit(whole[0]), emit(whole[1]), emit(whole[2] % 2);  // 5, 3, 1

    real[whole[2]] = -real[1] * whole[0];
    (whole[0] > 0 ? real[2] : real[0]) += real[1];
    emit(real[3]), emit(real[2]);                                                // -7.5, 3.5
    emit(real[3] < 0 ? real[1] : 0.0F), emit(next ? real[1] : whole[0]);         // 1.5, 1.5
    emit(next ? first : real[0]), emit(max(real[3], 1.0F)), emit(abs(real[3]));  // 2.5, 1, 7.5
    emit(bit_cast<u32>(real[0]) >> 30), emit(ceil_div(whole[0], 2));             // 1, 3

    half[0] = Half(real[1]);
    half[1] = half[0];
    const float widened = half[1];
    const Half same = Half(half[1]);
    emit(widened * half[0]), emit(same), emit(half[1].bits);     // 2.25, 1.5, 15872
    emit(next ? half[0] : Half(0.0F)), emit(BFloat16(half[0]));  // 1.5, 1.5

    pairs[0] = {4.0F, 7};
    auto pair = pairs[0];
    pair.label = 9;
    pairs[1] = pair;
    const Pair plain = pairs[1];
    emit(pairs[0].label), emit(plain.label), emit(pairs.as<float>()[2]);  // 7, 9, 4

    flags[0] = real[0] == 2;
    flags[0] &= !whole.empty();
    if (flags[0]) emit(1);  // 1

    float own[2] = {};
    View<float>(own, 2)[1] += 6;
    const auto triple = [](const float& value) { return value * 3; };
    emit(own[1]), emit(triple(first)), emit(triple(real[0]));  // 6, 7.5, 6
  }
};
