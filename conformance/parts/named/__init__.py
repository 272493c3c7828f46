"""The part `named_optimizer`. Each module imports only those that are listed below it.

clauses/        the requirements, each with its pinned cases
judge           runs the operations of a case in order
sharded_tensors runs the cases with `ShardedTensor` state, which have no operations
operations/     what each operation calls, and what it compares
comparisons     compares state, groups and checkpoints
pair            the implementation's optimizer beside the plain `torch.optim` one
side            one of those two, with its parameters
cases           a case, as plain data
"""
