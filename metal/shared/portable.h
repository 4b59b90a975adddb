// Lets a header be Metal and host C++ alike.

#pragma once

#ifdef __METAL__
#include "common.h"
#else
#include <bit>
#include <cstdint>

template <typename To, typename From>
inline To as_type(From from) {
  return std::bit_cast<To>(from);
}
#endif
