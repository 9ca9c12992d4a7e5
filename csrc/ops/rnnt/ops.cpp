// The ops' schemas, shapes, derivatives and batch rules, which serve every device.
#include "ops.h"

#include "core/autograd.h"
#include "core/define.h"
#include "kernels/rnnt/kernel.h"
#include "ops/sequence/batching.h"
#include "ops/sequence/checks.h"
#include "ops/sequence/derivatives.h"

namespace batchrules::rnnt {

Arguments::Arguments(const c10::FunctionSchema& schema, Stack& stack)
    : Problem(Problem::from(stack)) {
  const Stack args = torch::jit::pop(stack, schema.arguments().size());
  for (size_t i = 0; i < args.size(); ++i) {
    const std::string& name = schema.arguments()[i].name();
    if (name == "transposed") transposed = args[i].toBool();
    if (!args[i].isTensor()) continue;
    const Tensor& tensor = args[i].toTensor();
    TORCH_CHECK(tensor.defined() && logits.defined(), "rnnt_loss: a tensor argument is None");
    TORCH_CHECK(tensor.device() == logits.device(), "rnnt_loss: ", name, " is on ", tensor.device(),
                ", but logits is on ", logits.device());
    if (name == "grad") grad = tensor;
    if (name == "direction") direction = tensor;
    if (name == "lattice") lattice = tensor;
  }

  const SymIntArrayRef sizes = logits.sym_sizes();
  TORCH_CHECK(sizes.size() >= 3,
              "rnnt_loss: logits must have shape (N, T, U + 1, V), but has shape ", sizes);
  const c10::ScalarType dtype = logits.scalar_type();
  loss_dtype = dtype == at::kDouble ? at::kDouble : at::kFloat;
  TORCH_CHECK_NOT_IMPLEMENTED(
      dtype == loss_dtype || dtype == at::kBFloat16 || dtype == at::kHalf,
      "rnnt_loss: logits must be float16, bfloat16, float32 or float64, but is ", dtype);
  const SymIntArrayRef batch = sizes.slice(0, sizes.size() - 3);
  const SymInt &frames = sizes.end()[-3], &positions = sizes.end()[-2], &classes = sizes.back();
  TORCH_CHECK(classes > (blank < 0 ? ~blank : blank), "rnnt_loss: blank is ", blank,
              ", but must be in [-", classes, ", ", classes, "), as logits has ", classes,
              " classes");
  loss_sizes = lattice_sizes = SymDimVector(batch);
  lattice_sizes.append({frames, Nodes<float>::kFields, positions});

  const sequence::PaddedShapes padded{"rnnt_loss", "logits", logits, std::ssize(batch)};
  padded.check_targets(targets);
  padded.check_lengths("logit_lengths", logit_lengths);
  padded.check_lengths("target_lengths", target_lengths);
  sequence::check_operand("rnnt_loss", "grad", grad, loss_sizes, loss_dtype);
  sequence::check_operand("rnnt_loss", "direction", direction, sizes, dtype);
  sequence::check_operand("rnnt_loss", "lattice", lattice, lattice_sizes, loss_dtype);
}

namespace {

// Schemas

void meta_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments a(op.schema(), *stack);
  const auto push = [&](SymIntArrayRef sizes, c10::ScalarType dtype) {
    stack->emplace_back(a.logits.new_empty_symint(sizes, a.logits.options().dtype(dtype)));
  };
  if (a.grad.defined()) return push(a.logits.sym_sizes(), a.logits.scalar_type());
  push(a.loss_sizes, a.loss_dtype);
  if (!a.lattice.defined()) push(a.lattice_sizes, a.loss_dtype);
}

TORCH_LIBRARY_FRAGMENT(batchrules, m) {
  const auto define = [&](const char* name, const std::string& own, int results) {
    define_with_out(m, name,
                    own +
                        "Tensor logits, Tensor targets, Tensor logit_lengths, "
                        "Tensor target_lengths, int blank, float clamp, bool fused_log_softmax",
                    results);
    m.impl(name, c10::DispatchKey::Meta, torch::CppFunction::makeFromBoxedFunction<meta_kernel>());
  };
  define("rnnt_loss", "", 2);
  define("rnnt_loss_backward", "Tensor grad, Tensor lattice, ", 1);
  define("rnnt_loss_jvp", "Tensor direction, Tensor lattice, ", 1);
  define("rnnt_loss_hvp", "Tensor grad, Tensor direction, Tensor lattice, bool transposed, ", 1);
}

// Derivatives. ops/sequence/derivatives.h has the formulas of the second order.

using sequence::cast;
using sequence::Needed;
using sequence::Tensors;

// Calls the derivative ops at fixed logits.
struct Point {
  static constexpr const char* kName = "rnnt_loss";
  static constexpr size_t kScoresInHvp = 4;

  Tensor lattice;
  Problem p;

  static Point at(const Tensor& lattice, c10::ArrayRef<c10::IValue> args) {
    return {lattice, Problem::from(args)};
  }

  static bool is_transposed(c10::ArrayRef<c10::IValue> args) { return args[3].toBool(); }

  Tensor backward(const Tensor& grad) const {
    return run("batchrules::rnnt_loss_backward", {cast(grad, lattice), lattice});
  }

  Tensor jvp(const Tensor& direction) const {
    return run("batchrules::rnnt_loss_jvp", {cast(direction, p.logits), lattice});
  }

  Tensor hvp(const Tensor& grad, const Tensor& direction, bool transposed) const {
    return run("batchrules::rnnt_loss_hvp",
               {cast(grad, lattice), cast(direction, p.logits), lattice, transposed});
  }

  Tensor curvature(const Tensor& u, const Tensor& direction, bool transposed) const {
    if (transposed) return curvature(direction, u, /*transposed=*/false);
    const Tensor ones = lattice.new_ones_symint(p.logit_lengths.sym_sizes());
    return sequence::dot(u, hvp(ones, direction, /*transposed=*/false), lattice, {-3, -2, -1});
  }

  Tensor run(const char* name, Stack stack) const {
    torch::jit::push(stack, p.logits, p.targets, p.logit_lengths, p.target_lengths, p.blank,
                     p.clamp, p.fused_log_softmax);
    return dispatch(name, std::move(stack))[0];
  }
};

// The next two differentiate rnnt_loss(logits, ...), whose second result is the lattice.

Tensors loss_vjp(const Primals& primals, at::TensorList grads, Needed needed) {
  if (!needed[0] || !grads[0].defined()) return {};
  return {Point::at(primals.outputs[1], primals.args).backward(grads[0])};
}

Tensors loss_jvp(const Primals& primals, at::TensorList tangents) {
  if (!tangents[0].defined()) return {};
  return {Point::at(primals.outputs[1], primals.args).jvp(tangents[0])};
}

TORCH_LIBRARY_IMPL(batchrules, Autograd, m) {
  using Formulas = sequence::Formulas<Point>;
  m.impl("rnnt_loss", autograd_kernel({"RnntLossBackward", {0}, {1}, loss_vjp, loss_jvp}));
  m.impl("rnnt_loss_backward", Formulas::of_backward("RnntLossBackwardBackward"));
  m.impl("rnnt_loss_jvp", Formulas::of_jvp("RnntLossJvpBackward"));
  m.impl("rnnt_loss_hvp", Formulas::of_hvp("RnntLossHvpBackward"));
}

const Family family("rnnt",
                    {sequence::batch_links("batchrules::rnnt_loss batchrules::rnnt_loss_backward "
                                           "batchrules::rnnt_loss_jvp batchrules::rnnt_loss_hvp")});

}  // namespace
}  // namespace batchrules::rnnt
