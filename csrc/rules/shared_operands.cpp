// Quick paths for calls whose table or index all examples share, or can be read. Each takes a few
// microseconds, so it comes before the op's general rule, which is in batchrules/fallbacks.
#include <ATen/ops/embedding.h>

#include "core/plumbing.h"
#include "core/tensor_memory.h"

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

// index_fill as a scatter, where each example has its own index or value. Value is Scalar, or
// Batched for a tensor.
template <bool in_place, class Value>
std::optional<Batched> fill_each(const Batched& self, int64_t dim, const Batched& index,
                                 const Value& value) {
  const int64_t place = shifted(dim, self.rank());
  if (index.rank() > 1 || index.value.dtype() != at::kLong || !is_plain(index.value) ||
      !is_readable(self.value) || detail::layers().size() > 1) {
    return std::nullopt;
  }
  if constexpr (std::is_same_v<Value, Batched>) {
    // A scatter would give the value a gradient for each repeat of an index.
    if (value.rank() > 0 || value.value.dtype() != self.value.dtype() || !is_plain(value.value))
      return std::nullopt;
  }
  const Tensor front = self.front(), rows = index.aligned(1).contiguous();
  const int64_t* first = rows.const_data_ptr<int64_t>();
  const auto is_outside = [size = front.size(place)](int64_t i) { return i < 0 || i >= size; };
  if (std::any_of(first, first + rows.numel(), is_outside)) return std::nullopt;
  at::DimVector spread(front.dim(), 1), sizes(front.sizes());
  spread[0] = rows.size(0);
  spread[place] = sizes[place] = rows.size(1);
  const Tensor places = rows.view(spread).expand(sizes), target = in_place ? front : front.clone();
  if constexpr (std::is_same_v<Value, Batched>) {
    return at_front(target.scatter_(place, places, value.aligned(self.rank()).expand(sizes)));
  } else {
    return at_front(target.scatter_(place, places, value));
  }
}

template <bool in_place, class Value>
std::optional<Batched> index_fill_rule(Batched self, int64_t dim, Batched index, Value value) {
  if (!self.bdim || self.rank() == 0) return std::nullopt;
  if (index.bdim) return fill_each<in_place>(self, dim, index, value);
  const auto fill = [&](const auto& with) {
    const int64_t own = c10::maybe_wrap_dim(dim, self.rank()), place = own + (own >= *self.bdim);
    return in_place ? Tensor(self.value.index_fill_(place, index.value, with))
                    : self.value.index_fill(place, index.value, with);
  };
  if constexpr (std::is_same_v<Value, Batched>) {
    if (value.bdim) return fill_each<in_place>(self, dim, index, value);
    return Batched{fill(value.value), self.bdim};
  } else {
    return Batched{fill(value), self.bdim};
  }
}

// Up to this many places, a strided tensor is indexed in each dim: "put_, strided" in
// benchmarks/overhead_cases.py.
constexpr int64_t kFewPlaces = 256;

std::optional<Batched> put_rule(Batched self, Batched index, Batched source, bool accumulate) {
  if (!self.bdim || index.bdim || self.rank() < 2 || !is_plain(index.value)) return std::nullopt;
  const Tensor target = self.front(), values = source.aligned(1).flatten(1);
  const int64_t count = index.value.numel();
  if (index.value.scalar_type() != at::kLong || !index.value.is_contiguous() || count == 0 ||
      count > kFewPlaces || !is_plain(target) || !is_plain(values) || target.numel() == 0 ||
      target.is_contiguous() || values.dtype() != target.dtype() || values.size(1) != count) {
    return std::nullopt;
  }
  const int64_t size = target.numel() / target.size(0);
  const int64_t* places = index.value.const_data_ptr<int64_t>();
  if (std::any_of(places, places + count, [&](int64_t i) { return i < -size || i >= size; })) {
    return std::nullopt;  // the general rule names the index
  }
  c10::List<std::optional<Tensor>> coordinates;
  coordinates.push_back(std::nullopt);
  for (int64_t d = 1, step = size; d < target.dim(); ++d) {
    step /= target.size(d);
    coordinates.push_back(from_rows<int64_t>(
        {count}, at::kLong, count,
        [&](int64_t* out, int64_t i) { *out = (places[i] + size) / step % target.size(d); }));
  }
  return at_front(target.index_put_(coordinates, values, accumulate));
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
        decompose<returning_self<put_rule>>("put_"),
    });

}  // namespace
}  // namespace batchrules
