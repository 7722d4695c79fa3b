"""Exact, batched, differentiable linear SVMs.

`module` converts features and labels to a batch of dual problems, and `problem` defines those and
their certificate of optimality. `solver` runs these stages:

1. Douglas-Rachford splitting guesses the support vectors, by cheap first-order steps.
2. `active_set` corrects that guess, with the exact solution that `kkt` computes for each.
3. `interior` solves the few problems that remain.

`kkt.attach_gradient` then differentiates the solution.
"""

from torchface.learn.svm.module import LinearSVM, Loss, fit_nested_svms, fit_svms

__all__ = ["LinearSVM", "Loss", "fit_nested_svms", "fit_svms"]
