// One kernel rotates, quantises and stores a step's tokens, and attention follows it. In a
// single kernel, each part of a split context would redo the rotation and wait for the store.

#include "ops/step.h"

#include <cmath>
#include <numbers>
#include <utility>

#include "mlx/ops.h"
#include "ops/attention_inputs.h"
#include "ops/cache.h"
#include "ops/tokens.h"

namespace mlx_paged {
namespace {

RopeParams check_rope(const Call& call, const RopeOptions& rope, const mx::array& q) {
  if (rope.dims < 0 || rope.dims % 2 != 0 || rope.dims > q.shape(2)) {
    call.fail(
        "rope_dims must be even, from 0 to the head size of q, ", q.shape(2), ", but is ",
        rope.dims);
  }
  if (!std::isfinite(rope.scale)) {
    call.fail("rope_scale must be finite, but is ", rope.scale);
  }
  if (rope.freqs) {
    call.expect_float("rope_freqs", *rope.freqs);
    if (rope.freqs->shape() != mx::Shape{rope.dims / 2}) {
      call.fail(
          "rope_freqs must have shape [rope_dims / 2], but rope_dims is ", rope.dims,
          " and it has shape ", describe(rope.freqs->shape()));
    }
  } else if (!(std::isfinite(rope.base) && rope.base > 0)) {
    call.fail("rope_base must be finite and positive, but is ", rope.base);
  }

  const double rate = rope.scale / (2 * std::numbers::pi);
  const double ratio = rope.freqs || rope.dims == 0 ? 1 : std::pow(rope.base, -2.0 / rope.dims);
  return {
      .rate_high = float(rate),
      .rate_low = float(rate - float(rate)),
      .ratio_high = float(ratio),
      .ratio_low = float(ratio - float(ratio)),
      .dims = rope.dims,
      .traditional = rope.traditional};
}

constexpr int kTokenAxis = 2;

// `[S, H, 1, D]` as `[S, H, D]`, outside the graph. Before evaluation it has only a shape.
mx::array without_token_axis(const mx::array& rows, bool has_memory) {
  mx::array view({rows.shape(0), rows.shape(1), rows.shape(3)}, rows.dtype(), nullptr, {});
  if (has_memory) {
    view.copy_shared_buffer(
        rows, {rows.strides(0), rows.strides(1), rows.strides(3)}, rows.flags(), rows.data_size());
  }
  return view;
}

// Takes attention's inputs, then any write_lens, any rope_freqs, k, and any v. It is one primitive
// for all its kernels, because decoding a small model is bound by what the host spends on each.
class DecodeStep final : public Operation {
 public:
  DecodeStep(
      mx::Stream stream,
      const AttentionSettings& attention,
      const TokenSettings& tokens,
      bool has_freqs,
      bool is_partial)
      : Operation(stream),
        attention_(attention),
        tokens_(tokens),
        has_freqs_(has_freqs),
        is_partial_(is_partial) {}

  const char* name() const override { return "DecodeStep"; }

 private:
  Outputs describe_outputs(const Arrays& inputs) const override {
    mx::Shape shape = inputs[0].shape();
    shape.back() = attention_.value_dim(inputs[2]);
    if (is_partial_) {
      shape = {shape[0], shape[1], shape.back()};
    }
    Outputs outputs = {{std::move(shape), inputs[0].dtype()}};
    if (is_partial_) {
      outputs.push_back({lse_shape(inputs[0]), mx::float32});
    }
    if (attention_.returns_caches) {
      attention_.return_caches(inputs, outputs);
    } else {
      outputs.push_back(alias(inputs, 1));
      outputs.push_back(alias(inputs, 2));
    }
    return outputs;
  }

  gpu::TokenArrays token_arrays(const Arrays& inputs, const AttentionArrays& in) const {
    const bool changes_q = tokens_.rope.dims > 0 || tokens_.key_rotation != kNoRotation;
    const bool has_values = attention_.latent_dims == 0;
    const auto k = inputs.end() - (has_values ? 2 : 1);
    return {
        .q = changes_q ? std::optional(in.q) : std::nullopt,
        .k = *k,
        .v = has_values ? std::optional(k[1]) : std::nullopt,
        .places = is_partial_ ? k[has_freqs_ ? -2 : -1] : in.context_lens,
        .block_tables = in.block_tables,
        .rope_freqs = has_freqs_ ? std::optional(k[-1]) : std::nullopt,
        .k_cache = in.k_cache,
        .v_cache = has_values ? std::optional(in.v_cache) : std::nullopt,
        .k_scales = in.k_scales,
        .v_scales = has_values ? in.v_scales : std::nullopt};
  }

  void check_replay(const Arrays& inputs) override {
    const Call call("masked_multihead_attention", stream());
    const AttentionArrays in = attention_.unpack(inputs);
    check_replayed_attention(call, in, attention_, /*has_values=*/true);
    check_replayed_tokens(call, token_arrays(inputs, in), tokens_);
  }

