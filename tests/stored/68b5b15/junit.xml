<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="torchcert torch" tests="6" failures="4" errors="0" skipped="1">
    <testcase classname="named_optimizer" name="named.step" time="0.041" />
    <testcase classname="named_optimizer" name="named.tied" time="0.078">
      <skipped message="known failure: A parameter under two names is stepped twice." />
    </testcase>
    <testcase classname="named_optimizer" name="named.shards.layout" time="0.312">
      <failure type="mismatch" message="a checkpoint with other shards (swap) was accepted, and must be refused">named.shards.layout (strict)
  requires: Refuses shards of other offsets or sizes, and dense for sharded or the reverse (`ValueError`).
  found:    mismatch on rank 0 of 2: a checkpoint with other shards (swap) was accepted, and must be refused
  case:     {'variant': 'swap'}</failure>
    </testcase>
    <testcase classname="functional" name="functional.defaults" time="0.198">
      <failure type="mismatch" message="step 1: parameter 0 at [3]: expected 0.018434641882777214, got 0.024829065427184105 (off by 0.00639, tolerance 3.14e-08)">functional.defaults (strict)
  requires: Defaults are those of `torch.optim`.
  found:    mismatch: step 1: parameter 0 at [3]: expected 0.018434641882777214, got 0.024829065427184105 (off by 0.00639, tolerance 3.14e-08)
  case:     {'algorithm': 'SGD', 'lr': None, 'weights': [{'dtype': 'float32'}], 'steps': 1}</failure>
    </testcase>
    <testcase classname="replicate" name="replicate.slice" time="0.286">
      <failure type="error" message="AttributeError: 'Sequential' object has no attribute '_modules'">replicate.slice (strict)
  requires: A replicated `Sequential` or `ModuleList` can be sliced.
  found:    error on rank 0 of 2: AttributeError: 'Sequential' object has no attribute '_modules'
  where:    conformance/execution.py:24 in check
              CLAUSES[clause_id].check(subject, feature.narrowed(subject, clause_id, case))
            conformance/replicate/interface.py:196 in slicing
              expect.that(list(piece) == children[cut], f"module[{cut}] holds {list(piece)}, not {children[cut]}")
            torch/nn/modules/container.py:242 in __iter__
              return iter(self._modules.values())
            torch/nn/modules/module.py:1967 in __getattr__
              raise AttributeError(
  case:     {'blocks': [], 'passes': [], 'variant': 'Sequential'}</failure>
    </testcase>
    <testcase classname="replicate" name="replicate.buffers" time="0.414">
      <failure type="mismatch" message="step 1: the buffer blocks.b1.inner.running_mean at [0]: expected 0.8467778563499451, got 1.202578067779541 (off by 0.356, tolerance 0)">replicate.buffers (strict)
  requires: Buffers of every kind are synchronised when DDP does so, under the same options.
  found:    mismatch on rank 1 of 2: step 1: the buffer blocks.b1.inner.running_mean at [0]: expected 0.8467778563499451, got 1.202578067779541 (off by 0.356, tolerance 0)
  case:     {'blocks': [{'kind': 'batch-norm'}], 'passes': [{'mode': 'train'}]}</failure>
    </testcase>
  </testsuite>
</testsuites>