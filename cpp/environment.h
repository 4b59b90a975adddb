// Environment variables. They are read at each use, so a running program can change them.

#pragma once

#include <charconv>
#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace mlx_paged::environment {

// Empty when unset.
inline std::string_view text(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

inline std::string complaint(const char* name, std::string_view expected) {
  return std::string(name) + " must be " + std::string(expected) + ", but is '" +
         std::string(text(name)) + "'.";
}

[[noreturn]] inline void reject(const char* name, std::string_view expected) {
  throw std::invalid_argument("[mlx_paged] " + complaint(name, expected));
}

inline bool flag(const char* name) {
  const std::string_view value = text(name);
  if (!value.empty() && value != "0" && value != "1") {
    reject(name, "0 or 1");
  }
  return value == "1";
}

inline std::optional<int> positive_integer(const char* name) {
  const std::string_view value = text(name);
  if (value.empty()) {
    return std::nullopt;
  }
  int number = 0;
  const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), number);
  if (error != std::errc() || end != value.data() + value.size() || number < 1) {
    reject(name, "a positive integer");
  }
  return number;
}

} // namespace mlx_paged::environment
