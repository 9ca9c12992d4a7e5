// `if tensor:` and one_hot under a transform. The other rules that read a value are in
// batchrules/fallbacks/values.py.
#include <ATen/TracerMode.h>
#include <ATen/ops/one_hot.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "core/plumbing.h"

namespace batchrules {
namespace {

thread_local int64_t answers_given = 0;

// Returns the bool that all examples hold, if they are on the CPU and nothing is being traced. This
// is the quick path for each step of a `while` loop; Python handles the rest.
std::optional<bool> agreed_value(const Tensor& self) {
  const Unwrapped answers(self);
  const c10::TensorImpl& plain = *answers.plain;
  if (!answers.levels || !plain.is_cpu() || plain.is_python_dispatch()) return std::nullopt;
  if (plain.key_set().has(c10::DispatchKey::Functionalize) || plain.layout() != at::kStrided) {
    return std::nullopt;
  }
  if (c10::impl::TorchDispatchModeTLS::any_modes_set() || at::tracer::impl::is_dispatch_enabled() ||
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch)) {
    return std::nullopt;
  }
  if (has_escaped(answers)) return std::nullopt;
  if (self.numel() != 1 || plain.numel() == 0 || !plain.is_contiguous()) return std::nullopt;
  const auto* first = static_cast<const uint8_t*>(plain.data());
  if (!std::all_of(first, first + plain.numel(), [&](uint8_t x) { return x == *first; })) return {};
  ++answers_given;
  return *first != 0;
}

// grad turns is_nonzero into item before vmap sees it, and the examples would then have to agree on
// the number. They need only agree on whether it is zero.
std::optional<bool> is_nonzero(const Tensor& self) {
  if (self.scalar_type() == at::kBool) return agreed_value(self);
  if (!is_batched(self)) return std::nullopt;
  return self.to(at::kBool).is_nonzero();
}

// Stock's result has the layout of the labels, where a loop's is contiguous.
std::optional<Tensor> one_hot_of_strided(const Tensor& labels, int64_t classes) {
  if (labels.is_nested() || is_symbolic(labels) || labels.is_contiguous()) return std::nullopt;
  return at::one_hot(labels.contiguous(), classes);
}

const Family family("values", {
                                  intercept<is_nonzero>("is_nonzero"),
                                  decompose<one_hot_of_strided>("one_hot"),
                              });

}  // namespace

// Python calls this through ctypes.
extern "C" C10_EXPORT int64_t batchrules_answers_given() { return answers_given; }

}  // namespace batchrules
