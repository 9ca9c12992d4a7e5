// Helps kernels that read and write a CPU tensor's memory themselves.
#pragma once

#include <ATen/EmptyTensor.h>
#include <sys/mman.h>

#include "parallel.h"
#include "unwrapped.h"

namespace batchrules {

// Call this on a fresh result. Faulting in 4 KB pages can take longer than filling them.
inline at::Tensor with_huge_pages(at::Tensor tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage;
  const uintptr_t last = (start + tensor.nbytes()) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
  return tensor;
}

// Reading such a tensor's memory hides nothing from a tracer or a transform.
inline bool is_readable(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet observers(
      {DispatchKey::Python, DispatchKey::PreDispatch, DispatchKey::Tracer});
  const auto keys = tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView -
                    c10::autocast_dispatch_keyset;
  return keys.highestPriorityTypeId() == DispatchKey::CPU &&
         !c10::impl::tls_local_dispatch_key_set().included_.has_any(observers) &&
         !has_tangent(tensor);
}

// A kernel may compute from such a tensor's memory, since autograd would record nothing either.
inline bool is_plain(const at::Tensor& tensor) {
  return is_readable(tensor) && !needs_gradient(tensor);
}

// Fills a new tensor by calling fill(pointer to row i, i). The tensor is not made through the
// dispatcher, where an outer transform would wrap it.
template <class T, class Fill>
at::Tensor from_rows(c10::SymIntArrayRef sizes, at::ScalarType dtype, int64_t rows,
                     const Fill& fill) {
  at::Tensor result = at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(sizes), dtype);
  T* data = static_cast<T*>(result.mutable_data_ptr());
  const int64_t width = result.numel() / std::max<int64_t>(rows, 1);
  constexpr int64_t kElementsPerThread = 1 << 15;  // as in torch's own elementwise kernels
  parallel_for(0, rows, kElementsPerThread / (width + 1) + 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) fill(data + i * width, i);
  });
  return result;
}

}  // namespace batchrules
