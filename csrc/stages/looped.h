// The stage for an example that a gradient function runs alone, outside any transform. Its links
// give that example the results that it would have had in a batch.
#pragma once

#include "core/registry.h"

namespace batchrules {

constexpr Stage kLooped{11};  // as in batchrules/_core/chains.py

// Whether a call is for that stage. `looped_example` in batchrules/_core/chains.py sets the flag.
inline bool is_looped_example() {
  return c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Metal);
}

}  // namespace batchrules
