#pragma once

#include <nanobind/nanobind.h>

namespace mlx_paged {

// Adds `TUNING_CHOICES`, `set_tuning` and `tuning`.
void bind_tuning(nanobind::module_& module);

} // namespace mlx_paged
