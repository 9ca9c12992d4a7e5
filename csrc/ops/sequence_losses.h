// What the ops on batches of utterances have in common: threads, and parts of their errors.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <atomic>
#include <string>
#include <vector>

#include "core/interrupt.h"
#include "kernels/interrupt.h"

namespace batchrules {

// Calls f(i) for i in [0, count), on at most `worth` threads, and stops at Ctrl-C. Items differ in
// cost, so each thread takes a few at a time. Timed by `benchmarks/ctc.py threads`.
inline void in_parallel(int64_t count, double worth, c10::function_ref<void(int64_t)> f) {
  constexpr int64_t kTurnsPerThread = 16, kLongestTurn = 16;
  const int64_t threads =
      std::min<double>({double(at::get_num_threads()), double(count), std::max(worth, 1.0)});
  if (threads == 0) return;
  const int64_t turn = std::clamp<int64_t>(count / (threads * kTurnsPerThread), 1, kLongestTurn);
  std::atomic<int64_t> next = 0;
  interruptible_for(0, threads, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (int64_t begin; (begin = next.fetch_add(turn)) < count;) {
      for (int64_t i = begin; i < std::min(begin + turn, count); ++i) f(i);
      check_for_interrupt();
    }
  });
}

// Names element i of a batch of these sizes: " of example 2", or " of example (1, 2)".
inline std::string of_example(int64_t i, c10::IntArrayRef sizes) {
  std::string list;
  for (int64_t d = std::ssize(sizes) - 1; d >= 0; i /= sizes[d--]) {
    list = std::to_string(i % sizes[d]) + (list.empty() ? "" : ", ") + list;
  }
  if (sizes.empty()) return "";
  return " of example " + (sizes.size() == 1 ? list : "(" + list + ")");
}

// The same, where the sizes are vmap's, from the outermost in, and then N. Inside a vmap, an N of 1
// is left out.
inline std::string of_utterance(int64_t i, c10::IntArrayRef sizes) {
  return of_example(i, sizes.slice(0, sizes.size() - (sizes.size() > 1 && sizes.back() == 1)));
}

inline void refuse_third_derivative(const char* loss, bool asked) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !asked, loss,
      ": the third derivative is not implemented.\nIf none is wanted, "
      "detach what requires grad: torch.compile prepares a backward pass for it.");
}

}  // namespace batchrules
