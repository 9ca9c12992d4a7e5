// A gate takes calls past a link. It keeps a stage to the calls that it is for, and spares a call
// the fixed cost of a Python rule, which is tens of microseconds or more.
#pragma once

#include <initializer_list>
#include <string_view>
#include <utility>

#include "op_call.h"

namespace batchrules {

using CallTest = bool (*)(const OpCall&);

// Define one of these to give Python's tables some tests that they can name in `stock_fails`.
struct CallTests {
  CallTests(std::initializer_list<std::pair<const std::string_view, CallTest>> tests);

  // Returns null for an empty name, and throws for an unknown one.
  static CallTest find(std::string_view name);
};

// The conditions that a call must meet. batchrules/_core/slots.py mirrors and describes them.
struct Gate {
  // `test` is the one that `stock_fails` names.
  bool admits(const OpCall& call, CallTest test) const;

  bool looped, forward_mode, traced, vmapped, skips_plain_calls;
  int64_t taken;
  uint64_t any_of;
  int64_t min_elements;
  const char* stock_fails;
};

}  // namespace batchrules
