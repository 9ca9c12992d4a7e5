// Watches each pass of batchrules.vmap and the gradient functions: an attempt to run a group of
// examples together, or one example of a loop.
//
// A pass may be abandoned and run again, so Python must hear of each write to what outlives it. An
// attempt must also not do what a loop would do differently, and user code must not hide its
// failures. A dispatcher mode above all transforms sees each op that the user's code calls, stops
// the pass where it has to, and keeps the verdict where no `except` can reach it. The mode is C++
// because a Python mode would double the time of small ops.

// Or autograd's headers would declare every op of torch, which takes seconds.
#define AT_PER_OPERATOR_HEADERS

#include <ATen/EmptyTensor.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/ops/_is_all_true.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <unordered_map>
#include <vector>

#include "levels.h"
#include "record.h"
#include "storages.h"
#include "wrappers.h"

namespace batchrules {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using Arguments = c10::ArrayRef<IValue>;

// Torch has two keys above functorch's and no use for them. The other one is hooks.py's.
constexpr DispatchKey kMode = DispatchKey::TESTING_ONLY_GenericMode;

struct Ops {
  static OperatorHandle find(const char* name, const char* overload = "") {
    return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  }

  OperatorHandle index = find("aten::index", "Tensor"), index_put = find("aten::index_put_"),
                 item = find("aten::item"), is_nonzero = find("aten::is_nonzero"),
                 lift_fresh = find("aten::lift_fresh"), detach = find("aten::detach_"),
                 masked_select = find("aten::masked_select"),
                 set_data = find("aten::_has_compatible_shallow_copy_type"),
                 before_edit = find("_batchrules::before_edit"),
                 select_ragged = find("_batchrules::select_ragged");
};

const Ops& ops() {
  static const Ops found;
  return found;
}

template <class Fn>
void for_tensors(const IValue& value, const Fn& fn) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) fn(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef()) {
      if (!item.isTensor() && !item.isNone()) return;
      for_tensors(item, fn);
    }
  }
}

// Batch and instance norm update their running statistics, though no schema says so.
bool updates_statistics(const c10::FunctionSchema& schema, Arguments args, size_t i) {
  if (args.size() < 7 || !schema.arguments()[i].name().starts_with("running_")) return false;
  if (schema.name().find("backward") != std::string::npos) return false;
  for (const char* name : {"training", "use_input_stats"}) {
    if (const auto flag = schema.argumentIndexWithName(name)) return args[*flag].toBool();
  }
  return false;
}

// Whether the op takes only the shape, dtype or device of its argument number `i`.
bool reads_no_values(const c10::FunctionSchema& schema, size_t i) {
  const std::string_view name = schema.name();
  if (!name.starts_with("aten::")) return false;
  if (i == 0) return name.ends_with("_like") || name.starts_with("aten::new_");
  return name.ends_with("_as") || name == "aten::to";
}

// Whether the op's result does not depend on what its target held.
bool overwrites(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  return name == "aten::copy_" || name == "aten::fill_" || name == "aten::zero_";
}

// One call of an op, before it runs.
struct Call {
  struct Input : Unwrapped {
    size_t position;
    bool lost_its_graph;  // it needs a gradient in a `grad` that has ended
  };

  Call(const OperatorHandle& op, Arguments args) : op(op), args(args) {
    const c10::FunctionSchema& schema = op.schema();
    for (size_t i = 0; i < args.size(); ++i) {
      has_generator |= args[i].isGenerator();
      for_tensors(args[i], [&](const Tensor& tensor) {
        const Unwrapped input(tensor);
        const bool needs_grad = tensor.requires_grad();
        levels |= input.levels;
        requires_grad |= needs_grad;
        inputs.push_back({input, i, needs_grad && at::functorch::isDeadTensorWrapper(tensor)});
        reads.push_back(input.memory());
        const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
        if ((alias && alias->isWrite()) || updates_statistics(schema, args, i)) {
          writes.push_back(inputs.back());
        }
      });
    }
  }

  bool is_view() const {
    const auto& returns = op.schema().returns();
    return writes.empty() && !returns.empty() && returns[0].alias_info();
  }

  // Whether Python gets a number from the op, or a shape that depends on values.
  bool shows_values() const {
    const auto& returns = op.schema().returns();
    if (op.hasTag(at::Tag::dynamic_output_shape)) return true;
    return returns.size() == 1 && returns[0].type()->kind() != c10::TypeKind::TensorType &&
           returns[0].type()->kind() != c10::TypeKind::ListType;
  }

