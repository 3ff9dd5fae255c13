// How the files of one back-end module announce what they hold. Each module has its own tables,
// because its symbols are hidden.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "smalt/launch.hpp"

namespace smalt::backend {

template <class Value>
class Registry {
 public:
  void add(std::string name, Value value) { values_.emplace(std::move(name), value); }
  // Null if absent.
  Value find(std::string_view name) const {
    const auto found = values_.find(name);
    return found == values_.end() ? Value{} : found->second;
  }

 private:
  std::map<std::string, Value, std::less<>> values_;
};

inline Registry<void*>& extensions() {
  static Registry<void*> registry;
  return registry;
}

// A static object of this type offers an implementation to Device::extension and Device::tuned.
// The interface has a unique `kName`.
template <class Interface, class Implementation>
class RegisterExtension {
 public:
  RegisterExtension() {
    extensions().add(Interface::kName, static_cast<Interface*>(&implementation_));
  }

 private:
  Implementation implementation_;
};

}  // namespace smalt::backend
