// Looks through the wrappers of functorch's transforms, without dispatching an op.
#pragma once

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/core/Tensor.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>
#include <c10/core/GradMode.h>

namespace batchrules {

using at::Tensor;

// Returns a new reference to a tensor that something else keeps alive.
inline Tensor tensor_of(c10::TensorImpl* impl) {
  return Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

inline bool is_symbolic(const Tensor& x) {
  return x.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

inline bool has_tangent(const Tensor& x) { return x._fw_grad(/*level=*/0).defined(); }

inline bool needs_gradient(const Tensor& x) {
  return x.requires_grad() && c10::GradMode::is_enabled();
}

inline bool is_grad_wrapper(const Tensor& x) {
  return x.key_set().has(c10::DispatchKey::FuncTorchGradWrapper);  // jvp uses this wrapper too
}

inline bool is_functional_wrapper(const Tensor& x) {
  return x.key_set().has(c10::DispatchKey::Functionalize);
}

// Returns null unless the outermost wrapper is a vmap's.
inline at::functorch::BatchedTensorImpl* vmap_wrapper(const Tensor& x) {
  if (!x.key_set().has(c10::DispatchKey::FuncTorchBatched)) return nullptr;
  return static_cast<at::functorch::BatchedTensorImpl*>(x.unsafeGetTensorImpl());
}

// Takes off one wrapper of vmap, grad or jvp. Returns null if there is none.
inline const Tensor* inside_wrapper(const Tensor& x) {
  if (const auto* vmap = vmap_wrapper(x)) return &vmap->value();
  if (!is_grad_wrapper(x)) return nullptr;
  return &static_cast<at::functorch::TensorWrapper*>(x.unsafeGetTensorImpl())->value();
}

// Takes off the wrappers of vmap, grad and jvp. It stops at a wrapper of functionalize, which is
// where a write to the tensor stops.
inline const Tensor& plain_tensor(const Tensor& x) {
  const Tensor* inner = inside_wrapper(x);
  return inner ? plain_tensor(*inner) : x;
}

// Tries `test` on a tensor and then inside each wrapper, functionalize's too, until it holds.
template <class Test>
bool at_any_level(const Tensor& x, const Test& test) {
  if (test(x)) return true;
  if (const Tensor* inner = inside_wrapper(x)) return at_any_level(*inner, test);
  return is_functional_wrapper(x) &&
         at_any_level(at::functionalization::impl::unsafeGetFunctionalWrapper(x)->value(), test);
}

inline bool is_batched(const Tensor& x) { return at_any_level(x, vmap_wrapper); }

// Returns a bit for the level of each vmap that batches a tensor.
inline uint64_t batch_levels(const Tensor& x) {
  uint64_t levels = 0;
  at_any_level(x, [&](const Tensor& each) {
    if (const auto* vmap = vmap_wrapper(each)) levels |= uint64_t{1} << vmap->level();
    return false;
  });
  return levels;
}

inline bool has_no_examples(const Tensor& x) {
  return at_any_level(x, [](const Tensor& each) {
    const auto* vmap = vmap_wrapper(each);
    return vmap && vmap->value().sym_size(vmap->bdim()).maybe_as_int() == 0;
  });
}

// Some transform, or plain autograd outside them all, may take the gradient of such a tensor.
inline bool may_need_gradient(const Tensor& x) {
  return at_any_level(x, [](const Tensor& each) { return each.requires_grad(); });
}

// Nothing batches or differentiates a constant, so a rule may give it to ops that lack a derivative
// or a batch rule.
inline bool is_constant(const Tensor& x) {
  return !at_any_level(x, [](const Tensor& each) {
    return inside_wrapper(each) || has_tangent(each) || needs_gradient(each);
  });
}

// Points to what `plain_tensor` returns, without keeping it alive, and lists the vmaps taken off.
struct Unwrapped {
  explicit Unwrapped(const Tensor& tensor) {
    for (const Tensor* x = &tensor; x; x = inside_wrapper(*x)) {
      if (const auto* vmap = vmap_wrapper(*x)) levels |= uint64_t{1} << vmap->level();
      plain = x->unsafeGetTensorImpl();
    }
  }

  bool batched_at(int64_t level) const { return levels >> level & 1; }

  c10::StorageImpl* storage() const { return plain->unsafe_storage().unsafeGetStorageImpl(); }

  // A tensor and all its views give one address. A sparse tensor has no storage, and gives its own.
  const void* memory() const { return storage() ? static_cast<const void*>(storage()) : plain; }

  c10::TensorImpl* plain = nullptr;
  uint64_t levels = 0;  // a bit for the level of each vmap
};

}  // namespace batchrules
