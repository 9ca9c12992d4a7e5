// The tests that Python's tables of rules name in `stock_fails`. Each is true of a call that needs
// the Python rule. When in doubt it is true, which costs only time.
//
// Add one only to keep a first derivative, or an example that runs alone, out of Python. Write the
// rule of an op that every model uses in C++. Let any other rule return NotImplemented.
#include "core/gate.h"
#include "core/tensor_memory.h"

namespace batchrules {
namespace {

using c10::IValue;

// The encoder's fused kernels take any nonzero entry for -inf, and give NaN in a row of those.
bool unusual_mask(const OpCall& call) {
  if (!is_tensor(call["mask"])) return false;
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
  return call["reduce"].toStringRef() == "prod" && count_transforms(Transform::Grad) &&
         (current_level() > 1 || call.is_recorded() || call.has_plain_tangent()) &&
         (may_have_zero(call.args[0].toTensor()) || may_have_zero(call.args[3].toTensor()));
}

// A plain gradient is one that is the only derivative, of a call with no batched argument.
bool beyond_plain_gradient(const OpCall& call) {
  return call.any_tensor(is_batched) || call.has_plain_tangent() ||
         count_transforms(Transform::Jvp) || count_transforms(Transform::Grad) > 1;
}

// An argument moves if it has a tangent under any of the transforms.
bool moves(const IValue& arg) {
  return is_tensor(arg) && at_any_level(arg.toTensor(), has_tangent);
}

// Torch's forward mode takes some arguments for constants, and silently drops their tangents.
bool moving_weights(const OpCall& call) {
  return moves(call["weight"]) || moves(call["pos_weight"]);
}

bool moving_weights_or_tangent(const OpCall& call) {
  return call.derivatives_taken() & kOverForward || moving_weights(call);
}

bool second_order_or_moving_data(const OpCall& call) {
  return call.derivatives_taken() & (kOverForward | kOverReverse) || moves(call["running_mean"]) ||
         moves(call["running_var"]) || moves(call["target"]);
}

bool has_zero(const OpCall& call) { return may_have_zero(call["self"].toTensor()); }

bool real_tangent_among_complex(const OpCall& call) {
  const auto is_complex = [](const IValue& arg) {
    return arg.isComplexDouble() || (is_tensor(arg) && arg.toTensor().is_complex());
  };
  return std::ranges::any_of(call.args, is_complex) &&
         call.any_tensor([](const Tensor& x) { return !x.is_complex() && has_tangent(x); });
}

// If only plain autograd may take the second derivative, stock keeps the calls for which it would
// give NaN and not a wrong number.
bool unusual_power(const OpCall& call) {
  if (real_tangent_among_complex(call)) return true;
  const Tensor& exponent = call["exponent"].toTensor();
  const int64_t taken = call.derivatives_taken();
  if (!(taken & (kOverForward | kOverReverse))) {
    return taken & kAutogradOverReverse && Unwrapped(exponent).plain->requires_grad() &&
           may_have_zero(exponent);
  }
  return may_have_zero(call["self"].toTensor(), /*or_less=*/taken & kOverForward) ||
         ((exponent.is_floating_point() || exponent.is_complex()) && may_have_zero(exponent));
}

const CallTests tests{
    {"beyond_plain_gradient", beyond_plain_gradient},
    {"has_zero", has_zero},
    {"moving_weights", moving_weights},
    {"moving_weights_or_tangent", moving_weights_or_tangent},
    {"narrow_or_off_cpu", narrow_or_off_cpu},
    {"product_of_zeros", product_of_zeros},
    {"real_tangent_among_complex", real_tangent_among_complex},
    {"second_order_or_moving_data", second_order_or_moving_data},
    {"unusual_mask", unusual_mask},
    {"unusual_power", unusual_power},
};

}  // namespace
}  // namespace batchrules
