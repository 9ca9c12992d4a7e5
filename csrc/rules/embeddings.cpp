// `embedding`, its gradient, and `embedding_bag`. Batched tables become one, and the indices move
// to match. batchrules/fallbacks/embeddings.py has `max_norm` and the gradients of bags.
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/_embedding_bag.h>
#include <ATen/ops/_is_all_true.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/searchsorted.h>

#include "core/plumbing.h"
#include "core/tensor_memory.h"

namespace batchrules {
namespace {

using Indices = c10::List<std::optional<Tensor>>;

constexpr int64_t kNoPadding = -1, kMax = 2;

// Names the first value for which `ok` is false, as in "[3] of example 2 is -100". `ok` is shaped
// as `values.aligned()`. If it cannot be read, the device or the traced graph asserts it instead.
template <class Error>
void require(const Tensor& ok, const Batched& values, const char* name, const std::string& demand) {
  const Tensor all_ok = at::_is_all_true(ok);  // an outer vmap reduces this over its batch too
  if (!is_readable(all_examples(all_ok))) {
    return at::_assert_async(all_ok, c10::str(name, " has a bad value: ", demand));
  }
  if (all_ok.item<bool>()) return;
  const auto all = [&](const Tensor& x) { return all_examples(values.bdim ? x : x[0]); };
  Tensor value = all(values.aligned());
  std::vector<int64_t> example, position;
  for (const Tensor& i : all(ok).logical_not().nonzero()[0].unbind()) {
    auto& place = value.dim() > values.rank() ? example : position;
    value = value[place.emplace_back(i.item<int64_t>())];
  }
  throw Error({__func__, __FILE__, __LINE__},
              c10::str(name, position.empty() ? "" : c10::str(c10::IntArrayRef(position)),
                       example.empty() ? "" : " of example ", c10::Join(", ", example), " is ",
                       value.item<int64_t>(), ", but ", demand));
}

template <class Index>
bool all_below(const Tensor& indices, int64_t rows) {
  const Index* first = indices.const_data_ptr<Index>();
  return std::all_of(first, first + indices.numel(), [=](Index i) { return 0 <= i && i < rows; });
}

// Where all examples share one table, the kernel's own check is enough for unreadable indices.
void check_indices(const char* name, const Batched& indices, const SymInt& rows, bool own_tables) {
  const Tensor all = all_examples(indices.value);
  const auto in_range = all.dtype() == at::kLong ? all_below<int64_t> : all_below<int32_t>;
  if (is_readable(all) ? in_range(all_examples(all.contiguous()), rows.expect_int()) : !own_tables)
    return;
  const std::string bounds = rows.is_symbolic() ? "range" : c10::str("[0, ", rows, ")");
  const Tensor own = indices.aligned();
  require<c10::IndexError>(own.ge(0).logical_and(own.lt(rows)), indices, name,
                           "it must be in " + bounds);
}

bool holds_indices(const Batched& x) {
  return x.value.dtype() == at::kLong || x.value.dtype() == at::kInt;
}

// Returns (batch, L), a row of indices for each example.
Tensor flat(const Batched& indices) {
  return indices.front().reshape_symint(
      {indices.batch_size, c10::multiply_integers(indices.shape())});
}

// Returns 0, 1, 2 and so on, as many as `like` has in `dim`.
Tensor counting(const Tensor& like, int64_t dim) {
  return at::arange(like.sym_size(dim), like.options().dtype(at::kLong));
}

// Moves each example's (batch, L) places past those of the earlier ones, which take `step` each.
Tensor stacked(const Tensor& places, const SymInt& step) {
  return places.add(counting(places, 0).unsqueeze(1), step);
}

// Joins the tables into one, and moves valid (batch, L) indices to their rows in that.
std::pair<Tensor, Tensor> joined(const Batched& table, const Tensor& indices) {
  if (!table.bdim) return {table.value, indices};
  return {table.aligned().flatten(0, 1), stacked(indices, table.size(0))};
}

// Joining tables copies them all unless they lie end to end.
bool are_apart(const Batched& table) {
  return table.bdim && !is_symbolic(table.value) &&
         table.value.stride(*table.bdim) < table.aligned().stride(1);
}

// Returns the (batch, L, D) rows of (batch, L) indices. The options change only the gradient, which
// a transform outside this vmap may take.
Tensor look_up(const Batched& table, const Tensor& indices, const SymInt& padding, bool by_freq,
               bool sparse, const Tensor& counted = {}) {
  if (by_freq && !is_constant(table.value)) {
    // Frequencies must be counted within each example. So build a second table with a row for each
    // lookup, in which an example's equal indices all point to the first of their rows.
    // The indices that are not `counted` share a row of their own.
    const Tensor keys = counted.defined() ? indices.where(counted, -1) : indices;
    const Tensor in_order = std::get<0>(keys.sort()).contiguous();
    const Tensor firsts = at::searchsorted(in_order, keys.contiguous());
    return at::embedding(
        look_up(table, in_order.clamp_min(0), padding, false, sparse).flatten(0, 1),
        stacked(firsts, indices.sym_size(1)), kNoPadding,
        /*scale_grad_by_freq=*/true);
  }
  if (!table.bdim) return at::embedding_symint(table.value, indices, padding, false, sparse);
  Tensor found;
  if (are_apart(table)) {
    found =
        table.aligned().index(Indices({counting(indices, 0).unsqueeze(1), indices})).contiguous();
  } else {
    const auto [rows, places] = joined(table, indices);
    found = at::embedding(rows, places, kNoPadding, false, sparse);
  }
  if (padding < 0 || padding >= table.size(0) || is_constant(table.value)) return found;
  // Each example's padding row must pass tangents and take no gradient. So look all of them up as
  // the padding row of a table that has no other.
  const Tensor paddings = table.aligned().select_symint(1, padding).unsqueeze(1);
  const Tensor frozen = at::embedding(paddings.flatten().unsqueeze(0), indices.new_zeros({}), 0);
  return frozen.view_as(paddings).where(indices.eq(padding).unsqueeze(2), found);
}

std::optional<Batched> embedding_rule(Batched table, Batched indices, SymInt padding, bool by_freq,
                                      bool sparse) {
  if (table.rank() != 2 || !holds_indices(indices)) return std::nullopt;
  check_indices("embedding: input", indices, table.size(0), table.bdim.has_value());
  if (!table.bdim && (!by_freq || is_constant(table.value))) {
    return at_front(at::embedding_symint(table.value, indices.front(), padding, false, sparse));
  }
  SymDimVector sizes = prepend(table.batch_size, indices.shape());
  sizes.push_back(table.size(1));
  return at_front(look_up(table, flat(indices), padding, by_freq, sparse).view_symint(sizes));
}

std::optional<Batched> dense_backward_rule(Batched grad, Batched indices, SymInt rows,
                                           SymInt padding, bool by_freq) {
  if (grad.rank() == 0 || !holds_indices(indices)) return std::nullopt;
  check_indices("embedding_dense_backward: indices", indices, rows, /*own_tables=*/true);
  const SymInt batch = grad.batch_size, width = grad.size(-1);
  const Tensor own = flat(indices), terms = grad.front().reshape_symint({own.sym_numel(), width});
  Tensor places = stacked(own, rows);
  if (terms.is_cpu() && !by_freq && is_constant(terms) && is_constant(places)) {
    // The op's own kernel for the CPU dispatches an addition for each index.
    const Tensor sums = terms.new_zeros_symint({batch * rows, width});
    const Tensor tables =
        sums.index_add_(0, places.flatten(), terms).view_symint({batch, rows, width});
    if (padding >= 0 && padding < rows) tables.select_symint(1, padding).zero_();
    return at_front(tables);
  }
  if (padding >= 0) places = places.masked_fill(own.eq(padding), padding);  // the op skips one row
  return at_front(
      at::embedding_dense_backward_symint(terms, places.flatten(), batch * rows, padding, by_freq)
          .view_symint({batch, rows, width}));
}

void check_offsets(const Batched& offsets, const SymInt& length) {
  const Tensor all = offsets.aligned();
  const Tensor in_order =
      at::cat({all.slice(1, 0, 1).eq(0), all.slice(1, 1).ge(all.slice(1, 0, -1))}, 1);
  require<c10::Error>(
      in_order.logical_and(all.le(length)), offsets, "embedding_bag: offsets",
      "offsets must start at 0, never decrease, and not exceed the length of the input");
}

// The results are the pooled rows, the bag of each index, each bag's size, and the rows that won.
std::optional<std::tuple<Batched, Batched, Batched, Batched>> bag_rule(
    Batched table, Batched indices, Batched offsets, bool by_freq, int64_t mode, bool sparse,
    std::optional<Batched> weights, bool has_last_offset, int64_t padding) {
  if (table.rank() != 2 || !holds_indices(indices) || !holds_indices(offsets) ||
      indices.rank() != 1 || offsets.rank() != 1 || offsets.size(0) < int64_t(has_last_offset) ||
      (weights && weights->shape() != indices.shape())) {
    return std::nullopt;
  }
  const SymInt batch = table.batch_size, length = indices.size(0), bags = offsets.size(0);
  check_offsets(offsets, length);
  Tensor used;
  if (has_last_offset) {  // what follows that offset goes into one more bag, to be dropped
    used = counting(indices.front(), 1).lt(offsets.front().slice(1, -1));
    indices = {indices.front().where(used, 0), 0, batch};
    if (weights) weights = {weights->front().where(used, 0), 0, batch};
  }
  check_indices("embedding_bag: input", indices, table.size(0), /*own_tables=*/true);

  const Tensor own = indices.front();
  Tensor rows, places;
  int64_t skipped = padding;  // the kernel skips one row, so all padding must point to it
  if (mode != kMax && (by_freq || are_apart(table))) {
    rows =
        look_up(table, own, kNoPadding, by_freq, std::exchange(sparse, false), used).flatten(0, 1);
    rows = at::constant_pad_nd(rows, {0, 0, 1, 0});
    places = counting(rows, 0).slice(0, 1).view_as(own);
    skipped = padding < 0 ? kNoPadding : 0;
  } else {
    std::tie(rows, places) = joined(table, own);
  }
  if (padding >= 0) places = places.masked_fill(own.eq(padding), skipped);
  const auto in_bags = [&](const Tensor& x) {  // the kernel crashes on indices that are in no bag
    return (bags == 0 ? x.slice(1, 0, 0) : x).flatten().contiguous();
  };
  const auto [pooled, bag_of, sizes, winners] = at::_embedding_bag(
      rows, in_bags(places), in_bags(stacked(offsets.front(), length)), false, mode, sparse,
      weights ? in_bags(weights->front()) : Tensor(), false, skipped);

  const auto own_bags = [&](const Tensor& x) {
    const Tensor all = x.unflatten_symint(0, {batch, bags});
    return at_front((has_last_offset ? all.slice(1, 0, -1) : all).contiguous());
  };
  // The kernel may leave `bag_of` empty.
  return {{own_bags(pooled),
           at_front(stacked(bag_of.view_symint({batch, bag_of.sym_numel() / batch}), -bags)),
           own_bags(sizes),
           own_bags(mode == kMax ? winners.remainder(table.size(0)) : sizes.mul(0))}};
}

// Torch's kernels trust a last offset, and count frequencies wrongly. So with either option an
// example that runs alone takes the rule too.
bool looped_bag(const c10::OperatorHandle& op, Stack& stack) {
  const OpCall call(op, stack);
  return (call["scale_grad_by_freq"].toBool() || call["include_last_offset"].toBool()) &&
         as_batch_of_one<bag_rule>(stack);
}

constexpr const char* kBags = "_embedding_bag _embedding_bag_forward_only";

const Family family("embeddings", {
                                      batch_rule<embedding_rule>("embedding"),
                                      batch_rule<dense_backward_rule>("embedding_dense_backward"),
                                      batch_rule<bag_rule>(kBags),
                                      intercept<looped_bag>(kBags, {Stage::kLooped}),
                                  });

}  // namespace
}  // namespace batchrules
