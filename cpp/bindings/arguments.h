// Reads Python arguments, with errors that name the operation and the argument.

#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "bindings/keywords.h"
#include "ops/checks.h"
#include "ops/plan.h"
#include "ops/storage.h"

namespace mlx_paged {

// Hands out each keyword argument once. One that is None counts as absent.
class Arguments : public Call {
 public:
  Arguments(const char* operation, Keywords keywords);

  template <typename T>
  T convert(const char* name, nb::handle value) const;

  template <typename T>
  std::optional<T> convert_optional(const char* name, nb::handle value) const {
    return value.is_none() ? std::nullopt : std::optional(convert<T>(name, value));
  }

  template <typename T>
  std::optional<T> optional(const char* name) {
    return convert_optional<T>(name, take(name));
  }

  template <typename T>
  T required(const char* name) {
    return convert<T>(name, take(name));
  }

  nb::handle take(std::string_view name) { return keywords_.take(name); }

  // Raises TypeError for a keyword that was never taken.
  void finish() const;

  [[noreturn]] void unknown_option(std::string_view name) const;

  [[noreturn]] void wrong_type(const char* name, const char* expected, nb::handle value) const;

 private:
  Keywords keywords_;
};

// clang-format off
template <> mx::array Arguments::convert(const char* name, nb::handle value) const;
template <> int Arguments::convert(const char* name, nb::handle value) const;
template <> float Arguments::convert(const char* name, nb::handle value) const;
template <> double Arguments::convert(const char* name, nb::handle value) const;
template <> std::string_view Arguments::convert(const char* name, nb::handle value) const;
template <> Scale Arguments::convert(const char* name, nb::handle value) const;
template <> bool Arguments::convert(const char* name, nb::handle value) const;
template <> Plan Arguments::convert(const char* name, nb::handle value) const;
// clang-format on

// A tuple of an array and a string, both of which mx.eval and mx.compile can take.
nb::tuple to_python(const Plan& plan);

} // namespace mlx_paged
