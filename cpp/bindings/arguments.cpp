#include "bindings/arguments.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>

#include <bit>
#include <charconv>

namespace mlx_paged {
namespace {

std::string type_of(nb::handle value) {
  return nb::inst_name(value).c_str();
}

mx::StreamOrDevice stream_of(const char* operation, nb::handle value) {
  mx::StreamOrDevice stream;
  if (!value.is_none() && !nb::try_cast(value, stream)) {
    throw nb::type_error(("[" + std::string(operation) +
                          "] stream must be an mx.Stream or mx.Device, but is " + type_of(value) +
                          ".")
                             .c_str());
  }
  return stream;
}

// Null for anything else.
const mx::array* as_array(nb::handle value) {
  const mx::array* array = nullptr;
  return nb::try_cast(value, array, /*convert=*/false) ? array : nullptr;
}

using LayoutWords = std::array<int32_t, sizeof(gpu::PlanLayout) / sizeof(int32_t)>;

// The passes that a plan does not have are left out of its text.
size_t used_words(int num_passes) {
  return (offsetof(gpu::PlanLayout, passes) + num_passes * sizeof(gpu::PassLayout)) /
         sizeof(int32_t);
}

std::optional<gpu::PlanLayout> parse_layout(std::string_view text) {
  const char* next = text.data();
  const char* end = next + text.size();
  LayoutWords words{};
  size_t count = 0;
  for (; count < words.size() && next < end; ++count) {
    next = std::from_chars(next, end, words[count]).ptr + 1;
  }
  const auto layout = std::bit_cast<gpu::PlanLayout>(words);
  if (layout.num_passes < 0 || count != used_words(layout.num_passes) || next != end) {
    return std::nullopt;
  }
  return layout;
}

} // namespace

Arguments::Arguments(const char* operation, Keywords keywords)
    : Call(operation, stream_of(operation, keywords.take("stream"))),
      keywords_(std::move(keywords)) {}

void Arguments::finish() const {
  if (const auto name = keywords_.first_left()) {
    unknown_option(*name);
  }
}

void Arguments::unknown_option(std::string_view name) const {
  throw nb::type_error(message("There is no option '", name, "'").c_str());
}

void Arguments::wrong_type(const char* name, const char* expected, nb::handle value) const {
  throw nb::type_error(message(name, " must be ", expected, ", but is ", type_of(value)).c_str());
}

template <>
mx::array Arguments::convert(const char* name, nb::handle value) const {
  const mx::array* array = as_array(value);
  if (array == nullptr) {
    wrong_type(name, "an mx.array", value);
  }
  return *array;
}

template <>
int Arguments::convert(const char* name, nb::handle value) const {
  // An mx.array would convert too, by being evaluated.
  if (PyBool_Check(value.ptr()) || !PyIndex_Check(value.ptr()) ||
      nb::isinstance<mx::array>(value)) {
    fail(name, " must be an int, but is ", type_of(value));
  }
  const Py_ssize_t number = PyNumber_AsSsize_t(value.ptr(), nullptr);
  if (number == -1 && PyErr_Occurred()) {
    throw nb::python_error();
  }
  if (number != int(number)) {
    fail(name, " must fit in 32 bits, but is ", nb::repr(value).c_str());
  }
  return int(number);
}

template <>
double Arguments::convert(const char* name, nb::handle value) const {
  double number = 0;
  if (PyBool_Check(value.ptr()) || nb::isinstance<mx::array>(value) ||
      !nb::try_cast(value, number)) {
    fail(name, " must be a float, but is ", type_of(value));
  }
  return number;
}

template <>
float Arguments::convert(const char* name, nb::handle value) const {
  return float(convert<double>(name, value));
}

template <>
std::string_view Arguments::convert(const char* name, nb::handle value) const {
  if (!nb::isinstance<nb::str>(value)) {
    fail(name, " must be a str, but is ", type_of(value));
  }
  return nb::cast<std::string_view>(value);
}

template <>
Scale Arguments::convert(const char* name, nb::handle value) const {
  if (const mx::array* array = as_array(value)) {
    return *array;
  }
  if (nb::hasattr(value, "__len__") || !nb::hasattr(value, "__float__")) {
    wrong_type(name, "a float or an mx.array", value);
  }
  return convert<float>(name, value);
}

template <>
bool Arguments::convert(const char* name, nb::handle value) const {
  if (!PyBool_Check(value.ptr())) {
    fail(name, " must be True or False, but is ", type_of(value));
  }
  return value.is(Py_True);
}

nb::tuple to_python(const Plan& plan) {
  std::string text;
  const auto words = std::bit_cast<LayoutWords>(plan.layout);
  for (const int32_t word : std::span(words.data(), used_words(plan.layout.num_passes))) {
    text += std::to_string(word) + " ";
  }
  return nb::make_tuple(plan.items, text);
}

template <>
Plan Arguments::convert(const char* name, nb::handle value) const {
  if (nb::isinstance<nb::tuple>(value) && nb::len(value) == 2) {
    const auto parts = nb::borrow<nb::tuple>(value);
    const mx::array* items = as_array(parts[0]);
    std::string_view text;
    if (items != nullptr && nb::try_cast(parts[1], text)) {
      if (const auto layout = parse_layout(text)) {
        return {*items, *layout};
      }
    }
  }
  wrong_type(name, "a result of plan_attention", value);
}

} // namespace mlx_paged
