// batchrules::forced_align: its schema, shapes, derivatives, batch rule and CPU kernel.
//
//   log_probs                        (batch..., T, C)
//   targets                          (batch..., S)
//   input_lengths, target_lengths    (batch...)
//   returns labels and scores        (batch..., T), in int64 and in the dtype of log_probs
//
// There may be any number of batch dims: vmap's, then N. Shapes depend on the arguments' shapes
// alone. The derivative of the scores holds the path fixed.
#include <ATen/ops/arange.h>

#include <atomic>

#include "core/autograd.h"
#include "core/define.h"
#include "core/interrupt.h"
#include "core/tensor_memory.h"
#include "kernels/alignment/kernel.h"
#include "kernels/interrupt.h"
#include "ops/sequence/batching.h"
#include "ops/sequence/checks.h"

namespace batchrules::alignment {
namespace {

// The arguments, checked as far as shapes and dtypes allow.
struct Problem {
  // Takes the op's arguments off the stack.
  explicit Problem(Stack& stack) {
    torch::jit::pop(stack, log_probs, targets, input_lengths, target_lengths, blank);
    TORCH_CHECK(log_probs.defined() && log_probs.dim() >= 2,
                "forced_align: log_probs must have shape (N, T, C) or (T, C)");
    const c10::ScalarType dtype = log_probs.scalar_type();
    TORCH_CHECK_NOT_IMPLEMENTED(
        dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 || dtype == at::kHalf,
        "forced_align: log_probs must be float16, bfloat16, float32 or float64, but is ", dtype);
    const SymInt classes = log_probs.sym_size(-1);
    TORCH_CHECK(0 <= blank && blank < classes, "forced_align: blank is ", blank,
                ", but must be in label range [0, ", classes, ")");
    const sequence::PaddedShapes padded{"forced_align", "log_probs", log_probs,
                                        log_probs.dim() - 2};
    padded.check_targets(targets);
    padded.check_lengths("input_lengths", input_lengths);
    padded.check_lengths("target_lengths", target_lengths);
  }

  SymIntArrayRef batch() const { return log_probs.sym_sizes().slice(0, log_probs.dim() - 2); }
  SymIntArrayRef result() const { return log_probs.sym_sizes().slice(0, log_probs.dim() - 1); }

  Tensor log_probs, targets, input_lengths, target_lengths;
  int64_t blank = 0;
};

void meta_kernel(const c10::OperatorHandle& /*op*/, Stack* stack) {
  const Problem p(*stack);
  for (const c10::ScalarType dtype : {at::kLong, p.log_probs.scalar_type()}) {
    stack->emplace_back(
        p.log_probs.new_empty_symint(p.result(), p.log_probs.options().dtype(dtype)));
  }
}

// The CPU kernel

// About this many cells repay waking another thread.
constexpr double kCellsPerThread = 1 << 16;

// A call's tensors as a list of utterances, with their labels and lengths checked.
class Batch {
 public:
  explicit Batch(const Problem& p)
      : log_probs_(p.log_probs),
        sizes_(C10_AS_INTARRAYREF_SLOW(p.batch())),
        checks_{"forced_align", sizes_.empty() ? c10::DimVector{1} : c10::DimVector(sizes_)} {
    const int64_t count = c10::multiply_integers(sizes_), width = p.targets.size(-1);
    const int64_t classes = log_probs_.size(-1);
    TORCH_CHECK(classes <= INT32_MAX, "forced_align: log_probs has more than 2^31 - 1 classes");
    const int64_t padded = log_probs_.size(-2);
    sequence::check_entries("forced_align", count, p.targets);
    sequence::check_limit("forced_align", "log_probs", double(count) * padded, "frames",
                          sequence::kMostEntries, "Split the recording or the batch.");
    sequence::check_cells("forced_align", count, sizes_.size(), p.input_lengths, padded,
                          p.target_lengths, width);
    targets_ = sequence::longs(p.targets);
    const Tensor input_lengths = sequence::longs(p.input_lengths);
    const Tensor target_lengths = sequence::longs(p.target_lengths);
    const int64_t *labels = targets_.const_data_ptr<int64_t>(),
                  *frames = input_lengths.const_data_ptr<int64_t>(),
                  *lengths = target_lengths.const_data_ptr<int64_t>();
    utterances_.reserve(count);
    for (int64_t i = 0; i < count; ++i) {
      checks_.check_lengths(i, frames[i], padded, lengths[i], width);
      utterances_.push_back({labels + i * width, lengths[i], frames[i], classes, p.blank, 0});
      checks_.check_labels(i, labels + i * width, lengths[i], classes);
      check_that_it_fits(i);
      cells_ += double(frames[i]) * (lengths[i] + 1);
    }
  }

