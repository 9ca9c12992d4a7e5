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

// Reshapes (*kept, ..., columns) to (*kept, rows, columns).
Tensor matrices(const Tensor& tensor, int64_t kept) {
  const auto sizes = tensor.sym_sizes();
  c10::SymDimVector shape(sizes.slice(0, kept));
  shape.append({c10::multiply_integers(sizes.slice(kept, sizes.size() - kept - 1)), sizes.back()});
  return tensor.reshape_symint(shape);
}

// Returns x @ matrix, for one matrix or a stack of them that matches the first dims of x.
Dual times(const Dual& x, const Dual& matrix) {
  const auto multiply = [](const Tensor& a, const Tensor& b) {
    c10::SymDimVector shape(a.sym_sizes());
    shape.back() = b.sym_size(-1);
    return matrices(a, b.dim() - 2).matmul(b).reshape_symint(shape);
  };
  return product(multiply, x, matrix);
}

Dual plus_bias(const Dual& y, const Dual& bias) {
  if (!bias) return y;
  return y + bias.map([&](Tensor b) {
    while (b.dim() < y.value.dim()) b = b.unsqueeze(-2);
    return b;
  });
}

Dual linear(const Dual& x, const Dual& weight, const Dual& bias = {}) {
  return plus_bias(times(x, weight.map([](const Tensor& w) { return w.transpose(-1, -2); })), bias);
}

struct Forward {
  Dual output, c, reserve;
};

// Joins what `forward` saves at each step. Joining whole tensors, once, takes few launches.
Dual reserve_of(const Layout& layout, const std::vector<std::vector<Dual>>& saved) {
  std::vector<Dual> fields;
  for (size_t i = 0; i < saved[0].size(); ++i) {
    std::vector<Dual> steps;
    for (const auto& step : saved) steps.push_back(step[i]);
    fields.push_back(stack(steps, kTime));
  }
  const int64_t H = layout.hidden;
  if (layout.cell == Cell::kLstm) {
    fields.insert(fields.begin() + 2, fields[0].columns(3 * H, H));
    fields[0] = fields[0].columns(0, 2 * H);
  } else if (layout.cell == Cell::kGru) {
    fields[2] = fields[2].columns(2 * H, H);
  }
  return cat(fields, -1);
}

// `forward` and `backward` mirror kernels/rnn/kernel.cpp. On a GPU each op in their loops is a
// launch, so whatever can be is computed outside them, for all steps at once.
Forward forward(const Layer& layer, const Duals& args, bool keep_reserve = true) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const int64_t H = layer.layout.hidden;
  const bool gru = layer.layout.cell == Cell::kGru;  // whose r scales a part of b_hh
  const Dual projected = linear(args[kInput], args[kWih], args[kBih]);
  const auto inputs = plus_bias(projected, gru ? Dual() : args[kBhh]).unbind(kTime);
  std::vector<Dual> outputs(inputs.size());
  std::vector<std::vector<Dual>> reserve(inputs.size());
  Dual h = args[kH0], c = args[kC0];
  for (size_t step = 0; step < inputs.size(); ++step) {
    const size_t t = layer.reverse ? inputs.size() - 1 - step : step;
    const Dual &input_side = inputs[t],
               hidden_side = linear(h, args[kWhh], gru ? args[kBhh] : Dual());
    std::vector<Dual> saved;
    if (layer.layout.cell == Cell::kLstm) {
      const Dual sum = input_side + hidden_side;
      const Dual gates = sigmoid(sum), g = tanh(sum.columns(2 * H, H));
      saved = {gates, g, c, h};
      c = gates.columns(H, H) * c + gates.columns(0, H) * g;
      h = gates.columns(3 * H, H) * tanh(c);
      if (args[kWhr]) h = linear(saved.emplace_back(h), args[kWhr]);
    } else if (gru) {
      const Dual gates = sigmoid(input_side.columns(0, 2 * H) + hidden_side.columns(0, 2 * H));
      const Dual r = gates.columns(0, H), z = gates.columns(H, H);
      const Dual n = tanh(input_side.columns(2 * H, H) + r * hidden_side.columns(2 * H, H));
      saved = {gates, n, hidden_side, h};
      h = (h - n) * z + n;
    } else {
      const Dual sum = input_side + hidden_side;
      saved = {layer.layout.cell == Cell::kTanh ? tanh(sum) : where_positive(sum, sum.value), h};
      h = saved[0];
    }
    outputs[t] = h;
    if (keep_reserve) reserve[t] = std::move(saved);
  }
  return {stack(outputs, kTime), c, keep_reserve ? reserve_of(layer.layout, reserve) : Dual()};
}

