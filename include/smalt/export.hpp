#pragma once

// Everything else in the library is hidden.
#define SMALT_API __attribute__((visibility("default")))
