// A kernel that clang has compiled, loaded into this process for good.

#pragma once

#include <span>
#include <string>
#include <vector>

#include "launchers/simulator/abi.h"
#include "launchers/simulator/memory.h"

namespace mlx_paged::simulator {

class Library {
 public:
  // `source` is translated, and instantiates one kernel. Takes the GIL to compile it.
  static const Library& get(const std::string& source, bool checked);

  void (*kernel() const)() { return kernel_; }
  ByteRange image() const;

  // Those that the kernel's code refers to. It reads their values from here.
  std::span<msl::FunctionConstant> function_constants() const;

  // The file and line of a return address, then those of the calls that it was inlined into.
  // Takes the GIL.
  std::vector<std::string> source_lines(const void* caller) const;

 private:
  explicit Library(std::string path);

  std::string path_;
  void (*kernel_)();
  const msl::Module* module_;
};

} // namespace mlx_paged::simulator
