// Runs Python's signal handlers during a long kernel. See kernels/interrupt.h for the kernel's
// side.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace batchrules {

// Runs a parallel_for. If a signal handler raises, as Ctrl-C's does, every thread stops at its next
// check_for_interrupt(), and the handler's exception is thrown from here.
void interruptible_for(int64_t begin, int64_t end, int64_t grain,
                       c10::function_ref<void(int64_t, int64_t)> f);

}  // namespace batchrules
