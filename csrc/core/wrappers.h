// The wrappers that transforms put around a tensor: which outlive their level, and which may be
// edited in place.
#pragma once

#include <algorithm>
#include <vector>

#include "levels.h"
#include "unwrapped.h"

namespace batchrules {

// No vmap has this level. A batched tensor is given it when it outlives its own, so that a later
// vmap does not take it for one of its batches.
constexpr int64_t kEscapedLevel = 63;

// The level of the outermost wrapper, or 0 if that has ended or there is none.
inline int64_t wrapper_level(const Tensor& tensor) {
  if (const auto* batched = at::functorch::maybeGetBatchedImpl(tensor)) return batched->level();
  const auto* wrapper = at::functorch::maybeGetTensorWrapper(tensor);
  return wrapper ? wrapper->level().value_or(0) : 0;
}

inline void mark_escaped(c10::TensorImpl* tensor, int64_t depth) {
  detail::unwrap(tensor, [&](const at::functorch::BatchedTensorImpl& vmap) {
    if (vmap.level() <= depth) return;
    const_cast<at::functorch::BatchedTensorImpl&>(vmap)._unsafe_set_level(kEscapedLevel);
  });
}

// The same tensor, which no `grad` at a level in (depth, level] takes for a captured one.
inline Tensor editable(const Tensor& tensor, int64_t depth, int64_t level) {
  if (level <= depth) return tensor;
  const auto kind = detail::layers()[level - 1].key();
  if (kind == at::functorch::TransformType::Vmap) {
    const auto [value, bdim] = at::functorch::unwrapTensorAtLevel(tensor, level);
    return at::functorch::makeBatched(editable(value, depth, level - 1), bdim, level);
  }
  if (kind != at::functorch::TransformType::Grad) return tensor;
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
      if (entry.is_alive()) {
        tensors.emplace_back(c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(entry.wrapper));
      }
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
