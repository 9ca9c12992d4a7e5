// Divides the passes of kernels/ctc/logits.h among threads, for the ops that take logits.
#pragma once

#include <ATen/EmptyTensor.h>

#include <numeric>

#include "batch.h"
#include "core/tensor_memory.h"
#include "kernels/ctc/logits.h"
#include "ops/sequence/threads.h"

namespace batchrules::ctc {

// The scores that the recursion reads for each utterance.
template <class T>
struct Scores {
  Parts<const T> log_probs, direction;
  std::vector<Utterance> utterances;  // empty if the columns are the call's classes
  std::vector<int64_t> labels;        // this and the next own what the others point into
  Tensor tables;
};

template <class T>
class Logits {
  using Kernel = LogitKernels<T>;

 public:
  // `direction` may be undefined.
  Logits(const Batch& batch, const Tensor& logits, const Tensor& direction)
      : batch_(batch),
        classes_(logits.size(-1)),
        logits_(tables(logits)),
        direction_(tables(direction)) {}

  // A pass for each utterance has a fixed cost, which a short one does not repay. For those it is
  // quicker to take log_softmax() of all rows, and go on as from log-probabilities.
  static bool are_short(const Batch& batch, const Tensor& logits) {
    return batch.frames() <= kMostShortFrames &&
           batch.frames() * logits.size(-1) <= kMostShortLogits && logits.stride(-1) == 1 &&
           logits.is_non_overlapping_and_dense();
  }

  // Takes the log-softmax of logits that are_short(). The result has their strides.
  static Tensor log_softmax(const Tensor& logits) {
    const Tensor result = with_huge_pages(at::detail::empty_strided_cpu(
        logits.sizes(), logits.strides(), c10::CppTypeToScalarType<T>::value));
    const int64_t classes = logits.size(-1), rows = logits.numel() / classes;
    const int64_t length = kLogitsPerTask / classes + 1, tasks = (rows + length - 1) / length;
    const Table table{const_cast<void*>(logits.const_data_ptr()), sequence::format_of(logits),
                      classes, 1};
    const typename Kernel::Reader reader{nullptr, {result.mutable_data_ptr<T>(), classes}, {}};
    sequence::in_parallel(tasks, tasks, [&](int64_t task) {
      const int64_t begin = task * length;
      Kernel::read({table, {}, classes, begin, std::min(begin + length, rows)}, {&reader, 1});
    });
    return result;
  }

  // Computes the log-softmax if it is wanted, and its derivative along the direction if there is
  // one.
  Scores<T> normalise(bool want_log_probs) const {
    Scores<T> result;
    result.log_probs.resize(batch_.size());
    result.direction.resize(batch_.size());
    if (batch_.size() == 0 || batch_.frames() == 0) return result;
    const Groups groups = group(logits_);
    const double read = std::accumulate(groups.frames.begin(), groups.frames.end(), 0.0) * classes_;
    sequence::check_limit("ctc_loss", "log_probs", read, "logits within input_lengths",
                          sequence::kMostLogits, "Split the recording or the batch.");
    int64_t longest = 0, labels = 0;
    for (int64_t i = 0; i < batch_.size(); ++i) {
      longest = std::max(longest, batch_[i].length);
      labels += batch_[i].length;
    }
    // Either each group has a table of all classes, or each utterance one of its own labels.
    const bool whole = batch_[0].slot_per_class() ||
                       groups.size() * classes_ <= kCostOfPicking * (labels + batch_.size());
    const int64_t count = whole ? groups.size() : batch_.size();
    const int64_t width = whole ? classes_ : longest + 1, size = batch_.frames() * width;
    const bool want_tangent = direction_[0].data;
    result.tables = with_huge_pages(at::detail::empty_cpu(
        {want_log_probs + want_tangent, count, size}, c10::CppTypeToScalarType<T>::value));

    T* const first = result.tables.template mutable_data_ptr<T>();
    T* const second = first + want_log_probs * count * size;
    std::vector<typename Kernel::Reader> readers(count);
    for (int64_t g = 0; g < groups.size(); ++g) {
      for (int64_t k = groups.starts[g]; k < groups.starts[g + 1]; ++k) {
        const int64_t i = groups.order[k], table = whole ? g : k;
        readers[table] = {whole ? nullptr : &batch_[i],
                          {want_log_probs ? first + table * size : nullptr, width},
                          {want_tangent ? second + table * size : nullptr, width}};
        result.log_probs[i] = {readers[table].log_probs.data, width};
        result.direction[i] = {readers[table].tangent.data, width};
      }
    }
    if (!whole) relabel(result, labels);

    for_each_stretch(groups, [&](int64_t g, Stretch stretch) {
      stretch.end = std::min(stretch.end, groups.frames[g]);
      const std::span<const typename Kernel::Reader> all(readers);
      Kernel::read(stretch, whole ? all.subspan(g, 1) : groups.part(all, g));
    });
    return result;
  }

