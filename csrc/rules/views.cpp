// The backwards of select, slice and diagonal.
#include <ATen/ops/diagonal_backward.h>
#include <ATen/ops/select_backward.h>
#include <ATen/ops/slice_backward.h>

#include "core/plumbing.h"

namespace batchrules {
namespace {

// The result has input_sizes' rank, so dims wrap against that, not against the gradient's. The
// gradient is padded to the view's rank, so that its batch dim cannot broadcast against an
// example's dims.

Batched select_backward_rule(Batched grad, SymIntArrayRef input_sizes, int64_t dim, SymInt index) {
  const int64_t rank = input_sizes.size();
  TORCH_CHECK_INDEX(rank > 0, "select_backward: input_sizes is empty, so there is no dim ", dim);
  return at_front(at::select_backward_symint(
      grad.front(rank - 1), prepend(grad.batch_size, input_sizes), shifted(dim, rank), index));
}

Batched slice_backward_rule(Batched grad, SymIntArrayRef input_sizes, int64_t dim, SymInt start,
                            SymInt end, SymInt step) {
  const int64_t rank = input_sizes.size();
  TORCH_CHECK_INDEX(rank > 0, "slice_backward: input_sizes is empty, so there is no dim ", dim);
  return at_front(at::slice_backward_symint(grad.front(rank), prepend(grad.batch_size, input_sizes),
                                            shifted(dim, rank), start, end, step));
}

Batched diagonal_backward_rule(Batched grad, SymIntArrayRef input_sizes, int64_t offset,
                               int64_t dim1, int64_t dim2) {
  const int64_t rank = input_sizes.size();
  return at_front(at::diagonal_backward_symint(grad.front(rank - 1),
                                               prepend(grad.batch_size, input_sizes), offset,
                                               shifted(dim1, rank), shifted(dim2, rank)));
}

const Family family("views", {
                                 batch_rule<select_backward_rule>("select_backward"),
                                 batch_rule<slice_backward_rule>("slice_backward"),
                                 batch_rule<diagonal_backward_rule>("diagonal_backward"),
                             });

}  // namespace
}  // namespace batchrules
