#include "bindings/tuning.h"

#include "bindings/arguments.h"
#include "gpu/limits.h"
#include "ops/operation.h"

namespace mlx_paged {
namespace {

void set_tuning(nb::kwargs choices) {
  Arguments in("set_tuning", choices);
  gpu::Tuning tuning{};
  for (const gpu::TuningChoice& choice : gpu::tuning_choices()) {
    tuning.*choice.member = in.optional<int>(choice.name).value_or(gpu::kUntuned);
  }
  in.finish();
  gpu::set_tuning(tuning);
}

// Where the CPU kernels run, these are the simulator's.
nb::dict tuning_in_force() {
  const mx::Stream stream = mx::to_stream({});
  gpu::Launcher* launcher = launcher_for(stream);
  const gpu::Tuning tuning =
      gpu::limits_for(launcher ? launcher->device_info(stream).vendor : gpu::Vendor::apple).tuning;
  nb::dict choices;
  for (const gpu::TuningChoice& choice : gpu::tuning_choices()) {
    choices[choice.name] = tuning.*choice.member;
  }
  return choices;
}

} // namespace

void bind_tuning(nb::module_& module) {
  nb::dict allowed;
  for (const gpu::TuningChoice& choice : gpu::tuning_choices()) {
    nb::list values;
    for (const int value : choice.values) {
      values.append(value);
    }
    allowed[choice.name] = nb::tuple(values);
  }
  module.attr("TUNING_CHOICES") = allowed;
  module.def("set_tuning", set_tuning);
  module.def("tuning", tuning_in_force);
}

} // namespace mlx_paged