  Place place() const { return {args[0].toTensor(), args[1]}; }

  const OperatorHandle& op;
  Arguments args;       // gone once the op has run
  uint64_t levels = 0;  // of the vmaps that batch any argument
  bool has_generator = false, requires_grad = false;
  c10::SmallVector<Input, 6> inputs;
  c10::SmallVector<const void*, 6> reads;
  c10::SmallVector<Input, 2> writes;
};

// The index tensors of x[...]. A loop reads a 0-d integer as a number, but vmap cannot.
struct Indices {
  Indices(const IValue& list, int64_t level) {
    bool after_slice = false, after_tensor = false;
    for (const IValue& index : list.toListRef()) {
      if (!index.isTensor() || !index.toTensor().defined()) {
        after_slice = after_tensor;
        continue;
      }
      const Tensor& tensor = index.toTensor();
      const bool number = tensor.dim() == 0 && tensor.scalar_type() != at::kBool;
      batched_number |= number && Unwrapped(tensor).batched_at(level);
      only_numbers &= number;
      apart |= after_slice;
      after_tensor = true;
    }
  }

  bool batched_number = false, only_numbers = true, apart = false;
};

// What the passes of one call of batchrules.vmap or of a gradient function share.
struct Scope {
  const at::ThreadLocalState thread_before;
  std::optional<at::ThreadLocalState> thread_before_pass;
  const int64_t depth = std::ssize(detail::layers());  // the transforms around the call
  int64_t passes = 0;
  Storages storages;
  // What the latest pass made, and must not leave behind.
  WeakWrappers wrappers;
  std::vector<c10::weak_intrusive_ptr<c10::intrusive_ptr_target>> stepped;
};

// The innermost is last.
thread_local std::vector<std::unique_ptr<Scope>> scopes;

// Unwinds a pass that has its verdict.
struct Stopped : c10::Error {
  Stopped() : Error("batchrules has abandoned this call, and will run it again.") {}
};

class Attempt {
 public:
  explicit Attempt(Record* record)
      : record(record), scope(*scopes.back()), scope_number_(std::ssize(scopes) - 1) {
    ++scope.passes;
    scope.wrappers.clear();
    scope.stepped.clear();
    for (int64_t i = 0; i < record->argument_count; ++i) {
      const Tensor tensor(c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(record->arguments[i]));
      Memory& memory = memory_of(Unwrapped(tensor));
      memory.argument = i;
      memory.reads_example = true;
      memory.pass = record->copied[i] ? scope.passes : 0;
      made(tensor);
    }
  }

  // The first verdict stands.
  void judge(Verdict verdict, const std::string& text) {
    if (record->verdict != Verdict::kNone) return;
    record->verdict = verdict;
    std::snprintf(record->text, sizeof(record->text), "%s", text.c_str());
  }

  // Throws if the call must not run. Returns whether a loop would read its indices as numbers.
  bool admit(const Call& call) {
    if (++record->ops == record->most_ops) record->verdict = Verdict::kRefused;
    if (record->most_ops && record->ops >= record->most_ops) throw Stopped();
    if (call.has_generator && record->stop_at_generator) stop(Verdict::kGenerator, "");
    if (edited_gather_ && !call.is_view() && !puts_back(call)) stop(Verdict::kRefused, kLostView);
    admit_reads(call);
    unlocks_ = false;
    for (const Call::Input& target : call.writes) admit_write(call, target);
    if (call.op == ops().set_data) admit_assignment(call);
    if (!record->level || (call.op != ops().index && call.op != ops().index_put)) return false;
    const Indices indices(call.args[1], record->level);
    if (indices.batched_number && !indices.only_numbers && indices.apart) {
      stop(Verdict::kRefused, "an index has a slice between a 0-d tensor and another tensor");
    }
    return indices.batched_number && indices.only_numbers;
  }

  // Whether the call that was just admitted edits a first argument that `grad` would protect.
  bool unlocks() const { return unlocks_; }

  bool contradicts() const { return record->contradicts && reads_example_; }

  void made(const Tensor& tensor) {
    if (wrapper_level(tensor) > scope.depth) scope.wrappers.add(tensor);
  }

