// The ops' schemas and argument checks.
#include "ops.h"

#include <cmath>

#include "core/broadcasting.h"
#include "core/define.h"

namespace batchrules::attention {

using c10::SymDimVector;
using c10::SymIntArrayRef;

static SymDimVector shape_of_scores(const Tensor& query, const Tensor& key) {
  return {query.sym_size(0), query.sym_size(1), query.sym_size(2), key.sym_size(2)};
}

bool broadcasts_to_scores(const Tensor& mask, const Tensor& query, const Tensor& key) {
  return at::is_expandable_to(mask.sym_sizes(), shape_of_scores(query, key));
}

void check_operands(const Tensor& query, const Tensor& key, const Tensor& value, const Mask& mask) {
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && key.sym_sizes() == value.sym_sizes() &&
                  key.sym_size(0) == query.sym_size(0) && key.sym_size(3) == query.sym_size(3) &&
                  key.sym_size(1) > 0 && query.sym_size(1) % key.sym_size(1) == 0,
              "attention: query must be (N, H, L, E), and key and value (N, G, S, E) with G ",
              "dividing H, but they are ", query.sym_sizes(), ", ", key.sym_sizes(), " and ",
              value.sym_sizes());
  if (!mask || !mask->defined()) return;
  TORCH_CHECK(
      mask->dim() == 4 && mask->is_floating_point() && broadcasts_to_scores(*mask, query, key),
      "attention: mask must be floating point, 4-D and broadcast to ",
      SymIntArrayRef(shape_of_scores(query, key)), ", but is ", mask->dtype(), " of shape ",
      mask->sym_sizes());
}

void check_backward_operands(const Tensor& query, const Tensor& out, const Tensor& logsumexp,
                             const Tensor& grad) {
  TORCH_CHECK(out.sym_sizes() == query.sym_sizes() && grad.sym_sizes() == query.sym_sizes() &&
                  logsumexp.sym_sizes() == query.sym_sizes().slice(0, 3),
              "attention_backward: out, logsumexp and grad are ", out.sym_sizes(), ", ",
              logsumexp.sym_sizes(), " and ", grad.sym_sizes(), ", which do not fit a query of ",
              query.sym_sizes());
}

double scale_or_default(Scale scale, const Tensor& query) {
  return scale ? *scale : 1 / std::sqrt(query.sym_size(3).guard_int(__FILE__, __LINE__));
}

namespace {

TORCH_LIBRARY_FRAGMENT(batchrules, m) {
  const std::string operands =
      "Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale";
  define_with_out(m, "attention", operands, 2);
  define_with_out(m, "attention_backward", operands + ", Tensor out, Tensor logsumexp, Tensor grad",
                  3);
}

}  // namespace
}  // namespace batchrules::attention
