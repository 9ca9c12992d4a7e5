// Divides the work of CTC and of the transducer among threads.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <atomic>

#include "core/interrupt.h"
#include "kernels/interrupt.h"

namespace batchrules::sequence {

// Calls f(i) for i in [0, count), on at most `worth` threads, and stops at Ctrl-C. Items differ in
// cost, so each thread takes a few at a time. `benchmarks/ctc.py threads` times this.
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

}  // namespace batchrules::sequence