  // Takes note of new memory. Returns whether each example needs its own copy of it.
  bool allocated(const OperatorHandle& op, const Tensor& tensor, const Unwrapped& result) {
    scope.storages.drop_freed();
    record->is_rounded |= c10::isReducedFloatingType(tensor.scalar_type());
    if (!gathers_.empty()) gathers_.erase(result.memory());
    Memory& memory = memory_of(result) = Memory(result);
    memory.pass = scope.passes;
    const bool is_batched = result.batched_at(record->level);
    memory.reads_example = reads_example_ && (is_batched || !record->level);
    if (!record->level || is_batched || tensor.layout() != at::kStrided) return false;
    if (tensor.is_nested() || result.plain->has_symbolic_sizes_strides()) return false;
    memory.origin = Origin{op, tensor.scalar_type(), c10::DimVector(tensor.sizes())};
    const std::string_view wanted = record->batched_origins;
    if (wanted.find(op.schema().name()) == std::string_view::npos) return false;
    return std::ranges::any_of(std::array{false, true}, [&](bool with_sizes) {
      return wanted.find(memory.origin->name(with_sizes) + "\n") != std::string_view::npos;
    });
  }

  void gathered(const Place& source, const Tensor& tensor) {
    const Unwrapped result(tensor);
    if (!result.storage()) return;
    Gathers& gather = gathers_[result.memory()];
    gather.from = source;
    gather.geometry = geometry(tensor);
    gather.bases = gathers_[source.memory].bases;
    gather.bases.push_back(source.memory);
    for (const void* base : gather.bases) {
      auto& copies = gathers_[base].copies;
      while (!copies.empty() && copies.back().expired()) copies.pop_back();
      copies.emplace_back(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(result.storage()));
    }
  }

  void finish() {
    if (edited_gather_) judge(Verdict::kRefused, kLostView);
  }

  // False inside an autograd.Function, for which functorch takes its layers off the stack.
  bool is_on_stack() const {
    const auto& layers = detail::layers();
    if (std::ssize(layers) < record->level) return false;
    const auto& layer = layers[record->level - 1];
    return layer.key() == at::functorch::TransformType::Vmap &&
           layer.batchSize().maybe_as_int() == record->batch_size;
  }

  // Whether the op belongs to a backward pass that this pass has started.
  bool in_backward() const {
    return backward_before_ != torch::autograd::get_current_graph_task_id();
  }

  Record* const record;
  Scope& scope;
  const void* lifted = nullptr;  // the memory of the last op's result, inside torch.tensor
  const c10::impl::LocalDispatchKeySet keys_before = c10::impl::tls_local_dispatch_key_set();
  const bool threads_before = c10::AutogradState::get_tls_state().get_multithreading_enabled();

 private:
  static constexpr int64_t kShared = -1, kBorrowed = -2, kAssigned = -3;  // see attempt.py
  static constexpr const char* kLostView =
      "x[i] with a 0-d tensor i is a view in a loop, and it or x is edited in place";

  [[noreturn]] void stop(Verdict verdict, const std::string& text) {
    judge(verdict, text);
    throw Stopped();
  }

  Memory& memory_of(const Unwrapped& tensor) { return scope.storages.of(tensor, record->level); }

  // A storage that cannot be resized is borrowed, as from a NumPy array.
  bool is_fresh(const Unwrapped& tensor) const {
    const Memory* memory = scope.storages.find(tensor);
    return memory && memory->pass == scope.passes &&
           (!tensor.storage() || tensor.storage()->resizable());
  }

  bool is_left_over(const Memory& memory) const {
    return !record->in_order && memory.pass && memory.pass != scope.passes;
  }

  // Whether this is the last step of x[label] += y.
  bool puts_back(const Call& call) {
    if (call.op != ops().index_put || call.reads.back() != edited_gather_) return false;
    const Gathers& gather = gathers_[edited_gather_];
    return geometry(call.args[2].toTensor()) == gather.geometry && !call.args[3].toBool() &&
           gather.from == call.place();
  }

  // Such a write stays inside functionalize's own tensors.
  bool is_functionalized(const Unwrapped& target) const {
    if (!target.plain->key_set().has(DispatchKey::Functionalize)) return false;
    return std::ranges::any_of(detail::layers(), [&](const auto& layer) {
      return layer.layerId() > scope.depth &&
             layer.key() == at::functorch::TransformType::Functionalize;
    });
  }

