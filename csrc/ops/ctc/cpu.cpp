// The ops' CPU kernels. Utterances are grouped by their lengths alone and one thread does all of a
// group, so the bits do not depend on how many threads there are.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <cmath>
#include <numeric>
#include <utility>

#include "batch.h"
#include "core/tensor_memory.h"
#include "logits.h"
#include "ops/sequence/threads.h"

namespace batchrules::ctc {
namespace {

// Less work than this, in cells or in scores, does not repay waking another thread. Timed by
// `benchmarks/ctc.py threads`.
constexpr double kWorkPerThread = 16384;

// Page faults on a fresh workspace can outweigh the arithmetic, so each thread keeps its own
// between calls, up to this size. Timed by `benchmarks/ctc.py speed`.
constexpr size_t kKeptBytes = 4 << 20;

template <class T>
void align(std::span<Job<T>> jobs) {
  thread_local Workspace kept;
  Workspace workspace = std::exchange(kept, {});  // a signal handler may call the op meanwhile
  Kernels<T>::align(jobs, workspace);
  if (workspace.bytes() <= kKeptBytes) kept = std::move(workspace);
}

// The kernels need the entries of a row side by side. A dim that is only expanded is not copied.
Tensor with_dense_rows(const Tensor& tensor) {
  if (!tensor.defined() || tensor.stride(-1) == 1 || tensor.size(-1) == 1) return tensor;
  Tensor distinct = tensor;
  for (int64_t d = 0; d < tensor.dim() - 1; ++d) {
    if (tensor.stride(d) == 0 && tensor.size(d) > 1) distinct = distinct.narrow(d, 0, 1);
  }
  return distinct.contiguous().expand(tensor.sizes());
}

template <class T>
void fill(Rows<T> rows, int64_t begin, int64_t end, int64_t width, T value) {
  if (begin >= end) return;
  if (rows.stride == width) return void(std::fill_n(rows[begin], (end - begin) * width, value));
  for (int64_t t = begin; t < end; ++t) std::fill_n(rows[t], width, value);
}

template <class T>
class Cpu {
 public:
  Cpu(const Problem& p, const Operands& operands, const Shapes& shapes)
      : p_(p),
        shapes_(shapes),
        batch_(p, shapes),
        dense_occupancy_(with_dense_rows(operands.occupancy)),
        occupancy_(batch_.occupancy<const T>(dense_occupancy_)),
        grad_(batch_.entries<const T>(operands.grad)) {
    // The ops that run the recursion: all but forward, backward and jvp.
    const bool aligns =
        !operands.occupancy.defined() || (operands.grad.defined() && operands.direction.defined());
    if (p.fused_log_softmax) {
      if (!aligns && !operands.grad.defined() && !operands.direction.defined()) return;  // forward
      if (!operands.direction.defined() && Logits<T>::are_short(batch_, p.log_probs)) {
        dense_[0] = Logits<T>::log_softmax(p.log_probs);
        scores_.log_probs = batch_.scores<const T>(dense_[0]);
        return;
      }
      logits_.emplace(batch_, p.log_probs, operands.direction);
      if (aligns || operands.direction.defined()) scores_ = logits_->normalise(aligns);
      return;
    }
    dense_[0] = with_dense_rows(p.log_probs);
    dense_[1] = with_dense_rows(operands.direction);
    scores_.log_probs = batch_.scores<const T>(dense_[0]);
    scores_.direction = batch_.scores<const T>(dense_[1]);
  }

  Tensor loss() const {
    std::vector<T> losses(batch_.size());
    for_each_group([&](std::span<Job<T>> jobs) {
      align(jobs);
      for (const Job<T>& job : jobs) losses[index(job)] = job.loss;
    });
    return reduce([&](int64_t i) { return dropped(losses[i]) ? 0 : losses[i]; });
  }

  Tensor occupancy() const {
    const Tensor table = empty(shapes_.occupancy());
    const Parts<T> rows = batch_.occupancy<T>(table);
    for_each_group([&](std::span<Job<T>> jobs) {
      for (Job<T>& job : jobs) job.out = zeroed(rows, index(job));
      align(jobs);
      for (const Job<T>& job : jobs) *job.out[batch_.frames()] = job.loss;
    });
    return table;
  }

  Tensor forward() const {
    return reduce([&](int64_t i) { return dropped(loss_of(i)) ? 0 : loss_of(i); });
  }

  Tensor backward() const {
    if (logits_) return logits_gradient(occupancy_);
    const Tensor gradient = gradient_from([&](int64_t i, T weight, Rows<T> out, bool add) {
      Kernels<T>::write_gradient(batch_[i], softmax_term(i), {}, occupancy_[i], weight, out, add);
    });
    const c10::ScalarType dtype = p_.log_probs.scalar_type();  // half precision for some logits
    return dtype == shapes_.dtype ? gradient : gradient.to(dtype);
  }

