// Unknown keys are ignored, so a config in the wrong place would silently give the defaults. These
// checks throw std::invalid_argument for one, and let pass what may be a program's own keys.
#pragma once

#include "nn/io/json_text.hpp"

namespace smalt::nn {

// Of a model's whole config.
void check_placement(const Json& config);

// Of one that stands alone as `section`, such as "encoding".
void check_section_placement(const Json& config, const std::string& section);

}  // namespace smalt::nn
