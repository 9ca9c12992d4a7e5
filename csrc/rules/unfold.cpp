// The backward of Tensor.unfold, which adds each window back into the place that it came from.
#include <ATen/ops/unfold_backward.h>

#include "core/plumbing.h"
#include "core/tensor_memory.h"
#include "kernels/rows.h"

namespace batchrules {
namespace {

template <class Real>
Tensor overlap_add(const Tensor& grad, SymIntArrayRef sizes, int64_t dim, int64_t step) {
  const int64_t inner = c10::multiply_integers(grad.sizes().slice(dim + 1, grad.dim() - dim - 2));
  const row_kernels::Windows windows{sizes[dim].expect_int(), inner, grad.size(dim), grad.size(-1),
                                     step};
  const Real* in = grad.const_data_ptr<Real>();
  const int64_t rows = c10::multiply_integers(grad.sizes().slice(0, dim));
  return from_rows<Real>(sizes, grad.scalar_type(), rows, [&](Real* out, int64_t i) {
    row_kernels::overlap_add(out, in + i * windows.count * inner * windows.size, windows);
  });
}

Batched unfold_backward_rule(Batched grad, SymIntArrayRef input_sizes, int64_t dim, int64_t size,
                             int64_t step) {
  SymDimVector sizes = prepend(grad.batch_size, input_sizes);
  dim = shifted(dim, input_sizes.size());
  if (input_sizes.empty()) sizes.emplace_back(1);  // a scalar unfolds as a vector of one
  Tensor windows = grad.front(sizes.size());

  TORCH_CHECK(step > 0 && size >= 0 && sizes[dim] >= size, "unfold_backward: no windows of size ",
              size, " and step ", step, " fit a dim of size ", sizes[dim]);
  SymDimVector expected = sizes;
  expected[dim] = size == 0 && input_sizes.empty() ? 1 : (sizes[dim] - size) / step + 1;
  expected.emplace_back(size);
  windows = windows.expand_symint(expected);

  const bool single = windows.scalar_type() == at::kFloat;
  const bool has_kernel = (single || windows.scalar_type() == at::kDouble) && is_plain(windows);
  if (has_kernel) windows = windows.contiguous();
  Tensor result;
  if (has_kernel && is_plain(windows) && size > 0) {
    result = (single ? overlap_add<float> : overlap_add<double>)(windows, sizes, dim, step);
  } else {
    result = at::unfold_backward_symint(windows, sizes, dim, size, step);
  }
  return at_front(input_sizes.empty() ? result.squeeze(1) : result);
}

const Family family("unfold", {
                                  batch_rule<unfold_backward_rule>("unfold_backward"),
                              });

}  // namespace
}  // namespace batchrules
