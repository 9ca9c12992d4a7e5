// The C++ links of each op's chain of rules. batchrules/_core/chains.py says what a chain is, puts
// the links of both languages in order, and has them installed.
#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "op_call.h"

namespace batchrules {

// chains.py describes the stages, and gives them the same numbers.
enum class Stage {
  kUser,
  kAutocast,
  kIntercept,
  kEmptyBatch,
  kDecompose,
  kBatch,
  kRandom,
  kOlderVmap,
  kEager,
  kForwardMode,
  kDerivative,
  kLooped,
  kZeroTangent,
};

// A handler replaces the op's arguments on the stack with its results. To decline the call it
// returns false, and the next link then gets the arguments that are on the stack.
using Handler = bool (*)(const c10::OperatorHandle&, Stack&);

// The links that one rule gives to some ops. The functions at the end of plumbing.h make these.
struct Links {
  std::string_view ops;  // names with spaces between; "add.Tensor" is short for "aten::add.Tensor"
  std::vector<Stage> stages;
  Handler handler, in_older_vmap = handler;
};

// Define one Family at the end of a file, to make its links known.
struct Family {
  Family(const char* name, std::initializer_list<Links> links, const char* file = __builtin_FILE());
};

}  // namespace batchrules
