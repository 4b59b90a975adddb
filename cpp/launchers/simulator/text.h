#pragma once

#include <sstream>
#include <string>

namespace mlx_paged::simulator {

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

} // namespace mlx_paged::simulator
