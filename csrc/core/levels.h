// Reads functorch's stack of transforms, and unwraps and wraps tensors for the innermost vmap.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/functorch/PlumbingHelper.h>

#include <algorithm>
#include <bit>
#include <optional>

#include "unwrapped.h"

// Last: its names would make calls in functorch's headers ambiguous.
#include <ATen/LegacyBatchedTensorImpl.h>

namespace batchrules {

using at::Tensor;
using c10::SymDimVector;
using c10::SymInt;
using c10::SymIntArrayRef;

namespace detail {

// The active transforms, from the outermost in. Each layer's id is its depth, counted from 1.
inline const auto& layers() { return at::functorch::getDynamicLayerStack(); }

// Null outside any transform.
inline const at::functorch::DynamicLayer* innermost_layer() {
  return layers().empty() ? nullptr : &layers().back();
}

}  // namespace detail

// Whether a tensor is batched by a vmap that has returned.
inline bool has_escaped(const Unwrapped& tensor) {
  const auto* layer = detail::innermost_layer();
  const int64_t innermost_vmap = int64_t(std::bit_width(tensor.levels)) - 1;
  return innermost_vmap > (layer ? layer->layerId() : 0);
}

// A rule's view of a tensor argument or result. Without a bdim, the examples share the value.
struct Batched {
  Tensor value;
  std::optional<int64_t> bdim;
  SymInt size = 0;  // of the batch; a result need not say

  const SymInt& batch_size() const { return size; }

  // The rank of one example.
  int64_t rank() const { return value.dim() - bdim.has_value(); }

  // The batch dim first, of size 1 if the value is shared, then size-1 dims up to an example of
  // this rank: ready to broadcast.
  Tensor aligned(int64_t to_rank = 0) const {
    Tensor result = !bdim ? value.unsqueeze(0) : *bdim == 0 ? value : value.movedim(*bdim, 0);
    for (int64_t r = rank(); r < to_rank; ++r) result = result.unsqueeze(1);
    return result;
  }

  // As aligned, with a shared value expanded to the batch size.
  Tensor front(int64_t to_rank = 0) const {
    Tensor result = aligned(to_rank);
    if (bdim) return result;
    SymDimVector sizes(result.sym_sizes());
    sizes[0] = size;
    return result.expand_symint(sizes);
  }
};

// The innermost vmap of torch.func, for a Handler that unwraps its own arguments. While this lives,
// the ops that the Handler calls skip that vmap.
class Vmap {
 public:
  Vmap(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> /*args*/) {
    const auto* layer = detail::innermost_layer();
    TORCH_CHECK(layer, op.operator_name(), ": a tensor has escaped from inside a vmap. ",
                "Return it from the mapped function instead of storing it.");
    id_ = layer->layerId();
    size_ = layer->batchSize();
  }

  // Whether that vmap has no examples. Ask only at a stage that runs inside vmap.
  static bool is_empty() {
    const auto* layer = detail::innermost_layer();
    return layer && layer->batchSize().maybe_as_int() == 0;
  }

  Batched unwrap(const Tensor& tensor) const {
    auto [value, bdim] = at::functorch::unwrapTensorAtLevel(tensor, id_);
    return {std::move(value), bdim, size_};
  }

  Tensor wrap(Batched result) const {
    return at::functorch::makeBatched(std::move(result.value), result.bdim, id_);
  }

 private:
  int64_t id_;
  SymInt size_;
  c10::impl::ExcludeDispatchKeyGuard below_{c10::DispatchKey::FuncTorchBatched};
};

// The same for the older vmap, which is behind is_grads_batched and jacobian(vectorize=True).
// It keeps all of a tensor's levels in one wrapper, sorted, so unwrapping removes the last.
class OlderVmap {
 public:
  OlderVmap(const c10::OperatorHandle& /*op*/, c10::ArrayRef<c10::IValue> args) {
    for (const auto& arg : args) {
      const auto* impl = arg.isTensor() ? at::maybeGetBatchedImpl(arg.toTensor()) : nullptr;
      if (impl && impl->bdims().back().level() > id_) {
        id_ = impl->bdims().back().level();
        size_ = impl->value().sym_size(impl->bdims().back().dim());
      }
    }
  }

  Batched unwrap(const Tensor& tensor) const {
    const auto* impl = at::maybeGetBatchedImpl(tensor);
    if (!impl || impl->bdims().back().level() != id_) return {tensor, std::nullopt, size_};
    at::BatchDims outer;
    for (size_t i = 0; i + 1 < impl->bdims().size(); ++i) outer.push_back(impl->bdims()[i]);
    const int64_t dim = impl->bdims().back().dim();
    const auto hidden = std::ranges::count_if(outer, [&](auto d) { return d.dim() < dim; });
    return {outer.empty() ? impl->value() : at::makeBatched(impl->value(), outer), dim - hidden,
            size_};
  }

  Tensor wrap(Batched result) const {
    return result.bdim ? at::addBatchDim(result.value, id_, *result.bdim) : result.value;
  }

 private:
  int64_t id_ = -1;
  SymInt size_;
};

}  // namespace batchrules
