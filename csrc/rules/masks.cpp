// Rules for writes through a mask or a flat index, and their backwards.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/constant_pad_nd.h>

#include <cstring>
#include <numeric>

#include "core/autograd.h"
#include "core/broadcasting.h"
#include "core/plumbing.h"
#include "core/tensor_memory.h"
#include "kernels/rows.h"

namespace batchrules {
namespace {

// Returns a contiguous row for each example, broadcast to `to`. A shared tensor has one row.
Tensor rows(const Batched& tensor, SymIntArrayRef to) {
  const Tensor aligned = tensor.aligned(to.size());
  return aligned.expand_symint(prepend(aligned.sym_size(0), to))
      .reshape_symint({aligned.sym_size(0), c10::multiply_integers(to)})
      .contiguous();
}

template <class T>
const T* row(const Tensor& rows, int64_t i) {
  return static_cast<const T*>(rows.const_data_ptr()) + (rows.size(0) == 1 ? 0 : i * rows.size(1));
}

// Calls fn with a kernel's integer as wide as an element. The result is undefined if there is none.
template <class Fn>
Tensor with_word(const Tensor& tensor, const Fn& fn) {
  const auto width = tensor.element_size();
  return width == 2   ? fn(uint16_t())
         : width == 4 ? fn(uint32_t())
         : width == 8 ? fn(uint64_t())
                      : Tensor();
}

int64_t checked_count(const Tensor& mask, int64_t example, int64_t available) {
  const int64_t count = row_kernels::count_set(row<uint8_t>(mask, example), mask.size(1));
  TORCH_CHECK(count <= available, "masked_scatter: mask of example ", example, " selects ", count,
              " elements, but source has only ", available);
  return count;
}

// Counts, for each element, how many are set up to and including it.
Tensor checked_places(const Tensor& mask, const SymInt& available) {
  Tensor places = mask.cumsum(1);
  at::_assert_async(places.slice(1, -1).le(available).all(),
                    "masked_scatter: mask selects more elements than source has");
  return places;
}

void check_mask(const Batched& mask) {
  TORCH_CHECK(mask.value.scalar_type() == at::kBool,
              "masked_scatter only supports boolean masks, but got ", mask.value.scalar_type());
}

// These do masked_scatter and masked_select on `count` rows, and each is the other's backward. A
// row of select_rows is padded with zeros to `available` elements.
Tensor scatter_rows(const Tensor& kept, const Tensor& set, const Tensor& given,
                    const SymInt& count);
Tensor select_rows(const Tensor& in, const Tensor& set, const SymInt& available,
                   const SymInt& count);

std::vector<Tensor> scatter_rows_vjp(const Primals& primals, at::TensorList grads,
                                     const std::vector<bool>& needed) {
  const Tensor &grad = grads[0], set = primals.tensor(2);
  return {needed[0] ? grad.masked_fill(set, 0) : Tensor(),
          needed[1]
              ? select_rows(grad.contiguous(), set, primals.args[3].toSymInt(), grad.sym_size(0))
              : Tensor()};
}

std::vector<Tensor> select_rows_vjp(const Primals& primals, at::TensorList grads,
                                    const std::vector<bool>&) {
  const Tensor &grad = grads[0], set = primals.tensor(1);
  const Tensor zeros = grad.new_zeros_symint({1, set.sym_size(1)});
  return {scatter_rows(zeros, set, grad.contiguous(), grad.sym_size(0))};
}

Tensor scatter_rows(const Tensor& kept, const Tensor& set, const Tensor& given,
                    const SymInt& count) {
  if (is_readable(kept) && is_readable(set) && is_readable(given)) {
    const Tensor result = with_word(kept, [&]<class Word>(Word) {
      const auto fill = [&](Word* out, int64_t i) {
        checked_count(set, i, given.size(1));
        row_kernels::masked_scatter(out, row<uint8_t>(set, i), row<Word>(given, i),
                                    row<Word>(kept, i), set.size(1));
      };
      return from_rows<Word>({count, set.size(1)}, kept.scalar_type(), count.expect_int(), fill);
    });
    if (result.defined()) {
      record({"MaskedScatterBackward", {0}, {}, scatter_rows_vjp, nullptr},
             {{kept, given, set, given.size(1)}, {result}});
      return result;
    }
  }
  // Place 0 is padding, read before the first element that is set.
  const Tensor places = checked_places(set, given.sym_size(1)).expand_symint({count, -1});
  const Tensor padded = at::constant_pad_nd(given, {1, 0}).expand_symint({count, -1});
  return padded.gather(1, places).where(set, kept);
}

Tensor select_rows(const Tensor& in, const Tensor& set, const SymInt& available,
                   const SymInt& count) {
  if (is_readable(in) && is_readable(set)) {
    const Tensor result = with_word(in, [&]<class Word>(Word) {
      const int64_t width = available.expect_int();
      const auto fill = [&](Word* out, int64_t i) {
        std::fill(out + checked_count(set, i, width), out + width, Word(0));
        row_kernels::masked_select(out, row<uint8_t>(set, i), row<Word>(in, i), set.size(1));
      };
      return from_rows<Word>({count, available}, in.scalar_type(), count.expect_int(), fill);
    });
    if (result.defined()) {
      record({"MaskedScatterBackwardBackward", {0}, {}, select_rows_vjp, nullptr},
             {{in, set}, {result}});
      return result;
    }
  }
  // Place 0 takes the elements that are not set, and is dropped.
  const Tensor places = checked_places(set, available).mul(set).expand_symint({count, -1});
  const Tensor zeros = in.new_zeros_symint({count, available + 1});
  return zeros.scatter(1, places, in.expand_symint({count, -1})).slice(1, 1).contiguous();
}

Batched masked_scatter_rule(Batched self, Batched mask, Batched source) {
  check_mask(mask);
  const auto dtype = self.value.scalar_type();
  TORCH_CHECK(source.value.scalar_type() == dtype, "masked_scatter: expected self and source to ",
              "have same dtypes but got ", dtype, " and ", source.value.scalar_type());
  const SymDimVector to = at::infer_size_symdimvector(self.shape(), mask.shape());
  const SymDimVector sizes = prepend(self.batch_size, to);
  const Tensor kept = rows(self, to), set = rows(mask, to), given = rows(source, source.shape());
  return at_front(scatter_rows(kept, set, given, sizes[0]).reshape_symint(sizes));
}

// Writing in place beats a copy by the vector kernel if the batch has few elements, or if the mask
// sets at most one in kSparsity. See "masked_scatter_, two places" in benchmarks/overhead_cases.py.
constexpr int64_t kFewElements = 1 << 12, kSparsity = 16;

// Copies `count` elements to the places that `set` marks in one example, which has any strides.
void write_set_places(const Tensor& batch, int64_t example, const uint8_t* set, const char* source,
                      int64_t count) {
  const auto sizes = batch.sizes(), strides = batch.strides();
  const int64_t width = batch.element_size(), length = sizes.back();
  char *data = static_cast<char*>(batch.mutable_data_ptr()), *line = nullptr;
  for (int64_t place = 0, line_end = 0; count > 0; ++place, --count, source += width) {
    while (!set[place]) ++place;
    if (place >= line_end) {
      line_end = (place / length + 1) * length;
      int64_t offset = example * strides[0];
      for (int64_t d = batch.dim() - 2, rest = place / length; d > 0; rest /= sizes[d--])
        offset += rest % sizes[d] * strides[d];
      line = data + offset * width;
    }
    std::memcpy(line + (place - line_end + length) * strides.back() * width, source, width);
  }
}

// Writes straight into `self`. Returns false if that is not possible, or not the quickest.
bool scattered_in_place(const Batched& self, const Batched& mask, const Batched& source) {
  if (current_level() > 1 || !self.bdim || !is_plain(self.value) || !is_plain(mask.value) ||
      !is_plain(source.value) || mask.value.dtype() != at::kBool ||
      source.value.dtype() != self.value.dtype() || self.value.numel() == 0 ||
      self.value.is_alias_of(mask.value) || self.value.is_alias_of(source.value) ||
      at::infer_size_symdimvector(self.shape(), mask.shape()) != self.shape()) {
    return false;
  }
  const Tensor target = self.front(1), set = rows(mask, self.shape());
  const int64_t available = source.aligned()[0].numel();
  std::vector<int64_t> counts;
  for (int64_t i = 0; i < target.size(0); ++i)
    counts.push_back(i < set.size(0) ? checked_count(set, i, available) : counts[0]);
  const int64_t total = std::reduce(counts.begin(), counts.end());
  if (target.is_contiguous() && target.numel() > kFewElements && kSparsity * total > target.numel())
    return false;
  at::assert_no_internal_overlap(target);
  self.value.unsafeGetTensorImpl()->bump_version();
  const Tensor given = rows(source, source.shape());
  const int64_t bytes = available * given.element_size();
  for (int64_t i = 0; i < target.size(0); ++i) {
    const char* own = static_cast<const char*>(given.const_data_ptr()) + i % given.size(0) * bytes;
    write_set_places(target, i, row<uint8_t>(set, i), own, counts[i]);
  }
  return true;
}

bool masked_scatter_in_place(const c10::OperatorHandle& op, Stack& stack) {
  const c10::IValue* args = arguments(op, stack);
  const Tensor &self = args[0].toTensor(), &mask = args[1].toTensor(), &source = args[2].toTensor();
  const bool done = [&] {
    const Vmap level({op, stack});
    return scattered_in_place(level.unwrap(self), level.unwrap(mask), level.unwrap(source));
  }();
  if (!done) self.copy_(self.masked_scatter(mask, source));
  torch::jit::drop(stack, 2);
  return true;
}

Batched masked_scatter_backward_rule(Batched grad, Batched mask, SymIntArrayRef source_sizes) {
  check_mask(mask);
  const SymDimVector from = at::infer_size_symdimvector(grad.shape(), mask.shape());
  const SymDimVector sizes = prepend(grad.batch_size, source_sizes);
  const SymInt available = c10::multiply_integers(source_sizes);
  const Tensor in = rows(grad, from), set = rows(mask, from);
  return at_front(select_rows(in, set, available, sizes[0]).reshape_symint(sizes));
}

// The result has the shape that input and mask broadcast to. Autograd sums it down.
Batched masked_select_backward_rule(Batched grad, Batched input, Batched mask) {
  const SymDimVector to = at::infer_size_symdimvector(input.shape(), mask.shape());
  const Tensor zeros = grad.value.new_zeros_symint(to);
  return masked_scatter_rule({zeros, std::nullopt, grad.batch_size}, mask, grad);
}

Batched put_rule(Batched self, Batched index, Batched source, bool accumulate) {
  const auto dtype = self.value.scalar_type();
  TORCH_CHECK(index.value.scalar_type() == at::kLong && source.value.scalar_type() == dtype,
              "put: index must be Long and source ", dtype, ", but they are ",
              index.value.scalar_type(), " and ", source.value.scalar_type());
  const SymDimVector sizes = prepend(self.batch_size, self.shape());
  const Tensor kept = rows(self, self.shape()), places = rows(index, index.shape()),
               given = rows(source, source.shape());
  TORCH_CHECK_INDEX(places.sym_size(1) == given.sym_size(1), "put: index has ", places.sym_size(1),
                    " elements, but source has ", given.sym_size(1));

  // Copy and write one row at a time, so that the scattered writes find the row in the cache.
  if (!accumulate && is_plain(kept) && is_plain(places) && is_plain(given)) {
    const int64_t size = kept.size(1), count = places.size(1);
    const Tensor result = with_word(kept, [&]<class Word>(Word) {
      return from_rows<Word>(sizes, dtype, sizes[0].expect_int(), [&](Word* out, int64_t i) {
        std::copy_n(row<Word>(kept, i), size, out);
        const int64_t* place = row<int64_t>(places, i);
        const int64_t done = row_kernels::put(out, size, place, row<Word>(given, i), count);
        TORCH_CHECK_INDEX(done == count, "put: index[", done, "] of example ", i, " is ",
                          place[done], ", but it must be in [", -size, ", ", size, ")");
      });
    });
    if (result.defined()) return at_front(result);
  }
  const auto all = [&](const Tensor& t) { return t.expand_symint({sizes[0], -1}); };
  const Tensor wrapped = all(places.add(places.lt(0), kept.sym_size(1)));
  const Tensor result = accumulate ? all(kept).scatter_add(1, wrapped, all(given))
                                   : all(kept).scatter(1, wrapped, all(given));
  return at_front(result.reshape_symint(sizes));
}

const Family family("masks",
                    {
                        batch_rule<masked_scatter_rule>("masked_scatter"),
                        decompose<masked_scatter_in_place>("masked_scatter_"),
                        batch_rule<masked_scatter_backward_rule>("masked_scatter_backward"),
                        batch_rule<masked_select_backward_rule>("masked_select_backward"),
                        batch_rule<put_rule>("put"),
                    });

}  // namespace
}  // namespace batchrules