  // Finds whether the call reads an example.
  void admit_reads(const Call& call) {
    if (call.levels >> kEscapedLevel) stop(Verdict::kEscaped, "");
    reads_example_ = record->draws_differ && call.op.hasTag(at::Tag::nondeterministic_seeded);
    for (const Call::Input& input : call.inputs) {
      if (input.lost_its_graph && record->differentiates && c10::GradMode::is_enabled() &&
          !in_backward() && !is_fresh(input) && call.op.schema().name() != "aten::detach") {
        stop(Verdict::kEscaped, "");
      }
      const Memory* memory = scope.storages.find(input);
      if (memory && memory->edited_at && record->level && in_backward()) admit_saved(*memory);
      if (!(memory ? memory->reads_example : input.batched_at(record->level))) continue;
      // Python has taken the wrappers off, as `tolist` does.
      if (record->level && !input.batched_at(record->level)) record->read_a_value = true;
      if (memory && record->is_private && is_left_over(*memory)) stop(Verdict::kEscaped, "");
      reads_example_ = reads_example_ || !reads_no_values(call.op.schema(), input.position);
    }
    record->read_a_value = record->read_a_value || (reads_example_ && call.shows_values());
  }

  // `grad` does not notice that a captured tensor was edited after a node saved it. A loop does.
  void admit_saved(const Memory& memory) {
    const auto node = torch::autograd::get_current_node();
    if (node && node->sequence_nr() < memory.edited_at) {
      stop(Verdict::kRefused, "the backward pass reads a tensor that was edited in place");
    }
  }

  void admit_write(const Call& call, const Call::Input& target) {
    if (is_functionalized(target)) return;
    admit_gather_write(target);
    Memory& memory = memory_of(target);
    const auto refuse = [&](const char* what) {
      stop(Verdict::kRefused, c10::str(call.op.operator_name(), " ", what));
    };
    const bool is_batched = target.batched_at(record->level);
    const bool writes_batch =
        record->level && (reads_example_ || (call.levels >> record->level & 1));
    if (is_batched && memory.argument >= 0) {
      if (call.op.hasTag(at::Tag::inplace_view)) refuse("reshapes an argument in place");
      if (record->verdict == Verdict::kNone) record->argument = memory.argument;
      if (!is_fresh(target)) stop(Verdict::kArgumentWrite, "");
    } else if (!is_batched && !is_fresh(target)) {
      if (writes_batch) refuse("edits a tensor that the examples share");
      if (memory.stepped && is_left_over(memory)) stop(Verdict::kEscaped, "");
      admit_edit(call, target, memory);
    } else if (!is_batched && writes_batch) {
      if (!memory.origin) refuse("writes a batch into one tensor");
      stop(Verdict::kFreshWrite, memory.origin->name(/*with_sizes=*/true));
    } else if (!is_batched && !reads_example_ && !memory.stepped && !overwrites(call.op.schema())) {
      memory.stepped = true;
      if (record->level) scope.stepped.push_back(memory.owner);
    }
    memory.reads_example |= reads_example_;
    unlocks_ |= record->differentiates && target.position == 0 && !is_batched && !is_recorded(call);
  }

  void admit_gather_write(const Unwrapped& target) {
    const void* put_back = std::exchange(edited_gather_, nullptr);
    const auto found = gathers_.find(target.memory());
    if (found == gathers_.end()) return;
    for (const auto& copy : found->second.copies) {
      if (!copy.expired() && copy._unsafe_get_target() != put_back) {
        stop(Verdict::kRefused, kLostView);
      }
    }
    if (!found->second.bases.empty()) edited_gather_ = target.memory();
  }

  // Whether autograd records the call, at any level.
  bool is_recorded(const Call& call) const {
    const auto is_tracked = [](const Unwrapped& input) { return input.plain->requires_grad(); };
    if (!c10::GradMode::is_enabled()) return false;
    return call.requires_grad ||
           (grad_mode_before_ && std::ranges::any_of(call.inputs, is_tracked));
  }

  // To undo a plain loop, it is enough to drop what its earlier examples made.
  bool needs_saving(const Memory& memory) const {
    return !record->in_order || !memory.pass || memory.pass == scope.passes;
  }

