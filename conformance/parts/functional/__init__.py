"""The part `functional`. Each module imports only those that are listed below it.

clauses/        the requirements, each with its pinned cases
judge           runs the operations of a case in order, and compares the weights
operations/     what each operation calls, and what it compares
side            the implementation's optimizer, with its parameters
history         the weights that `torch.optim` has after each step, and the tolerance
gradients       the gradients of each step
options         the options that `torch.optim` has, and the values that it refuses
cases           a case, as plain data
"""
