// A list of kernel types, from which back ends that compile ahead of time build their tables.
#pragma once

namespace smalt {

template <class... Kernels>
struct KernelList {
  // Calls visit.template operator()<Kernel>() for each.
  template <class Visitor>
  static void for_each(const Visitor& visit) {
    (visit.template operator()<Kernels>(), ...);
  }
};

template <class... First, class... Second>
constexpr KernelList<First..., Second...> operator+(KernelList<First...> /*first*/,
                                                    KernelList<Second...> /*second*/) {
  return {};
}

}  // namespace smalt
