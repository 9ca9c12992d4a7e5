// Torch's fused CPU attention as two ops that every transform can take:
//
//   attention(query, key, value, mask, is_causal, scale)    out and logsumexp
//   attention_backward(the same, out, logsumexp, grad)      the gradients of query, key and value
//
// Shapes: query (N, H, L, E); key and value (N, G, S, E), where G divides H; logsumexp (N, H, L).
// The mask is additive, and broadcasts to (N, H, L, S).
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

#include <optional>
#include <tuple>

namespace batchrules::attention {

using at::Tensor;
using torch::jit::Stack;

using Mask = std::optional<Tensor>;
using Scale = std::optional<double>;
using Outputs = std::tuple<Tensor, Tensor>;
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

constexpr const char* kForward = "batchrules::attention";
constexpr const char* kBackward = "batchrules::attention_backward";
constexpr const char* kStockForward = "aten::_scaled_dot_product_flash_attention_for_cpu";
constexpr const char* kStockBackward = "aten::_scaled_dot_product_flash_attention_for_cpu_backward";

// Calls either op through the dispatcher. Boxed calls compile much sooner than typed ones.
Stack dispatch(const char* op, Stack arguments);

// Every backend starts with these. Torch's kernel checks few shapes, and reads out of bounds for
// others.
void check_operands(const Tensor& query, const Tensor& key, const Tensor& value, const Mask& mask);
void check_backward_operands(const Tensor& query, const Tensor& out, const Tensor& logsumexp,
                             const Tensor& grad);

bool broadcasts_to_scores(const Tensor& mask, const Tensor& query, const Tensor& key);

double scale_or_default(Scale scale, const Tensor& query);

}  // namespace batchrules::attention
