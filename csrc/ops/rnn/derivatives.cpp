// The layer in plain ops on dual numbers, and the derivatives of both ops. Only the first reverse
// derivative has an op of its own. All others are tangents of the plain formulas.
#include <unordered_map>

#include "core/autograd.h"
#include "dual.h"
#include "layer.h"

namespace batchrules::rnn {
namespace {

using Duals = std::array<Dual, kSplitDims>;  // by argument
constexpr int64_t kTime = -3;

// (*kept, ..., columns) as (*kept, rows, columns).
Tensor matrices(const Tensor& tensor, int64_t kept) {
  const auto sizes = tensor.sym_sizes();
  c10::SymDimVector shape(sizes.slice(0, kept));
  shape.append({c10::multiply_integers(sizes.slice(kept, sizes.size() - kept - 1)), sizes.back()});
  return tensor.reshape_symint(shape);
}

// x @ matrix, for one matrix or a stack of them that matches the first dims of x.
Dual times(const Dual& x, const Dual& matrix) {
  const auto multiply = [](const Tensor& a, const Tensor& b) {
    c10::SymDimVector shape(a.sym_sizes());
    shape.back() = b.sym_size(-1);
    return matrices(a, b.dim() - 2).matmul(b).reshape_symint(shape);
  };
  return product(multiply, x, matrix);
}

Dual linear(const Dual& x, const Dual& weight, const Dual& bias = {}) {
  const Dual y = times(x, weight.map([](const Tensor& w) { return w.transpose(-1, -2); }));
  if (!bias) return y;
  return y + bias.map([&](Tensor b) {
    while (b.dim() < y.value.dim()) b = b.unsqueeze(-2);
    return b;
  });
}

struct Forward {
  Dual output, c, reserve;
};

// `forward` and `backward` mirror kernels/rnn/kernel.cpp.
Forward forward(const Layer& layer, const Duals& args, bool keep_reserve = true) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const int64_t H = layer.layout.hidden;
  const auto inputs = linear(args[kInput], args[kWih], args[kBih]).unbind(kTime);
  std::vector<Dual> outputs(inputs.size()), reserve(inputs.size());
  Dual h = args[kH0], c = args[kC0];
  for (size_t step = 0; step < inputs.size(); ++step) {
    const size_t t = layer.reverse ? inputs.size() - 1 - step : step;
    const Dual &input_side = inputs[t], hidden_side = linear(h, args[kWhh], args[kBhh]);
    const Dual sum = input_side + hidden_side;
    std::vector<Dual> saved;
    if (layer.layout.cell == Cell::kLstm) {
      const Dual i = sigmoid(sum.columns(0, H)), f = sigmoid(sum.columns(H, H));
      const Dual g = tanh(sum.columns(2 * H, H)), o = sigmoid(sum.columns(3 * H, H));
      saved = {i, f, g, o, c, h};
      c = f * c + i * g;
      h = o * tanh(c);
      if (args[kWhr]) h = linear(saved.emplace_back(h), args[kWhr]);
    } else if (layer.layout.cell == Cell::kGru) {
      const Dual r = sigmoid(sum.columns(0, H)), z = sigmoid(sum.columns(H, H));
      const Dual hidden_n = hidden_side.columns(2 * H, H);
      const Dual n = tanh(input_side.columns(2 * H, H) + r * hidden_n);
      saved = {r, z, n, hidden_n, h};
      h = (h - n) * z + n;
    } else {
      saved = {layer.layout.cell == Cell::kTanh ? tanh(sum) : where_positive(sum, sum.value), h};
      h = saved[0];
    }
    outputs[t] = h;
    if (keep_reserve) reserve[t] = cat(saved, -1);
  }
  return {stack(outputs, kTime), c, keep_reserve ? stack(reserve, kTime) : Dual()};
}

std::array<Dual, kDeltas + 1> backward(const Layer& layer, Duals args, int64_t split_dims,
                                       const Mask& mask) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Layout& layout = layer.layout;
  const int64_t H = layout.hidden, G = layout.gates();
  for (const size_t i : {kInput, kWih, kWhh, kWhr, kReserve}) {
    if (args[i]) args[i] = args[i].map([](const Tensor& t) { return t.conj(); });
  }
  const auto reserve = args[kReserve].unbind(kTime);
  const auto grad_outputs =
      args[kGradOutput] ? args[kGradOutput].unbind(kTime) : std::vector<Dual>();
  std::vector<Dual> steps(reserve.size());
  Dual dh{at::zeros_like(layer[kH0])}, dc = args[kGradC];
  for (size_t step = 0; step < steps.size(); ++step) {
    const size_t t = layer.reverse ? step : steps.size() - 1 - step;
    const auto saved = [&](int64_t i) { return reserve[t].columns(i * H, H); };
    if (args[kGradOutput]) dh = dh + grad_outputs[t];
    std::vector<Dual> deltas;
    Dual kept;
    if (layout.cell == Cell::kLstm) {
      const Dual i = saved(0), f = saved(1), g = saved(2), o = saved(3), before = saved(4);
      const Dual squashed = tanh(f * before + i * g);
      const Dual dm = args[kWhr] ? times(dh, args[kWhr]) : dh;
      const Dual through_h = dm * o * one_minus(squashed * squashed);
      dc = dc ? dc + through_h : through_h;
      deltas = {dc * g * i * one_minus(i), dc * before * f * one_minus(f),
                dc * i * one_minus(g * g), dm * squashed * o * one_minus(o)};
      if (args[kWhr]) deltas.push_back(dh);
      dc = dc * f;
    } else if (layout.cell == Cell::kGru) {
      const Dual r = saved(0), z = saved(1), n = saved(2);
      const Dual dn = dh * one_minus(z) * one_minus(n * n);
      const Dual dr = dn * saved(3) * r * one_minus(r), dz = dh * (saved(4) - n) * z * one_minus(z);
      deltas = {dr, dz, dn, dr, dz, dn * r};
      kept = dh * z;
    } else {
      const Dual y = saved(0);
      deltas = {layout.cell == Cell::kTanh ? dh * one_minus(y * y) : where_positive(dh, y.value)};
    }
    steps[t] = cat(deltas, -1);
    dh = times(steps[t].columns(layout.hidden_deltas_at(), G), args[kWhh]);
    if (kept) dh = dh + kept;
  }

