// as_strided and as_strided_scatter. As in stock's rule, the strides and the offset that they are
// given address the first example's memory.
#include <numeric>

#include "core/plumbing.h"

namespace batchrules {
namespace {

// Counts the elements of memory that a view stretches over.
SymInt span(SymIntArrayRef size, SymIntArrayRef stride) {
  TORCH_CHECK(size.size() == stride.size(), "mismatch in length of strides and shape");
  SymInt last = 0;
  for (size_t i = 0; i < size.size(); ++i) {
    if (size[i] == 0) return 0;
    last += (size[i] - 1) * stride[i];
  }
  return last + 1;
}

SymInt example_span(const Tensor& batch) {
  return span(batch.sym_sizes().slice(1), batch.sym_strides().slice(1));
}

// Tests whether a view of the first example would include elements of another. It looks only at
// batches whose examples are interleaved in memory, as when the batch dim is not the first.
bool reaches_other_examples(const Tensor& batch, SymIntArrayRef size, SymIntArrayRef stride,
                            const SymInt& offset) {
  const SymInt batch_stride = batch.sym_stride(0);
  if (batch.is_contiguous() || batch.sym_size(0) < 2 || batch_stride == 0) return false;
  // Of every `period` elements in memory, the first `run` are the first example's.
  int64_t period = 0;
  SymInt run = 1;
  for (int64_t dim = 1; dim < batch.dim(); ++dim) {
    const SymInt count = batch.sym_size(dim), step = batch.sym_stride(dim);
    if (count > 1 && step > batch_stride)
      period = std::gcd(period, step.guard_int(__FILE__, __LINE__));
    if (count > 1 && step <= batch_stride) run += (count - 1) * step;
  }
  run = run.max(batch_stride);
  if (run >= period || offset < 0 || span(size, stride) == 0) return false;
  SymInt low = offset % period, high = low;
  for (size_t i = 0; i < size.size(); ++i) {
    const SymInt step = stride[i] % period;
    if (step < run) high += (size[i] - 1) * step;
    if (step >= run) low += (size[i] - 1) * (step - period);  // back along the next run
  }
  return low < 0 || high >= run;
}

// Gives each example memory of its own, with the strides that they shared.
Tensor copy_for_each_example(const Tensor& shared) {
  const SymIntArrayRef strides = shared.sym_strides().slice(1);
  if (std::ranges::any_of(strides, [](const SymInt& step) { return step == 0; })) {
    return shared.clone(at::MemoryFormat::Contiguous);
  }
  return shared.new_empty_strided_symint(shared.sym_sizes(), prepend(example_span(shared), strides))
      .copy_(shared);
}

// Checks the view, and leaves most calls to stock's rule. Copying the batch to make the view valid
// would lose any writes through it.
std::optional<Batched> as_strided_rule(Batched self, SymIntArrayRef size, SymIntArrayRef stride,
                                       std::optional<SymInt> storage_offset) {
  const Tensor base = self.front();
  const SymInt offset = storage_offset ? *storage_offset - base.sym_storage_offset() : 0;
  TORCH_CHECK(!reaches_other_examples(base, size, stride, offset), "vmap: as_strided with size ",
              size, " and stride ", stride,
              " would reach other examples, as this tensor's strides are ",
              base.sym_strides().slice(1),
              ". Call .contiguous() first, or take the strides from .stride().");
  // Autograd would share one gradient evenly among examples that share memory. Nothing can be
  // written through a view of those, so here a copy does no harm.
  if (base.sym_stride(0) != 0 || base.sym_size(0) < 2 || !may_need_gradient(base))
    return std::nullopt;
  const SymInt length = example_span(base);
  const bool is_dense = length * base.sym_size(0) == base.sym_numel() &&
                        std::ranges::none_of(base.sym_strides().slice(1),
                                             [](const SymInt& step) { return step == 0; });
  if (!is_dense || offset < 0 || offset + span(size, stride) > length) return std::nullopt;
  const Tensor own = copy_for_each_example(base);
  return at_front(own.as_strided_symint(prepend(self.batch_size, size),
                                        prepend(own.sym_stride(0), stride),
                                        offset + own.sym_storage_offset()));
}

Batched as_strided_scatter_rule(Batched self, Batched src, SymIntArrayRef size,
                                SymIntArrayRef stride, std::optional<SymInt> storage_offset) {
  Tensor base = self.front();
  const SymInt first = base.sym_storage_offset(), batch_stride = base.sym_stride(0);
  SymInt offset = storage_offset ? *storage_offset - first : 0;
  // Whole examples may come before this batch, as with vmap's chunk_size.
  if (offset < 0 && batch_stride != 0 && first % batch_stride == 0) offset += first;
  if (batch_stride == 0) {
    base = copy_for_each_example(base);
  } else if (reaches_other_examples(base, size, stride, offset)) {
    base = base.contiguous();  // such strides can only be meant for a contiguous example
  }
  const SymInt reach = span(size, stride);
  TORCH_CHECK(reach == 0 || (offset >= 0 && offset + reach <= example_span(base)),
              "vmap: as_strided_scatter with size ", size, ", stride ", stride, " and offset ",
              offset, " writes outside its example, of shape ", base.sym_sizes().slice(1));
  return at_front(base.as_strided_scatter_symint(src.front(), prepend(self.batch_size, size),
                                                 prepend(base.sym_stride(0), stride),
                                                 offset + base.sym_storage_offset()));
}

const Family family("strides", {
                                   batch_rule<as_strided_rule>("as_strided"),
                                   batch_rule<as_strided_scatter_rule>("as_strided_scatter"),
                               });

}  // namespace
}  // namespace batchrules
