#pragma once

#include <nanobind/nanobind.h>

namespace mlx_paged {

// Adds `simulate`, with which tests run Metal source of their own.
void bind_simulator(nanobind::module_& module);

} // namespace mlx_paged
