// The list of C++ kernels that the process-wide switch installs and removes.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <initializer_list>

namespace batchrules {

using Stack = torch::jit::Stack;

// Replaces the op's arguments on the stack with its results. To decline the call it returns false
// and leaves the stack alone; the kernel that it replaced then runs.
using Handler = bool (*)(const c10::OperatorHandle&, Stack&);

struct Kernel {
  const char* op;  // "aten::ctc_loss.Tensor"
  c10::DispatchKey key;
  Handler handler;
  bool eager = false;  // changes code outside transforms, so it waits for enable(eager=True)
};

// A file's kernels: define one Family at its end. Kernels of aten ops follow the switch. Those of
// batchrules:: ops stay, as direct calls and exported programs need them with the rules off too.
struct Family {
  Family(const char* name, std::initializer_list<Kernel> kernels);
};

}  // namespace batchrules
