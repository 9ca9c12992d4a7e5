#include "parallel.h"

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>

namespace batchrules {
namespace {

struct Work {
  c10::function_ref<void(int64_t, int64_t)> f;
  std::atomic<bool> failed = false;
  std::exception_ptr first_error = nullptr;
};

// Torch's C interface would reduce an exception to a status, so it is carried around that.
void run_part(int64_t begin, int64_t end, void* context) {
  Work& work = *static_cast<Work*>(context);
  try {
    work.f(begin, end);
  } catch (...) {
    if (!work.failed.exchange(true)) work.first_error = std::current_exception();
  }
}

}  // namespace

void parallel_for(int64_t begin, int64_t end, int64_t grain,
                  c10::function_ref<void(int64_t, int64_t)> f) {
  Work work{f};
  const auto status = torch_parallel_for(begin, end, grain, run_part, &work);
  if (work.first_error) std::rethrow_exception(work.first_error);
  TORCH_CHECK(status == AOTI_TORCH_SUCCESS, "batchrules: torch could not run a parallel loop");
}

}  // namespace batchrules