  // A write to memory that is older than the pass.
  void admit_edit(const Call& call, const Call::Input& target, Memory& memory) {
    if (needs_saving(memory) && (!memory.saved || call.op.hasTag(at::Tag::inplace_view))) {
      const int64_t argument = record->level ? kShared : memory.argument;
      ask_python(target, memory.pass == scope.passes ? kBorrowed : argument, reads_example_,
                 target.position == 0 && is_recorded(call));
      const c10::TensorImpl& plain = *target.plain;
      memory.saved =
          record->in_order && target.storage() && plain.is_contiguous() &&
          plain.sym_numel() * int64_t(plain.itemsize()) == target.storage()->sym_nbytes();
    }
    memory.edited_at = at::sequence_number::peek();
  }

  // `x.data = y` dispatches no op but the one that asks whether the two are compatible.
  void admit_assignment(const Call& call) {
    const auto is_wrapped = [&](const IValue& arg) {
      const Tensor& tensor = arg.toTensor();
      return wrapper_level(tensor) > scope.depth || at::functorch::isDeadTensorWrapper(tensor);
    };
    if (std::ranges::any_of(call.args, is_wrapped)) {
      if (record->level) stop(Verdict::kAssignsData, "a tensor's .data is assigned to");
    } else if (const auto& target = call.inputs[0]; !is_fresh(target)) {
      const Memory& memory = memory_of(target);
      const bool changes = target.plain != call.inputs[1].plain;
      if (changes && memory.argument < 0 && needs_saving(memory)) {
        ask_python(target, kAssigned, false, false);
      }
    }
  }

  void ask_python(const Unwrapped& target, int64_t argument, bool reads_example, bool is_recorded) {
    const Tensor plain(c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(target.plain));
    torch::jit::Stack stack{plain, scope_number_, argument, reads_example, is_recorded};
    ops().before_edit.callBoxedForDispatchKey(DispatchKey::CPU, stack);
    if (!stack[0].toBool()) stop(Verdict::kEdit, "");
  }

  const int64_t scope_number_;
  const int backward_before_ = torch::autograd::get_current_graph_task_id();
  const bool grad_mode_before_ = c10::GradMode::is_enabled();
  std::unordered_map<const void*, Gathers> gathers_;
  const void* edited_gather_ = nullptr;
  bool reads_example_ = false, unlocks_ = false;  // both of the call that was just admitted
};

// The innermost is last. Autograd is kept on this thread while there is one.
thread_local std::vector<std::unique_ptr<Attempt>> attempts;

// An interrupt may have skipped the end of the scope's pass.
void drop_pass(const Scope& scope) {
  if (!attempts.empty() && &attempts.back()->scope == &scope) attempts.pop_back();
}

// Puts the thread back as it was in `scope` when it had no pass, whatever was left undone.
void restore_thread(const Scope& scope, const at::ThreadLocalState& state) {
  drop_pass(scope);
  while (std::ssize(detail::layers()) > scope.depth) {
    at::functorch::popDynamicLayerAndDeleteMetadata();
  }
  at::ThreadLocalState::setThreadLocalState(state);
}

// A copy of `tensor` for each example of the attempt.
Tensor batched_copy(const Tensor& tensor, const Record& record) {
  const Tensor rows = at::detail::empty_cpu({record.batch_size}, at::kBool);
  // It keeps the other vmaps that batch it.
  const Tensor like = at::functorch::makeBatched(rows, 0, record.level)
                          .new_zeros({}, tensor.options().dtype(at::kBool))
                          .logical_or(tensor.new_zeros({}, at::kBool));
  return like.new_empty_strided(tensor.sizes(), tensor.strides(), tensor.options()).copy_(tensor);
}

// x[mask] and masked_select may give a result that stays padded: see ragged.py.
bool select_ragged(const Call& call, torch::jit::Stack& stack) {
  const bool flatten = call.op == ops().masked_select;
  if (!flatten && (call.op != ops().index || call.args[1].toListRef().size() != 1)) return false;
  const IValue& mask = flatten ? call.args[1] : call.args[1].toListRef()[0];
  if (!mask.isTensor() || !mask.toTensor().defined()) return false;
  if (mask.toTensor().scalar_type() != at::kBool || !Unwrapped(mask.toTensor()).levels)
    return false;
  if (attempts.back()->in_backward()) return false;
  torch::jit::Stack inner{call.args[0], mask, flatten};
  ops().select_ragged.callBoxedForDispatchKey(DispatchKey::CPU, inner);
  if (inner[0].isNone()) return false;
  torch::jit::drop(stack, 2);
  stack.push_back(std::move(inner[0]));
  return true;
}

