// A call's Python arguments, by name.

#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <span>
#include <string_view>

#include "mlx/array.h" // SmallVector, whose own header lacks includes

namespace mlx_paged {

namespace nb = nanobind;

// Hands out each argument once. It borrows the names and values, which must outlive it.
class Keywords {
 public:
  Keywords(const nb::dict& arguments);

  // With `values` too, which have the first of `names`.
  Keywords(const nb::dict& arguments, std::span<const std::string_view> names, nb::tuple values);

  // None if it is absent.
  nb::handle take(std::string_view name);

  std::optional<std::string_view> first_left() const;

 private:
  struct Keyword {
    std::string_view name;
    nb::handle value;
  };

  mlx::core::SmallVector<Keyword, 16> left_;
};

} // namespace mlx_paged
