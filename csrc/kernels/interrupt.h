// Lets Ctrl-C stop a long kernel.
#pragma once

#include <cstdint>

namespace batchrules {

// Throws if the call is to stop. It reads the clock, so an inner loop should not call it each time.
// Defined in core/interrupt.cpp; it does nothing outside that file's interruptible_for.
void check_for_interrupt();

// For a loop over frames, each of which takes under a millisecond.
inline void check_for_interrupt_at(int64_t frame) {
  if (frame % 256 == 0) [[unlikely]] {
    check_for_interrupt();
  }
}

}  // namespace batchrules
