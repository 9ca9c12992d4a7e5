// Many rules raise, crash or give the wrong shape on a batch of size 0. An empty batch has no
// values to compute, so this one stage serves them all: it runs the op on a dummy example to learn
// the shapes and dtypes of the results, and returns zero rows of each. It declines any other batch.
#include <ATen/ops/real.h>
#include <ATen/ops/zeros.h>

#include "core/plumbing.h"
#include "core/versions.h"

namespace batchrules {
namespace {

using c10::IValue;

bool is_differentiable(const Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

// Maps each tensor of an argument or a result.
IValue map_tensors(const IValue& value, c10::function_ref<Tensor(const Tensor&)> fn) {
  if (is_tensor(value)) return fn(value.toTensor());
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), fn));
  return list;
}

// Makes one example of an argument, filled with a number. A shared tensor is copied, as the op may
// write to it.
Tensor dummy_example(const Batched& arg, int fill) {
  if (!arg.bdim) return arg.value.detach().clone();
  return at::zeros_symint(arg.shape(), arg.value.options()).fill_(fill);
}

Stack run_example(const c10::OperatorHandle& op, c10::ArrayRef<IValue> args, const Vmap& level) {
  const auto run = [&](int fill) {
    Stack stack;
    for (const IValue& arg : args) {
      stack.push_back(
          map_tensors(arg, [&](const Tensor& t) { return dummy_example(level.unwrap(t), fill); }));
    }
    op.callBoxed(stack);
    return stack;
  };
  try {
    return run(0);  // a valid index
  } catch (const c10::Error&) {
    return run(1);  // a valid divisor
  }
}

bool empty_batch_rule(const c10::OperatorHandle& op, Stack& stack) {
  if (batch_size_at(current_level()) != 0) return false;
  const OpCall call(op, stack);
  const auto args = call.args;
  const Vmap level(call);
  if (!batches_any(level, call)) return false;

  std::vector<Batched> tensors;
  call.any_tensor([&](const Tensor& t) { return tensors.push_back(level.unwrap(t)), false; });
  const bool in_place = op.operator_name().name.ends_with('_') && op.schema().is_mutable();
  if (in_place && !tensors[0].bdim) return false;  // stock raises a clear error

  const bool is_view = op.schema().returns()[0].alias_info() != nullptr;
  const auto empty = [&](const Tensor& example) {
    const SymDimVector sizes = prepend(0, example.sym_sizes());
    if (is_view) return level.wrap(at_front(tensors[0].value.view_symint(sizes)));
    Tensor result = at::zeros_symint(sizes, example.options());
    // An outer transform must find that the result depends on the arguments, with derivative 0.
    for (const Batched& arg : tensors) {
      if (is_differentiable(result) && is_differentiable(arg.value)) {
        result = result.add(at::real(arg.value.sum()).to(result.options()));
      }
    }
    return level.wrap(at_front(result));
  };
  Stack results = run_example(op, args, level);
  for (IValue& result : results) result = in_place ? args[0] : map_tensors(result, empty);
  torch::jit::drop(stack, args.size());
  stack.insert(stack.end(), results.begin(), results.end());
  return true;
}

constexpr const char* kOps =
    // With an example that is a scalar, stock looks at the first one to promote dtypes.
    "__lshift__.Tensor __rshift__.Tensor add.Tensor addbmm addmm addmv atan2 baddbmm "
    "bitwise_and.Tensor bitwise_and_.Tensor bitwise_left_shift.Tensor bitwise_or.Tensor "
    "bitwise_or_.Tensor bitwise_right_shift.Tensor bitwise_xor.Tensor bitwise_xor_.Tensor "
    "clamp_max.Tensor clamp_min.Tensor complex copysign.Tensor dist div.Tensor div.Tensor_mode "
    "floor_divide fmax fmin fmod.Tensor gcd hardshrink_backward hardsigmoid_backward "
    "hardswish_backward hardtanh_backward heaviside hypot igamma igammac lcm ldexp.Tensor "
    "leaky_relu_backward logaddexp logaddexp2 logit_backward maximum minimum mul.Tensor nextafter "
    "polar pow.Tensor_Tensor remainder.Tensor rsub.Tensor sigmoid_backward silu_backward "
    "softshrink_backward special_xlog1py special_zeta sub.Tensor tanh_backward threshold_backward "
    "xlogy.Tensor _prelu_kernel "
    // Stock folds the batch into another dim, whose size it then cannot recover.
    "_adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d "
    "_adaptive_avg_pool3d_backward _native_batch_norm_legit _native_batch_norm_legit.no_stats "
    "_upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa "
    "_upsample_bilinear2d_aa_backward adaptive_max_pool2d adaptive_max_pool2d_backward "
    "adaptive_max_pool3d adaptive_max_pool3d_backward avg_pool2d avg_pool2d_backward avg_pool3d "
    "avg_pool3d_backward channel_shuffle convolution convolution_backward embedding "
    "embedding_dense_backward grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d "
    "grid_sampler_3d_backward max_pool2d_with_indices max_pool2d_with_indices_backward "
    "max_pool3d_with_indices max_pool3d_with_indices_backward native_batch_norm "
    "native_batch_norm_backward native_group_norm native_group_norm_backward pixel_shuffle "
    "pixel_unshuffle reflection_pad1d reflection_pad1d_backward reflection_pad2d "
    "reflection_pad2d_backward reflection_pad3d reflection_pad3d_backward replication_pad1d "
    "replication_pad1d_backward replication_pad2d replication_pad2d_backward replication_pad3d "
    "replication_pad3d_backward upsample_bicubic2d upsample_bicubic2d_backward upsample_bilinear2d "
    "upsample_bilinear2d_backward upsample_linear1d upsample_linear1d_backward upsample_nearest1d "
    "upsample_nearest1d_backward upsample_nearest2d upsample_nearest2d_backward upsample_nearest3d "
    "upsample_nearest3d_backward upsample_trilinear3d upsample_trilinear3d_backward "
    // Stock infers a size or a rank from the number of elements.
    "_index_put_impl_ _unsafe_view index.Tensor index_put index_put_ view view_copy "
    // Stock loops, reads the first example, or calls a kernel that takes no empty input.
    "_fft_c2c _fft_c2r _fft_r2c cat index_add index_add_ col2im im2col "
    // Our own rules for these call such kernels.
    "_chunk_cat _embedding_bag _embedding_bag_forward_only _upsample_lanczos2d_aa "
    "_upsample_lanczos2d_aa_backward _upsample_nearest_exact1d _upsample_nearest_exact1d_backward "
    "_upsample_nearest_exact2d _upsample_nearest_exact2d_backward _upsample_nearest_exact3d "
    "_upsample_nearest_exact3d_backward affine_grid_generator affine_grid_generator_backward "
    "fractional_max_pool2d fractional_max_pool2d_backward fractional_max_pool3d "
    "fractional_max_pool3d_backward _pdist_backward _pdist_forward _segment_reduce_backward "
    // Stock folds the batch of this one too.
    BATCHRULES_SINCE_2_16("_upsample_inter_area2d");

const Family family("empty_batch", {decompose<empty_batch_rule>(kOps, {Stage::kEmptyBatch})});

}  // namespace
}  // namespace batchrules
