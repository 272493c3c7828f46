"""The one training loop, and what goes into it. The parts and the checks share them."""
