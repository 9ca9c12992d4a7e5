// A call's CPU tensors as a list of utterances, with their labels and lengths checked.
#pragma once

#include <ATen/core/Reduction.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/ctc/kernel.h"
#include "ops.h"
#include "ops/sequence/checks.h"

namespace batchrules::ctc {

template <class T>
using Parts = std::vector<Rows<T>>;

class Batch {
 public:
  Batch(const Problem& p, const Shapes& shapes)
      : vmap_(C10_AS_INTARRAYREF_SLOW(shapes.vmap)),
        frames_(shapes.frames.expect_int()),
        per_call_(shapes.utterances.expect_int()),
        batched_(shapes.batched),
        mean_(p.reduction == at::Reduction::Mean),
        calls_(c10::multiply_integers(vmap_)) {
    const int64_t classes = shapes.classes.expect_int(), width = p.targets.size(-1);
    TORCH_CHECK(classes <= INT32_MAX, "ctc_loss: log_probs has more than 2^31 - 1 classes");
    check_size(p);
    targets_ = sequence::longs(p.targets);
    const Tensor input_lengths = sequence::longs(p.input_lengths);
    const Tensor target_lengths = sequence::longs(p.target_lengths);
    utterances_.reserve(calls_ * per_call_);

    sequence::ValueChecks checks{"ctc_loss", vmap_};
    checks.sizes.push_back(per_call_);
    const int64_t slots = shapes.slots.expect_int();
    for (int64_t call = 0; call < calls_ && per_call_ > 0; ++call) {
      const auto start = [&](const Tensor& tensor) {
        return tensor.const_data_ptr<int64_t>() + sequence::offset_of(call, vmap_, tensor);
      };
      const int64_t *labels = start(targets_), *frames = start(input_lengths),
                    *lengths = start(target_lengths);
      int64_t total = 0;
      for (int64_t n = 0; n < per_call_; ++n) {
        checks.check_lengths(size() + n, frames[n], frames_, lengths[n], width);
        total += lengths[n];
      }
      // The targets of (T, C) scores may be padded: that is the natural per-sample call.
      TORCH_CHECK(!shapes.concatenated || !batched_ || total == width,
                  "ctc_loss: 1-D targets are concatenated, but target_lengths",
                  sequence::of_element(call, vmap_), " add up to ", total, " and there are ", width,
                  " targets.\nPass padded targets with shape (N, S).");
      for (int64_t n = 0; n < per_call_; ++n) {
        const Utterance u{labels, lengths[n], frames[n], classes, p.blank, slots};
        checks.check_labels(size(), labels, u.length, classes);
        utterances_.push_back(u);
        labels += shapes.concatenated ? u.length : width;
        cells_ += double(u.frames) * (u.length + 1);
      }
    }
  }

  // Utterance i is number i % per_call() of vmap's call number i / per_call().
  const Utterance& operator[](int64_t i) const { return utterances_[i]; }
  int64_t size() const { return utterances_.size(); }
  int64_t per_call() const { return per_call_; }
  int64_t frames() const { return frames_; }
  double cells() const { return cells_; }

  // The reduction divides an utterance's loss by this.
  double divisor(int64_t i) const {
    return mean_ ? double(per_call_) * std::max<int64_t>(utterances_[i].length, 1) : 1;
  }

  std::vector<const Utterance*> longest_first() const {
    std::vector<const Utterance*> list;
    for (const Utterance& u : utterances_) list.push_back(&u);
    std::ranges::stable_sort(list, std::greater(),
                             [](const Utterance* u) { return std::pair(u->length, u->frames); });
    return list;
  }

  // Returns each utterance's part of a tensor shaped as log_probs. With char for T it takes any
  // dtype, and the strides still count elements.
  template <class T>
  Parts<T> scores(const Tensor& tensor) const {
    return parts<T>(tensor, /*frame_dim=*/0, /*utterance_dim=*/batched_ ? 1 : -1);
  }

  template <class T>
  Parts<T> occupancy(const Tensor& tensor) const {
    return parts<T>(tensor, /*frame_dim=*/1, /*utterance_dim=*/0);
  }

  // Returns each utterance's entry in a tensor shaped as the loss.
  template <class T>
  Parts<T> entries(const Tensor& tensor) const {
    const bool reduced = tensor.dim() == std::ssize(vmap_);
    return parts<T>(tensor, /*frame_dim=*/-1, /*utterance_dim=*/reduced ? -1 : 0);
  }

 private:
  void check_size(const Problem& p) const {
    const double count =
        std::accumulate(vmap_.begin(), vmap_.end(), double(per_call_), std::multiplies());
    sequence::check_entries("ctc_loss", count, p.targets);
    sequence::check_cells("ctc_loss", count, vmap_.size(), p.input_lengths, frames_,
                          p.target_lengths, p.targets.size(-1));
  }

  // The dims count from the first after vmap's; -1 means that there is none.
  template <class T>
  Parts<T> parts(const Tensor& tensor, int frame_dim, int utterance_dim) const {
    if (!tensor.defined() || tensor.numel() == 0) return Parts<T>(size());
    const auto stride = [&](int dim) { return dim < 0 ? 0 : tensor.stride(vmap_.size() + dim); };
    const int64_t frame_stride = stride(frame_dim), utterance_stride = stride(utterance_dim);
    // Only tensors that we have just allocated are written to.
    T* const data = static_cast<T*>(const_cast<void*>(tensor.const_data_ptr()));
    const int64_t scale = tensor.element_size() / sizeof(T);
    Parts<T> result;
    result.reserve(size());
    for (int64_t call = 0; call < calls_; ++call) {
      const int64_t offset = sequence::offset_of(call, vmap_, tensor);
      for (int64_t n = 0; n < per_call_; ++n) {
        result.push_back({data + (offset + n * utterance_stride) * scale, frame_stride});
      }
    }
    return result;
  }

  const c10::DimVector vmap_;
  const int64_t frames_, per_call_;
  const bool batched_, mean_;
  const int64_t calls_;
  Tensor targets_;
  double cells_ = 0;
  std::vector<Utterance> utterances_;
};

}  // namespace batchrules::ctc
