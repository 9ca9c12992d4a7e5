// A tangent that torch knows to be zero has no memory, so an in-place op cannot write to it. That
// of `x.sgn()` is one, and so is the tangent of the tangent of `x * c`.
#include "core/plumbing.h"
#include "core/unwrapped.h"

namespace batchrules {
namespace {

// Torch asks this before it attaches a tangent, and attaches a copy if the answer is no, as it is
// for such a zero in the loop. Stock's rule always says yes. That is kept for a primal without
// memory, which nothing can write to either.
std::optional<bool> has_same_storage_numel(const Tensor& tangent, const Tensor& primal) {
  const auto is_zero = [](const Tensor& x) { return Unwrapped(x).plain->_is_zerotensor(); };
  if (is_zero(tangent) && !is_zero(primal)) return false;
  return std::nullopt;
}

const Family family("zero_tangents",
                    {decompose<has_same_storage_numel>("_has_same_storage_numel")});

}  // namespace
}  // namespace batchrules
