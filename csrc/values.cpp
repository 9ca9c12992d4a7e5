// The part of fallbacks/values.py that every `if tensor:` under a transform passes through.
#include "plumbing.h"

namespace batchrules {
namespace {

// grad turns is_nonzero into item before vmap sees it, and the examples would then have to agree on
// the number. They need only agree on whether it is zero.
std::optional<bool> is_nonzero(const Tensor& self) {
  if (self.scalar_type() == at::kBool || !is_batched(self)) return std::nullopt;
  return self.to(at::kBool).is_nonzero();
}

const Family family("values", {intercept<is_nonzero>("aten::is_nonzero")});

}  // namespace
}  // namespace batchrules
