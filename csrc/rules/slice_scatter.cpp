// select_scatter and slice_scatter, which functionalize uses for a write through a view. Stock's
// rules scatter by index, which is slow and takes only bounds inside the tensor.
#include <algorithm>
#include <vector>

#include "core/plumbing.h"

namespace batchrules {
namespace {

// The ops give their result the strides of `self`. If an inner vmap has expanded it, they may put
// that vmap's dim between an example's dims, so a batch that has no other order is packed first.
Tensor destination(const Batched& self) {
  const Tensor front = self.front();
  if (!self.bdim || is_symbolic(front)) return front;
  std::vector<int64_t> steps;
  bool is_expanded = false;
  for (int64_t dim = 1; dim < front.dim(); ++dim) {
    if (front.size(dim) < 2) continue;
    is_expanded |= front.stride(dim) == 0;
    if (front.stride(dim) != 0) steps.push_back(front.stride(dim));
  }
  return is_expanded && std::is_sorted(steps.rbegin(), steps.rend()) ? front.contiguous() : front;
}

Batched select_scatter_rule(Batched self, Batched src, int64_t dim, SymInt index) {
  TORCH_CHECK_INDEX(self.rank() > 0, "select_scatter: self is a scalar, so there is no dim ", dim);
  return at_front(
      destination(self).select_scatter_symint(src.front(), shifted(dim, self.rank()), index));
}

Batched slice_scatter_rule(Batched self, Batched src, int64_t dim, std::optional<SymInt> start,
                           std::optional<SymInt> end, SymInt step) {
  TORCH_CHECK_INDEX(self.rank() > 0, "slice_scatter: self is a scalar, so there is no dim ", dim);
  return at_front(destination(self).slice_scatter_symint(src.front(), shifted(dim, self.rank()),
                                                         start, end, step));
}

const Family family("slice_scatter", {
                                         batch_rule<select_scatter_rule>("select_scatter"),
                                         batch_rule<slice_scatter_rule>("slice_scatter"),
                                     });

}  // namespace
}  // namespace batchrules
