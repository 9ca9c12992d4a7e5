// Looks through the wrappers of functorch's transforms, without dispatching an op.
#pragma once

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/core/Tensor.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>

namespace batchrules {

namespace detail {

// Returns the tensor inside all wrappers of vmap, grad and jvp, and calls `visit` on each of
// vmap's.
template <class Visit>
c10::TensorImpl* unwrap(c10::TensorImpl* tensor, const Visit& visit) {
  while (true) {
    if (tensor->key_set().has(c10::DispatchKey::FuncTorchBatched)) {
      const auto* batched = static_cast<at::functorch::BatchedTensorImpl*>(tensor);
      visit(*batched);
      tensor = batched->value().unsafeGetTensorImpl();
    } else if (tensor->key_set().has(c10::DispatchKey::FuncTorchGradWrapper)) {
      tensor = static_cast<at::functorch::TensorWrapper*>(tensor)->value().unsafeGetTensorImpl();
    } else {
      return tensor;
    }
  }
}

}  // namespace detail

// A tensor without the wrappers of vmap, grad and jvp. One of functionalize's stays on.
struct Unwrapped {
  c10::TensorImpl* plain;
  uint64_t levels = 0;  // a bit for each vmap that batches the tensor

  explicit Unwrapped(c10::TensorImpl* tensor) {
    plain =
        detail::unwrap(tensor, [&](const auto& vmap) { levels |= uint64_t{1} << vmap.level(); });
  }

  explicit Unwrapped(const at::Tensor& tensor) : Unwrapped(tensor.unsafeGetTensorImpl()) {}

  bool batched_at(int64_t level) const { return levels >> level & 1; }

  c10::StorageImpl* storage() const { return plain->unsafe_storage().unsafeGetStorageImpl(); }

  // The same for a tensor and all its views. A sparse tensor has no storage, and stands for itself.
  const void* memory() const { return storage() ? static_cast<const void*>(storage()) : plain; }
};

// The batch size of each vmap that batches a tensor, whatever other transforms wrap it.
inline c10::SymDimVector batch_sizes(const at::Tensor& tensor) {
  c10::SymDimVector sizes;
  const auto note = [&](const auto& vmap) { sizes.push_back(vmap.value().sym_size(vmap.bdim())); };
  c10::TensorImpl* inner = detail::unwrap(tensor.unsafeGetTensorImpl(), note);
  while (inner->key_set().has(c10::DispatchKey::Functionalize)) {
    const at::Tensor& value = static_cast<at::FunctionalTensorWrapper*>(inner)->value();
    inner = detail::unwrap(value.unsafeGetTensorImpl(), note);
  }
  return sizes;
}

inline bool is_batched(const at::Tensor& tensor) { return !batch_sizes(tensor).empty(); }

// Whether the outermost wrapper is that of torch.func's grad, vjp or jvp.
inline bool has_grad_wrapper(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper);
}

}  // namespace batchrules