  // Word is an integer as wide as a score. Threads take turns at the list, as lengths differ.
  template <class T, class Word>
  void align(const Tensor& labels, const Tensor& scores) const {
    const int64_t count = utterances_.size(), frames = log_probs_.size(-2);
    const int64_t threads =
        std::min<int64_t>({at::get_num_threads(), count, int64_t(cells_ / kCellsPerThread) + 1});
    const int64_t turn = count / (threads * 8 + 1) + 1;
    int64_t* const paths = labels.mutable_data_ptr<int64_t>();
    Word* const picked = static_cast<Word*>(scores.mutable_data_ptr());
    std::vector<Outcome> outcomes(count);
    std::atomic<int64_t> next = 0;
    interruptible_for(0, threads, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
      ctc::Workspace workspace;
      for (int64_t begin; (begin = next.fetch_add(turn)) < count;) {
        for (int64_t i = begin; i < std::min(begin + turn, count); ++i) {
          outcomes[i] = align_one<T>(i, paths + i * frames, picked + i * frames, workspace);
          if (i % 16 == 15) check_for_interrupt();
        }
      }
    });
    for (int64_t i = 0; i < count; ++i) check_outcome(i, outcomes[i]);
  }

 private:
  template <class T, class Word>
  Outcome align_one(int64_t i, int64_t* path, Word* picked, ctc::Workspace& workspace) const {
    const ctc::Utterance& u = utterances_[i];
    const c10::IntArrayRef strides = log_probs_.strides();
    const Word* data = static_cast<const Word*>(log_probs_.const_data_ptr()) +
                       sequence::offset_of(i, sizes_, log_probs_);
    const Scores scores{data, sequence::format_of(log_probs_), strides.end()[-2], strides.back()};
    const Outcome outcome = best_path<T>(u, scores, path, workspace);
    if (outcome.kind != Outcome::kAligned) return outcome;
    for (int64_t t = 0; t < u.frames; ++t) {
      picked[t] = data[t * scores.frame_stride + path[t] * scores.class_stride];
    }
    const int64_t padding = log_probs_.size(-2) - u.frames;
    std::fill_n(path + u.frames, padding, u.blank);
    std::fill_n(picked + u.frames, padding, Word{0});
    return outcome;
  }

  void check_that_it_fits(int64_t i) const {
    const ctc::Utterance& u = utterances_[i];
    int64_t repeats = 0;
    for (int64_t s = 0; s < u.length; ++s) {
      TORCH_CHECK(u.labels[s] != u.blank, "forced_align: targets[", s, "]", checks_.of_example(i),
                  " is the blank, ", u.blank, ".\nIf it is padding, target_lengths (", u.length,
                  ") counts too many labels.");
      repeats += s > 0 && u.labels[s] == u.labels[s - 1];
    }
    TORCH_CHECK(u.length + repeats <= u.frames, "forced_align: targets", checks_.of_example(i),
                " cannot be aligned: input_lengths is ", u.frames, ", but it needs ",
                u.length + repeats, " frames, ", u.length, " for its labels and ", repeats,
                " for blanks between repeats.");
  }

