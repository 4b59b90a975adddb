// One instantiation of a kernel template, specialised by function constants.
//
// Every launch makes one and looks its pipeline up, so it allocates nothing, and is turned into
// text only to be compiled.

#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "mlx/dtype.h"
#include "mlx/small_vector.h"

namespace mlx_paged {
namespace mx = mlx::core;
}

namespace mlx_paged::gpu {

// The build writes one into constant_ids.h for each function constant that metal/ declares.
template <typename T>
struct ConstantId {
  int index;
};

struct FunctionConstant {
  FunctionConstant() = default;
  template <typename T>
  FunctionConstant(ConstantId<T> id, T value) : FunctionConstant(id.index, value) {}
  FunctionConstant(int index, bool value) : index(index), value(value), is_bool(true) {}
  FunctionConstant(int index, int value) : index(index), value(value), is_bool(false) {}

  bool operator==(const FunctionConstant&) const = default;

  int index;
  int32_t value;
  bool is_bool;
};

using FunctionConstants = mx::SmallVector<FunctionConstant, 28>;

// A type or a number. The host name has its label before it.
struct TemplateArgument {
  TemplateArgument() = default;
  TemplateArgument(mx::Dtype type);
  TemplateArgument(int number) : number(number) {}
  TemplateArgument(std::string_view label, int number) : label(label), number(number) {}

  bool operator==(const TemplateArgument&) const = default;

  std::string text() const { return source.empty() ? std::to_string(number) : std::string(source); }

  std::string_view label;
  std::string_view source; // empty for a number
  int number = 0;
};

// A launcher may keep it, so its text must be literals.
struct Kernel {
  std::string_view header; // the file in metal/ that defines it
  std::string_view function;
  mx::SmallVector<TemplateArgument, 13> arguments;
  FunctionConstants constants;
  int threads;      // per threadgroup, along x
  int resident = 1; // threadgroups that should fit a core at once; CUDA limits registers to suit
  int most_registers = 0;  // of a thread, if not 0. With Apple's sizes, CUDA keeps to Apple's limit
  bool reads_once = false; // no two simdgroups read the same rows, so a core need not cache them
  int staged_bytes = 0; // at least its threadgroup memory, where that may pass CUDA's fixed limit

  bool operator==(const Kernel&) const = default;

  std::string host_name() const;

  // As source: the function, with its template arguments.
  std::string template_id() const;

  std::string instantiation() const;

  // Equal for two kernels only if their Metal code is.
  std::string pipeline_name() const;
};

// The line that instantiates a kernel, as in the .metal files.
std::string instantiation(
    const std::string& host_name, std::string_view function, const std::string& arguments);

} // namespace mlx_paged::gpu

template <>
struct std::hash<mlx_paged::gpu::Kernel> {
  size_t operator()(const mlx_paged::gpu::Kernel& kernel) const;
};
