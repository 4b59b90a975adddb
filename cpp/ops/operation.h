// The base of this library's primitives: it sends each to the CPU kernels or to a launcher.

#pragma once

#include <bitset>

#include "cpu/kernels.h"
#include "gpu/queue.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"

namespace mlx_paged {

using Arrays = std::vector<mx::array>;

// The launcher that runs this stream's operations; null where the CPU kernels do.
gpu::Launcher* launcher_for(mx::Stream stream);

struct Output {
  mx::Shape shape;
  mx::Dtype type;
  std::optional<int> alias_of; // an input's index; otherwise it gets row-contiguous memory
};

using Outputs = mx::SmallVector<Output, 6>;

// An output that shares the buffer of `inputs[index]`.
Output alias(const Arrays& inputs, int index);

// No two are ever equivalent, so mx.compile merges none: some write in place.
class Operation : public mx::Primitive {
 public:
  explicit Operation(mx::Stream stream) : Primitive(stream), launcher_(launcher_for(stream)) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) final {
    prepare_and_evaluate(inputs, outputs);
  }
  void eval_gpu(const Arrays& inputs, Arrays& outputs) final {
    prepare_and_evaluate(inputs, outputs);
  }
  std::vector<mx::Shape> output_shapes(const Arrays& inputs) final;

  // Null where the CPU's own kernels run.
  gpu::Launcher* launcher() const { return launcher_; }

  // Adds the operation to the graph.
  static Arrays apply(std::shared_ptr<Operation> operation, Arrays inputs);

 protected:
  virtual Outputs describe_outputs(const Arrays& inputs) const = 0;

  // A shapeless compile replays the primitive on new shapes, which no call has checked.
  virtual void check_replay(const Arrays& inputs) = 0;

  // Gives the outputs their memory, as described.
  virtual void prepare(const Arrays& inputs, Arrays& outputs);

  // Whether the first output may take the memory of the first input, if nothing else needs that.
  // That cannot happen with several outputs, since MLX counts each as a holder of the inputs.
  virtual bool works_in_place() const { return false; }

  virtual void evaluate(const Arrays& inputs, Arrays& outputs) = 0;

  // Fresh, row-contiguous memory.
  void allocate(mx::array& array);

  // `cpu_task()` makes a task that owns all it needs but the arrays' memory, which MLX keeps.
  template <typename GpuWork, typename CpuTask>
  void run(GpuWork gpu_work, CpuTask cpu_task) {
    if (launcher_ != nullptr) {
      gpu::Queue queue(*launcher_, stream());
      gpu_work(queue);
    } else {
      mx::cpu::get_command_encoder(stream()).dispatch(cpu_task());
    }
  }

 private:
  void prepare_and_evaluate(const Arrays& inputs, Arrays& outputs);

  gpu::Launcher* launcher_;
  mx::SmallVector<std::optional<int>> alias_of_; // for each output; no replay changes it
};

// Moves a struct's optional arrays to a primitive's list of inputs, and back. The struct lists them
// in its static `for_each_optional`.
class OptionalInputs {
 public:
  static constexpr size_t kMaxCount = 16;

  template <typename Struct>
  OptionalInputs(const Struct& from, Arrays& inputs) {
    inputs.reserve(kMaxCount);
    size_t index = 0;
    Struct::for_each_optional(from, [&](const std::optional<mx::array>& member) {
      present_.set(index++, member.has_value());
      if (member) {
        inputs.push_back(*member);
      }
    });
  }

  // Leaves the absent ones as they are.
  template <typename Struct>
  void unpack(Arrays::const_iterator next, Struct& to) const {
    size_t index = 0;
    Struct::for_each_optional(to, [&](std::optional<mx::array>& member) {
      if (present_[index++]) {
        member.emplace(*next++);
      }
    });
  }

 private:
  std::bitset<kMaxCount> present_;
};

// Uninitialised memory for a CPU task, which must hold it.
mx::array cpu_scratch(mx::Shape shape, mx::Dtype type);

cpu::FloatType float_type(const mx::array& array);

template <typename T>
T* data_or_null(std::optional<mx::array> array) {
  return array ? array->data<T>() : nullptr;
}

// Strides are known only at evaluation. That of an axis of one element is 0.
int64_t stride(const mx::array& array, int axis);

// Throws if it needs more than 32 bits.
int short_stride(const mx::array& array, int axis);

inline int short_stride(const std::optional<mx::array>& array, int axis) {
  return array ? short_stride(*array, axis) : 0;
}

// Of the last three axes.
RowStrides row_strides(const mx::array& array);

CacheLayout cache_layout(const mx::array& cache);

} // namespace mlx_paged
