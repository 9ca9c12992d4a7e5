// Reads which derivatives the transforms take of a call.
#pragma once

#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/TensorWrapper.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "unwrapped.h"

namespace batchrules {

// As in batchrules/_core/plumbing.py, which describes them.
enum Taken : int64_t {
  kForward = 1,
  kOverForward = 2,
  kOverReverse = 4,
  kAutogradOverReverse = 8,
  kThirdOrder = 16,
};

inline bool differentiates(const at::functorch::DynamicLayer& layer) {
  using at::functorch::TransformType;
  return layer.key() == TransformType::Grad || layer.key() == TransformType::Jvp;
}

// For a call that has come to the autograd kernel of the innermost transform. With none active,
// only forward mode that is being traced counts, which is how torch.func.linearize works.
inline int64_t derivatives_taken(c10::ArrayRef<c10::IValue> args) {
  using c10::impl::TorchDispatchModeKey, c10::impl::TorchDispatchModeTLS;
  const auto& layers = at::functorch::getDynamicLayerStack();
  if (layers.empty() ? !TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY)
                     : !differentiates(layers.back())) {
    return 0;
  }
  bool forward = false, reverse = false, by_autograd = false, by_forward_ad = false;
  const auto read = [&](const c10::IValue& arg) {
    if (!arg.isTensor() || !arg.toTensor().defined()) return;
    const at::Tensor& tensor = arg.toTensor();
    c10::TensorImpl* plain = Unwrapped(tensor).plain;
    forward |= tensor._fw_grad(/*level=*/0).defined();
    reverse |= tensor.requires_grad() && c10::GradMode::is_enabled();
    by_autograd |= plain->requires_grad() && c10::GradMode::is_enabled();
    by_forward_ad |= at::Tensor(c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(plain))
                         ._fw_grad(/*level=*/0)
                         .defined();
  };
  for (const c10::IValue& arg : args) {
    std::ranges::for_each(arg.isList() ? arg.toListRef() : c10::ArrayRef(arg), read);
  }
  if (layers.empty()) return forward ? kForward + kOverForward * by_autograd : 0;
  // A tangent beside a gradient comes from forward_ad.dual_level inside grad.
  const auto outer =
      std::ranges::count_if(layers, differentiates) - 1 + (by_forward_ad || (forward && reverse));
  return kForward * forward + kOverForward * (forward && (outer || by_autograd)) +
         kOverReverse * (reverse && outer) + kAutogradOverReverse * (reverse && by_autograd) +
         kThirdOrder * ((forward || reverse) && outer > 1);
}

// Whether the innermost transform differentiates, and `tensor` comes from outside it.
inline bool is_captured(const at::Tensor& tensor) {
  const auto& layers = at::functorch::getDynamicLayerStack();
  if (layers.empty() || !differentiates(layers.back())) return false;
  const auto* wrapper = at::functorch::maybeGetTensorWrapper(tensor);
  return !wrapper || wrapper->level() != layers.back().layerId();
}

// Hides the innermost transform for as long as the result lives.
[[nodiscard]] inline auto outside_innermost_transform() {
  return c10::make_scope_exit([layer = at::functorch::popDynamicLayer()]() mutable {
    at::functorch::pushDynamicLayer(std::move(layer));
  });
}

}  // namespace batchrules
