// Hides what differs between versions of torch, as batchrules/_core/versions.py does for Python.
#pragma once

#include <c10/util/intrusive_ptr.h>
#include <torch/headeronly/version.h>

#include <memory>
#include <type_traits>
#include <utility>

// In a list of ops, wrap this around the names that older versions lack.
#if TORCH_VERSION_MINOR >= 16
#define BATCHRULES_SINCE_2_16(ops) ops
#else
#define BATCHRULES_SINCE_2_16(ops)
#endif

namespace batchrules {

// Makes an autograd node, in the kind of pointer that this torch holds nodes by.
template <class Node, class... Args>
auto make_node(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Args>(args)...);
  } else {
    // torch::autograd::deleteNode frees a long chain of nodes without overflowing the stack.
    return std::shared_ptr<Node>(new Node(std::forward<Args>(args)...),
                                 [](Node* node) { deleteNode(node); });
  }
}

}  // namespace batchrules
