// Looks through the wrappers of functorch's transforms, without dispatching an op.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>

namespace batchrules {

struct Unwrapped {
  c10::TensorImpl* plain;
  uint64_t levels = 0;  // a bit for each vmap that batches the tensor

  explicit Unwrapped(c10::TensorImpl* tensor) : plain(tensor) {
    while (true) {
      if (plain->key_set().has(c10::DispatchKey::FuncTorchBatched)) {
        const auto* batched = static_cast<at::functorch::BatchedTensorImpl*>(plain);
        levels |= uint64_t{1} << batched->level();
        plain = batched->value().unsafeGetTensorImpl();
      } else if (plain->key_set().has(c10::DispatchKey::FuncTorchGradWrapper)) {
        plain = static_cast<at::functorch::TensorWrapper*>(plain)->value().unsafeGetTensorImpl();
      } else {
        return;
      }
    }
  }

  explicit Unwrapped(const at::Tensor& tensor) : Unwrapped(tensor.unsafeGetTensorImpl()) {}

  bool batched_at(int64_t level) const { return levels >> level & 1; }

  c10::StorageImpl* storage() const { return plain->unsafe_storage().unsafeGetStorageImpl(); }

  // The same for a tensor and all its views. A sparse tensor has no storage, and stands for itself.
  const void* memory() const { return storage() ? static_cast<const void*>(storage()) : plain; }
};

}  // namespace batchrules
