#include "ops/cache.h"
#include "ops/operation.h"
#include "ops/tokens.h"

namespace mlx_paged {

void check_new_tokens(
    const Call& call,
    const mx::array& k,
    const std::optional<mx::array>& v,
    const Storage& storage,
    const char* places_name,
    const mx::array& places) {
  check_rows(call, "k", k, "k_cache", storage.k.data, places_name, places);
  if (storage.is_latent()) {
    if (v) {
      call.fail("A latent cache stores only keys, so v must be None");
    }
    return;
  }
  check_rows(call, "v", *v, "v_cache", storage.v.data, places_name, places);
  const bool is_plain = storage.format == kPlain;
  call.expect_same_type("v", *v, is_plain ? "v_cache" : "k", is_plain ? storage.v.data : k);
}

Arrays write_tokens(
    const Call& call,
    const mx::array& k,
    const std::optional<mx::array>& v,
    const CacheArguments& caches,
    const mx::array& slot_mapping,
    bool finds_scales) {
  if (finds_scales && mx::issubdtype(caches.k_cache.dtype(), mx::floating)) {
    call.fail("k_cache must be int8 or uint8, but is ", caches.k_cache.dtype());
  }
  Storage storage = check_storage(call, caches, "k", k);
  const mx::array slots = call.indices("slot_mapping", slot_mapping, 1, "[T]");
  check_new_tokens(call, k, v, storage, "slot_mapping", slots);
  TokenSettings settings = settings_for(storage);
  const mx::Stream stream = call.stream();
  if (storage.pooled) {
    return store_tokens(
        {.k = k,
         .v = v,
         .places = slots,
         .k_cache = storage.k.data,
         .v_cache = v ? std::optional(storage.v.data) : std::nullopt,
         .k_scales = storage.k.scales,
         .v_scales = v ? storage.v.scales : std::nullopt},
        settings, stream);
  }

  settings.finds_scales = finds_scales;
  if (finds_scales) {
    check_found_scales(call, "k_scale", *storage.k.scales, storage.k.data);
    storage.k.scales = donate_or_copy(*storage.k.scales, stream);
  }
  if (finds_scales && v) {
    check_found_scales(call, "v_scale", *storage.v.scales, storage.v.data);
    storage.v.scales = donate_or_copy(*storage.v.scales, stream);
  }
  // One cache to a primitive: MLX holds a primitive's other outputs until it has run, which would
  // make a second write in the same graph copy them.
  const Arrays keys = store_tokens(
      {.k = k,
       .places = slots,
       .k_cache = donate_or_copy(storage.k.data, stream),
       .k_scales = storage.k.scales},
      settings, stream);
  if (!v) {
    return keys;
  }
  const Arrays values = store_tokens(
      {.v = v,
       .places = slots,
       .v_cache = donate_or_copy(storage.v.data, stream),
       .v_scales = storage.v.scales},
      settings, stream);
  return finds_scales ? Arrays{keys[0], values[0], keys[1], values[1]} : Arrays{keys[0], values[0]};
}

Arrays gather(
    const Call& call, const CacheArguments& caches, const mx::array& slot_mapping, mx::Dtype type) {
  const Storage storage =
      check_storage(call, caches, "dtype", mx::array(mx::Shape{}, type, nullptr, {}));
  return gather_tokens(
      storage, call.indices("slot_mapping", slot_mapping, 1, "[T]"), type, call.stream());
}

} // namespace mlx_paged
