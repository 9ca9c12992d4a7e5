// Ops that make a tensor shaped as their first argument: roll, clone, `to` and the *_like
// factories. These rules take only the cases that stock gets wrong.
#include "core/plumbing.h"

namespace batchrules {
namespace {

// Stock rolls a batch of scalars along the batch.
std::optional<Batched> roll_rule(Batched self, SymIntArrayRef shifts, at::IntArrayRef dims) {
  if (self.rank() > 0) return std::nullopt;
  TORCH_CHECK_INDEX(dims.empty(), "Dimension specified as ", dims[0],
                    " but tensor has no dimensions");
  TORCH_CHECK(shifts.size() == 1, "roll: a scalar takes one shift, but got ", shifts.size());
  return Batched{self.value.clone(), self.bdim};
}

// Stock applies a channels-last format to the whole batch, which has one dim too many. This gives
// the format to each example. It serves any op whose last argument is the memory format.
bool channels_last(const c10::OperatorHandle& op, Stack& stack) {
  const auto format = stack.back().toOptional<at::MemoryFormat>();
  if (format != at::MemoryFormat::ChannelsLast && format != at::MemoryFormat::ChannelsLast3d) {
    return false;
  }
  c10::IValue& self = arguments(op, stack)[0];
  const int64_t rank = format == at::MemoryFormat::ChannelsLast ? 4 : 5;
  TORCH_CHECK(self.toTensor().dim() == rank, "required rank ", rank, " tensor to use ",
              rank == 4 ? "channels_last" : "channels_last_3d", " format");
  self = self.toTensor().movedim(1, -1);
  stack.back() = at::MemoryFormat::Contiguous;
  op.callBoxed(stack);
  stack.back() = stack.back().toTensor().contiguous().movedim(-1, 1);
  return true;
}

// Stock ignores `randomness` in the overloads of rand_like and its kin that take a generator. This
// draws as stock does in the overloads that take none.
bool drawn_like(const c10::OperatorHandle& op, Stack& stack) {
  if (channels_last(op, stack)) return true;
  const Vmap level({op, stack});
  TORCH_CHECK(level.randomness() != Vmap::Randomness::Error,
              "vmap: called random operation while in randomness error mode. Pass "
              "randomness=\"same\" or \"different\" to vmap, or draw outside it.");
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchVmapMode);
  c10::IValue& self = arguments(op, stack)[0];
  const Batched like = level.unwrap(self.toTensor());
  const bool same = level.randomness() == Vmap::Randomness::Same;
  self = !same ? like.front() : like.bdim ? like.front()[0] : like.value;
  op.callBoxed(stack);
  if (!same) stack.back() = level.wrap(at_front(stack.back().toTensor()));
  return true;
}

const Family family(
    "copies",
    {
        batch_rule<roll_rule>("roll"),
        decompose<channels_last>("clone _to_copy empty_like full_like ones_like zeros_like"),
        decompose<channels_last>("rand_like randn_like", {Stage::kRandom}),
        decompose<drawn_like>("rand_like.generator randn_like.generator randint_like.generator "
                              "randint_like.low_generator_dtype",
                              {Stage::kRandom}),
    });

}  // namespace
}  // namespace batchrules
