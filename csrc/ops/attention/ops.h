// Torch's fused CPU attention as two ops that every transform can take:
//
//   attention(query, key, value, mask, is_causal, scale)    out and logsumexp
//   attention_backward(the same, out, logsumexp, grad)      the gradients of query, key and value
//
// Shapes: query (N, H, L, E); key and value (N, G, S, E), where G divides H; logsumexp (N, H, L).
// The mask is additive, and broadcasts to (N, H, L, S).
#pragma once

#include <optional>
#include <tuple>

#include "core/op_call.h"

namespace batchrules::attention {

using Mask = std::optional<Tensor>;
using Scale = std::optional<double>;
using Outputs = std::tuple<Tensor, Tensor>;
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

constexpr const char* kForward = "batchrules::attention";
constexpr const char* kBackward = "batchrules::attention_backward";

// Every backend starts with these. Torch's kernel checks few shapes, and reads out of bounds for
// others.
void check_operands(const Tensor& query, const Tensor& key, const Tensor& value, const Mask& mask);
void check_backward_operands(const Tensor& query, const Tensor& out, const Tensor& logsumexp,
                             const Tensor& grad);

bool broadcasts_to_scores(const Tensor& mask, const Tensor& query, const Tensor& key);

double scale_or_default(Scale scale, const Tensor& query);

}  // namespace batchrules::attention
