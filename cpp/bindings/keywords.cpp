#include "bindings/keywords.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>

namespace mlx_paged {

Keywords::Keywords(const nb::dict& arguments) {
  for (const auto& [name, value] : arguments) {
    left_.push_back({nb::cast<std::string_view>(name), value});
  }
}

Keywords::Keywords(
    const nb::dict& arguments, std::span<const std::string_view> names, nb::tuple values)
    : Keywords(arguments) {
  for (size_t i = 0; i < std::min(names.size(), values.size()); ++i) {
    left_.push_back({names[i], PyTuple_GET_ITEM(values.ptr(), i)});
  }
}

nb::handle Keywords::take(std::string_view name) {
  const auto found = std::ranges::find(left_, name, &Keyword::name);
  if (found == left_.end()) {
    return Py_None;
  }
  const nb::handle value = found->value;
  *found = left_.back();
  left_.pop_back();
  return value;
}

std::optional<std::string_view> Keywords::first_left() const {
  return left_.empty() ? std::nullopt : std::optional(left_.front().name);
}

} // namespace mlx_paged
