// Matrix products that stock batches correctly but slowly. Each rule takes the shapes that it
// gains on, and declines the rest, bad arguments among them. Like stock's, results are contiguous
// for each example, as callers may view them.
#include <ATen/ops/_make_dual.h>
#include <ATen/ops/_unpack_dual.h>

#include "core/plumbing.h"

namespace batchrules {
namespace {

using Result = std::optional<Batched>;

// Stacking the right operand's columns takes a transposing copy of it and of the result. That pays
// if the shared left operand is this many times larger than those two. It pays sooner with several
// matrices, as stock would copy them for each example. Timed by the "shared left" cases of
// benchmarks/contractions.py.
constexpr int64_t kSizeRatioForOneMatrix = 8, kSizeRatioForSeveral = 2;

// Finds an example's `dim`, which must be negative, among the dims of x.value.
int64_t batch_tensor_dim(const Batched& x, int64_t dim) {
  const int64_t index = x.rank() + dim;
  return index + (x.bdim && *x.bdim <= index);
}

int64_t size(const Batched& x, int64_t dim) { return x.value.size(batch_tensor_dim(x, dim)); }

// Checks that a @ b is a valid product of this rank. Symbolic sizes fail, to add no guards.
bool multipliable(const Batched& a, const Batched& b, int64_t rank) {
  const auto plain = [&](const Batched& x) {
    return x.rank() == rank && x.value.layout() == at::kStrided && x.value.is_floating_point() &&
           !is_symbolic(x.value) && x.value.numel() > 0;
  };
  return plain(a) && plain(b) && a.value.dtype() == b.value.dtype() && size(a, -1) == size(b, -2) &&
         (rank == 2 || size(a, -3) == size(b, -3));
}

// Rows stack if those of all examples make one matrix with no copy.
bool rows_stack(const Batched& x) {
  const int64_t rows = batch_tensor_dim(x, -2);
  return x.value.size(rows) == 1 ||
         x.value.stride(*x.bdim) == x.value.size(rows) * x.value.stride(rows);
}

// Does (batch, G, m, k) @ (G, k, n) as G products, in which all examples' rows meet one matrix.
Tensor stacked_product(const Tensor& batched, const Tensor& shared) {
  const int64_t batch = batched.size(0), groups = batched.size(1), m = batched.size(2);
  const int64_t k = shared.size(1), n = shared.size(2);
  const Tensor rows = groups == 1 ? batched : batched.transpose(0, 1);
  const Tensor result = rows.reshape({groups, batch * m, k}).bmm(shared);
  return groups == 1 ? result.view({batch, 1, m, n})
                     : result.view({groups, batch, m, n}).transpose(0, 1);
}

// BLAS is slow at a product whose inner size is 1.
Batched outer_product(const Batched& a, const Batched& b) {
  return at_front(a.aligned().contiguous().mul(b.aligned().contiguous()));
}

// Stacking the columns of `b` pays only if `a` is shared, and they are few.
bool few_columns(const Batched& a, const Batched& b, int64_t groups) {
  const int64_t ratio = groups == 1 ? kSizeRatioForOneMatrix : kSizeRatioForSeveral;
  const int64_t m = size(a, -2), k = size(a, -1), n = size(b, -1);
  return !a.bdim && ratio * n * (k + m) < k * m;
}

// Stock multiplies each example alone, and if G > 1 first copies a shared operand for each.
Result bmm_rule(Batched a, Batched b) {
  if (!multipliable(a, b, 3)) return std::nullopt;
  const int64_t groups = size(a, -3), m = size(a, -2), k = size(a, -1), n = size(b, -1);
  if (k == 1) return outer_product(a, b);
  if (!b.bdim && ((groups == 1 && rows_stack(a)) || m * (k + n) < k * n)) {
    return at_front(stacked_product(a.aligned(), b.value).contiguous());
  }
  if (!few_columns(a, b, groups)) return std::nullopt;
  return at_front(stacked_product(b.aligned().mT(), a.value.mT()).mT().contiguous());
}

// A shared sparse matrix cannot be expanded to the batch, so the examples go side by side.
Result sparse_mm_rule(Batched a, Batched b) {
  const auto shared_sparse = [](const Batched& x) {
    return !x.bdim && x.value.layout() != at::kStrided;
  };
  if (a.rank() != 2 || b.rank() != 2) return std::nullopt;
  if (shared_sparse(a) && b.bdim) {
    const Tensor columns = b.aligned().transpose(0, 1);
    const Tensor result = a.value.mm(columns.flatten(1));
    return at_front(
        result.unflatten_symint(1, columns.sym_sizes().slice(1)).transpose(0, 1).contiguous());
  }
  if (!shared_sparse(b) || !a.bdim) return std::nullopt;
  const Tensor rows = a.aligned();
  return at_front(rows.flatten(0, 1).mm(b.value).unflatten_symint(0, rows.sym_sizes().slice(0, 2)));
}

Result sparse_mv_rule(Batched a, Batched v) {
  if (a.bdim || a.value.layout() == at::kStrided || v.rank() != 1) return std::nullopt;
  return at_front(a.value.mm(v.aligned().t()).t().contiguous());
}

// Forward mode gives a constant sparse factor a tangent of zeros, which it then cannot make. The
// product is linear in the dense arguments together, so its tangent is the product of theirs.
bool sparse_tangent(const c10::OperatorHandle& op, Stack& stack) {
  const auto args = OpCall(op, stack).args;
  const size_t count = args.size();
  const auto is_sparse = [](const c10::IValue& x) {
    return is_tensor(x) && x.toTensor().is_sparse();
  };
  const auto is_dual = [](const c10::IValue& x) {
    return is_tensor(x) && has_tangent(x.toTensor()) && !is_captured(x.toTensor());
  };
  if (std::ranges::count_if(args, is_sparse) != 1 || std::ranges::none_of(args, is_dual))
    return false;
  const size_t sparse = std::ranges::find_if(args, is_sparse) - args.begin();
  const size_t bias = op.schema().name().find("addm") == std::string::npos ? 2 : 0;
  if (sparse == bias || is_dual(args[sparse])) return false;
  Stack primals = args.vec(), tangents = args.vec();
  for (size_t i = 0; i < count; ++i) {
    if (i == sparse || !is_tensor(args[i])) continue;
    const auto [primal, tangent] = at::_unpack_dual(args[i].toTensor(), /*level=*/0);
    primals[i] = primal;
    tangents[i] = tangent.defined() ? tangent.to(primal.dtype())
                                    : primal.new_zeros_symint(primal.sym_sizes());
  }
  op.callBoxed(primals);
  op.callBoxed(tangents);
  torch::jit::drop(stack, count);
  stack.emplace_back(at::_make_dual(primals[0].toTensor(), tangents[0].toTensor(), /*level=*/0));
  return true;
}

// Stock stacks rows, but not columns.
Result mm_rule(Batched a, Batched b) {
  if (Result sparse = sparse_mm_rule(a, b)) return sparse;
  if (!multipliable(a, b, 2)) return std::nullopt;
  if (size(a, -1) == 1) return outer_product(a, b);
  if (!few_columns(a, b, /*groups=*/1)) return std::nullopt;
  const Tensor result = stacked_product(b.aligned(3).mT(), a.value.mT().unsqueeze(0));
  return at_front(result.squeeze(1).mT().contiguous());
}

// Stock adds a linear layer's bias in a pass of its own, into fresh memory. In half precision that
// also rounds twice where a loop rounds once, so there it is worth a copy of the rows.
Result addmm_rule(Batched bias, Batched x, Batched weight, const at::Scalar& beta,
                  const at::Scalar& alpha) {
  if (bias.bdim || weight.bdim || bias.rank() != 1 || !multipliable(x, weight, 2)) {
    return std::nullopt;
  }
  if (bias.value.dtype() != x.value.dtype()) return std::nullopt;
  if (!rows_stack(x) && !c10::isReducedFloatingType(x.value.scalar_type())) return std::nullopt;
  const Tensor rows = x.aligned();
  const Tensor result = bias.value.addmm(rows.flatten(0, 1), weight.value, beta, alpha);
  return at_front(result.unflatten(0, {rows.size(0), rows.size(1)}));
}

// Outside transforms, a contiguous input of any rank goes to addmm. Under them only two ranks do,
// and the others round twice in half precision.
bool linear(const c10::OperatorHandle& op, Stack& stack) {
  if (sparse_tangent(op, stack)) return true;
  const c10::IValue* args = arguments(op, stack);
  const Tensor x = args[0].toTensor(), weight = args[1].toTensor();
  if (!c10::isReducedFloatingType(x.scalar_type()) || !args[2].isTensor()) return false;
  const Tensor bias = args[2].toTensor();
  if (!bias.defined() || bias.dim() != 1 || weight.dim() != 2 || x.dim() == 0 || x.is_nested() ||
      x.layout() != at::kStrided || weight.layout() != at::kStrided || is_symbolic(x) ||
      x.numel() == 0 || !x.is_contiguous()) {
    return false;
  }
  at::DimVector sizes(x.sizes());
  sizes.back() = -1;
  const Tensor result = bias.addmm(x.reshape({-1, x.size(-1)}), weight.t()).view(sizes);
  torch::jit::drop(stack, 3);
  stack.emplace_back(result);
  return true;
}

// With integer tensors the kernels truncate beta and alpha. Stock's rules would return floats.
bool truncate_factors(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue* args = arguments(op, stack);  // bias, two factors, beta, alpha
  if (!c10::isIntegralType(args[0].toTensor().scalar_type(), /*includeBool=*/false)) return false;
  for (c10::IValue* factor : {args + 3, args + 4}) {
    if (factor->isDouble()) *factor = factor->toScalar().toLong();
  }
  return false;
}

// Stock's rule for addbmm sums narrow integers into int64. Casting back wraps as the kernel does.
bool keep_integer_dtype(const c10::OperatorHandle& op, Stack& stack) {
  truncate_factors(op, stack);
  c10::IValue* args = arguments(op, stack);  // bias, two factors, beta, alpha
  const at::ScalarType dtype = args[0].toTensor().scalar_type();
  if (!c10::isIntegralType(dtype, /*includeBool=*/false) || dtype == at::kLong) return false;
  if (args[1].toTensor().scalar_type() != dtype) return false;
  args[0] = args[0].toTensor().to(at::kLong);
  op.callBoxed(stack);
  stack.back() = stack.back().toTensor().to(dtype);
  return true;
}

// With beta=0, addmm ignores its first argument. Stock multiplies it by 0, which keeps NaN. Zeros
// take its place, and its gradient stays zero.
bool ignore_bias(const c10::OperatorHandle& op, Stack& stack) {
  truncate_factors(op, stack);
  c10::IValue* args = arguments(op, stack);  // bias, two factors, beta, alpha
  const c10::Scalar beta = args[3].toScalar();
  if (beta.isSymbolic() || beta.toComplexDouble() != 0.0) return false;
  const Tensor bias = args[0].toTensor();
  if (!bias.is_floating_point() && !bias.is_complex()) return false;
  args[0] = bias.masked_fill(bias.new_ones({}, at::kBool), 0);
  args[3] = 1;
  op.callBoxed(stack);
  return true;
}

// The composite ops are listed too, as jvp takes them apart where no intercept sees their parts.
constexpr const char* kSparseProducts = "_sparse_addmm _sparse_mm addmm matmul mm mv";

const Family family("products", {
                                    decompose<ignore_bias>("addmm"),
                                    decompose<keep_integer_dtype>("addbmm"),
                                    decompose<truncate_factors>("addmv baddbmm"),
                                    batch_rule<addmm_rule>("addmm"),
                                    batch_rule<bmm_rule>("bmm"),
                                    batch_rule<mm_rule>("mm"),
                                    batch_rule<sparse_mm_rule>("mm", {Stage::kOlderVmap}),
                                    batch_rule<sparse_mv_rule>("mv", {Stage::kOlderVmap}),
                                    intercept<sparse_tangent>(kSparseProducts),
                                    intercept<linear>("linear"),
                                });

}  // namespace
}  // namespace batchrules
