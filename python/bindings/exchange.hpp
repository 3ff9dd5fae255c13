// The arrays of one call to a module, which are Arrays or PyTorch's tensors.
#pragma once

#include <vector>

#include "array.hpp"

namespace smalt::python {

// A small call would notice any Python that ran for each tensor, so this usually runs none.
class CallArrays {
 public:
  // `otherwise(tensor, what, contiguous)` is the slow way. It knows more devices, words the errors,
  // and copies a tensor whose layout will not do. If it is None, they are all Arrays.
  explicit CallArrays(nb::handle otherwise);

  // With all its dimensions but the last as one. None gives null. The pointer holds until the next
  // is taken, and the memory as long as this object.
  const Array* take(nb::handle object, const char* what, bool contiguous = false);

 private:
  nb::handle otherwise_;
  std::vector<Array> held_;
};

}  // namespace smalt::python