  void evaluate(const Arrays& inputs, Arrays& outputs) override {
    mx::array& out = outputs[0];
    if (out.size() == 0) {
      return;
    }
    AttentionArrays in = attention_.unpack(inputs);
    const bool has_token_axis = in.q.ndim() == 4;
    if (has_token_axis) {
      in.q = without_token_axis(in.q, true);
    }
    gpu::TokenArrays stored = token_arrays(inputs, in);
    if (has_token_axis) {
      stored.k = without_token_axis(*stored.k, true);
      if (stored.v) {
        stored.v = without_token_axis(*stored.v, true);
      }
    }
    const TokenParams params = token_params(stored, tokens_);

    const auto lse = is_partial_ ? std::optional(outputs[1]) : std::nullopt;
    // An output over rotated values is rotated back in place.
    gpu::TokenArrays rotated;
    TokenParams undoing = {};
    if (tokens_.value_rotation != kNoRotation) {
      rotated.q = out.ndim() == 4 ? without_token_axis(out, true) : out;
      undoing = token_params(rotated, settings_to_undo(tokens_.value_rotation));
    }

    std::optional<mx::array> q_out;
    run(
        [&](gpu::Queue& queue) {
          if (stored.q) {
            in.q = q_out.emplace(queue.scratch(in.q.shape(), in.q.dtype()));
          }
          gpu::store_tokens(queue, out.dtype(), params, stored, q_out);
          attend_on_gpu(queue, in, attention_, out, lse);
          if (rotated.q) {
            gpu::store_tokens(queue, out.dtype(), undoing, rotated, rotated.q);
          }
        },
        [&] {
          if (stored.q) {
            in.q = q_out.emplace(cpu_scratch(in.q.shape(), in.q.dtype()));
          }
          return
              [store = std::bind(
                   cpu::store_tokens, float_type(out), params, cpu_pointers(stored, q_out)),
               attend = attention_task(in, attention_, out, lse),
               undo = std::bind(
                   cpu::store_tokens, float_type(out), undoing, cpu_pointers(rotated, rotated.q)),
               is_rotated = rotated.q.has_value(), q_out] {
                store();
                attend();
                if (is_rotated) {
                  undo();
                }
              };
        });
  }

  AttentionSettings attention_;
  TokenSettings tokens_;
  bool has_freqs_;
  bool is_partial_;
};

} // namespace

Arrays decode_step(
    const Call& call,
    Attention& attention,
    const mx::array& k,
    const std::optional<mx::array>& v,
    const RopeOptions& rope,
    bool has_token_axis,
    const std::optional<mx::array>& write_lens) {
  const auto to_check = [&](const char* name, const mx::array& rows) {
    if (!has_token_axis) {
      return rows;
    }
    if (rows.ndim() != 4 || rows.shape(kTokenAxis) != 1) {
      call.fail(name, " must have shape [S, heads, 1, D], but has shape ", describe(rows.shape()));
    }
    return without_token_axis(rows, false);
  };
  Batch& batch = attention.batch;
  const mx::array q = std::exchange(batch.q, to_check("q", batch.q));
  const mx::array keys = to_check("k", k);

  attention.options.scalars.is_step = true;
  Storage storage = check_attention(call, attention);
  call.expect_same_type("k", keys, "q", batch.q);
  const auto values = v ? std::optional(to_check("v", *v)) : std::nullopt;
  check_new_tokens(call, keys, values, storage, "context_lens", batch.context_lens);
  if (storage.is_latent() && rope.dims != 0) {
    call.fail("The first dims of a latent cache are its values, so rope_dims must be 0");
  }

  TokenSettings tokens = settings_for(storage);
  tokens.is_step = true;
  tokens.cyclic_window = attention.options.scalars.cyclic_window.value_or(0);
  tokens.rope = check_rope(call, rope, batch.q);

  const mx::Stream stream = call.stream();
  batch.q = q;
  if (!storage.pooled) {
    storage.k.data = donate_or_copy(storage.k.data, stream);
    storage.v.data = donate_or_copy(storage.v.data, stream);
  }
  Arrays inputs;
  const AttentionSettings settings = pack_attention(attention, storage, inputs);
  if (write_lens) {
    inputs.push_back(call.indices("write_lens", *write_lens, 1, "[S]"));
    call.expect_agreement(
        write_lens->shape() == batch.context_lens.shape(), "number of sequences", "write_lens",
        *write_lens, "context_lens", batch.context_lens);
  }
  if (rope.freqs) {
    inputs.push_back(mx::astype(*rope.freqs, mx::float32, stream));
  }
  inputs.push_back(k);
  if (v) {
    inputs.push_back(*v);
  }
  return Operation::apply(
      std::make_shared<DecodeStep>(
          stream, settings, tokens, rope.freqs.has_value(), write_lens.has_value()),
      std::move(inputs));
}

} // namespace mlx_paged