// In a loop torch reads the label of x[label] on the host, and raises if it is bad. A batch of
// labels goes to a kernel, and on a GPU a bad one would then end the CUDA context.
void check_labels(const Call& call) {
  if (call.op != ops().index && call.op != ops().index_put) return;
  const Tensor& self = call.args[0].toTensor();
  if (self.is_cpu() || self.is_meta() ||
      c10::impl::tls_is_dispatch_key_included(DispatchKey::Python)) {
    return;
  }
  int64_t dim = 0;
  for (const IValue& item : call.args[1].toListRef()) {
    const Tensor index = item.isTensor() ? item.toTensor() : Tensor();
    const bool is_mask = index.defined() && index.element_size() == 1;
    if (index.defined() && !is_mask && index.dim() == 0 && Unwrapped(index).levels) {
      const int64_t size = self.size(dim);
      TORCH_CHECK_INDEX(at::_is_all_true(index.ge(-size).logical_and(index.lt(size))).item<bool>(),
                        "an index is out of bounds for dimension ", dim, " with size ", size);
    }
    dim += is_mask ? index.dim() : 1;
  }
}

void run_watched(const OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const Call call(op, torch::jit::last(stack, op.schema().arguments().size()));
  // torch.tensor is lift_fresh, perhaps `to`, and a detach_ that changes nothing and has no rule.
  const void* lifted = std::exchange(attempts.back()->lifted, nullptr);
  const bool is_lifted = lifted && call.reads.size() == 1 && call.reads[0] == lifted &&
                         call.args[0].isTensor() && !call.args[0].toTensor().requires_grad();
  if (is_lifted && op == ops().detach) return;
  // By position, since a kernel may start an attempt of its own.
  const size_t count = attempts.size();
  const int64_t levels = std::ssize(detail::layers());
  int64_t unlocked_above = levels;
  uint64_t gathers = 0;
  for (size_t i = 0; i < count; ++i) {
    Record& record = *attempts[i]->record;
    gathers |= uint64_t{attempts[i]->admit(call)} << i;
    if (attempts[i]->unlocks()) unlocked_above = std::min(unlocked_above, attempts[i]->scope.depth);
    if (!record.level) {
      record.may_be_recomputed |= !c10::AutogradState::get_tls_state().get_fw_grad_mode() ||
                                  !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
      continue;
    }
    if (record.verdict != Verdict::kNone) continue;
    record.asked_for_index = op == ops().item &&
                             !at::functorch::isBatchedTensor(call.args[0].toTensor()) &&
                             c10::isIntegralType(call.args[0].toTensor().scalar_type(), false);
  }
  if (select_ragged(call, stack)) return;
  check_labels(call);
  if (gathers && op == ops().index_put) {  // x[3] = y converts y
    IValue& value = torch::jit::peek(stack, 2, 4);
    value = value.toTensor().to(call.args[0].toTensor().scalar_type());
    gathers = 0;
  }
  const Place place = gathers ? call.place() : Place();
  const bool transformed = keys.has(DispatchKey::FuncTorchDynamicLayerFrontMode);
  if (transformed && unlocked_above < levels && call.args[0].isTensor()) {
    IValue& target = torch::jit::peek(stack, 0, call.args.size());
    target = editable(at::functorch::unwrapIfDead(target.toTensor()), unlocked_above, levels);
  }
  op.redispatchBoxed(keys, &stack);
  const bool is_question = op == ops().is_nonzero || op == ops().item;
  if (is_question && stack.back().isBool() && attempts.back()->contradicts()) {
    stack.back() = !stack.back().toBool();
  }

  for (size_t r = stack.size() - op.schema().returns().size(); r < stack.size(); ++r) {
    Tensor replacement;
    for_tensors(stack[r], [&](Tensor tensor) {
      Unwrapped result(tensor);
      // torch.tensor fills its result by hand, and then hands it to lift_fresh.
      const bool is_new = std::ranges::find(call.reads, result.memory()) == call.reads.end();
      for (size_t i = 0; i < count && (is_new || op == ops().lift_fresh); ++i) {
        Attempt& attempt = *attempts[i];
        attempt.record->elements += result.plain->sym_numel().maybe_as_int().value_or(0);
        const bool wanted = attempt.allocated(op, tensor, result);
        if (gathers >> i & 1) attempt.gathered(place, tensor);
        if (!wanted || !transformed || !stack[r].isTensor() || !attempt.is_on_stack()) continue;
        replacement = tensor = batched_copy(tensor, *attempt.record);
        result = Unwrapped(tensor);
        for (size_t j = 0; j <= i; ++j) attempts[j]->allocated(op, tensor, result);
      }
      for (size_t i = 0; i < count; ++i) attempts[i]->made(tensor);
    });
    if (replacement.defined()) stack[r] = std::move(replacement);
  }
  if (op == ops().lift_fresh || (is_lifted && op.schema().name() == "aten::to")) {
    attempts.back()->lifted = Unwrapped(stack.back().toTensor()).memory();
  }
}