  // Fills `out`, which is shaped as the logits. Utterances that share their rows of it add up.
  void write_gradient(const Tensor& out,
                      c10::function_ref<typename Kernel::Term(int64_t)> term_of) const {
    const std::vector<Table> parts = tables(out);
    const Groups groups = group(parts);
    std::vector<typename Kernel::Term> terms;
    terms.reserve(batch_.size());
    for (const int64_t i : groups.order) terms.push_back(term_of(i));
    for_each_stretch(groups, [&](int64_t g, Stretch stretch) {
      Kernel::write_gradient(stretch, groups.part(std::span(std::as_const(terms)), g),
                             parts[groups.order[groups.starts[g]]]);
    });
  }

 private:
  // The cost of picking one label's logit, in logits that lie side by side. This and the other
  // thresholds are timed by `benchmarks/ctc_logits.py`.
  static constexpr int64_t kCostOfPicking = 4;
  // An utterance is short if it has at most this many frames and logits.
  static constexpr int64_t kMostShortFrames = 16, kMostShortLogits = 256;
  // About this many logits make one task, which repays waking another thread.
  static constexpr int64_t kLogitsPerTask = 1 << 15, kFewestFramesPerTask = 16;
  // Where a frame's utterances lie side by side, a task takes few frames, so that the next task
  // finds its rows in the cache.
  static constexpr int64_t kLogitsPerInterleavedTask = 512;

  // Utterances that share their rows, as hypotheses do.
  struct Groups {
    std::vector<int64_t> order;   // the utterances, with each group's side by side
    std::vector<int64_t> starts;  // where each group starts in `order`, and then the end
    std::vector<int64_t> frames;  // the frames of each group's longest utterance

    int64_t size() const { return frames.size(); }

    template <class Span>
    Span part(Span all, int64_t g) const {
      return all.subspan(starts[g], starts[g + 1] - starts[g]);
    }
  };

  std::vector<Table> tables(const Tensor& tensor) const {
    std::vector<Table> result(batch_.size());
    if (!tensor.defined() || tensor.numel() == 0) return result;
    const Parts<char> parts = batch_.scores<char>(tensor);
    const Table common{nullptr, sequence::format_of(tensor), parts.empty() ? 0 : parts[0].stride,
                       tensor.stride(-1)};
    for (int64_t i = 0; i < batch_.size(); ++i) (result[i] = common).data = parts[i].data;
    return result;
  }

  // Groups the utterances that have the same part of `shared` and of the direction.
  Groups group(const std::vector<Table>& shared) const {
    const auto key = [&](int64_t i) {
      return std::pair(uintptr_t(shared[i].data), uintptr_t(direction_[i].data));
    };
    Groups groups;
    groups.order.resize(batch_.size());
    std::iota(groups.order.begin(), groups.order.end(), 0);
    const auto before = [&](int64_t a, int64_t b) { return key(a) < key(b); };
    if (!std::is_sorted(groups.order.begin(), groups.order.end(), before)) {
      std::stable_sort(groups.order.begin(), groups.order.end(), before);
    }
    for (int64_t k = 0; k < batch_.size(); ++k) {
      const int64_t i = groups.order[k];
      if (k == 0 || before(groups.order[k - 1], i)) {
        groups.starts.push_back(k);
        groups.frames.push_back(0);
      }
      groups.frames.back() = std::max(groups.frames.back(), batch_[i].frames);
    }
    groups.starts.push_back(batch_.size());
    return groups;
  }

  // Calls f(group, stretch) over all frames, the padded ones too, in the order of memory.
  void for_each_stretch(const Groups& groups, c10::function_ref<void(int64_t, Stretch)> f) const {
    const int64_t frames = batch_.frames(), count = groups.size();
    const bool interleaved = count > 1 && logits_[0].frame_stride > classes_;
    const int64_t length =
        std::max((interleaved ? kLogitsPerInterleavedTask : kLogitsPerTask) / classes_,
                 kFewestFramesPerTask);
    const int64_t each = (frames + length - 1) / length;
    const double work = double(frames) * (count * classes_ + batch_.size());
    sequence::in_parallel(count * each, work / kLogitsPerTask, [&](int64_t task) {
      const int64_t g = interleaved ? task % count : task / each;
      const int64_t begin = (interleaved ? task / count : task % each) * length;
      const int64_t i = groups.order[groups.starts[g]];
      f(g, {logits_[i], direction_[i], classes_, begin, std::min(begin + length, frames)});
    });
  }

  // Makes each label the number of its own column. A repeat keeps the label before it, which is how
  // the recursion knows it.
  void relabel(Scores<T>& scores, int64_t count) const {
    scores.utterances.assign(&batch_[0], &batch_[0] + batch_.size());
    scores.labels.resize(count);
    int64_t* labels = scores.labels.data();
    for (Utterance& u : scores.utterances) {
      for (int64_t s = 0; s < u.length; ++s) {
        labels[s] = s > 0 && u.labels[s] == u.labels[s - 1] ? labels[s - 1] : s;
      }
      u.labels = labels;
      u.blank = u.length;
      u.classes = u.length + 1;
      labels += u.length;
    }
  }

  const Batch& batch_;
  const int64_t classes_;
  const std::vector<Table> logits_, direction_;
};

}  // namespace batchrules::ctc
