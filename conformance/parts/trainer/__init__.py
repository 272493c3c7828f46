"""The part `trainer`. Each module imports only those that are listed below it.

clauses/     the requirements, each with its pinned cases
judge        runs a case stage by stage, and says which comparisons are made
loss_scale   runs the cases of `trainer.loss-scale`, which take thousands of steps
comparisons  compares the weights with plain PyTorch's, with the other ranks' and with the unbroken run's
fallback     picks another optimizer if the library does not offer the case's
side         calls the implementation's trainer
plain        trains the same model with plain PyTorch in one process. The clauses call this "the judge"
baseline     measures how far round-off may take a correct run from that one
record       the weights and loss scales that a trainer has shown
damage       damages the files of a checkpoint
recipes      the optimizer, scheduler and loss of a case
batches      its micro-batches
models       its model
timeline     its steps, saves and resumes, in order
cases        a case, as plain data
"""
