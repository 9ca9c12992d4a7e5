// What the ops are on any device: their schemas, shapes, derivatives and batch rules.
#include "ops.h"

#include "core/autograd.h"
#include "core/define.h"
#include "core/plumbing.h"
#include "kernels/rnnt/kernel.h"
#include "ops/sequence_losses.h"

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

  const auto check_integers = [&](const char* name, const Tensor& tensor, size_t dims,
                                  const char* shape) {
    TORCH_CHECK(c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false),
                "rnnt_loss: ", name, " must hold integers, but is ", tensor.scalar_type());
    const SymIntArrayRef given = tensor.sym_sizes();
    TORCH_CHECK(given.size() == batch.size() + dims && given.slice(0, batch.size()) == batch,
                "rnnt_loss: ", name, " must have ", shape, " for each utterance, but has shape ",
                given, " where logits has shape ", sizes);
  };
  check_integers("targets", targets, 1, "one padded row");
  check_integers("logit_lengths", logit_lengths, 0, "one value");
  check_integers("target_lengths", target_lengths, 0, "one value");

  const auto check_operand = [](const char* name, const Tensor& tensor, SymIntArrayRef shape,
                                c10::ScalarType type) {
    TORCH_CHECK(!tensor.defined() || (tensor.sym_sizes() == shape && tensor.scalar_type() == type),
                "rnnt_loss: ", name, " must be ", type, " of shape ", shape, ", but is ",
                tensor.scalar_type(), " of shape ", tensor.sym_sizes());
  };
  check_operand("grad", grad, loss_sizes, loss_dtype);
  check_operand("direction", direction, sizes, dtype);
  check_operand("lattice", lattice, lattice_sizes, loss_dtype);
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

Stack run(const char* name, Stack stack, const Problem& p) {
  torch::jit::push(stack, p.logits, p.targets, p.logit_lengths, p.target_lengths, p.blank, p.clamp,
                   p.fused_log_softmax);
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return stack;
}

// The derivative ops at one point. They cast their operands, because a tangent need not have its
// primal's dtype.
struct Point {
  Tensor lattice;
  Problem p;

  Tensor backward(const Tensor& grad) const {
    return run("batchrules::rnnt_loss_backward", {as_loss(grad), lattice}, p)[0].toTensor();
  }

  Tensor jvp(const Tensor& direction) const {
    return run("batchrules::rnnt_loss_jvp", {as_logits(direction), lattice}, p)[0].toTensor();
  }

  Tensor hvp(const Tensor& grad, const Tensor& direction, bool transposed) const {
    Stack own{as_loss(grad), as_logits(direction), lattice, transposed};
    return run("batchrules::rnnt_loss_hvp", std::move(own), p)[0].toTensor();
  }

  // u times J times v, for each utterance.
  Tensor curvature(const Tensor& u, const Tensor& v) const {
    const Tensor ones = lattice.new_ones_symint(p.logit_lengths.sym_sizes());
    const Tensor product = as_loss(hvp(ones, v, /*transposed=*/false));
    // u may hold anything, even NaN, in the padding.
    const Tensor finite = u.where(u.isfinite().logical_or(product.ne(0)), 0);
    return product.mul(as_loss(finite)).sum({-3, -2, -1});
  }

  Tensor as_loss(const Tensor& x) const { return x.to(lattice.scalar_type()); }
  Tensor as_logits(const Tensor& x) const { return x.to(p.logits.scalar_type()); }
};

// Derivatives, in terms of one another. They close at second order.

using at::TensorList;
using Tensors = std::vector<Tensor>;
using Needed = const std::vector<bool>&;

Tensor plus(const Tensor& a, const Tensor& b) { return a.defined() ? a.add(b) : b; }

// rnnt_loss(logits, ...)

Tensors loss_vjp(const Call& call, TensorList grads, Needed needed) {
  if (!needed[0] || !grads[0].defined()) return {};
  return {Point{call.outputs[1], Problem::from(call.args)}.backward(grads[0])};
}

Tensors loss_jvp(const Call& call, TensorList tangents) {
  if (!tangents[0].defined()) return {};
  return {Point{call.outputs[1], Problem::from(call.args)}.jvp(tangents[0])};
}

// rnnt_loss_backward(grad, lattice, logits, ...)

Tensors backward_vjp(const Call& call, TensorList grads, Needed needed) {
  const Point at{call.tensor(1), Problem::from(call.args)};
  Tensors result(3);
  if (needed[0]) result[0] = at.jvp(grads[0]);
  if (needed[2]) result[2] = at.hvp(call.tensor(0), grads[0], /*transposed=*/true);
  return result;
}

Tensors backward_jvp(const Call& call, TensorList tangents) {
  const Point at{call.tensor(1), Problem::from(call.args)};
  Tensor result;
  if (tangents[0].defined()) result = at.backward(tangents[0]);
  if (tangents[2].defined()) {
    result = plus(result, at.hvp(call.tensor(0), tangents[2], /*transposed=*/false));
  }
  return {result};
}

