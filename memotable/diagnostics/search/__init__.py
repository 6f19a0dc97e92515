"""The steps of `holders.find_holders`, in the order in which it takes them:

1. `roots.py` lists the program's variables, reading frames through `frames.py`.
2. `walk.py` walks the heap from them. It numbers each object, and such a number is a *node*.
   `unreached.py` then finds what no variable leads to. `views.py` describes NumPy's arrays.
3. `allocations.py` merges the arrays that share memory.
4. `grouping.py` picks the holder that each array counts under, and `totals.py` adds them up.
   `members.py` opens a holder to its largest members. Both work on `tree.py`.
5. `sharing.py` finds who else holds the same memory, from the walk's `references.py`.
   `opening.py` asks it and `members.py` about each of the largest holders.
6. `paths.py` spells the path to each holder, with one reference at a time from `steps.py`.

`addresses.py` has the vectorized sets and maps that keep the walk fast.
"""
