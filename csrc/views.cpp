// Rules for ops that only move elements: writes through a view or a mask, and backwards.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/diagonal_backward.h>
#include <ATen/ops/select_backward.h>
#include <ATen/ops/slice_backward.h>
#include <ATen/ops/unfold_backward.h>

#include <numeric>

#include "autograd.h"
#include "plumbing.h"
#include "views_kernel.h"

namespace batchrules {
namespace {

// Whether a kernel that records its own backward may work on this tensor's memory, unseen by
// tracers and transforms.
bool is_readable(const Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet observers(
      {DispatchKey::Python, DispatchKey::PreDispatch, DispatchKey::Tracer});
  const auto keys = tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView -
                    c10::autocast_dispatch_keyset;
  return keys.highestPriorityTypeId() == DispatchKey::CPU &&
         !c10::impl::tls_local_dispatch_key_set().included_.has_any(observers) &&
         !tensor._fw_grad(/*level=*/0).defined();
}

// Whether any kernel may.
bool is_plain(const Tensor& tensor) {
  return is_readable(tensor) && !(tensor.requires_grad() && c10::GradMode::is_enabled());
}

// Fills a new tensor by calling fill(pointer to row i, i). Not through the dispatcher, where an
// outer transform would wrap it.
template <class T, class Fill>
Tensor from_rows(SymIntArrayRef sizes, at::ScalarType dtype, int64_t rows, const Fill& fill) {
  Tensor result = at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(sizes), dtype);
  T* data = static_cast<T*>(result.mutable_data_ptr());
  const int64_t width = result.numel() / std::max<int64_t>(rows, 1);
  at::parallel_for(0, rows, (1 << 15) / (width + 1) + 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) fill(data + i * width, i);
  });
  return result;
}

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

// ---- Masks and indices ----

SymDimVector shape(const Batched& tensor) {
  SymDimVector sizes(tensor.value.sym_sizes());
  if (tensor.bdim) sizes.erase(sizes.begin() + *tensor.bdim);
  return sizes;
}

// A contiguous row for each example, broadcast to `to`. A shared tensor has one row.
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

// Calls fn with an unsigned integer as wide as an element. Undefined if no kernel is that wide.
template <class Fn>
Tensor with_word(const Tensor& tensor, const Fn& fn) {
  const auto width = tensor.element_size();
  return width == 2   ? fn(uint16_t())
         : width == 4 ? fn(uint32_t())
         : width == 8 ? fn(uint64_t())
                      : Tensor();
}

int64_t checked_count(const Tensor& mask, int64_t example, int64_t available) {
  const int64_t count = views::count_set(row<uint8_t>(mask, example), mask.size(1));
  TORCH_CHECK(count <= available, "masked_scatter: mask of example ", example, " selects ", count,
              " elements, but source has only ", available);
  return count;
}

// For each element, how many are set up to and including it.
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

// masked_scatter on `count` rows, and its transpose. Each is the other's backward.
Tensor spread(const Tensor& kept, const Tensor& set, const Tensor& given, const SymInt& count);
Tensor pack(const Tensor& in, const Tensor& set, const SymInt& available, const SymInt& count);

std::vector<Tensor> spread_vjp(const Call& call, at::TensorList grads,
                               const std::vector<bool>& needed) {
  const Tensor &grad = grads[0], set = call.tensor(2);
  return {needed[0] ? grad.masked_fill(set, 0) : Tensor(),
          needed[1] ? pack(grad.contiguous(), set, call.args[3].toSymInt(), grad.sym_size(0))
                    : Tensor()};
}

std::vector<Tensor> pack_vjp(const Call& call, at::TensorList grads, const std::vector<bool>&) {
  const Tensor &grad = grads[0], set = call.tensor(1);
  return {spread(grad.new_zeros({1, set.size(1)}), set, grad.contiguous(), grad.sym_size(0))};
}

Tensor spread(const Tensor& kept, const Tensor& set, const Tensor& given, const SymInt& count) {
  if (is_readable(kept) && is_readable(set) && is_readable(given)) {
    const Tensor result = with_word(kept, [&]<class Word>(Word) {
      const auto fill = [&](Word* out, int64_t i) {
        checked_count(set, i, given.size(1));
        views::spread(out, row<uint8_t>(set, i), row<Word>(given, i), row<Word>(kept, i),
                      set.size(1));
      };
      return from_rows<Word>({count, set.size(1)}, kept.scalar_type(), count.expect_int(), fill);
    });
    if (result.defined()) {
      record({"MaskedScatterBackward", {0}, {}, spread_vjp, nullptr},
             {{kept, given, set, given.size(1)}, {result}});
      return result;
    }
  }
  // Place 0 is padding, read before the first element that is set.
  const Tensor places = checked_places(set, given.sym_size(1)).expand_symint({count, -1});
  const Tensor padded = at::constant_pad_nd(given, {1, 0}).expand_symint({count, -1});
  return padded.gather(1, places).where(set, kept);
}

