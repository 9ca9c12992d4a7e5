// Shares a loop among torch's threads.
#pragma once

#include <ATen/Parallel.h>  // for at::get_num_threads
#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace batchrules {

// Use this in place of at::parallel_for, which is serial here: the library is built without OpenMP,
// so that a compiler with a runtime of its own, as clang has, starts no second pool of threads.
void parallel_for(int64_t begin, int64_t end, int64_t grain,
                  c10::function_ref<void(int64_t, int64_t)> f);

}  // namespace batchrules
