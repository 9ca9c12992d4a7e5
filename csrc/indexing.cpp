// Stock's rules for x[...] and x[...] = v misplace dims for two forms of index. These kernels
// rewrite such a call in a form that stock gets right, and decline every other.
#include "registry.h"

namespace batchrules {
namespace {

using at::Tensor;
using Indices = c10::List<std::optional<Tensor>>;

bool is_mask(const Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

// An undefined tensor stands for a slice.
Tensor index_at(const Indices& indices, size_t i) { return indices.get(i).value_or(Tensor()); }

// The op's arguments: self, indices and, for index_put, values.
c10::IValue* arguments(const c10::OperatorHandle& op, Stack& stack) {
  return &stack[stack.size() - op.schema().arguments().size()];
}

// Stock takes a mask to give the result as many dims as it has, but it gives one.
bool unpack_masks(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue* args = arguments(op, stack);
  const Indices indices = args[1].toOptionalTensorList();
  if (indices.size() == 1) return false;

  const c10::SymIntArrayRef sizes = args[0].toTensor().sym_sizes();
  Indices unpacked;
  for (size_t i = 0; i < indices.size(); ++i) {
    const Tensor index = index_at(indices, i);
    if (!index.defined() || !is_mask(index) || index.dim() < 2) {
      unpacked.push_back(indices.get(i));
      continue;
    }
    const size_t dim = unpacked.size(), rank = index.dim();
    if (dim + rank > sizes.size() || sizes.slice(dim, rank) != index.sym_sizes()) return false;
    for (const Tensor& places : index.nonzero().unbind(1)) unpacked.push_back(places);
  }
  if (unpacked.size() == indices.size()) return false;
  args[1] = unpacked;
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

constexpr auto kBatched = c10::DispatchKey::FuncTorchBatched;

const Family indexing("indexing", {
                                      {"aten::index.Tensor", kBatched, unpack_masks},
                                      {"aten::index_put", kBatched, unpack_masks},
                                      {"aten::index_put_", kBatched, indexed_dims_first},
                                      {"aten::_index_put_impl_", kBatched, indexed_dims_first},
                                  });

}  // namespace
}  // namespace batchrules
