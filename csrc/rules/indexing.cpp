// x[...] and x[...] = v. Stock's rules refuse a batched mask, and misplace dims for two other forms
// of index. These kernels rewrite such a call in a form that stock gets right, and decline the
// rest.
#include "core/broadcasting.h"
#include "core/plumbing.h"

namespace batchrules {
namespace {

using Indices = c10::List<std::optional<Tensor>>;

bool is_mask(const Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

// An undefined tensor stands for a slice.
Tensor index_at(const Indices& indices, size_t i) { return indices.get(i).value_or(Tensor()); }

// The mask must have the shape of the dims that it covers, which start at `dim`.
void check_mask(const Tensor& self, const Tensor& mask, int64_t dim) {
  TORCH_CHECK_INDEX(dim + mask.dim() <= self.dim(), "too many indices for tensor of dimension ",
                    self.dim());
  TORCH_CHECK_INDEX(self.sym_sizes().slice(dim, mask.dim()) == mask.sym_sizes(),
                    "The shape of the mask ", mask.sym_sizes(),
                    " does not match the shape of the indexed tensor ", self.sym_sizes(),
                    " from dim ", dim, " on");
}

// Replaces a mask by the places that it selects. For a batched mask, nonzero asks the examples to
// agree on their count. A shared mask is replaced only if it has several dims and is one of several
// indices: stock then counts one dim of the result for each of its dims, where it gives just one.
//
// Python reads a 0-d mask as a mask over a new dim of size 1, but passes a batched one on as it is.
bool unpack_masks(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue* args = arguments(op, stack);
  const Indices indices = args[1].toOptionalTensorList();
  const Tensor self = args[0].toTensor();
  Indices unpacked;
  c10::DimVector new_dims;
  int64_t dim = 0;
  bool changed = false;
  for (size_t i = 0; i < indices.size(); ++i) {
    Tensor index = index_at(indices, i);
    if (index.defined() && is_mask(index) && index.dim() == 0 && is_batched(index)) {
      index = index.unsqueeze(0);
      args[0] = args[0].toTensor().unsqueeze(new_dims.emplace_back(dim));
    }
    const int64_t mask_rank = index.defined() && is_mask(index) ? index.dim() : 0;
    if (mask_rank > 0 && (is_batched(index) || (mask_rank > 1 && indices.size() > 1))) {
      check_mask(args[0].toTensor(), index, dim);
      for (const Tensor& places : index.nonzero().unbind(1)) unpacked.push_back(places);
      changed = true;
    } else {
      unpacked.push_back(indices.get(i));
    }
    dim += std::max<int64_t>(mask_rank, 1);
  }
  if (!changed) return false;
  args[1] = unpacked;
  op.callBoxed(stack);
  if (!new_dims.empty() && op.schema().name() != "aten::index") {
    stack.back() = op.schema().is_mutable() ? self : stack.back().toTensor().squeeze(new_dims);
  }
  return true;
}

// An example has gaps if the batch dim lies between its dims in memory.
bool has_gaps(const Tensor& x) {
  SymInt last = 0;
  for (int64_t d = 0; d < x.dim(); ++d) last += (x.sym_size(d) - 1) * x.sym_stride(d);
  return last >= x.sym_numel();
}

// In x[i, :, j] the indices' dims come first, and stock's rule may put the batch dim after them,
// where view refuses it. With the indexed dims side by side, the batch dim stays outermost,
// provided that it is so in x.
bool join_indexed_dims(const c10::OperatorHandle& op, Stack& stack) {
  if (unpack_masks(op, stack)) return true;
  c10::IValue* args = arguments(op, stack);
  const Indices indices = args[1].toOptionalTensorList();
  if (indices.size() < 3 || std::ssize(indices) > args[0].toTensor().dim()) return false;
  Indices given;
  c10::DimVector dims, front;
  for (size_t i = 0; i < indices.size(); ++i) {
    const Tensor index = index_at(indices, i);
    if (!index.defined()) continue;
    if (is_mask(index) && index.dim() != 1) return false;
    front.push_back(given.size());
    given.push_back(index);
    dims.push_back(i);
  }
  if (dims.empty() || dims.back() - dims[0] < std::ssize(dims)) return false;
  if (args[0].toTensor().layout() != at::kStrided || has_gaps(args[0].toTensor())) return false;
  args[0] = args[0].toTensor().movedim(dims, front);
  args[1] = given;
  op.callBoxed(stack);
  return true;
}

// After a slice, as in x[:, i] = v, stock's in-place rules do not reorder v's dims to match.
bool indexed_dims_first(const c10::OperatorHandle& op, Stack& stack) {
  if (unpack_masks(op, stack)) return true;
  c10::IValue* args = arguments(op, stack);
  const Tensor self = args[0].toTensor();
  const Indices indices = args[1].toOptionalTensorList();
  if (std::ssize(indices) > self.dim()) return false;

  Indices given;
  c10::DimVector dims;
  int64_t index_rank = 0;
  for (size_t i = 0; i < indices.size(); ++i) {
    const Tensor index = index_at(indices, i);
    if (!index.defined()) continue;
    if (is_mask(index) && index.dim() != 1) return false;
    given.push_back(index);
    dims.push_back(i);
    index_rank = std::max(index_rank, index.dim());
  }
  const int64_t count = dims.size();
  if (count == 0 || dims.back() < count) return false;

  const auto range = [](int64_t start, int64_t size) {
    const auto numbers = c10::irange(start, start + size);
    return c10::DimVector(numbers.begin(), numbers.end());
  };
  // The indices' dims take the place of adjacent indexed dims. Otherwise they are first already.
  if (Tensor values = args[2].toTensor(); values.dim() > 0 && dims.back() - dims[0] < count) {
    while (values.dim() < self.dim() - count + index_rank) values = values.unsqueeze(0);
    args[2] = values.movedim(range(dims[0], index_rank), range(0, index_rank));
  }
  args[0] = self.movedim(dims, range(0, count));
  args[1] = given;
  op.callBoxed(stack);
  stack.back() = self;
  return true;
}

// Returns the position of a batched mask that is the only index apart from slices.
std::optional<int64_t> lone_batched_mask(const Indices& indices) {
  std::optional<int64_t> found;
  for (size_t i = 0; i < indices.size(); ++i) {
    const Tensor index = index_at(indices, i);
    if (!index.defined()) continue;
    if (found || !is_mask(index) || !is_batched(index)) return std::nullopt;
    found = i;
  }
  return found;
}

// Does index_put by a `where`, if every place that a batched mask selects gets the same values. The
// examples' counts then need not agree.
std::optional<Tensor> put_by_where(const Tensor& self, const Indices& indices, Tensor values,
                                   bool accumulate) {
  const auto dim = lone_batched_mask(indices);
  if (!dim) return std::nullopt;
  Tensor mask = index_at(indices, *dim);
  check_mask(self, mask, *dim);
  if (std::ssize(indices) - 1 + mask.dim() > self.dim()) return std::nullopt;

  // Like the op, convert a single value that is assigned, and nothing else.
  const bool converts =
      !accumulate && values.sym_numel() == 1 && (self.is_complex() || !values.is_complex());
  TORCH_CHECK(converts || values.scalar_type() == self.scalar_type(),
              "index_put: the dtypes must match, but the destination is ", self.scalar_type(),
              " and the values are ", values.scalar_type());

  // In self[indices] the mask's dims have become one, as long as the mask's count.
  const int64_t trailing = self.dim() - *dim - mask.dim();
  if (const int64_t counted = values.dim() - trailing - 1; counted >= 0) {
    if (values.sym_size(counted) != 1) {
      if (!has_no_examples(mask)) return std::nullopt;
      // With no examples, no count can be wrong.
      values = values.sum(counted, /*keepdim=*/true, values.scalar_type());
    }
    if (mask.dim() == 0) values = values.squeeze(counted);
    for (int64_t d = 1; d < mask.dim(); ++d) values = values.unsqueeze(counted);
  }
  TORCH_CHECK(at::is_expandable_to(values.sym_sizes(), self.sym_sizes()),
              "shape mismatch: values of shape ", values.sym_sizes(),
              " cannot be broadcast to what the mask selects from shape ", self.sym_sizes());

  for (int64_t d = 0; d < trailing; ++d) mask = mask.unsqueeze(-1);
  mask = mask.to(self.device(), at::kBool);
  values = values.to(self.device(), self.scalar_type());
  return (accumulate ? self.add(values) : values).where(mask, self);
}

// These are intercepts because autograd's formula for the values' gradient is grad[mask], which
// would need the examples' counts to agree.
std::optional<Tensor> index_put(const Tensor& self, const Indices& indices, const Tensor& values,
                                bool accumulate) {
  const auto result = put_by_where(self, indices, values, accumulate);
  return result && self.is_contiguous() ? result->contiguous() : result;
}

std::optional<Tensor> index_put_(const Tensor& self, const Indices& indices, const Tensor& values,
                                 bool accumulate) {
  const auto result = put_by_where(self, indices, values, accumulate);
  return result ? std::optional(self.copy_(*result)) : std::nullopt;
}

std::optional<Tensor> index_put_impl_(const Tensor& self, const Indices& indices,
                                      const Tensor& values, bool accumulate, bool /*unsafe*/) {
  return index_put_(self, indices, values, accumulate);
}

// Given a 0-d index, stock's rule does not reduce the dim to size 1.
std::optional<Tensor> index_select(const Tensor& self, int64_t dim, const Tensor& index) {
  if (index.dim() != 0) return std::nullopt;
  return self.index_select(dim, index.unsqueeze(0));
}

const Family family("indexing", {
                                    decompose<join_indexed_dims>("index.Tensor"),
                                    decompose<unpack_masks>("index_put"),
                                    decompose<indexed_dims_first>("index_put_ _index_put_impl_"),
                                    decompose<index_select>("index_select"),
                                    intercept<index_put>("index_put"),
                                    intercept<index_put_>("index_put_"),
                                    intercept<index_put_impl_>("_index_put_impl_"),
                                });

}  // namespace
}  // namespace batchrules
