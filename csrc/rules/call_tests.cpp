// The tests that the tables of batchrules/fallbacks name in `stock_fails`. Each is true of a call
// that needs the Python rule. When in doubt it is true, which costs only time.
//
// Add one only for an op that every model uses, or to keep a first derivative out of Python. For
// any other op, let the Python rule return NotImplemented.
#include <ATen/core/Reduction.h>

#include <map>

#include "core/derivatives.h"
#include "core/filter.h"
#include "core/tensor_memory.h"

namespace batchrules {
namespace {

using c10::IValue;

bool is_given(const IValue& arg) { return arg.isTensor() && arg.toTensor().defined(); }

bool is_true(const IValue& arg) { return arg.isBool() && arg.toBool(); }

// Whether it lacks plain sizes and strides.
bool is_irregular(const Tensor& x) {
  return x.is_nested() || x.layout() != at::kStrided ||
         x.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

// For a batch rule: the dim that the innermost vmap runs over.
std::optional<int64_t> bdim(const IValue& arg) {
  const int64_t level = detail::innermost_layer()->layerId();
  return std::get<1>(at::functorch::unwrapTensorAtLevel(arg.toTensor(), level));
}

// Unless one vmap is the only transform left, and the tensors are dense and of known sizes.
bool beyond_one_vmap(const OpCall& call) {
  return detail::layers().size() != 1 || !OpCall::has_only_vmaps() || call.any_tensor(is_irregular);
}

bool differentiated(const OpCall& call) { return call.is_recorded() || call.has_tangent(); }

// Calls `test` on the integers of each example, in order. False if they cannot be read.
bool each_example(const IValue& arg, c10::function_ref<bool(at::IntArrayRef)> test) {
  const Tensor& example = arg.toTensor();
  Tensor all = example;
  int64_t levels = 0;
  const c10::impl::ExcludeDispatchKeyGuard plainly(c10::DispatchKeySet(
      {c10::DispatchKey::FuncTorchDynamicLayerFrontMode, c10::DispatchKey::FuncTorchVmapMode,
       c10::DispatchKey::FuncTorchDynamicLayerBackMode}));
  for (; const auto* batched = at::functorch::maybeGetBatchedImpl(all); ++levels) {
    if (batched->bdim() != 0) {
      if (levels || !is_readable(batched->value())) return false;
      all = batched->value().movedim(batched->bdim(), 0);
    } else {
      all = Tensor(batched->value());
    }
  }
  if (!is_readable(all) || (all.dtype() != at::kLong && all.dtype() != at::kInt)) return false;
  if (all.dtype() != at::kLong) all = all.to(at::kLong);
  all = all.contiguous();
  const int64_t length = example.numel();
  if (length == 0) return test({});
  for (int64_t start = 0; start < all.numel(); start += length) {
    if (!test({all.const_data_ptr<int64_t>() + start, size_t(length)})) return false;
  }
  return true;
}

bool all_below(const IValue& indices, int64_t limit) {
  return each_example(indices, [&](at::IntArrayRef own) {
    return std::ranges::all_of(own, [&](int64_t i) { return i >= 0 && i < limit; });
  });
}

// Torch's kernels trust the offsets, and count frequencies wrongly.
bool bad_bags(const OpCall& call) {
  if (is_true(call["scale_grad_by_freq"]) || is_true(call["sparse"])) return true;
  if (!is_given(call["offsets"])) return false;
  const int64_t length = call["indices"].toTensor().numel();
  const bool ends = is_true(call["include_last_offset"]);
  return !each_example(call["offsets"], [&](at::IntArrayRef own) {
    return own.size() > size_t(ends) && own[0] == 0 && std::ranges::is_sorted(own) &&
           (ends ? own.back() == length : own.back() <= length);
  });
}

bool embedding(const OpCall& call) {
  const Tensor& table = call["weight"].toTensor();
  // In a shared table, the examples' indices are one lookup whatever transforms are outside.
  const bool is_plain = bdim(call["weight"]) ? !beyond_one_vmap(call) && !differentiated(call)
                                             : !is_true(call["scale_grad_by_freq"]);
  // The result gets the batch dim of the indices, which must be outermost for `view`.
  return !is_plain || bdim(call["indices"]) != 0 || table.dim() != 2 ||
         call["indices"].toTensor().numel() == 0 || table.numel() == 0 ||
         !all_below(call["indices"], table.size(0));
}

// Stock's gradient of a table lets a bad index reach the next example's.
bool unusual_lookups(const OpCall& call) {
  if (beyond_one_vmap(call) || differentiated(call) || !call["num_weights"].isInt()) return true;
  return !bdim(call["indices"]) || !bdim(call["grad_output"]) ||
         is_true(call["scale_grad_by_freq"]) || call["padding_idx"] != c10::IValue(-1) ||
         call["grad_output"].toTensor().numel() == 0 ||
         !all_below(call["indices"], call["num_weights"].toInt());
}

// Stock takes its math kernel unless the rank is 4 and the features are adjacent. That kernel adds
// the mask in place, and its tangent has no derivative in a row that is masked throughout. The
// fused kernel for the CPU has a batch rule in csrc/ops/attention, which serves a plain call.
bool attention(const OpCall& call) {
  const Tensor& query = call["query"].toTensor();
  const IValue &mask = call["attn_mask"], &scale = call["scale"];
  const bool unusual = beyond_one_vmap(call);
  if (is_given(mask) && (unusual || is_batched(mask.toTensor()))) return true;
  if (query.dim() != 4) return false;
  return unusual || !is_readable(plain_tensor(query)) || differentiated(call) || call.draws() ||
         call["key"].toTensor().sizes() != call["value"].toTensor().sizes() ||
         (scale.isDouble() && scale.toDouble() <= 0);
}

// The encoder's fused kernels take any nonzero entry for -inf, and give NaN in a row of those.
bool unusual_mask(const OpCall& call) {
  if (!is_given(call["mask"])) return false;
  const Tensor& mask = call["mask"].toTensor();
  if (!is_readable(mask) || mask.ne(0).all(-1).any().item<bool>()) return true;
  return mask.is_floating_point() && mask.ne(0).ne(mask.isneginf()).any().item<bool>();
}

// In half precision torch's recurrent layers round their state at every step, and ours do not.
// cuDNN's have no backward in eval mode.
bool narrow_or_off_cpu(const OpCall& call) {
  const Tensor& input = call.args[0].toTensor();
  return !input.is_cpu() || call.is_half_precision() ||
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU);
}

// The CPU's kernel adds up a layer norm's weight gradient in the dtype of the input.
bool narrow_on_cpu(const OpCall& call) {
  return call.args[0].toTensor().is_cpu() && call.is_half_precision();
}

bool smoothing(const OpCall& call) {
  if (call["label_smoothing"].toDouble() == 0) return false;
  if (is_given(call["weight"]) && call["reduction"].toInt() == at::Reduction::Mean) return true;
  const Unwrapped labels(call["target"].toTensor());
  return labels.plain->key_set().has(c10::DispatchKey::Functionalize) ||
         labels.levels & ~Unwrapped(call["self"].toTensor()).levels;
}

bool may_be_channels_last(const OpCall& call) {
  const Tensor& x = call["self"].toTensor();
  return is_irregular(x) || (x.dim() > 2 && x.stride(1) <= x.stride(-1));
}

bool may_have_zero(const Tensor& x, bool or_less = false) {
  const Tensor all = plain_tensor(x);
  if (!is_readable(all) || !all.is_non_overlapping_and_dense()) return true;
  const auto holds_zero = [&]<class T>(const T* data) {
    return std::any_of(data, data + all.numel(), [&](T x) {
      if constexpr (c10::is_complex<T>::value) {
        return x == T(0);
      } else {
        return or_less ? x <= 0 : x == 0;
      }
    });
  };
  switch (all.scalar_type()) {
    case at::kFloat:
      return holds_zero(all.const_data_ptr<float>());
    case at::kDouble:
      return holds_zero(all.const_data_ptr<double>());
    case at::kComplexFloat:
      return holds_zero(all.const_data_ptr<c10::complex<float>>());
    case at::kComplexDouble:
      return holds_zero(all.const_data_ptr<c10::complex<double>>());
    default:
      return true;
  }
}

bool product_of_zeros(const OpCall& call) {
  const auto is_grad = [](const auto& x) { return x.key() == at::functorch::TransformType::Grad; };
  return call["reduce"].toStringRef() == "prod" &&
         (detail::layers().size() > 1 || call.is_recorded() || call.has_tangent()) &&
         std::ranges::any_of(detail::layers(), is_grad) &&
         (may_have_zero(call.args[0].toTensor()) || may_have_zero(call.args[3].toTensor()));
}

// Stock's rules for norms are right up to a first derivative, in one dtype of full precision.
// They update a copy of batched running statistics, unless those are contiguous. Group norm's rule
// passes on a batch with gaps between its examples, which the kernel refuses.
bool unusual_norm(const OpCall& call) {
  const Tensor& x = call["input"].toTensor();
  if (call["group"].isInt() && !Unwrapped(x).plain->is_contiguous()) return true;
  if (!is_batched(x) && is_given(call["mean"]) && is_batched(call["mean"].toTensor())) return true;
  for (const char* name : {"running_mean", "running_var"}) {
    if (!is_given(call[name]) || !is_batched(call[name].toTensor())) continue;
    if (beyond_one_vmap(call) || bdim(call[name]) != 0 || !bdim(call["input"]) ||
        !Unwrapped(call[name].toTensor()).plain->is_contiguous()) {
      return true;
    }
  }
  const bool second_order = call.op.schema().name().ends_with("backward") && call.is_recorded();
  return beyond_one_vmap(call) || second_order || call.has_tangent() || !x.is_cpu() ||
         x.numel() == 0 || x.element_size() < 4 ||
         call.any_tensor([&](const Tensor& other) { return other.dtype() != x.dtype(); });
}

// Unless nothing is batched, and one gradient is the only derivative.
bool beyond_plain_gradient(const OpCall& call) {
  const auto is_jvp = [](const auto& x) { return x.key() == at::functorch::TransformType::Jvp; };
  return call.any_tensor(is_batched) || call.has_tangent() ||
         std::ranges::any_of(detail::layers(), is_jvp) ||
         std::ranges::count_if(detail::layers(), differentiates) > 1;
}

// Under any of the transforms.
bool has_tangent(const IValue& arg) {
  if (!is_given(arg)) return false;
  for (const Tensor* x = &arg.toTensor(); !x->_fw_grad(/*level=*/0).defined();) {
    if (const auto* batched = at::functorch::maybeGetBatchedImpl(*x)) {
      x = &batched->value();
    } else if (const auto* wrapper = at::functorch::maybeGetTensorWrapper(*x)) {
      x = &wrapper->value();
    } else {
      return false;
    }
  }
  return true;
}

// Torch's forward mode takes some arguments for constants, and silently drops their tangents.
bool moving_weights(const OpCall& call) {
  return has_tangent(call["weight"]) || has_tangent(call["pos_weight"]);
}

bool moving_weights_or_tangent(const OpCall& call) {
  return derivatives_taken(call.args) & kOverForward || moving_weights(call);
}

bool second_order_or_moving_data(const OpCall& call) {
  return derivatives_taken(call.args) & (kOverForward | kOverReverse) ||
         has_tangent(call["running_mean"]) || has_tangent(call["running_var"]) ||
         has_tangent(call["target"]);
}

bool has_zero(const OpCall& call) { return may_have_zero(call["self"].toTensor()); }

// Whether a real tensor with a tangent meets a complex number or tensor.
bool real_tangent_among_complex(const OpCall& call) {
  const auto is_complex = [](const IValue& arg) {
    return arg.isComplexDouble() || (is_given(arg) && arg.toTensor().is_complex());
  };
  return std::ranges::any_of(call.args, is_complex) && call.any_tensor([](const Tensor& x) {
    return !x.is_complex() && x._fw_grad(/*level=*/0).defined();
  });
}

// If only plain autograd may follow, it spares the calls that would give NaN and not a wrong
// number.
bool unusual_power(const OpCall& call) {
  if (real_tangent_among_complex(call)) return true;
  const Tensor& exponent = call["exponent"].toTensor();
  const int64_t taken = derivatives_taken(call.args);
  if (!(taken & (kOverForward | kOverReverse))) {
    return taken & kAutogradOverReverse && Unwrapped(exponent).plain->requires_grad() &&
           may_have_zero(exponent);
  }
  return may_have_zero(call["self"].toTensor(), /*or_less=*/taken & kOverForward) ||
         ((exponent.is_floating_point() || exponent.is_complex()) && may_have_zero(exponent));
}

}  // namespace

CallTest find_call_test(std::string_view name) {
  static const std::map<std::string_view, CallTest> tests{
      {"attention", attention},
      {"bad_bags", bad_bags},
      {"beyond_plain_gradient", beyond_plain_gradient},
      {"embedding", embedding},
      {"has_zero", has_zero},
      {"may_be_channels_last", may_be_channels_last},
      {"moving_weights", moving_weights},
      {"moving_weights_or_tangent", moving_weights_or_tangent},
      {"narrow_on_cpu", narrow_on_cpu},
      {"narrow_or_off_cpu", narrow_or_off_cpu},
      {"product_of_zeros", product_of_zeros},
      {"real_tangent_among_complex", real_tangent_among_complex},
      {"second_order_or_moving_data", second_order_or_moving_data},
      {"smoothing", smoothing},
      {"unusual_lookups", unusual_lookups},
      {"unusual_mask", unusual_mask},
      {"unusual_norm", unusual_norm},
      {"unusual_power", unusual_power},
  };
  const auto found = tests.find(name);
  TORCH_CHECK(found != tests.end(), "csrc/rules/call_tests.cpp has no test named ", name);
  return found->second;
}

}  // namespace batchrules
