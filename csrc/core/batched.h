// Unwraps and wraps tensors for the innermost vmap.
#pragma once

#include <ATen/functorch/PlumbingHelper.h>

#include <algorithm>
#include <optional>

#include "op_call.h"

// This comes last, because its names would make calls in functorch's headers ambiguous.
#include <ATen/LegacyBatchedTensorImpl.h>

namespace batchrules {

using c10::SymDimVector;
using c10::SymInt;
using c10::SymIntArrayRef;

// A rule's view of a tensor argument or result. Without a bdim, the examples share the value.
struct Batched {
  Tensor value;
  std::optional<int64_t> bdim;
  SymInt batch_size = 0;  // a result may leave this out

  // These three describe one example.
  int64_t rank() const { return value.dim() - bdim.has_value(); }
  SymInt size(int64_t dim) const { return shape()[c10::maybe_wrap_dim(dim, rank(), false)]; }
  SymDimVector shape() const {
    SymDimVector sizes(value.sym_sizes());
    if (bdim) sizes.erase(sizes.begin() + *bdim);
    return sizes;
  }

  // Returns a view that is ready to broadcast. The batch dim is first, and has size 1 if the value
  // is shared. Dims of size 1 after it pad an example to `to_rank`.
  Tensor aligned(int64_t to_rank = 0) const {
    Tensor result = !bdim ? value.unsqueeze(0) : *bdim == 0 ? value : value.movedim(*bdim, 0);
    for (int64_t r = rank(); r < to_rank; ++r) result = result.unsqueeze(1);
    return result;
  }

  // Returns `aligned(to_rank)`, with a shared value expanded to the batch size.
  Tensor front(int64_t to_rank = 0) const {
    Tensor result = aligned(to_rank);
    if (bdim) return result;
    SymDimVector sizes(result.sym_sizes());
    sizes[0] = batch_size;
    return result.expand_symint(sizes);
  }
};

// The innermost vmap of torch.func. While this lives, the ops that a rule calls skip that vmap.
class Vmap {
 public:
  using Randomness = at::functorch::RandomnessType;

  explicit Vmap(const OpCall& call) {
    TORCH_CHECK(id_, call.op.operator_name(), ": a tensor has escaped from inside a vmap. ",
                "Return it from the mapped function instead of storing it.");
    size_ = detail::layers().back().batchSize();
  }

  Randomness randomness() const { return detail::layers()[id_ - 1].randomness(); }

  Batched unwrap(const Tensor& tensor) const {
    auto [value, bdim] = at::functorch::unwrapTensorAtLevel(tensor, id_);
    return {std::move(value), bdim, size_};
  }

  Tensor wrap(Batched result) const {
    return at::functorch::makeBatched(std::move(result.value), result.bdim, id_);
  }

 private:
  const int64_t id_ = current_level();
  SymInt size_;
  c10::impl::ExcludeDispatchKeyGuard below_{c10::DispatchKey::FuncTorchBatched};
};

// The innermost level of the older vmap, which is behind is_grads_batched and vectorize=True. That
// vmap keeps all of a tensor's levels in one wrapper, sorted, so unwrapping removes the last.
class OlderVmap {
 public:
  explicit OlderVmap(const OpCall& call) {
    for (const auto& arg : call.args) {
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

// Returns a view of the tensor inside all wrappers, with a leading dim for each vmap that batches
// it, from the outermost in.
inline Tensor all_examples(const Tensor& x) {
  // A copy holds the writes that functionalize has put off.
  const Tensor current = is_functional_wrapper(plain_tensor(x)) ? x.clone() : x;
  const auto own = c10::irange(x.dim());
  c10::DimVector dims(own.begin(), own.end());
  const Tensor* innermost = nullptr;
  at_any_level(current, [&](const Tensor& each) {
    if (const auto* vmap = vmap_wrapper(each)) {
      for (int64_t& dim : dims) dim += dim >= vmap->bdim();
      dims.insert(dims.begin(), vmap->bdim());
    }
    innermost = &each;
    return false;
  });
  return std::ranges::is_sorted(dims) ? *innermost : plain_tensor(innermost->permute(dims));
}

}  // namespace batchrules
