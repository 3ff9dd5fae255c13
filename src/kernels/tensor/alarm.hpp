// How a kernel reports a bad value, such as an index that is out of range, and runs on.
#pragma once

#include "smalt/kernel.hpp"

namespace smalt::tensor {

// What to say of a bad value. Kernels only pass the host's strings along.
struct Complaint {
  const char* text = nullptr;    // May name {value}, {limit} and {dim}.
  const char* caller = nullptr;  // The operator, for when the error is raised later.
  bool is_about_index = false;
};

struct Fault {
  Complaint complaint;
  i64 value;
  i64 limit;
  i64 dim;
  // The host may read a record while a kernel is writing it, and its words arrive in any order.
  u64 checksum;

  SMALT_INLINE u64 digest() const {
    const u64 words[] = {bit_cast<u64>(complaint.text), bit_cast<u64>(complaint.caller),
                         u64{complaint.is_about_index}, bit_cast<u64>(value),
                         bit_cast<u64>(limit),          bit_cast<u64>(dim)};
    u64 hash = 1;
    for (const u64 word : words) hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
    return hash;
  }
};

// Only the first fault is kept. The latch picks it, since the record may be in the host's memory,
// where atomics are slow. An alarm without a latch is switched off.
struct Alarm {
  View<i32> latch;
  View<Fault> record;
  Complaint complaint;

  void raise(const Group& group, i64 value, i64 limit = 0, i64 dim = 0) const {
    if (!latch.empty() && group.atomic_compare_exchange(latch, 0, 0, 1) == 0) {
      Fault fault{complaint, value, limit, dim, 0};
      fault.checksum = fault.digest();
      record[0] = fault;
    }
  }
};

// Raises the alarm unless a condition holds.
struct Require {
  static constexpr const char* kHeader = "kernels/tensor/alarm.hpp";

  View<const u8> condition;
  Alarm alarm;

  void operator()(Group& group) const {
    if (group.rank() == 0 && condition[0] == 0) alarm.raise(group, 0);
  }
};

}  // namespace smalt::tensor
