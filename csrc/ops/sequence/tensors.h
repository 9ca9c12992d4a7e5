// Helps the CPU kernels of CTC, the transducer and alignment to read their tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/rnnt/kernel.h"

namespace batchrules::sequence {

inline at::Tensor longs(const at::Tensor& tensor) {
  return (tensor.scalar_type() == at::kLong ? tensor : tensor.to(at::kLong)).contiguous();
}

// Returns a view in which each dim that is only expanded has size 1.
inline at::Tensor unexpanded(at::Tensor tensor) {
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.stride(d) == 0 && tensor.size(d) > 1) tensor = tensor.narrow(d, 0, 1);
  }
  return tensor;
}

inline rnnt::Format format_of(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kBFloat16 ? rnnt::Format::kBFloat16
         : tensor.scalar_type() == at::kHalf   ? rnnt::Format::kHalf
                                               : rnnt::Format::kNative;
}

// Returns where utterance i starts, in elements, in a tensor whose first sizes broadcast to
// `batch`.
inline int64_t offset_of(int64_t i, c10::IntArrayRef batch, const at::Tensor& tensor) {
  const c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  int64_t offset = 0;
  for (int64_t d = std::ssize(batch) - 1; d >= 0; i /= batch[d--]) {
    if (sizes[d] != 1) offset += i % batch[d] * strides[d];
  }
  return offset;
}

}  // namespace batchrules::sequence
