"""Running out of device memory: preventing it where a collection would, or else explaining it.

- `looks.py` finds the moments at which it is safe to act, and `pools.py` reads how much room each
  library has. `relief.py` has the rules. `cycles.py` names the garbage, for `totals.py`.
- `hook/uncaught.py` sees the errors that end a program, and `failure.py` recognizes those of a full
  device. `causes.py` weighs what could be behind one, and `explanation.py` writes the answer.
"""
