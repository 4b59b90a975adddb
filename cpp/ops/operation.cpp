#include "ops/operation.h"

#include "environment.h"
#include "gpu/operations.h"
#include "mlx/allocator.h"
#include "mlx/backend/common/utils.h"

namespace mlx_paged {
namespace {

// Kernels store vectors, which a view at an odd offset would misalign.
bool can_donate(const mx::array& input, const mx::array& output) {
  return input.shape() == output.shape() && input.flags().row_contiguous &&
         input.offset() % kWidestAccess == 0 && mx::is_donatable(input, output);
}

} // namespace

gpu::Launcher* launcher_for(mx::Stream stream) {
  if (stream.device.type == mx::Device::gpu) {
    return &gpu::native_launcher();
  }
  return environment::flag("MLX_PAGED_SIMULATE") ? &gpu::simulator_launcher() : nullptr;
}

Output alias(const Arrays& inputs, int index) {
  return {inputs[index].shape(), inputs[index].dtype(), index};
}

std::vector<mx::Shape> Operation::output_shapes(const Arrays& inputs) {
  check_replay(inputs);
  std::vector<mx::Shape> shapes;
  for (Output& output : describe_outputs(inputs)) {
    shapes.push_back(std::move(output.shape));
  }
  return shapes;
}

Arrays Operation::apply(std::shared_ptr<Operation> operation, Arrays inputs) {
  Outputs outputs = operation->describe_outputs(inputs);
  for (const Output& output : outputs) {
    operation->alias_of_.push_back(output.alias_of);
  }
  if (outputs.size() == 1) { // make_arrays would copy the inputs
    return {mx::array(
        std::move(outputs[0].shape), outputs[0].type, std::move(operation), std::move(inputs))};
  }
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> types;
  shapes.reserve(outputs.size());
  types.reserve(outputs.size());
  for (Output& output : outputs) {
    shapes.push_back(std::move(output.shape));
    types.push_back(output.type);
  }
  return mx::array::make_arrays(std::move(shapes), types, std::move(operation), inputs);
}

void Operation::prepare(const Arrays& inputs, Arrays& outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (alias_of_[i]) {
      outputs[i].copy_shared_buffer(inputs[*alias_of_[i]]);
    } else if (i == 0 && works_in_place() && can_donate(inputs[0], outputs[0])) {
      outputs[0].copy_shared_buffer(inputs[0]);
    } else {
      allocate(outputs[i]);
    }
  }
}

void Operation::allocate(mx::array& array) {
  if (launcher_ != nullptr) {
    launcher_->allocate(array, stream());
  } else {
    array.set_data(mx::allocator::malloc(array.nbytes()));
  }
}

void Operation::prepare_and_evaluate(const Arrays& inputs, Arrays& outputs) {
  prepare(inputs, outputs);
  evaluate(inputs, outputs);
}

mx::array cpu_scratch(mx::Shape shape, mx::Dtype type) {
  mx::array scratch(std::move(shape), type, nullptr, {});
  scratch.set_data(mx::allocator::malloc(scratch.nbytes()));
  return scratch;
}

cpu::FloatType float_type(const mx::array& array) {
  if (array.dtype() == mx::float32) {
    return cpu::FloatType::float32;
  }
  return array.dtype() == mx::float16 ? cpu::FloatType::float16 : cpu::FloatType::bfloat16;
}

int64_t stride(const mx::array& array, int axis) {
  return array.shape(axis) > 1 ? array.strides(axis) : 0;
}

int short_stride(const mx::array& array, int axis) {
  const int64_t value = stride(array, axis);
  if (value != int(value)) {
    throw std::invalid_argument(
        "[mlx_paged] Neighbouring slots or indices must lie fewer than 2^31 elements apart, but "
        "are " +
        std::to_string(value) + " apart. Pass a contiguous array.");
  }
  return int(value);
}

RowStrides row_strides(const mx::array& array) {
  return {stride(array, -3), stride(array, -2), stride(array, -1)};
}

CacheLayout cache_layout(const mx::array& cache) {
  if (cache.dtype() == gpu::kInt4Words) { // a pool's, so its rows are contiguous
    const int bytes = int(cache.itemsize());
    return {
        .block_stride = stride(cache, 0) * bytes,
        .head_stride = stride(cache, 1) * bytes,
        .dim_stride = 1,
        .slot_stride = short_stride(cache, 2) * bytes};
  }
  const bool packed = cache.ndim() == 5;
  return {
      .block_stride = stride(cache, 0),
      .head_stride = stride(cache, 1),
      .pack_stride = packed ? stride(cache, 2) : 0,
      .dim_stride = stride(cache, -1),
      .slot_stride = short_stride(cache, -2),
      .pack = packed ? cache.shape(4) : 0};
}

} // namespace mlx_paged