// rnnt_loss_jvp(direction, lattice, logits, ...)

Tensors jvp_vjp(const Call& call, TensorList grads, Needed needed) {
  const Point at{call.tensor(1), Problem::from(call.args)};
  Tensors result(3);
  if (needed[0]) result[0] = at.backward(grads[0]);
  if (needed[2]) result[2] = at.hvp(grads[0], call.tensor(0), /*transposed=*/true);
  return result;
}

Tensors jvp_jvp(const Call& call, TensorList tangents) {
  const Point at{call.tensor(1), Problem::from(call.args)};
  Tensor result;
  if (tangents[0].defined()) result = at.jvp(tangents[0]);
  if (tangents[2].defined()) result = plus(result, at.curvature(call.tensor(0), tangents[2]));
  return {result};
}

// rnnt_loss_hvp(grad, direction, lattice, transposed, logits, ...)

Tensors hvp_vjp(const Call& call, TensorList grads, Needed needed) {
  refuse_third_derivative("rnnt_loss", needed[4]);
  const Point at{call.tensor(2), Problem::from(call.args)};
  const Tensor grad = call.tensor(0), direction = call.tensor(1);
  const bool transposed = call.args[3].toBool();
  Tensors result(2);
  if (needed[0]) {
    result[0] = transposed ? at.curvature(direction, grads[0]) : at.curvature(grads[0], direction);
  }
  if (needed[1]) result[1] = at.hvp(grad, grads[0], !transposed);
  return result;
}

Tensors hvp_jvp(const Call& call, TensorList tangents) {
  refuse_third_derivative("rnnt_loss", tangents[4].defined());
  const Point at{call.tensor(2), Problem::from(call.args)};
  const bool transposed = call.args[3].toBool();
  Tensor result;
  if (tangents[0].defined()) result = at.hvp(tangents[0], call.tensor(1), transposed);
  if (tangents[1].defined()) result = plus(result, at.hvp(call.tensor(0), tangents[1], transposed));
  return {result};
}

TORCH_LIBRARY_IMPL(batchrules, Autograd, m) {
  m.impl("rnnt_loss", autograd_kernel({"RnntLossBackward", {0}, {1}, loss_vjp, loss_jvp}));
  m.impl("rnnt_loss_backward",
         autograd_kernel({"RnntLossBackwardBackward", {0}, {}, backward_vjp, backward_jvp}));
  m.impl("rnnt_loss_jvp", autograd_kernel({"RnntLossJvpBackward", {0}, {}, jvp_vjp, jvp_jvp}));
  m.impl("rnnt_loss_hvp", autograd_kernel({"RnntLossHvpBackward", {0}, {}, hvp_vjp, hvp_jvp}));
}

// Batch rules. vmap's dim becomes the first batch dim. What the examples share is expanded, which
// copies nothing.

Problem lift(const Batched& logits, const Batched& targets, const Batched& logit_lengths,
             const Batched& target_lengths, int64_t blank, double clamp, bool fused_log_softmax) {
  return {logits.front(), targets.front(), logit_lengths.front(), target_lengths.front(),
          blank,          clamp,           fused_log_softmax};
}

// The rules take a Problem's fields as they come.
template <class... Fields>
struct RulesTaking {
  static std::tuple<Batched, Batched> loss(Fields... fields) {
    const Stack results = run("batchrules::rnnt_loss", {}, lift(fields...));
    return {at_front(results[0].toTensor()), at_front(results[1].toTensor())};
  }

  static Batched backward(Batched grad, Batched lattice, Fields... fields) {
    return at_front(Point{lattice.front(), lift(fields...)}.backward(grad.front()));
  }

  static Batched jvp(Batched direction, Batched lattice, Fields... fields) {
    return at_front(Point{lattice.front(), lift(fields...)}.jvp(direction.front()));
  }

  static Batched hvp(Batched grad, Batched direction, Batched lattice, bool transposed,
                     Fields... fields) {
    const Point at{lattice.front(), lift(fields...)};
    return at_front(at.hvp(grad.front(), direction.front(), transposed));
  }
};

using Rules = RulesTaking<Batched, Batched, Batched, Batched, int64_t, double, bool>;

constexpr auto kBothVmaps = {Stage::kBatch, Stage::kOlderVmap};

const Family family("rnnt",
                    {
                        batch_rule<Rules::loss>("batchrules::rnnt_loss", kBothVmaps),
                        batch_rule<Rules::backward>("batchrules::rnnt_loss_backward", kBothVmaps),
                        batch_rule<Rules::jvp>("batchrules::rnnt_loss_jvp", kBothVmaps),
                        batch_rule<Rules::hvp>("batchrules::rnnt_loss_hvp", kBothVmaps),
                    });

}  // namespace
}  // namespace batchrules::rnnt
