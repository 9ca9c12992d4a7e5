// Reads and changes functorch's stack of active transforms. A transform's level is its place in
// that stack, counted from 1 for the outermost. A batch rule sees none that is inside its own vmap.
#pragma once

#include <ATen/functorch/DynamicLayer.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <bit>

#include "unwrapped.h"

namespace batchrules {

using Transform = at::functorch::TransformType;

namespace detail {

inline const auto& layers() { return at::functorch::getDynamicLayerStack(); }

inline bool innermost_differentiates() {
  return !layers().empty() &&
         (layers().back().key() == Transform::Grad || layers().back().key() == Transform::Jvp);
}

}  // namespace detail

// Returns the level of the innermost transform, or 0 if none is active.
inline int64_t current_level() { return std::ssize(detail::layers()); }

// Counts the active transforms of one kind whose level is past `level`.
inline int64_t count_transforms(Transform kind, int64_t level = 0) {
  return std::ranges::count_if(
      detail::layers(), [&](const auto& x) { return x.key() == kind && x.layerId() > level; });
}

// Returns nothing unless a vmap is active at `level`, and its batch size is not symbolic.
inline std::optional<int64_t> batch_size_at(int64_t level) {
  if (level < 1 || level > current_level()) return std::nullopt;
  const auto& layer = detail::layers()[level - 1];
  return layer.key() == Transform::Vmap ? layer.batchSize().maybe_as_int() : std::nullopt;
}

// make_fx records a graph through this mode, and so do torch.compile and linearize.
inline bool is_traced() {
  using c10::impl::TorchDispatchModeKey, c10::impl::TorchDispatchModeTLS;
  return TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY).has_value();
}

// A tensor has escaped if a vmap that has returned still batches it.
inline bool has_escaped(const Unwrapped& tensor) {
  return int64_t(std::bit_width(tensor.levels)) - 1 > current_level();
}

// A tensor is captured if the innermost transform is a grad or a jvp, and it comes from outside.
inline bool is_captured(const Tensor& tensor) {
  const auto* wrapper = at::functorch::maybeGetTensorWrapper(tensor);
  return detail::innermost_differentiates() && (!wrapper || wrapper->level() != current_level());
}

// Hides the innermost transform for as long as the result lives.
[[nodiscard]] inline auto outside_innermost_transform() {
  return c10::make_scope_exit([layer = at::functorch::popDynamicLayer()]() mutable {
    at::functorch::pushDynamicLayer(std::move(layer));
  });
}

// Ends every transform whose level is past `level`.
inline void end_transforms(int64_t level) {
  while (current_level() > level) at::functorch::popDynamicLayerAndDeleteMetadata();
}

}  // namespace batchrules
