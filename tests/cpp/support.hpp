// Shared by the C++ tests.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include "smalt/backend/environment.hpp"
#include "smalt/queue.hpp"

namespace smalt::testing {

// A fixture for tests that run on every device; follow it with SMALT_ON_EVERY_DEVICE.
class DeviceTest : public ::testing::TestWithParam<std::string> {
 protected:
  Device device_{GetParam()};
  Queue queue_ = device_.queue();
};

inline std::vector<std::string> device_names() {
  std::vector<std::string> names;
  for (const Device& device : devices()) names.push_back(device.name());
  return names;
}

inline std::string test_suffix(const ::testing::TestParamInfo<std::string>& info) {
  std::string name = info.param;
  std::erase(name, ':');
  return name;
}

#define SMALT_ON_EVERY_DEVICE(Fixture)                                                       \
  INSTANTIATE_TEST_SUITE_P(, Fixture, ::testing::ValuesIn(::smalt::testing::device_names()), \
                           ::smalt::testing::test_suffix)

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value)
      : name_(name), previous_(backend::environment(name)) {
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { previous_ ? setenv(name_, previous_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> previous_;
};

// Whether `action` throws an Error whose message holds `fragment`.
template <class Error, class Action>
::testing::AssertionResult throws(const Action& action, const std::string& fragment) {
  try {
    action();
  } catch (const Error& error) {
    if (std::string(error.what()).find(fragment) != std::string::npos) {
      return ::testing::AssertionSuccess();
    }
    return ::testing::AssertionFailure() << "the message was: " << error.what();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace smalt::testing
