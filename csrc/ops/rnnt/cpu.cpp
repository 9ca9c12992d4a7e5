// The ops' CPU kernels, and the checks of labels and lengths. Work is divided by shapes alone, so
// the bits do not depend on how many threads there are.
#include <torch/library.h>

#include <cmath>

#include "core/tensor_memory.h"
#include "kernels/rnnt/kernel.h"
#include "ops.h"
#include "ops/sequence/checks.h"
#include "ops/sequence/threads.h"

namespace batchrules::rnnt {
namespace {

// About this many logits make one task, which repays waking another thread.
constexpr int64_t kLogitsPerTask = 1 << 17;

// A call's tensors as a list of utterances, with their labels and lengths checked.
class Batch {
 public:
  explicit Batch(const Arguments& a)
      : sizes_(C10_AS_INTARRAYREF_SLOW(a.loss_sizes)),
        checks_{"rnnt_loss", sizes_},
        frames_(a.logits.size(-3)) {
    const int64_t positions = a.logits.size(-2), classes = a.logits.size(-1);
    const int64_t count = c10::multiply_integers(sizes_), width = a.targets.size(-1);
    check_size(a, count);
    frames_per_task_ =
        std::max<int64_t>(kLogitsPerTask / std::max<int64_t>(positions * classes, 1), 1);
    threads_ = a.logits.numel() / kLogitsPerTask + 1;

    targets_ = sequence::longs(a.targets);
    const Tensor logit_lengths = sequence::longs(a.logit_lengths);
    const Tensor target_lengths = sequence::longs(a.target_lengths);
    for (int64_t i = 0; i < count; ++i) {
      utterances_.push_back({.logits = table(a.logits, i),
                             .labels = targets_.const_data_ptr<int64_t>() + i * width,
                             .length = target_lengths.const_data_ptr<int64_t>()[i],
                             .frames = logit_lengths.const_data_ptr<int64_t>()[i],
                             .positions = positions,
                             .classes = classes,
                             .blank = a.blank < 0 ? a.blank + classes : a.blank,
                             .clamp = a.clamp > 0 ? a.clamp : INFINITY,
                             .fused_log_softmax = a.fused_log_softmax});
      check(i, width);
    }
  }

  const Utterance& operator[](int64_t i) const { return utterances_[i]; }
  int64_t size() const { return utterances_.size(); }

  // Finds the start of utterance i's part of a tensor. We write only to those that we allocate.
  template <class T>
  T* part(const Tensor& tensor, int64_t i) const {
    const int64_t offset = sequence::offset_of(i, sizes_, tensor);
    const char* const data = static_cast<const char*>(tensor.const_data_ptr());
    return reinterpret_cast<T*>(const_cast<char*>(data) + offset * tensor.element_size());
  }

  // Returns utterance i's part of a tensor shaped as logits.
  Table table(const Tensor& tensor, int64_t i) const {
    return {part<void>(tensor, i), sequence::format_of(tensor), tensor.stride(-3),
            tensor.stride(-2), tensor.stride(-1)};
  }

  void for_each_utterance(c10::function_ref<void(int64_t)> f) const {
    sequence::in_parallel(size(), threads_, f);
  }

  int64_t tasks_per_utterance() const {
    return (frames_ + frames_per_task_ - 1) / frames_per_task_;
  }

  // Calls f(utterance, frames, task) over all frames, the padded ones too.
  void for_each_task(c10::function_ref<void(int64_t, Frames, int64_t)> f) const {
    const int64_t each = tasks_per_utterance();
    sequence::in_parallel(size() * each, threads_, [&](int64_t task) {
      const int64_t begin = task % each * frames_per_task_;
      f(task / each, {begin, std::min(begin + frames_per_task_, frames_)}, task);
    });
  }

 private:
  static void check_size(const Arguments& a, int64_t count) {
    using namespace sequence;
    const double nodes = double(a.logits.size(-3)) * a.logits.size(-2);
    check_limit("rnnt_loss", "each utterance", nodes, "nodes (T times U + 1)", kMostNodesEach,
                "Split the recording.");
    check_limit("rnnt_loss", "the call", count * nodes, "nodes (T times U + 1)", kMostNodes);
    check_limit("rnnt_loss", "the call", a.logits.numel(), "logits", kMostLogits,
                "Split the recording or the batch.");
    check_entries("rnnt_loss", count, a.targets);
  }

  void check(int64_t i, int64_t width) const {
    const Utterance& u = utterances_[i];
    TORCH_CHECK(1 <= u.frames && u.frames <= frames_, "rnnt_loss: logit_lengths",
                checks_.of_example(i), " is ", u.frames, ", but must be in [1, ", frames_,
                "]: a path needs a frame, and logits has ", frames_, ".");
    checks_.check_target_length(i, u.length, width);
    TORCH_CHECK(u.length < u.positions, "rnnt_loss: target_lengths", checks_.of_example(i), " is ",
                u.length, ", so logits needs U + 1 = ", u.length + 1, " positions, but has ",
                u.positions, ".\nThe first position is the one before any label.");
    checks_.check_labels(i, u.labels, u.length, u.classes);
  }