  const int64_t kept = layer.group_dims + split_dims;
  const auto outer = [=](const Tensor& a, const Tensor& b) {
    return matrices(a, kept).transpose(-1, -2).matmul(matrices(b, kept));
  };
  const auto total = [=](const Tensor& a) { return matrices(a, kept).sum(-2); };
  const Dual deltas = stack(steps, kTime);
  const Dual input_side = deltas.columns(0, G);
  const Dual hidden_side = deltas.columns(layout.hidden_deltas_at(), G);
  std::array<Dual, kDeltas + 1> grads;
  grads[kDeltas] = deltas;
  if (mask[kInput]) grads[kInput] = times(input_side, args[kWih]);
  if (mask[kH0]) grads[kH0] = dh;
  if (mask[kC0]) grads[kC0] = dc;
  if (mask[kWih]) grads[kWih] = product(outer, input_side, args[kInput]);
  if (mask[kWhh]) {
    const Dual h_before = args[kReserve].columns(layout.h_before_at(), layout.output());
    grads[kWhh] = product(outer, hidden_side, h_before);
  }
  if (mask[kBih]) grads[kBih] = input_side.map(total);
  if (mask[kBhh]) grads[kBhh] = hidden_side.map(total);
  if (mask[kWhr]) {
    const Dual unprojected = args[kReserve].columns(layout.unprojected_at(), H);
    grads[kWhr] = product(outer, deltas.columns(G, layout.projection), unprojected);
  }
  return grads;
}

Duals with_tangents(const Layer& layer, at::TensorList tangents) {
  Duals args;
  for (size_t i = 0; i < args.size(); ++i) {
    args[i] = {layer[i], i < tangents.size() ? tangents[i] : Tensor()};
  }
  return args;
}

Mask operands_among(const std::vector<bool>& needed) {
  Mask mask;
  std::copy_n(needed.begin(), kOperands, mask.begin());
  return mask;
}

std::vector<Tensor> tangents_of(c10::ArrayRef<Dual> duals) {
  std::vector<Tensor> result;
  for (const Dual& dual : duals.slice(0, kOperands)) result.push_back(dual.tangent);
  return result;
}

// For batchrules/_per_sample/factors: by the number of each node that it has asked for, the two
// factors of the gradients of w_ih, w_hh and w_hr. Its backward pass stays on one thread.
thread_local std::unordered_map<int64_t, std::vector<Tensor>> kept_factors;

