#include "ops/attention.h"

#include "ops/attention_inputs.h"
#include "ops/tokens.h"

namespace mlx_paged {
namespace {

class PagedAttention final : public Operation {
 public:
  PagedAttention(mx::Stream stream, const AttentionSettings& settings, bool returns_lse)
      : Operation(stream), settings_(settings), returns_lse_(returns_lse) {}

  const char* name() const override { return "PagedAttention"; }

 private:
  Outputs describe_outputs(const Arrays& inputs) const override {
    const mx::array& q = inputs[0];
    Outputs outputs = {{{q.shape(0), q.shape(1), settings_.value_dim(inputs[2])}, q.dtype()}};
    if (returns_lse_) {
      outputs.push_back({lse_shape(q), mx::float32});
    }
    settings_.continue_results(inputs, outputs);
    settings_.return_caches(inputs, outputs);
    return outputs;
  }

  void check_replay(const Arrays& inputs) override {
    check_replayed_attention(
        Call("paged_attention", stream()), settings_.unpack(inputs), settings_,
        /*has_values=*/true);
  }

  // A row of q is read only by the threadgroups of its tile, and before any of them writes it.
  bool works_in_place() const override {
    return launcher() != nullptr && settings_.piece.count == 1;
  }

  void evaluate(const Arrays& inputs, Arrays& outputs) override {
    mx::array& out = outputs[0];
    if (out.size() == 0) {
      return;
    }
    const AttentionArrays in = settings_.unpack(inputs);
    const auto lse = returns_lse_ ? std::optional(outputs[1]) : std::nullopt;
    run([&](gpu::Queue& queue) { attend_on_gpu(queue, in, settings_, out, lse); },
        [&] { return attention_task(in, settings_, out, lse); });
  }

  AttentionSettings settings_;
  bool returns_lse_;
};

} // namespace

void hadamard_rotate_queries(const Call& call, Batch& batch, const Storage& storage) {
  if (storage.key_rotation() != kNoRotation) {
    batch.q =
        store_tokens({.q = batch.q}, {.key_rotation = storage.key_rotation()}, call.stream())[0];
  }
}

Arrays paged_attention(const Call& call, Attention& attention, bool returns_lse) {
  const Storage storage = check_attention(call, attention);
  hadamard_rotate_queries(call, attention.batch, storage);
  Arrays inputs;
  AttentionSettings settings = pack_attention(attention, storage, inputs);
  BatchParams batch =
      batch_params(attention.batch, settings.options.causal, settings.options.window);
  if (const auto& indices = attention.options.arrays.key_indices) {
    batch = gpu::as_selected_batch(batch, indices->shape(2) * settings.options.key_span);
  }
  const gpu::CallSize size{
      batch, attention.batch.q.shape(2) + settings.value_dim(storage.v.data), batch.num_queries};
  Arrays results =
      apply_in_pieces(settings, std::move(inputs), size, [&](const AttentionSettings& piece) {
        return std::make_shared<PagedAttention>(call.stream(), piece, returns_lse);
      });
  if (const Rotation rotation = storage.value_rotation(); rotation != kNoRotation) {
    results[0] = store_tokens({.q = results[0]}, settings_to_undo(rotation), call.stream())[0];
  }
  return results;
}

} // namespace mlx_paged
