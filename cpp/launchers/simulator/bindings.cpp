#include "launchers/simulator/bindings.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>

#include "launchers/simulator/launcher.h"
#include "mlx/transforms.h"

namespace mlx_paged {

namespace nb = nanobind;
using namespace nb::literals;

namespace {

using Arrays = std::map<int, mx::array>;

void simulate(
    const std::string& source,
    const std::string& function,
    const std::string& template_arguments,
    const std::map<int, std::variant<bool, int>>& constants,
    const nb::bytes& params,
    const Arrays& inputs,
    const Arrays& outputs,
    std::array<uint32_t, 3> grid,
    int threads) {
  gpu::Kernel kernel = {.function = function, .threads = threads};
  const std::span param_bytes(static_cast<const std::byte*>(params.data()), params.size());
  gpu::Launch launch = {kernel, param_bytes, {}, grid};
  for (const auto& [index, value] : constants) {
    std::visit([&, i = index](auto v) { kernel.constants.emplace_back(i, v); }, value);
  }
  nb::gil_scoped_release release;
  auto bind = [&](const Arrays& arrays, gpu::Access access) {
    for (const auto& [slot, array] : arrays) {
      mx::eval(array);
      launch.buffers.push_back({slot, array, access});
    }
  };
  bind(inputs, gpu::Access::read);
  bind(outputs, gpu::Access::write);
  simulator::simulate(
      source + gpu::instantiation(function, function, template_arguments), launch,
      mx::default_stream(mx::Device::cpu));
}

} // namespace

void bind_simulator(nb::module_& module) {
  module.def(
      "simulate", &simulate, "source"_a, nb::kw_only(), "function"_a, "template_arguments"_a,
      "constants"_a, "params"_a, "inputs"_a, "outputs"_a, "grid"_a, "threads"_a,
      "Runs a kernel of translated Metal source now, writing to `outputs` in place. Constants and "
      "arrays are keyed by their index.");
}

} // namespace mlx_paged
