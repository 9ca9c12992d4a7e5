// Calls that vmap takes apart in a way that changes their meaning. These kernels first put such a
// call in a form that survives, and decline every other.
#include <ATen/ExpandUtils.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <deque>
#include <sstream>
#include <string>

#include "core/registry.h"

namespace batchrules {
namespace {

using at::Tensor;
using c10::DispatchKey;

// With beta=0, addmm ignores its first argument. Stock multiplies it by 0, which keeps NaN. Zeros
// take its place, and its gradient stays zero.
bool ignore_bias(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue* args = &stack[stack.size() - 5];  // bias, two factors, beta, alpha
  const c10::Scalar beta = args[3].toScalar();
  if (beta.isSymbolic() || beta.toComplexDouble() != 0.0) return false;
  const Tensor bias = args[0].toTensor();
  if (!bias.is_floating_point() && !bias.is_complex()) return false;
  args[0] = bias.masked_fill(bias.new_ones({}, at::kBool), 0);
  args[3] = 1;
  op.callBoxed(stack);
  return true;
}

// Stock's rules for these losses flatten each argument alone, so they cannot broadcast. An inner
// vmap that batches only one of the two asks them to.
bool broadcast_first(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue* args = &stack[stack.size() - op.schema().arguments().size()];
  const Tensor input = args[0].toTensor(), target = args[1].toTensor();
  if (input.sym_sizes() == target.sym_sizes()) return false;
  const auto sizes = at::infer_size_symdimvector(input.sym_sizes(), target.sym_sizes());
  args[0] = input.expand_symint(sizes);
  args[1] = target.expand_symint(sizes);
  op.callBoxed(stack);
  return true;
}

// Torch's definition asks whether a strided input is channels-last, a question that vmap refuses.
bool contiguous_input(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue& input = stack[stack.size() - op.schema().arguments().size()];
  if (input.toTensor().suggest_memory_format() == at::MemoryFormat::Contiguous) return false;
  const Tensor dense = input.toTensor().contiguous();
  if (dense.suggest_memory_format() != at::MemoryFormat::Contiguous) return false;
  input = dense;
  op.callBoxed(stack);
  return true;
}

// The key of the autocast that applies to a call, if that is on.
std::optional<DispatchKey> autocast_key(const c10::OperatorHandle& op, const Stack& stack) {
  const Tensor& first = stack[stack.size() - op.schema().arguments().size()].toTensor();
  if (!first.defined() || !(first.is_cpu() || first.is_cuda())) return std::nullopt;
  const DispatchKey key = first.is_cpu() ? DispatchKey::AutocastCPU : DispatchKey::AutocastCUDA;
  return c10::impl::tls_is_dispatch_key_excluded(key) ? std::nullopt : std::optional(key);
}

// vmap comes before autocast, which would see only the parts of an op that a rule rewrites.
bool autocast_first(const c10::OperatorHandle& op, Stack& stack) {
  const auto key = autocast_key(op, stack);
  if (!key || !op.hasKernelForDispatchKey(*key)) return false;
  // A cast made here may be wrapped by a transform, and must not outlive it in autocast's cache.
  const auto restore = c10::make_scope_exit([cached = at::autocast::is_autocast_cache_enabled()] {
    at::autocast::set_autocast_cache_enabled(cached);
  });
  at::autocast::set_autocast_cache_enabled(false);
  op.callBoxedForDispatchKey(*key, stack);  // casts, and calls the op again with autocast off
  return true;
}

// Stock batches these as matrix products, which autocast narrows even if it leaves the op alone.
bool autocast_or_not(const c10::OperatorHandle& op, Stack& stack) {
  const auto key = autocast_key(op, stack);
  if (!key || op.hasKernelForDispatchKey(*key)) return autocast_first(op, stack);
  const c10::impl::ExcludeDispatchKeyGuard off(*key);
  op.callBoxed(stack);
  return true;
}

constexpr const char* kAutocastOps =
    // Products, which autocast narrows.
    "addbmm addmm baddbmm bmm conv1d conv1d.padding conv2d conv2d.padding conv3d conv3d.padding "
    "conv_transpose1d conv_transpose2d.input conv_transpose3d.input linalg_vecdot linear matmul mm "
    "prelu "
    // Losses, which it widens, as it does the rest.
    "binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss "
    "cross_entropy_loss hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss "
    "mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d poisson_nll_loss "
    "smooth_l1_loss soft_margin_loss triplet_margin_loss "
    "fft_fft fft_fft2 fft_fftn fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_irfft "
    "fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn stft stft.center "
    "cdist inverse linalg_cholesky linalg_cond linalg_cond.p_str linalg_eigh linalg_eigvals "
    "linalg_eigvalsh linalg_inv linalg_matrix_rank.atol_rtol_float "
    "linalg_matrix_rank.atol_rtol_tensor linalg_solve linalg_svd linalg_svdvals linalg_tensorinv "
    "linalg_tensorsolve lu_solve _lu_with_info pinverse svd trace "
    "adaptive_avg_pool3d nanquantile nanquantile.scalar quantile quantile.scalar";

constexpr auto kBatched = DispatchKey::FuncTorchBatched;
constexpr auto kFront = DispatchKey::FuncTorchDynamicLayerFrontMode;

const Family family("rewrites", {
                                    {"aten::addmm", kBatched, ignore_bias},
                                    {"aten::huber_loss", kBatched, broadcast_first},
                                    {"aten::mse_loss", kBatched, broadcast_first},
                                    {"aten::smooth_l1_loss", kBatched, broadcast_first},
                                    {"aten::group_norm", kBatched, contiguous_input},
                                    {"aten::addmv", kFront, autocast_or_not},
                                    {"aten::dot", kFront, autocast_or_not},
                                    {"aten::mv", kFront, autocast_or_not},
                                    {"aten::vdot", kFront, autocast_or_not},
                                });

[[maybe_unused]] const bool registered = [] {
  static std::deque<std::string> names;  // a Kernel only points at its name
  std::istringstream words(kAutocastOps);
  for (std::string word; words >> word;) {
    const char* op = names.emplace_back("aten::" + word).c_str();
    // A call that stock makes as part of another op does not pass the front.
    Family("rewrites", {{op, kFront, autocast_first}, {op, kBatched, autocast_first}});
  }
  return true;
}();

}  // namespace
}  // namespace batchrules