Tensor pack(const Tensor& in, const Tensor& set, const SymInt& available, const SymInt& count) {
  if (is_readable(in) && is_readable(set)) {
    const Tensor result = with_word(in, [&]<class Word>(Word) {
      const int64_t width = available.expect_int();
      const auto fill = [&](Word* out, int64_t i) {
        std::fill(out + checked_count(set, i, width), out + width, Word(0));
        views::pack(out, row<uint8_t>(set, i), row<Word>(in, i), set.size(1));
      };
      return from_rows<Word>({count, available}, in.scalar_type(), count.expect_int(), fill);
    });
    if (result.defined()) {
      record({"MaskedScatterBackwardBackward", {0}, {}, pack_vjp, nullptr}, {{in, set}, {result}});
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
  const SymDimVector to = at::infer_size_symdimvector(shape(self), shape(mask));
  const SymDimVector sizes = prepend(self.batch_size(), to);
  const Tensor kept = rows(self, to), set = rows(mask, to), given = rows(source, shape(source));
  return at_front(spread(kept, set, given, sizes[0]).reshape_symint(sizes));
}

Batched masked_scatter_backward_rule(Batched grad, Batched mask, SymIntArrayRef source_sizes) {
  check_mask(mask);
  const SymDimVector from = at::infer_size_symdimvector(shape(grad), shape(mask));
  const SymDimVector sizes = prepend(grad.batch_size(), source_sizes);
  const SymInt available = c10::multiply_integers(source_sizes);
  const Tensor in = rows(grad, from), set = rows(mask, from);
  return at_front(pack(in, set, available, sizes[0]).reshape_symint(sizes));
}

// The result has the shape that input and mask broadcast to. Autograd sums it down.
Batched masked_select_backward_rule(Batched grad, Batched input, Batched mask) {
  const SymDimVector to = at::infer_size_symdimvector(shape(input), shape(mask));
  const Tensor zeros = grad.value.new_zeros_symint(to);
  return masked_scatter_rule({zeros, std::nullopt, grad.batch_size()}, mask, grad);
}

Batched put_rule(Batched self, Batched index, Batched source, bool accumulate) {
  const auto dtype = self.value.scalar_type();
  TORCH_CHECK(index.value.scalar_type() == at::kLong && source.value.scalar_type() == dtype,
              "put: index must be Long and source ", dtype, ", but they are ",
              index.value.scalar_type(), " and ", source.value.scalar_type());
  const SymDimVector sizes = prepend(self.batch_size(), shape(self));
  const Tensor kept = rows(self, shape(self)), places = rows(index, shape(index)),
               given = rows(source, shape(source));
  TORCH_CHECK_INDEX(places.sym_size(1) == given.sym_size(1), "put: index has ", places.sym_size(1),
                    " elements, but source has ", given.sym_size(1));

  // Row by row, each is still in the cache from its copy when the scattered writes come.
  if (!accumulate && is_plain(kept) && is_plain(places) && is_plain(given)) {
    const int64_t size = kept.size(1), count = places.size(1);
    const Tensor result = with_word(kept, [&]<class Word>(Word) {
      return from_rows<Word>(sizes, dtype, sizes[0].expect_int(), [&](Word* out, int64_t i) {
        std::copy_n(row<Word>(kept, i), size, out);
        const int64_t* place = row<int64_t>(places, i);
        const int64_t done = views::put(out, size, place, row<Word>(given, i), count);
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

constexpr auto kBatched = c10::DispatchKey::FuncTorchBatched;
constexpr auto kRandom = c10::DispatchKey::FuncTorchVmapMode;

const Family family("views",
                    {
                        batch_rule<select_backward_rule>("aten::select_backward"),
                        batch_rule<slice_backward_rule>("aten::slice_backward"),
                        batch_rule<diagonal_backward_rule>("aten::diagonal_backward"),
                        batch_rule<unfold_backward_rule>("aten::unfold_backward"),
                        batch_rule<select_scatter_rule>("aten::select_scatter"),
                        batch_rule<slice_scatter_rule>("aten::slice_scatter"),
                        batch_rule<as_strided_rule>("aten::as_strided"),
                        batch_rule<as_strided_scatter_rule>("aten::as_strided_scatter"),
                        batch_rule<masked_scatter_rule>("aten::masked_scatter"),
                        batch_rule<masked_scatter_backward_rule>("aten::masked_scatter_backward"),
                        batch_rule<masked_select_backward_rule>("aten::masked_select_backward"),
                        batch_rule<put_rule>("aten::put"),
                        batch_rule<roll_rule>("aten::roll"),
                        {"aten::clone", kBatched, channels_last},
                        {"aten::_to_copy", kBatched, channels_last},
                        {"aten::empty_like", kBatched, channels_last},
                        {"aten::full_like", kBatched, channels_last},
                        {"aten::ones_like", kBatched, channels_last},
                        {"aten::zeros_like", kBatched, channels_last},
                        {"aten::rand_like", kRandom, channels_last},
                        {"aten::randn_like", kRandom, channels_last},
                    });

}  // namespace
}  // namespace batchrules