  Tensor jvp() const {
    std::vector<double> slopes(batch_.size());
    sequence::in_parallel(batch_.size(), score_count() / kWorkPerThread, [&](int64_t i) {
      slopes[i] = std::isfinite(loss_of(i))
                      ? Kernels<T>::directional_derivative(utterance(i), softmax_term(i),
                                                           occupancy_[i], scores_.direction[i])
                  : dropped(loss_of(i)) || batch_[i].frames == 0 ? 0
                                                                 : NAN;
    });
    return reduce([&](int64_t i) { return slopes[i]; });
  }

  Tensor hvp() const {
    const Tensor tangent = empty(shapes_.occupancy());
    const Parts<T> rows = batch_.occupancy<T>(tangent);
    for_each_group([&](std::span<Job<T>> jobs) {
      std::vector<T> centres(jobs.size() * batch_.frames());
      T* centre = centres.data();
      for (Job<T>& job : jobs) {
        job.out = zeroed(rows, index(job));
        job.direction = scores_.direction[index(job)];
        job.centre = centre;
        const Rows<const T> weights = occupancy_[index(job)];
        for (int64_t t = 0; t < job.utterance->frames; ++t) {
          *centre++ = Kernels<T>::expectation(*job.utterance, weights[t], job.direction[t]);
        }
      }
      align(jobs);
    });
    if (logits_) return logits_gradient(batch_.occupancy<const T>(tangent));
    return gradient_from([&](int64_t i, T weight, Rows<T> out, bool add) {
      const Rows<const T> factor = p_.stock_gradient ? scores_.direction[i] : Rows<const T>();
      Kernels<T>::write_gradient(batch_[i], softmax_term(i), factor, {rows[i].data, rows[i].stride},
                                 weight, out, add);
    });
  }

 private:
  Tensor empty(c10::SymIntArrayRef sizes) const {
    return with_huge_pages(at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(sizes), shapes_.dtype));
  }

  // Calls f on the jobs of each group of utterances that the kernel wants to run together.
  template <class F>
  void for_each_group(F f) const {
    const std::vector<const Utterance*> list = batch_.longest_first();
    std::vector<size_t> starts{0};
    while (starts.back() < list.size()) {
      starts.push_back(starts.back() +
                       Kernels<T>::group_size(std::span(list).subspan(starts.back())));
    }
    sequence::in_parallel(starts.size() - 1, batch_.cells() / kWorkPerThread, [&](int64_t group) {
      c10::SmallVector<Job<T>, 16> jobs;
      for (size_t k = starts[group]; k < starts[group + 1]; ++k) {
        const int64_t i = list[k] - &batch_[0];
        jobs.push_back({&utterance(i), scores_.log_probs[i], {}});
      }
      f(std::span(jobs.data(), jobs.size()));
    });
  }

  // Returns utterance i, with labels that index the columns of scores_.
  const Utterance& utterance(int64_t i) const {
    return scores_.utterances.empty() ? batch_[i] : scores_.utterances[i];
  }

  int64_t index(const Job<T>& job) const { return job.utterance - &utterance(0); }

  Rows<T> zeroed(const Parts<T>& occupancy, int64_t i) const {
    fill<T>(occupancy[i], 0, batch_.frames() + 1, batch_[i].slots, 0);
    return occupancy[i];
  }

  // Stock's gradient in the log-probabilities is the true one in the logits.
  Rows<const T> softmax_term(int64_t i) const {
    const bool has_term = p_.stock_gradient || (p_.fused_log_softmax && !logits_);
    return has_term ? scores_.log_probs[i] : Rows<const T>();
  }
  double score_count() const {
    return double(batch_.size()) * batch_.frames() * shapes_.classes.expect_int();
  }

  // Where a loss is not finite, every derivative is NaN, or zero if zero_infinity drops it.
  T loss_of(int64_t i) const { return *occupancy_[i][batch_.frames()]; }
  bool dropped(T loss) const { return p_.zero_infinity && loss == INFINITY; }

  T weight(int64_t i) const { return *grad_[i].data / batch_.divisor(i); }

  template <class F>
  Tensor reduce(F value_of) const {
    const Tensor reduced = empty(shapes_.loss());
    T* const out = reduced.mutable_data_ptr<T>();
    const int64_t terms = shapes_.reduced ? batch_.per_call() : 1;
    const bool mean_of_none = terms == 0 && p_.reduction == at::Reduction::Mean;
    for (int64_t j = 0; j < reduced.numel(); ++j) {
      double total = mean_of_none ? NAN : 0;
      for (int64_t i = j * terms; i < (j + 1) * terms; ++i)
        total += value_of(i) / batch_.divisor(i);
      out[j] = total;
    }
    return reduced;
  }