void mode(const OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard only_the_users_ops(kMode);
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kMode);
  if (attempts.empty()) return op.redispatchBoxed(keys, stack);
  // A failure is the innermost attempt's to mend. If its loop fails too, the next one hears of it.
  const auto fail = [&](const std::string& reason) {
    const auto found = std::find_if(attempts.rbegin(), attempts.rend(),
                                    [](const auto& attempt) { return attempt->record->level; });
    if (found != attempts.rend()) {
      (*found)->judge(Verdict::kFailed, c10::str(op.operator_name(), " raised", reason));
    }
  };
  try {
    run_watched(op, keys, *stack);
  } catch (const Stopped&) {
    throw;
  } catch (const c10::Error& error) {
    fail(c10::str(": ", error.what_without_backtrace()));
    throw;
  } catch (...) {
    fail("");
    throw;
  }
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<mode>());
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
}

// The ways between the mode and Python. No graph ever holds them.
TORCH_LIBRARY(_batchrules, m) {
  m.def("select_ragged(Tensor input, Tensor mask, bool flatten) -> Tensor?");
  m.def(
      "before_edit(Tensor target, int scope, int argument, bool reads_example, bool is_recorded) "
      "-> bool");
  m.def("wrappers_alive() -> Tensor[]", [] { return scopes.back()->wrappers.alive(); });
}

}  // namespace

// Python calls these through ctypes.
extern "C" {

C10_EXPORT void batchrules_open_scope() { scopes.push_back(std::make_unique<Scope>()); }

// Closes all scopes but the first `count`. With `restore` the thread is left as it was before them,
// whatever an interrupt has skipped.
C10_EXPORT void batchrules_close_scopes(int64_t count, bool restore) {
  for (; std::ssize(scopes) > count; scopes.pop_back()) {
    const Scope& scope = *scopes.back();
    restore ? restore_thread(scope, scope.thread_before) : drop_pass(scope);
  }
}

C10_EXPORT void batchrules_mark_thread() { scopes.back()->thread_before_pass.emplace(); }

C10_EXPORT void batchrules_recover_thread() {
  restore_thread(*scopes.back(), *scopes.back()->thread_before_pass);
}

// From now on, all memory counts as older than the call.
C10_EXPORT void batchrules_forget_storages() { scopes.back()->storages.clear(); }

C10_EXPORT bool batchrules_reads_example(c10::TensorImpl* tensor) {
  return scopes.back()->storages.reads_example(Unwrapped(tensor), scopes.back()->depth + 1);
}

C10_EXPORT bool batchrules_any_wrapper_alive() { return scopes.back()->wrappers.any_alive(); }

C10_EXPORT bool batchrules_any_stepped_alive() {
  return !std::ranges::all_of(scopes.back()->stepped, [](const auto& x) { return x.expired(); });
}

C10_EXPORT void batchrules_mark_escaped(c10::TensorImpl* tensor) {
  mark_escaped(tensor, scopes.back()->depth);
}

C10_EXPORT void batchrules_begin_attempt(void* record) {
  attempts.push_back(std::make_unique<Attempt>(static_cast<Record*>(record)));
  c10::impl::tls_set_dispatch_key_included(kMode, true);
  c10::impl::tls_set_dispatch_key_excluded(kMode, false);
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

C10_EXPORT void batchrules_end_attempt() {
  Attempt& attempt = *attempts.back();
  attempt.finish();
  c10::impl::tls_set_dispatch_key_included(kMode, attempt.keys_before.included_.has(kMode));
  c10::impl::tls_set_dispatch_key_excluded(kMode, attempt.keys_before.excluded_.has(kMode));
  c10::AutogradState::get_tls_state().set_multithreading_enabled(attempt.threads_before);
  attempts.pop_back();
}
}

}  // namespace batchrules
