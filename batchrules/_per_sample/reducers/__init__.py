"""What each gradient function makes of the gradients.

A reducer takes a group's `Gradients` and returns tensors with a row for each example, which
`Run.over` stacks in the batch's order. It keeps for itself what it adds up over the examples.
"""