// The factors by which the gradient of each step's state reaches other values.
struct Slopes {
  std::vector<Dual> gates;   // in the order of the deltas; a ReLU has its output here
  std::vector<Dual> carry;   // to the state before: c for an LSTM, h for a GRU
  std::vector<Dual> h_to_c;  // from h to c, in an LSTM
};

Slopes slopes_of(const Layout& layout, const Dual& reserve) {
  const auto saved = [&](int64_t i) { return reserve.columns(i * layout.hidden, layout.hidden); };
  if (layout.cell == Cell::kLstm) {
    const Dual i = saved(0), f = saved(1), g = saved(2), o = saved(3), before = saved(4);
    const Dual squashed = tanh(f * before + i * g);
    const Dual gates = cat({g * i * one_minus(i), before * f * one_minus(f), i * one_minus(g * g),
                            squashed * o * one_minus(o)},
                           -1);
    return {gates.unbind(kTime), f.unbind(kTime),
            (o * one_minus(squashed * squashed)).unbind(kTime)};
  }
  if (layout.cell == Cell::kGru) {
    const Dual r = saved(0), z = saved(1), n = saved(2);
    const Dual dn = one_minus(z) * one_minus(n * n);
    const Dual dr = dn * saved(3) * r * one_minus(r), dz = (saved(4) - n) * z * one_minus(z);
    return {cat({dr, dz, dn, dr, dz, dn * r}, -1).unbind(kTime), z.unbind(kTime), {}};
  }
  const Dual y = saved(0);
  return {(layout.cell == Cell::kTanh ? one_minus(y * y) : y).unbind(kTime), {}, {}};
}

