// The ops' CPU kernels. Utterances are grouped by their lengths alone and one thread does all of a
// group, so the bits do not depend on how many threads there are.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>
#include <cmath>
#include <numeric>

#include "batch.h"
#include "core/tensor_memory.h"

namespace batchrules::ctc {
namespace {

// Less work than this, in cells or in scores, does not repay waking another thread. Timed by
// `benchmarks/ctc.py threads`, as is the next.
constexpr double kWorkPerThread = 16384;
constexpr int64_t kTurnsPerThread = 16;

// Page faults on a fresh workspace can outweigh the arithmetic, so each thread keeps its own
// between calls, up to this size. Timed by `benchmarks/ctc.py speed`.
constexpr size_t kKeptBytes = 4 << 20;

// Calls f(i) for i in [0, count). Items differ in cost, so each thread takes a few at a time.
template <class F>
void for_each(int64_t count, double work, F f) {
  const int64_t threads = std::min<double>(
      {double(at::get_num_threads()), double(count), std::max(work / kWorkPerThread, 1.0)});
  if (threads == 0) return;
  const int64_t turn = std::max<int64_t>(count / (threads * kTurnsPerThread), 1);
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, threads, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (int64_t begin; (begin = next.fetch_add(turn)) < count;) {
      for (int64_t i = begin; i < std::min(begin + turn, count); ++i) f(i);
    }
  });
}

template <class T>
void align(std::span<Job<T>> jobs) {
  thread_local Workspace workspace;
  Kernels<T>::align(jobs, workspace);
  if (workspace.bytes() > kKeptBytes) workspace = {};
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
        dense_{with_dense_rows(p.log_probs), with_dense_rows(operands.direction),
               with_dense_rows(operands.occupancy)},
        log_probs_(batch_.scores<const T>(dense_[0])),
        direction_(batch_.scores<const T>(dense_[1])),
        occupancy_(batch_.occupancy<const T>(dense_[2])),
        grad_(batch_.entries<const T>(operands.grad)) {}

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
    return gradient_from([&](int64_t i, T weight, Rows<T> out, bool add) {
      Kernels<T>::write_gradient(batch_[i], softmax_term(i), {}, occupancy_[i], weight, out, add);
    });
  }

  Tensor jvp() const {
    std::vector<double> slopes(batch_.size());
    for_each(batch_.size(), score_count(), [&](int64_t i) {
      slopes[i] = std::isfinite(loss_of(i))
                      ? Kernels<T>::directional_derivative(batch_[i], softmax_term(i),
                                                           occupancy_[i], direction_[i])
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
        job.direction = direction_[index(job)];
        job.centre = centre;
        const Rows<const T> weights = occupancy_[index(job)];
        for (int64_t t = 0; t < job.utterance->frames; ++t) {
          *centre++ = Kernels<T>::expectation(*job.utterance, weights[t], job.direction[t]);
        }
      }
      align(jobs);
    });
    return gradient_from([&](int64_t i, T weight, Rows<T> out, bool add) {
      const Rows<const T> factor = p_.stock_gradient ? direction_[i] : Rows<const T>();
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
    for_each(starts.size() - 1, batch_.cells(), [&](int64_t group) {
      c10::SmallVector<Job<T>, 16> jobs;
      for (size_t k = starts[group]; k < starts[group + 1]; ++k) {
        jobs.push_back({list[k], log_probs_[list[k] - &batch_[0]], {}});
      }
      f(std::span(jobs.data(), jobs.size()));
    });
  }

  int64_t index(const Job<T>& job) const { return job.utterance - &batch_[0]; }

  Rows<T> zeroed(const Parts<T>& occupancy, int64_t i) const {
    fill<T>(occupancy[i], 0, batch_.frames() + 1, batch_[i].slots, 0);
    return occupancy[i];
  }

  Rows<const T> softmax_term(int64_t i) const {
    return p_.stock_gradient ? log_probs_[i] : Rows<const T>();
  }
  double score_count() const {
    return double(batch_.size()) * batch_.frames() * shapes_.classes.expect_int();
  }

  // Where a loss is not finite, every derivative is NaN, or zero if zero_infinity drops it.
  T loss_of(int64_t i) const { return *occupancy_[i][batch_.frames()]; }
  bool dropped(T loss) const { return p_.zero_infinity && loss == INFINITY; }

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
    const Tensor sum = empty(p_.log_probs.sym_sizes());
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

    for_each(tables, score_count(), [&](int64_t table) {
      const Rows<T> out = parts[order[table * sharing]];
      for (int64_t k = 0; k < sharing; ++k) {
        const int64_t i = order[table * sharing + k];
        const bool finite = std::isfinite(loss_of(i));
        if (k == 0) fill<T>(out, finite ? batch_[i].frames : 0, batch_.frames(), classes, 0);
        if (finite) {
          write(i, T(*grad_[i].data / batch_.divisor(i)), out, k > 0);
        } else if (!dropped(loss_of(i))) {
          fill<T>(out, 0, batch_[i].frames, classes, NAN);
        }
      }
    });
    return sum;
  }

  const Problem& p_;
  const Shapes& shapes_;
  const Batch batch_;
  const Tensor dense_[3];  // owns what the parts point into
  const Parts<const T> log_probs_, direction_, occupancy_, grad_;
};

// Method takes a Cpu<T>.
template <class Method>
void kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto args = torch::jit::pop(*stack, op.schema().arguments().size());
  const Problem p = Problem::from(args);
  const Operands operands = Operands::from(op.schema(), args);
  const Shapes shapes(p, operands);
  stack->emplace_back(shapes.dtype == at::kFloat ? Method()(Cpu<float>(p, operands, shapes))
                                                 : Method()(Cpu<double>(p, operands, shapes)));
}

TORCH_LIBRARY_IMPL(batchrules, CPU, m) {
  const auto implement = [&]<class Method>(const char* name, Method /*stateless*/) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<kernel<Method>>());
  };
  implement("ctc_loss", [](const auto& cpu) { return cpu.loss(); });
  implement("ctc_loss_occupancy", [](const auto& cpu) { return cpu.occupancy(); });
  implement("ctc_loss_forward", [](const auto& cpu) { return cpu.forward(); });
  implement("ctc_loss_backward", [](const auto& cpu) { return cpu.backward(); });
  implement("ctc_loss_jvp", [](const auto& cpu) { return cpu.jvp(); });
  implement("ctc_loss_hvp", [](const auto& cpu) { return cpu.hvp(); });
}

}  // namespace
}  // namespace batchrules::ctc
