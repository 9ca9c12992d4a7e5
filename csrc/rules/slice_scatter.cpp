// select_scatter and slice_scatter, which functionalize uses for a write through a view. Stock's
// rules scatter by index, which is slow and takes only bounds inside the tensor.
#include "core/plumbing.h"

namespace batchrules {
namespace {

Batched select_scatter_rule(Batched self, Batched src, int64_t dim, SymInt index) {
  TORCH_CHECK_INDEX(self.rank() > 0, "select_scatter: self is a scalar, so there is no dim ", dim);
  return at_front(
      self.front().select_scatter_symint(src.front(), shifted(dim, self.rank()), index));
}

Batched slice_scatter_rule(Batched self, Batched src, int64_t dim, std::optional<SymInt> start,
                           std::optional<SymInt> end, SymInt step) {
  TORCH_CHECK_INDEX(self.rank() > 0, "slice_scatter: self is a scalar, so there is no dim ", dim);
  return at_front(
      self.front().slice_scatter_symint(src.front(), shifted(dim, self.rank()), start, end, step));
}

const Family family("slice_scatter", {
                                         batch_rule<select_scatter_rule>("select_scatter"),
                                         batch_rule<slice_scatter_rule>("slice_scatter"),
                                     });

}  // namespace
}  // namespace batchrules
