// Makes and changes the wrappers of transforms, and finds those that outlive their level.
#pragma once

#include <algorithm>
#include <vector>

#include "batched.h"

namespace batchrules {

// No vmap has this level. A batched tensor is given it when it outlives its own, so that a later
// vmap does not take it for one of its batches.
constexpr int64_t kEscapedLevel = 63;

// Returns the level of the outermost wrapper, or 0 if that has ended or there is none.
inline int64_t wrapper_level(const Tensor& tensor) {
  if (const auto* batched = at::functorch::maybeGetBatchedImpl(tensor)) return batched->level();
  const auto* wrapper = at::functorch::maybeGetTensorWrapper(tensor);
  return wrapper ? wrapper->level().value_or(0) : 0;
}

// The wrapper of a grad or a jvp that has returned is dead.
using at::functorch::isDeadTensorWrapper;

// Wraps `rows`, whose first dim is the batch, for the vmap at `level`.
inline Tensor as_batch(const Tensor& rows, int64_t level) {
  return at::functorch::makeBatched(rows, 0, level);
}

// Marks the wrapper of each vmap whose level is past `depth`.
inline void mark_escaped(const Tensor& tensor, int64_t depth) {
  for (const Tensor* x = &tensor; x; x = inside_wrapper(*x)) {
    auto* vmap = vmap_wrapper(*x);
    if (vmap && vmap->level() > depth) vmap->_unsafe_set_level(kEscapedLevel);
  }
}

// A grad refuses to edit a tensor that it has captured. This wraps one again, so that no grad at a
// level in (depth, level] refuses it.
inline Tensor editable(Tensor tensor, int64_t depth, int64_t level) {
  if (level == current_level()) tensor = at::functorch::unwrapIfDead(tensor);
  if (level <= depth) return tensor;
  const auto kind = detail::layers()[level - 1].key();
  if (kind == Transform::Vmap) {
    const auto [value, bdim] = at::functorch::unwrapTensorAtLevel(tensor, level);
    return at::functorch::makeBatched(editable(value, depth, level - 1), bdim, level);
  }
  if (kind != Transform::Grad) return tensor;
  const auto* wrapper = at::functorch::maybeGetTensorWrapper(tensor);
  const bool is_wrapped = wrapper && wrapper->level() == level;
  if (is_wrapped && !wrapper->is_immutable()) return tensor;
  const Tensor inner = editable(is_wrapped ? wrapper->value() : tensor, depth, level - 1);
  return at::functorch::makeTensorWrapper(inner, level, /*is_immutable=*/false);
}

// A list of wrappers that keeps none of them alive. A weak reference to a wrapper would keep the
// tensor inside it, so each is given a tag that dies with it.
class WeakWrappers {
 public:
  void add(const Tensor& tensor) {
    c10::TensorImpl* wrapper = tensor.unsafeGetTensorImpl();
    if (!wrapper->get_backend_meta()) wrapper->set_backend_meta(c10::make_intrusive<Tag>());
    if (entries_.size() >= limit_) {
      std::erase_if(entries_, [](const Entry& entry) { return entry.tag.expired(); });
      limit_ = std::max(limit_, 2 * entries_.size());
    }
    entries_.push_back({Weak(wrapper->get_backend_meta_intrusive_ptr()), wrapper});
  }

  bool any_alive() const { return std::ranges::any_of(entries_, &Entry::is_alive); }

  std::vector<Tensor> alive() const {
    std::vector<Tensor> tensors;
    for (const Entry& entry : entries_) {
      if (entry.is_alive()) tensors.push_back(tensor_of(entry.wrapper));
    }
    return tensors;
  }

  void clear() { entries_.clear(); }

 private:
  struct Tag final : c10::BackendMeta {
    using Pointer = c10::intrusive_ptr<c10::BackendMeta>;
    Pointer clone(const Pointer& /*self*/) const override { return {}; }
  };

  using Weak = c10::weak_intrusive_ptr<c10::BackendMeta>;

  struct Entry {
    bool is_alive() const { return !tag.expired() && c10::raw::intrusive_ptr::use_count(wrapper); }

    Weak tag;
    c10::TensorImpl* wrapper;
  };

  std::vector<Entry> entries_;
  size_t limit_ = 256;
};

}  // namespace batchrules