std::vector<Tensor> factors_of(const Layer& layer, const Tensor& reserve, const Tensor& deltas) {
  const Layout& layout = layer.layout;
  const int64_t G = layout.gates();
  std::vector<Tensor> factors{deltas.narrow(-1, 0, G), layer[kInput],
                              deltas.narrow(-1, layout.hidden_deltas_at(), G),
                              reserve.narrow(-1, layout.h_before_at(), layout.output())};
  if (layer[kWhr].defined()) {
    factors.push_back(deltas.narrow(-1, G, layout.projection));
    factors.push_back(reserve.narrow(-1, layout.unprojected_at(), layout.hidden));
  }
  return factors;
}

TORCH_LIBRARY_FRAGMENT(_batchrules, m) {
  m.def("keep_rnn_factors(int[] nodes) -> ()", [](at::IntArrayRef nodes) {
    kept_factors.clear();
    for (const int64_t node : nodes) kept_factors[node];
  });
  m.def("kept_rnn_factors(int node) -> Tensor[]", [](int64_t node) { return kept_factors[node]; });
}

std::vector<Tensor> forward_vjp(const Call& call, at::TensorList grads,
                                const std::vector<bool>& needed) {
  const Mask mask = operands_among(needed);
  const Tensor grad_c = call.tensor(kC0).defined() ? grads[1] : Tensor();
  const bool keep = kept_factors.contains(call.node);
  auto result = call_backward(call.args, grads[0], grad_c, call.outputs[2], mask, keep);
  if (keep)
    kept_factors[call.node] = factors_of(Layer(call.args), call.outputs[2], result[kDeltas]);
  result.resize(kOperands);
  for (size_t i = 0; i < kOperands; ++i) {
    if (!mask[i]) result[i].reset();
  }
  return result;
}

std::vector<Tensor> forward_jvp(const Call& call, at::TensorList tangents) {
  const Layer layer(call.args);
  const Forward result = forward(layer, with_tangents(layer, tangents), /*keep_reserve=*/false);
  return {result.output.tangent, result.c.tangent};
}

// The reserve is a cache without derivatives, so the next two compute it again from the operands.

std::vector<Tensor> backward_jvp(const Call& call, at::TensorList tangents) {
  const Layer layer(call.args);
  Duals args = with_tangents(layer, tangents);
  args[kReserve] = forward(layer, args).reserve;
  return tangents_of(backward(layer, args, layer.split_dims, layer.mask));
}

// Backward is the gradient of <grad_output, output> + <grad_c, c>, whose Hessian is symmetric. So
// its vjp is a jvp, in which `grads` are the operands' tangents. A weight's may differ by example.
std::vector<Tensor> backward_vjp(const Call& call, at::TensorList grads,
                                 const std::vector<bool>& needed) {
  const Layer layer(call.args);
  Duals args = with_tangents(layer, {});
  for (size_t i = 0; i < kOperands; ++i) {
    if (layer.mask[i]) args[i].tangent = grads[i];
  }
  const Forward moved = forward(layer, args);
  args[kReserve] = moved.reserve;
  const Mask mask = operands_among(needed);
  auto result =
      mask == Mask{} ? std::vector<Tensor>() : tangents_of(backward(layer, args, 0, mask));
  result.resize(kBackwardArguments);
  if (needed[kGradOutput]) result[kGradOutput] = moved.output.tangent;
  if (needed[kGradC]) result[kGradC] = moved.c.tangent;
  return result;
}

TORCH_LIBRARY_IMPL(batchrules, Autograd, m) {
  m.impl("rnn_layer", autograd_kernel({"RnnLayerBackward", {0, 1}, {2}, forward_vjp, forward_jvp}));
  m.impl("rnn_layer_backward", autograd_kernel({"RnnLayerBackwardBackward",
                                                {kInput, kH0, kC0, kWih, kWhh, kBih, kBhh, kWhr},
                                                {},
                                                backward_vjp,
                                                backward_jvp}));
}

}  // namespace

std::vector<Tensor> on_any_device(const Layer& layer) {
  const Duals args = with_tangents(layer, {});
  if (!layer.is_backward()) {
    const auto [output, c, reserve] = forward(layer, args);
    return {output.value.contiguous(),
            c ? c.value.contiguous() : output.value.new_empty_symint(layer.state_shape(0)),
            reserve.value.contiguous()};
  }
  std::vector<Tensor> grads;
  for (const Dual& grad : backward(layer, args, layer.split_dims, layer.mask)) {
    grads.push_back(grad ? grad.value.contiguous() : layer[kInput].new_empty({0}));
  }
  return grads;
}

}  // namespace batchrules::rnn