  // Returns a tensor shaped as log_probs. write(i, weight, rows, add) fills utterance i's frames.
  // Utterances that share their scores, as hypotheses do, go one after another and add up.
  template <class F>
  Tensor gradient_from(F write) const {
    const Tensor sum = empty_gradient(p_, [&](c10::SymIntArrayRef sizes) { return empty(sizes); });
    if (batch_.size() == 0 || sum.numel() == 0) return sum.zero_();
    const int64_t classes = sum.size(-1);
    const int64_t tables = sum.numel() / (batch_.frames() * classes);
    const int64_t sharing = batch_.size() / tables;
    const Parts<T> parts = batch_.scores<T>(sum);
    std::vector<int64_t> order(batch_.size());
    std::iota(order.begin(), order.end(), 0);
    if (sharing > 1) {
      std::ranges::stable_sort(order, {}, [&](int64_t i) { return parts[i].data; });
    }

    sequence::in_parallel(tables, score_count() / kWorkPerThread, [&](int64_t table) {
      const Rows<T> out = parts[order[table * sharing]];
      for (int64_t k = 0; k < sharing; ++k) {
        const int64_t i = order[table * sharing + k];
        const bool finite = std::isfinite(loss_of(i));
        if (k == 0) fill<T>(out, finite ? batch_[i].frames : 0, batch_.frames(), classes, 0);
        if (finite) {
          write(i, weight(i), out, k > 0);
        } else if (!dropped(loss_of(i))) {
          fill<T>(out, 0, batch_[i].frames, classes, NAN);
        }
      }
    });
    return sum;
  }

  // Returns a tensor shaped as the logits, from the occupancy or from its derivative.
  Tensor logits_gradient(const Parts<const T>& occupancy) const {
    const Tensor sum = empty_gradient(p_, [&](c10::SymIntArrayRef sizes) {
      return with_huge_pages(
          at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(sizes), p_.log_probs.scalar_type()));
    });
    if (batch_.size() == 0 || sum.numel() == 0) return sum.zero_();
    static constexpr Utterance kNoFrames{};
    logits_->write_gradient(sum, [&](int64_t i) -> typename LogitKernels<T>::Term {
      if (std::isfinite(loss_of(i))) return {&batch_[i], occupancy[i], weight(i)};
      return {dropped(loss_of(i)) ? &kNoFrames : &batch_[i], {}, 0};
    });
    return sum;
  }

  const Problem& p_;
  const Shapes& shapes_;
  const Batch batch_;
  const Tensor dense_occupancy_;
  const Parts<const T> occupancy_, grad_;
  std::optional<Logits<T>> logits_;
  Tensor dense_[2];  // without logits_, these own what scores_ points into
  Scores<T> scores_;
};

// Method is a stateless function that takes a Cpu<T> and returns the op's result.
template <class Method>
void kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto args = torch::jit::pop(*stack, op.schema().arguments().size());
  const Problem p = Problem::from(args);
  const Operands operands = Operands::from(op.schema(), args);
  const Shapes shapes(p, operands);
  stack->emplace_back(shapes.dtype == at::kFloat ? Method()(Cpu<float>(p, operands, shapes))
                                                 : Method()(Cpu<double>(p, operands, shapes)));
}

// Runs the checks alone, for the backends of other devices.
void check_kernel(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const Problem p = Problem::from(*stack);
  torch::jit::drop(*stack, p.fields());
  const Batch batch(p, Shapes(p));
}

TORCH_LIBRARY_FRAGMENT(_batchrules, m) {
  m.def(
      "check_ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, "
      "Tensor target_lengths, int blank, int reduction, bool zero_infinity, "
      "bool stock_gradient, int vmap_dims) -> ()",
      torch::CppFunction::makeFromBoxedFunction<check_kernel>());
}

TORCH_LIBRARY_IMPL(batchrules, CPU, m) {
  const auto implement = [&]<class Method>(const char* part, Method /*stateless*/) {
    for (const std::string family : kFamilies) {
      m.impl((family + part).c_str(), torch::CppFunction::makeFromBoxedFunction<kernel<Method>>());
    }
  };
  implement("", [](const auto& cpu) { return cpu.loss(); });
  implement("_occupancy", [](const auto& cpu) { return cpu.occupancy(); });
  implement("_forward", [](const auto& cpu) { return cpu.forward(); });
  implement("_backward", [](const auto& cpu) { return cpu.backward(); });
  implement("_jvp", [](const auto& cpu) { return cpu.jvp(); });
  implement("_hvp", [](const auto& cpu) { return cpu.hvp(); });
}

}  // namespace
}  // namespace batchrules::ctc
