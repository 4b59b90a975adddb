#include <algorithm>
#include <numeric>

#include "gpu/operations.h"
#include "ops/cache.h"
#include "ops/operation.h"

namespace mlx_paged {
namespace {

// The axes from `first` on that have more than one element, by falling stride.
std::vector<int> axes_by_stride(const mx::array& array, int first) {
  std::vector<int> axes;
  for (int axis = first; axis < int(array.ndim()); ++axis) {
    if (array.shape(axis) > 1) {
      axes.push_back(axis);
    }
  }
  std::stable_sort(axes.begin(), axes.end(), [&](int a, int b) {
    return std::abs(array.strides(a)) > std::abs(array.strides(b));
  });
  return axes;
}

// False for a broadcast, where a write to one element would change others.
bool has_distinct_elements(const mx::array& array) {
  const std::vector<int> axes = axes_by_stride(array, 0);
  int64_t reach = 0;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    const int64_t step = std::abs(array.strides(*axis));
    if (step <= reach) {
      return false;
    }
    reach += step * (array.shape(*axis) - 1);
  }
  return true;
}

// Keeps the order of the axes in memory, which the user chose for the kernels that read it.
void lay_out_like(mx::array& target, const mx::array& source) {
  const std::vector<int> axes = axes_by_stride(source, 0);
  if (std::is_sorted(axes.begin(), axes.end()) || !has_distinct_elements(source)) {
    return;
  }
  mx::Strides strides(source.ndim(), 0);
  int64_t step = 1;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    strides[*axis] = step;
    step *= source.shape(*axis);
  }
  const mx::array::Flags flags{
      .contiguous = true, .row_contiguous = false, .col_contiguous = false};
  target.copy_shared_buffer(target, strides, flags, target.size());
}

struct Copy {
  CopyParams params;
  int unit_bytes;
};

// Joins the axes of a block that are contiguous in both arrays, and picks the widest unit.
Copy describe_copy(const mx::array& source, const mx::array& target) {
  struct Axis {
    int64_t size, source_stride, target_stride; // in bytes
  };
  const int64_t item = int64_t(source.itemsize());
  std::vector<Axis> axes; // innermost first
  int64_t run = item;     // bytes that are contiguous in both
  const std::vector<int> order = axes_by_stride(target, 1);
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    const Axis next{
        source.shape(*axis), source.strides(*axis) * item, target.strides(*axis) * item};
    if (axes.empty() && next.source_stride == run && next.target_stride == run) {
      run *= next.size;
    } else if (
        !axes.empty() && next.source_stride == axes.back().source_stride * axes.back().size &&
        next.target_stride == axes.back().target_stride * axes.back().size) {
      axes.back().size *= next.size;
    } else {
      axes.push_back(next);
    }
  }

  const int64_t source_block = stride(source, 0) * item;
  const int64_t target_block = stride(target, 0) * item;
  int64_t bits =
      kWidestAccess | run | source.offset() | target.offset() | source_block | target_block;
  for (const Axis& axis : axes) {
    bits |= axis.source_stride | axis.target_stride;
  }
  const int64_t unit = bits & -bits;
  if (run > unit || axes.empty()) {
    axes.insert(axes.begin(), {run / unit, unit, unit});
  }

  CopyParams params{
      .source_block_stride = source_block / unit,
      .target_block_stride = target_block / unit,
      .block_units = 1,
      .count = source.shape(0),
      .num_blocks = source.shape(0)};
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis, ++params.num_axes) {
    params.shape[params.num_axes] = axis->size;
    params.source_strides[params.num_axes] = axis->source_stride / unit;
    params.target_strides[params.num_axes] = axis->target_stride / unit;
    params.block_units *= axis->size;
  }
  return {params, int(unit)};
}

void check_ids(const Call& call, const mx::array& src, const mx::array& dst) {
  call.expect_agreement(src.shape() == dst.shape(), "length", "src", src, "dst", dst);
}

class Copier : public Operation {
 public:
  using Operation::Operation;

 protected:
  Outputs describe_outputs(const Arrays& inputs) const override { return {alias(inputs, 0)}; }

  void copy(
      const mx::array& source,
      const std::optional<mx::array>& from,
      const std::optional<mx::array>& to,
      mx::array& target) {
    if (source.size() == 0 || (from && from->size() == 0)) {
      return;
    }
    Copy job = describe_copy(source, target);
    if (from) {
      job.params.count = from->shape(0);
      job.params.source_ids_stride = short_stride(from, 0);
      job.params.target_ids_stride = short_stride(to, 0);
    }
    run(
        [&](gpu::Queue& queue) {
          gpu::copy_blocks(queue, job.unit_bytes, job.params, source, from, to, target);
        },
        [&] {
          return std::bind(
              cpu::copy_blocks, job.unit_bytes, job.params, source.data<void>(),
              data_or_null<int32_t>(from), data_or_null<int32_t>(to), target.data<void>());
        });
  }
};

class DonateOrCopy final : public Copier {
 public:
  using Copier::Copier;

  const char* name() const override { return "DonateOrCopy"; }

 private:
  void prepare(const Arrays& inputs, Arrays& outputs) override {
    if (inputs[0].is_donatable() && has_distinct_elements(inputs[0])) {
      outputs[0].copy_shared_buffer(inputs[0]);
    } else {
      allocate(outputs[0]);
      lay_out_like(outputs[0], inputs[0]);
    }
  }

  void check_replay(const Arrays&) override {}

  void evaluate(const Arrays& inputs, Arrays& outputs) override {
    if (outputs[0].data_shared_ptr() != inputs[0].data_shared_ptr()) {
      copy(inputs[0], std::nullopt, std::nullopt, outputs[0]);
    }
  }
};

class CopyBlocks final : public Copier {
 public:
  using Copier::Copier;

  const char* name() const override { return "CopyBlocks"; }

 private:
  void check_replay(const Arrays& inputs) override {
    check_ids(Call("copy_blocks", stream()), inputs[1], inputs[2]);
  }

  void evaluate(const Arrays& inputs, Arrays& outputs) override {
    copy(inputs[0], inputs[1], inputs[2], outputs[0]);
  }
};

} // namespace

mx::array donate_or_copy(const mx::array& cache, mx::Stream stream) {
  return Operation::apply(std::make_shared<DonateOrCopy>(stream), {cache})[0];
}

Arrays copy_blocks(
    const Call& call,
    const Arrays& caches,
    const mx::array& src,
    const mx::array& dst,
    bool pooled) {
  const mx::array from = call.indices("src", src, 1, "[copies]");
  const mx::array to = call.indices("dst", dst, 1, "[copies]");
  check_ids(call, from, to);
  Arrays results;
  for (const mx::array& cache : caches) {
    if (cache.ndim() < 1 || cache.ndim() > kMaxCopyAxes) {
      call.fail(
          "caches[", results.size(), "] must have 1 to ", int(kMaxCopyAxes),
          " axes, blocks first, but has shape ", describe(cache.shape()));
    }
    Arrays inputs = {pooled ? cache : donate_or_copy(cache, call.stream()), from, to};
    results.push_back(
        Operation::apply(std::make_shared<CopyBlocks>(call.stream()), std::move(inputs))[0]);
  }
  return results;
}

} // namespace mlx_paged
