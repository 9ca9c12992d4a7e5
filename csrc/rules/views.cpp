// Rules for the backwards of views, and for writes through one.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/diagonal_backward.h>
#include <ATen/ops/select_backward.h>
#include <ATen/ops/slice_backward.h>
#include <ATen/ops/unfold_backward.h>

#include <numeric>

#include "core/plumbing.h"
#include "core/tensor_memory.h"
#include "kernels/rows.h"

namespace batchrules {
namespace {

// ---- Views ----

// The result has input_sizes' rank, so dims wrap against that, not against the gradient's. The
// gradient is padded to the view's rank, lest its batch dim broadcast against an example's dims.

Batched select_backward_rule(Batched grad, SymIntArrayRef input_sizes, int64_t dim, SymInt index) {
  const int64_t rank = input_sizes.size();
  TORCH_CHECK_INDEX(rank > 0, "select_backward: input_sizes is empty, so there is no dim ", dim);
  return at_front(at::select_backward_symint(
      grad.front(rank - 1), prepend(grad.batch_size(), input_sizes), shifted(dim, rank), index));
}

Batched slice_backward_rule(Batched grad, SymIntArrayRef input_sizes, int64_t dim, SymInt start,
                            SymInt end, SymInt step) {
  const int64_t rank = input_sizes.size();
  TORCH_CHECK_INDEX(rank > 0, "slice_backward: input_sizes is empty, so there is no dim ", dim);
  return at_front(at::slice_backward_symint(grad.front(rank),
                                            prepend(grad.batch_size(), input_sizes),
                                            shifted(dim, rank), start, end, step));
}

Batched diagonal_backward_rule(Batched grad, SymIntArrayRef input_sizes, int64_t offset,
                               int64_t dim1, int64_t dim2) {
  const int64_t rank = input_sizes.size();
  return at_front(at::diagonal_backward_symint(grad.front(rank - 1),
                                               prepend(grad.batch_size(), input_sizes), offset,
                                               shifted(dim1, rank), shifted(dim2, rank)));
}

template <class Real>
Tensor overlap_add(const Tensor& grad, SymIntArrayRef sizes, int64_t dim, int64_t step) {
  const int64_t inner = c10::multiply_integers(grad.sizes().slice(dim + 1, grad.dim() - dim - 2));
  const views::Windows windows{sizes[dim].expect_int(), inner, grad.size(dim), grad.size(-1), step};
  const Real* in = grad.const_data_ptr<Real>();
  const int64_t rows = c10::multiply_integers(grad.sizes().slice(0, dim));
  return from_rows<Real>(sizes, grad.scalar_type(), rows, [&](Real* out, int64_t i) {
    views::overlap_add(out, in + i * windows.count * inner * windows.size, windows);
  });
}

Batched unfold_backward_rule(Batched grad, SymIntArrayRef input_sizes, int64_t dim, int64_t size,
                             int64_t step) {
  SymDimVector sizes = prepend(grad.batch_size(), input_sizes);
  dim = shifted(dim, input_sizes.size());
  if (input_sizes.empty()) sizes.emplace_back(1);  // a scalar unfolds as a vector of one
  Tensor windows = grad.front(sizes.size());

  TORCH_CHECK(step > 0 && size >= 0 && sizes[dim] >= size, "unfold_backward: no windows of size ",
              size, " and step ", step, " fit a dim of size ", sizes[dim]);
  SymDimVector expected = sizes;
  expected[dim] = size == 0 && input_sizes.empty() ? 1 : (sizes[dim] - size) / step + 1;
  expected.emplace_back(size);
  windows = windows.expand_symint(expected);

  const bool single = windows.scalar_type() == at::kFloat;
  const bool has_kernel = (single || windows.scalar_type() == at::kDouble) && is_plain(windows);
  if (has_kernel) windows = windows.contiguous();
  Tensor result;
  if (has_kernel && is_plain(windows) && size > 0) {
    result = (single ? overlap_add<float> : overlap_add<double>)(windows, sizes, dim, step);
  } else {
    result = at::unfold_backward_symint(windows, sizes, dim, size, step);
  }
  return at_front(input_sizes.empty() ? result.squeeze(1) : result);
}

// Stock's rules scatter by index, which is slow and takes only bounds inside the tensor.

Batched select_scatter_rule(Batched self, Batched src, int64_t dim, SymInt index) {
  TORCH_CHECK_INDEX(self.rank() > 0, "select_scatter: self is a scalar, so there is no dim ", dim);
  return at_front(
      self.front().select_scatter_symint(src.front(), shifted(dim, self.rank()), index));
}

Batched slice_scatter_rule(Batched self, Batched src, int64_t dim, std::optional<SymInt> start,
                           std::optional<SymInt> end, SymInt step) {
  TORCH_CHECK_INDEX(self.rank() > 0, "slice_scatter: self is a scalar, so there is no dim ", dim);
  return at_front(
      self.front().slice_scatter_symint(src.front(), shifted(dim, self.rank()), start, end, step));
}

// ---- Strides. As in stock's as_strided, they address the first example's memory. ----

// How many elements of memory a view stretches over.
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

// Whether a view of an example leaves it, in a batch whose examples are interleaved.
bool strays(const Tensor& batch, SymIntArrayRef size, SymIntArrayRef stride, const SymInt& offset) {
  const SymInt apart = batch.sym_stride(0);
  if (batch.is_contiguous() || batch.sym_size(0) < 2 || apart == 0) return false;
  // Of every `period` elements in memory, the first `run` are the first example's.
  int64_t period = 0;
  SymInt run = 1;
  for (int64_t dim = 1; dim < batch.dim(); ++dim) {
    const SymInt count = batch.sym_size(dim), step = batch.sym_stride(dim);
    if (count > 1 && step > apart) period = std::gcd(period, step.guard_int(__FILE__, __LINE__));
    if (count > 1 && step <= apart) run += (count - 1) * step;
  }
  run = run.max(apart);
  if (run >= period || offset < 0 || span(size, stride) == 0) return false;
  SymInt low = offset % period, high = low;
  for (size_t i = 0; i < size.size(); ++i) {
    const SymInt step = stride[i] % period;
    if (step < run) high += (size[i] - 1) * step;
    if (step >= run) low += (size[i] - 1) * (step - period);  // back along the next run
  }
  return low < 0 || high >= run;
}

// Stock's rule, where that stays inside each example. A copy would lose writes to the view.
std::optional<Batched> as_strided_rule(Batched self, SymIntArrayRef size, SymIntArrayRef stride,
                                       std::optional<SymInt> storage_offset) {
  const Tensor base = self.front();
  const SymInt offset = storage_offset ? *storage_offset - base.sym_storage_offset() : 0;
  TORCH_CHECK(!strays(base, size, stride, offset), "vmap: as_strided with size ", size,
              " and stride ", stride, " would reach other examples, as this tensor's strides are ",
              base.sym_strides().slice(1),
              ". Call .contiguous() first, or take the strides from .stride().");
  return std::nullopt;
}

// Gives each example memory of its own, with the strides that they shared.
Tensor separated(const Tensor& shared) {
  const SymIntArrayRef strides = shared.sym_strides().slice(1);
  if (std::ranges::any_of(strides, [](const SymInt& step) { return step == 0; })) {
    return shared.clone(at::MemoryFormat::Contiguous);
  }
  return shared.new_empty_strided_symint(shared.sym_sizes(), prepend(example_span(shared), strides))
      .copy_(shared);
}

Batched as_strided_scatter_rule(Batched self, Batched src, SymIntArrayRef size,
                                SymIntArrayRef stride, std::optional<SymInt> storage_offset) {
  Tensor base = self.front();
  const SymInt first = base.sym_storage_offset(), apart = base.sym_stride(0);
  SymInt offset = storage_offset ? *storage_offset - first : 0;
  // Whole examples may come before this batch, as with vmap's chunk_size.
  if (offset < 0 && apart != 0 && first % apart == 0) offset += first;
  if (apart == 0) {
    base = separated(base);
  } else if (strays(base, size, stride, offset)) {
    base = base.contiguous();  // which is all that such strides can mean
  }
  const SymInt reach = span(size, stride);
  TORCH_CHECK(reach == 0 || (offset >= 0 && offset + reach <= example_span(base)),
              "vmap: as_strided_scatter with size ", size, ", stride ", stride, " and offset ",
              offset, " writes outside its example, of shape ", base.sym_sizes().slice(1));
  return at_front(base.as_strided_scatter_symint(src.front(), prepend(self.batch_size(), size),
                                                 prepend(base.sym_stride(0), stride),
                                                 offset + base.sym_storage_offset()));
}

// ---- Cases that stock's rules get wrong. The rest is left to them. ----

// Stock rolls a batch of scalars along the batch.
std::optional<Batched> roll_rule(Batched self, SymIntArrayRef shifts, at::IntArrayRef dims) {
  if (self.rank() > 0) return std::nullopt;
  TORCH_CHECK_INDEX(dims.empty(), "Dimension specified as ", dims[0],
                    " but tensor has no dimensions");
  TORCH_CHECK(shifts.size() == 1, "roll: a scalar takes one shift, but got ", shifts.size());
  return Batched{self.value.clone(), self.bdim};
}

// Stock applies a channels-last format to the whole batch, which has one dim too many. This gives
// it to each example, for any op that copies its first argument's shape and ends in a format.
bool channels_last(const c10::OperatorHandle& op, Stack& stack) {
  const auto format = stack.back().toOptional<at::MemoryFormat>();
  if (format != at::MemoryFormat::ChannelsLast && format != at::MemoryFormat::ChannelsLast3d) {
    return false;
  }
  c10::IValue& self = stack[stack.size() - op.schema().arguments().size()];
  const int64_t rank = format == at::MemoryFormat::ChannelsLast ? 4 : 5;
  TORCH_CHECK(self.toTensor().dim() == rank, "required rank ", rank, " tensor to use ",
              rank == 4 ? "channels_last" : "channels_last_3d", " format");
  self = self.toTensor().movedim(1, -1);
  stack.back() = at::MemoryFormat::Contiguous;
  op.callBoxed(stack);
  stack.back() = stack.back().toTensor().contiguous().movedim(-1, 1);
  return true;
}

const Family family("views", {
                                 batch_rule<select_backward_rule>("select_backward"),
                                 batch_rule<slice_backward_rule>("slice_backward"),
                                 batch_rule<diagonal_backward_rule>("diagonal_backward"),
                                 batch_rule<unfold_backward_rule>("unfold_backward"),
                                 batch_rule<select_scatter_rule>("select_scatter"),
                                 batch_rule<slice_scatter_rule>("slice_scatter"),
                                 batch_rule<as_strided_rule>("as_strided"),
                                 batch_rule<as_strided_scatter_rule>("as_strided_scatter"),
                                 batch_rule<roll_rule>("roll"),
                                 decompose<channels_last>(
                                     "clone _to_copy empty_like full_like ones_like zeros_like"),
                                 decompose<channels_last>("rand_like randn_like", {Stage::kRandom}),
                             });

}  // namespace
}  // namespace batchrules