std::array<Dual, kDeltas + 1> backward(const Layer& layer, Duals args, int64_t split_dims,
                                       const Mask& mask) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Layout& layout = layer.layout;
  const int64_t H = layout.hidden, G = layout.gates();
  for (const size_t i : {kInput, kWih, kWhh, kWhr, kReserve}) {
    if (args[i]) args[i] = args[i].map([](const Tensor& t) { return t.conj(); });
  }
  const Slopes slopes = slopes_of(layout, args[kReserve]);
  const auto grad_outputs =
      args[kGradOutput] ? args[kGradOutput].unbind(kTime) : std::vector<Dual>();
  std::vector<Dual> steps(slopes.gates.size());
  Dual dh{at::zeros_like(args[kH0].value)}, dc = args[kGradC];
  for (size_t step = 0; step < steps.size(); ++step) {
    const size_t t = layer.reverse ? step : steps.size() - 1 - step;
    if (args[kGradOutput]) dh = dh + grad_outputs[t];
    const Dual& gates = slopes.gates[t];
    Dual kept;
    if (layout.cell == Cell::kLstm) {
      const Dual dm = args[kWhr] ? times(dh, args[kWhr]) : dh;
      const Dual through_h = dm * slopes.h_to_c[t];
      dc = dc ? dc + through_h : through_h;
      steps[t] = cat({dc, dc, dc, dm}, -1) * gates;
      if (args[kWhr]) steps[t] = cat({steps[t], dh}, -1);
      dc = dc * slopes.carry[t];
    } else if (layout.cell == Cell::kGru) {
      steps[t] = cat(std::vector<Dual>(6, dh), -1) * gates;
      kept = dh * slopes.carry[t];
    } else {
      steps[t] = layout.cell == Cell::kTanh ? dh * gates : where_positive(dh, gates.value);
    }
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

// A state that is rounded to half precision at every step drifts, so those run in float32.
Tensor widened(const Tensor& tensor) {
  const bool half = tensor.defined() && c10::isReducedFloatingType(tensor.scalar_type());
  return half ? tensor.to(at::kFloat) : tensor;
}

Tensor narrowed(const Tensor& tensor, const Layer& layer) {
  return tensor.defined() ? tensor.to(layer[kInput].scalar_type()) : tensor;
}

Duals with_tangents(const Layer& layer, at::TensorList tangents) {
  Duals args;
  for (size_t i = 0; i < args.size(); ++i) {
    args[i] = {widened(layer[i]), i < tangents.size() ? widened(tangents[i]) : Tensor()};
  }
  return args;
}

Mask operands_among(const std::vector<bool>& needed) {
  Mask mask;
  std::copy_n(needed.begin(), kOperands, mask.begin());
  return mask;
}

std::vector<Tensor> tangents_of(c10::ArrayRef<Dual> duals, const Layer& layer) {
  std::vector<Tensor> result;
  for (const Dual& dual : duals.slice(0, kOperands))
    result.push_back(narrowed(dual.tangent, layer));
  return result;
}

// The two factors of the gradients of w_ih, w_hh and w_hr, by the number of each node that
// batchrules/_per_sample/factors has asked about. Its backward pass stays on one thread.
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

std::vector<Tensor> forward_vjp(const Primals& primals, at::TensorList grads,
                                const std::vector<bool>& needed) {
  const Mask mask = operands_among(needed);
  const Tensor grad_c = primals.tensor(kC0).defined() ? grads[1] : Tensor();
  const bool keep = kept_factors.contains(primals.node);
  auto result = call_backward(primals.args, grads[0], grad_c, primals.outputs[2], mask, keep);
  if (keep)
    kept_factors[primals.node] =
        factors_of(Layer(primals.args), primals.outputs[2], result[kDeltas]);
  result.resize(kOperands);
  for (size_t i = 0; i < kOperands; ++i) {
    if (!mask[i]) result[i].reset();
  }
  return result;
}

std::vector<Tensor> forward_jvp(const Primals& primals, at::TensorList tangents) {
  const Layer layer(primals.args);
  const Forward result = forward(layer, with_tangents(layer, tangents), /*keep_reserve=*/false);
  return {narrowed(result.output.tangent, layer), narrowed(result.c.tangent, layer)};
}

// The reserve is a cache without derivatives, so the next two compute it again from the operands.

std::vector<Tensor> backward_jvp(const Primals& primals, at::TensorList tangents) {
  const Layer layer(primals.args);
  Duals args = with_tangents(layer, tangents);
  args[kReserve] = forward(layer, args).reserve;
  return tangents_of(backward(layer, args, layer.split_dims, layer.mask), layer);
}

// Backward is the gradient of <grad_output, output> + <grad_c, c>, whose Hessian is symmetric. So
// its vjp is a jvp, in which `grads` are the operands' tangents. A weight's may differ by example.
std::vector<Tensor> backward_vjp(const Primals& primals, at::TensorList grads,
                                 const std::vector<bool>& needed) {
  const Layer layer(primals.args);
  Duals args = with_tangents(layer, {});
  for (size_t i = 0; i < kOperands; ++i) {
    if (layer.mask[i]) args[i].tangent = widened(grads[i]);
  }
  const Forward moved = forward(layer, args);
  args[kReserve] = moved.reserve;
  const Mask mask = operands_among(needed);
  auto result =
      mask == Mask{} ? std::vector<Tensor>() : tangents_of(backward(layer, args, 0, mask), layer);
  result.resize(kBackwardArguments);
  if (needed[kGradOutput]) result[kGradOutput] = narrowed(moved.output.tangent, layer);
  if (needed[kGradC]) result[kGradC] = narrowed(moved.c.tangent, layer);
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
  const auto result = [&](const Dual& dual) { return narrowed(dual.value, layer).contiguous(); };
  if (!layer.is_backward()) {
    const auto [output, c, reserve] = forward(layer, args);
    return {result(output), c ? result(c) : layer[kInput].new_empty_symint(layer.state_shape(0)),
            result(reserve)};
  }
  const auto duals = backward(layer, args, layer.split_dims, layer.mask);
  std::vector<Tensor> grads;
  for (size_t i = 0; i < kOperands; ++i) {
    grads.push_back(duals[i] ? result(duals[i]) : layer[kInput].new_empty({0}));
  }
  grads.push_back(duals[kDeltas].value.contiguous());
  return grads;
}

}  // namespace batchrules::rnn
