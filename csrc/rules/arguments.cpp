// Arguments that torch's kernels accept but its batch rules, or its backward kernels, do not. Each
// link puts an equivalent argument in its place, and passes the call on to the rest of the chain.
#include "core/plumbing.h"

namespace batchrules {
namespace {

c10::IValue& argument(const c10::OperatorHandle& op, Stack& stack, const char* name) {
  return arguments(op, stack)[op.schema().argumentIndexWithName(name).value()];
}

// One number in a list serves every spatial dim. Stock's rules count the dims by the list's length.
bool repeat_short_lists(const c10::OperatorHandle& op, Stack& stack) {
  const int64_t dims = argument(op, stack, "weight").toTensor().dim() - 2;
  if (dims < 2) return false;
  for (const char* name : {"stride", "padding", "dilation", "output_padding"}) {
    c10::IValue& list = argument(op, stack, name);
    if (list.toListRef().size() == 1) {
      list = std::vector<SymInt>(dims, list.toListRef()[0].toSymInt());
    }
  }
  return false;
}

// A lone image may have any stride in dim 0. With some, the CPU's kernel takes one group of a
// channels-last image for contiguous, and the weight's gradient is wrong.
bool restride_lone_image(const c10::OperatorHandle& op, Stack& stack) {
  if (argument(op, stack, "groups").toSymInt() == 1) return false;
  for (const char* name : {"grad_output", "input"}) {
    c10::IValue& arg = argument(op, stack, name);
    const Tensor x = arg.toTensor();
    if (x.is_cpu() && x.layout() == at::kStrided && x.dim() > 0 && x.sym_size(0) == 1 &&
        x.sym_stride(0) < x.sym_numel() && !x.is_contiguous()) {
      arg = x.contiguous();
    }
  }
  return false;
}

// Stock's rules gather by the labels, which may not be bytes.
bool widen_labels(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue& target = argument(op, stack, "target");
  if (target.toTensor().scalar_type() == at::kByte) target = target.toTensor().to(at::kLong);
  return false;
}

// An example with no dims takes dim -1 as well as 0. Stock's rules take only 0.
bool squeeze_from_the_front(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue* args = arguments(op, stack);
  if (args[0].toTensor().dim() != 0) return false;
  if (args[1].isInt() && args[1].toInt() == -1) args[1] = 0;
  if (args[1].isIntList() && args[1].toIntVector() == std::vector<int64_t>{-1})
    args[1] = std::vector<int64_t>{0};
  return false;
}

constexpr int64_t kBilinear = 0, kZeros = 0, kBorder = 1;

// With these modes the CPU's forward kernel reads a coordinate that is not a number as the first
// pixel's, but its backward kernel writes out of bounds. -1 is the first pixel, with no gradient.
bool replace_nan_in_grid(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue& arg = argument(op, stack, "grid");
  const Tensor grid = arg.toTensor(), input = argument(op, stack, "input").toTensor();
  const int64_t mode = argument(op, stack, "interpolation_mode").toInt();
  const int64_t padding = argument(op, stack, "padding_mode").toInt();
  if (mode != kBilinear || padding == kZeros || !grid.is_cpu() || input.dim() != 4) return false;
  if (padding == kBorder) {
    arg = grid.nan_to_num(-1, 2, -2);
  } else {  // reflecting a coordinate that overflows makes it NaN too
    const Tensor pixels = grid.detach().mul(input.sym_size(2).max(input.sym_size(3)));
    arg = grid.where(pixels.sub(pixels).eq(0), -1);
  }
  return false;
}

const Family family(
    "arguments",
    {
        decompose<repeat_short_lists>("convolution convolution_backward"),
        intercept<restride_lone_image>("convolution_backward", {Stage::kLooped}),
        decompose<widen_labels>("nll_loss_forward nll_loss_backward"),
        decompose<squeeze_from_the_front>("squeeze.dim squeeze.dims squeeze_.dim squeeze_.dims"),
        intercept<replace_nan_in_grid>("grid_sampler_2d_backward",
                                       {Stage::kIntercept, Stage::kOlderVmap, Stage::kLooped}),
    });

}  // namespace
}  // namespace batchrules