  const c10::DimVector sizes_;
  const sequence::ValueChecks checks_;
  const int64_t frames_;
  int64_t frames_per_task_, threads_;
  Tensor targets_;
  std::vector<Utterance> utterances_;
};

Tensor empty(c10::SymIntArrayRef sizes, c10::ScalarType dtype) {
  return with_huge_pages(at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(sizes), dtype));
}

// Each utterance's lattice must be contiguous. One that many share is not copied for each.
Tensor dense(const Tensor& lattice) {
  if (!lattice.defined()) return lattice;
  const int64_t positions = lattice.size(-1);
  const bool ready = lattice.stride(-1) == 1 && lattice.stride(-2) == positions &&
                     lattice.stride(-3) == lattice.size(-2) * positions;
  return ready ? lattice : lattice.contiguous();
}

template <class T>
class Cpu {
  using Kernel = Kernels<T>;

 public:
  explicit Cpu(const Arguments& a) : a_(a), batch_(a), lattice_(dense(a.lattice)) {}

  // The arguments tell which op this is.
  std::vector<Tensor> run() const {
    if (!lattice_.defined()) return loss();
    return {!a_.direction.defined() ? backward() : a_.grad.defined() ? hvp() : jvp()};
  }

 private:
  std::vector<Tensor> loss() const {
    const Tensor losses = empty(a_.loss_sizes, a_.loss_dtype);
    const Tensor lattice = empty(a_.lattice_sizes, a_.loss_dtype);
    batch_.for_each_task([&](int64_t i, Frames frames, int64_t /*task*/) {
      Kernel::read_logits(batch_[i], frames, part(lattice, i));
    });
    batch_.for_each_utterance(
        [&](int64_t i) { *part(losses, i) = Kernel::align(batch_[i], part(lattice, i)); });
    return {losses, lattice};
  }

  Tensor backward() const {
    const Tensor out = empty(a_.logits.sym_sizes(), a_.logits.scalar_type());
    batch_.for_each_task([&](int64_t i, Frames frames, int64_t /*task*/) {
      Kernel::gradient(batch_[i], frames, part(lattice_, i), *part(a_.grad, i),
                       batch_.table(out, i));
    });
    return out;
  }

  Tensor jvp() const {
    const int64_t each = batch_.tasks_per_utterance();
    std::vector<double> slopes(batch_.size() * each);
    batch_.for_each_task([&](int64_t i, Frames frames, int64_t task) {
      slopes[task] =
          Kernel::slope(batch_[i], frames, part(lattice_, i), batch_.table(a_.direction, i));
    });
    const Tensor out = empty(a_.loss_sizes, a_.loss_dtype);
    for (int64_t i = 0; i < batch_.size(); ++i) {
      *part(out, i) =
          std::accumulate(slopes.begin() + i * each, slopes.begin() + (i + 1) * each, 0.0);
    }
    return out;
  }

  Tensor hvp() const {
    const Tensor out = empty(a_.logits.sym_sizes(), a_.logits.scalar_type());
    const Tensor tangent = empty(a_.lattice_sizes, a_.loss_dtype);
    const auto product = [&](int64_t i) -> typename Kernel::Product {
      return {part(lattice_, i), batch_.table(a_.direction, i), a_.transposed, part(tangent, i)};
    };
    batch_.for_each_task([&](int64_t i, Frames frames, int64_t /*task*/) {
      Kernel::read_direction(batch_[i], frames, product(i));
    });
    batch_.for_each_utterance([&](int64_t i) { Kernel::align_tangent(batch_[i], product(i)); });
    batch_.for_each_task([&](int64_t i, Frames frames, int64_t /*task*/) {
      Kernel::gradient_tangent(batch_[i], frames, product(i), *part(a_.grad, i),
                               batch_.table(out, i));
    });
    return out;
  }

  T* part(const Tensor& tensor, int64_t i) const { return batch_.part<T>(tensor, i); }

  const Arguments& a_;
  const Batch batch_;
  const Tensor lattice_;
};

void kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Arguments a(op.schema(), *stack);
  for (Tensor& result : a.loss_dtype == at::kFloat ? Cpu<float>(a).run() : Cpu<double>(a).run()) {
    stack->emplace_back(std::move(result));
  }
}

// Runs the checks alone, for the backends of other devices.
void check_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Arguments a(op.schema(), *stack);
  const Batch batch(a);
}

TORCH_LIBRARY_FRAGMENT(_batchrules, m) {
  m.def(
      "check_rnnt_loss(Tensor logits, Tensor targets, Tensor logit_lengths, "
      "Tensor target_lengths, int blank, float clamp, bool fused_log_softmax) -> ()",
      torch::CppFunction::makeFromBoxedFunction<check_kernel>());
}

TORCH_LIBRARY_IMPL(batchrules, CPU, m) {
  for (const char* name : {"rnnt_loss", "rnnt_loss_backward", "rnnt_loss_jvp", "rnnt_loss_hvp"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<kernel>());
  }
}

}  // namespace
}  // namespace batchrules::rnnt
