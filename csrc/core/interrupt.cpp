#include "interrupt.h"

#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

#include "kernels/interrupt.h"
#include "op_call.h"
#include "parallel.h"

namespace batchrules {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr auto kBetweenChecks = 100ms;

std::atomic<pthread_t> main_thread{};  // the only thread that runs Python's signal handlers

bool on_main_thread() { return pthread_equal(pthread_self(), main_thread); }

struct Stopped {};

// The state that the threads of one loop share.
struct Loop {
  const Clock::time_point start = Clock::now();
  Clock::time_point next_check = start + kBetweenChecks;
  std::atomic<int> working = 0;
  std::atomic<bool> stopped = false;
  std::exception_ptr reason;

  void run_handlers_if_due() {
    if (stopped || !on_main_thread() || Clock::now() < next_check) return;
    try {
      call_python("_batchrules::run_signal_handlers");
    } catch (...) {
      reason = std::current_exception();
      stopped = true;
    }
    next_check = Clock::now() + kBetweenChecks;
  }

  // The main thread may finish its share first, and must go on listening for the others.
  void wait_for_the_others() {
    while (working > 0) {
      run_handlers_if_due();
      if (Clock::now() < start + kBetweenChecks) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(1ms);
      }
    }
  }
};

thread_local Loop* current = nullptr;

}  // namespace

void check_for_interrupt() {
  if (!current) return;
  current->run_handlers_if_due();
  if (current->stopped) throw Stopped();
}

void interruptible_for(int64_t begin, int64_t end, int64_t grain,
                       c10::function_ref<void(int64_t, int64_t)> f) {
  Loop loop;
  parallel_for(begin, end, grain, [&](int64_t first, int64_t last) {
    try {
      ++loop.working;
      const auto done = c10::make_scope_exit([&, outer = std::exchange(current, &loop)] {
        current = outer;
        --loop.working;
      });
      f(first, last);
    } catch (const Stopped&) {
      return;
    }
    if (on_main_thread()) loop.wait_for_the_others();
  });
  if (loop.reason) std::rethrow_exception(loop.reason);
}

// batchrules/_core/interrupts.py calls this, once it has defined the op.
extern "C" C10_EXPORT void batchrules_set_main_thread(pthread_t thread) { main_thread = thread; }

}  // namespace batchrules
