// `tensor.data = value` under a transform, which is also how `module.to()` sets a parameter.
#include "core/plumbing.h"

namespace batchrules {
namespace {

// The assignment asks this op for permission, and then copies the value's dispatch keys. Stock
// allows it to copy those of a wrapper into a plain tensor, whose next use then reads stray memory.
std::optional<bool> refuse_wrapper(const Tensor& self, const Tensor& value) {
  TORCH_CHECK(is_grad_wrapper(self) || !is_grad_wrapper(value),
              "Under grad or jvp, `tensor.data = ...` cannot change a tensor from outside the "
              "function, and `module.to(...)` does that too. Move it out of the function, or use "
              "batchrules.per_sample_grad, which allows it.");
  TORCH_CHECK(is_functional_wrapper(self) == is_functional_wrapper(value),
              "Under functionalize, `tensor.data = ...` cannot mix the function's own tensors with "
              "those from outside it. Pass both as arguments.");
  return std::nullopt;
}

const Family family("data_assignment",
                    {intercept<refuse_wrapper>("_has_compatible_shallow_copy_type")});

}  // namespace
}  // namespace batchrules
