// Rules for calls whose table or index all examples share. The general rules for these ops are in
// batchrules/fallbacks, and come after these.
#include <ATen/ops/embedding.h>

#include "core/plumbing.h"

namespace batchrules {
namespace {

std::optional<Batched> embedding_rule(Batched table, Batched indices, SymInt padding, bool by_freq,
                                      bool sparse) {
  // Frequencies matter only to the gradient, which must count them within each example.
  const bool wrapped = Unwrapped(table.value).plain != table.value.unsafeGetTensorImpl();
  const bool tracked = wrapped || (table.value.requires_grad() && c10::GradMode::is_enabled());
  if (table.bdim || (by_freq && tracked)) return std::nullopt;
  // An outer vmap's rule would report a bad index, and take our batch dim for a position.
  if (is_batched(indices.value) || is_batched(table.value)) return std::nullopt;
  try {
    return at_front(at::embedding_symint(table.value, indices.front(), padding, false, sparse));
  } catch (const c10::IndexError&) {
    return std::nullopt;  // the general rule names the example
  }
}

// Value is Scalar, or Batched for a tensor.
template <bool in_place, class Value>
std::optional<Batched> index_fill_rule(Batched self, int64_t dim, Batched index, Value value) {
  if (!self.bdim || self.rank() == 0 || index.bdim) return std::nullopt;
  const auto fill = [&](const auto& with) {
    const int64_t own = c10::maybe_wrap_dim(dim, self.rank()), place = own + (own >= *self.bdim);
    return in_place ? Tensor(self.value.index_fill_(place, index.value, with))
                    : self.value.index_fill(place, index.value, with);
  };
  if constexpr (std::is_same_v<Value, Batched>) {
    if (value.bdim) return std::nullopt;
    return Batched{fill(value.value), self.bdim};
  } else {
    return Batched{fill(value), self.bdim};
  }
}

// An in-place op returns the very tensor that it was given.
template <auto rule>
bool returning_self(const c10::OperatorHandle& op, Stack& stack) {
  const c10::IValue self = arguments(op, stack)[0];
  if (!detail::plumb<rule, Vmap>(op, stack)) return false;
  stack.back() = self;
  return true;
}

constexpr auto kFirst = {Stage::kDecompose};

const Family family(
    "shared_operands",
    {
        batch_rule<embedding_rule>("embedding", kFirst),
        batch_rule<index_fill_rule<false, c10::Scalar>>("index_fill.int_Scalar", kFirst),
        batch_rule<index_fill_rule<false, Batched>>("index_fill.int_Tensor", kFirst),
        decompose<returning_self<index_fill_rule<true, c10::Scalar>>>("index_fill_.int_Scalar"),
        decompose<returning_self<index_fill_rule<true, Batched>>>("index_fill_.int_Tensor"),
    });

}  // namespace
}  // namespace batchrules
