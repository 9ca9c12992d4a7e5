// The C++ links of each op's chain of rules. batchrules/_core/chains.py says what a chain is, puts
// the links of both languages in order, and has them installed.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <initializer_list>
#include <string_view>
#include <vector>

namespace batchrules {

using Stack = torch::jit::Stack;

// As in chains.py, which describes them. The first stage there, "user", is Python's alone.
enum class Stage {
  kAutocast = 1,
  kIntercept,
  kEmptyBatch,
  kDecompose,
  kBatch,
  kRandom,
  kOlderVmap,
  kEager,
  kForwardMode,
};

// Replaces the op's arguments on the stack with its results. To decline the call it returns false
// and leaves the stack alone; the next link then runs.
using Handler = bool (*)(const c10::OperatorHandle&, Stack&);

struct Link {
  std::string_view ops;  // with spaces between; "add.Tensor" is short for "aten::add.Tensor"
  Stage stage;
  Handler handler;
};

using Links = std::vector<Link>;

// A file's links: define one Family at its end, with the functions at the end of plumbing.h.
struct Family {
  Family(const char* name, std::initializer_list<Links> links, const char* file = __builtin_FILE());
};

// Whether a call is for the forward-mode stage. In stages/forward_mode.cpp.
bool is_forward_mode(const c10::OperatorHandle& op, const Stack& stack, bool only_if_traced);

}  // namespace batchrules