  void check_outcome(int64_t i, const Outcome& outcome) const {
    TORCH_CHECK(outcome.kind != Outcome::kBadScore, "forced_align: log_probs",
                checks_.of_example(i), " is ", outcome.score, " at frame ", outcome.frame,
                " and class ", outcome.label, ", which is not a log-probability.");
    TORCH_CHECK(outcome.kind != Outcome::kNoPath, "forced_align: targets", checks_.of_example(i),
                " cannot be aligned: log_probs gives every path a score of -inf.");
  }

  const Tensor log_probs_;
  const c10::IntArrayRef sizes_;
  const sequence::ValueChecks checks_;
  Tensor targets_;
  std::vector<ctc::Utterance> utterances_;
  double cells_ = 0;
};

void cpu_kernel(const c10::OperatorHandle& /*op*/, Stack* stack) {
  const Problem p(*stack);
  const Batch batch(p);
  const c10::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(p.result());
  const Tensor labels = at::detail::empty_cpu(sizes, at::kLong);
  const Tensor scores = at::detail::empty_cpu(sizes, p.log_probs.scalar_type());
  if (scores.element_size() == 8) batch.align<double, uint64_t>(labels, scores);
  if (scores.element_size() == 4) batch.align<float, uint32_t>(labels, scores);
  if (scores.element_size() == 2) batch.align<float, uint16_t>(labels, scores);
  torch::jit::push(*stack, labels, scores);
}

// Runs the checks alone, for the backends of other devices.
void check_kernel(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const Problem p(*stack);
  const Batch batch(p);
}

TORCH_LIBRARY_FRAGMENT(_batchrules, m) {
  m.def(
      "check_forced_align(Tensor log_probs, Tensor targets, Tensor input_lengths, "
      "Tensor target_lengths, int blank) -> ()",
      torch::CppFunction::makeFromBoxedFunction<check_kernel>());
}

// Derivatives. They are torch ops, which have the higher orders.

// Returns `values`, which is shaped as the scores, with zeros past each utterance's length.
Tensor without_padding(const Primals& primals, const Tensor& values) {
  const Tensor lengths = primals.tensor(2).to(at::kLong);
  const Tensor frames = at::arange(values.sym_size(-1), lengths.options());
  return values.masked_fill(frames.ge(lengths.unsqueeze(-1)), 0);
}

std::vector<Tensor> vjp(const Primals& primals, at::TensorList grads,
                        const std::vector<bool>& needed) {
  if (!needed[0] || !grads[1].defined()) return {};
  const Tensor grad = without_padding(primals, grads[1]).unsqueeze(-1);
  const Tensor zeros = grad.new_zeros_symint(primals.tensor(0).sym_sizes());
  return {zeros.scatter(-1, primals.outputs[0].unsqueeze(-1), grad)};
}

std::vector<Tensor> jvp(const Primals& primals, at::TensorList tangents) {
  if (!tangents[0].defined()) return {};
  const Tensor picked = tangents[0].gather(-1, primals.outputs[0].unsqueeze(-1)).squeeze(-1);
  return {Tensor(), without_padding(primals, picked)};
}

TORCH_LIBRARY_FRAGMENT(batchrules, m) {
  using c10::DispatchKey;
  using torch::CppFunction;
  const char* const name = "forced_align";
  define_with_out(m, name,
                  "Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
                  "int blank",
                  /*results=*/2);
  m.impl(name, DispatchKey::Meta, CppFunction::makeFromBoxedFunction<meta_kernel>());
  m.impl(name, DispatchKey::CPU, CppFunction::makeFromBoxedFunction<cpu_kernel>());
  m.impl(name, DispatchKey::Autograd, autograd_kernel({"ForcedAlignBackward", {1}, {0}, vjp, jvp}));
}

const Family family("alignment", {sequence::batch_links("batchrules::forced_align")});

}  // namespace
}  // namespace batchrules::alignment
