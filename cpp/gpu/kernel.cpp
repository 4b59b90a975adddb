#include "gpu/kernel.h"

#include <stdexcept>

namespace mlx_paged::gpu {
namespace {

std::string_view metal_type(mx::Dtype type) {
  switch (type) {
    case mx::float32:
      return "float";
    case mx::float16:
      return "half";
    case mx::bfloat16:
      return "bfloat";
    default:
      throw std::logic_error("[mlx_paged] No kernel takes this type.");
  }
}

std::string argument_list(const Kernel& kernel) {
  std::string list;
  for (const TemplateArgument& argument : kernel.arguments) {
    list += (list.empty() ? "" : ", ") + argument.text();
  }
  return list;
}

} // namespace

TemplateArgument::TemplateArgument(mx::Dtype type) : source(metal_type(type)) {}

std::string Kernel::host_name() const {
  std::string name(function);
  for (const TemplateArgument& argument : arguments) {
    name.append("_").append(argument.label).append(argument.text());
  }
  return name;
}

std::string Kernel::template_id() const {
  return std::string(function) + "<" + argument_list(*this) + ">";
}

std::string instantiation(
    const std::string& host_name, std::string_view function, const std::string& arguments) {
  return "instantiate_kernel(\"" + host_name + "\", " + std::string(function) + ", " + arguments +
         ")\n";
}

std::string Kernel::instantiation() const {
  return gpu::instantiation(host_name(), function, argument_list(*this));
}

std::string Kernel::pipeline_name() const {
  std::string name = host_name();
  for (const FunctionConstant& constant : constants) {
    name += "_" + std::to_string(constant.index) + "_" + std::to_string(constant.value);
  }
  return name;
}

} // namespace mlx_paged::gpu

size_t std::hash<mlx_paged::gpu::Kernel>::operator()(const mlx_paged::gpu::Kernel& kernel) const {
  size_t mixed = kernel.function.size();
  for (const auto& argument : kernel.arguments) {
    mixed = mixed * 31 + argument.source.size() + argument.number;
  }
  for (const auto& constant : kernel.constants) {
    mixed = mixed * 31 + constant.value;
  }
  return mixed;
}
