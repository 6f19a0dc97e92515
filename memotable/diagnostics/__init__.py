"""The report: what is on the device, and who keeps it there.

Start at `report.py`, the public class, and `gather.py`, which collects its data as plain dicts:

- `accounts.py` splits each device's used bytes, and `inventory.py` lists other libraries' caches.
- `holders.py` searches the heap for what keeps arrays alive, and `blame.py` makes rows of that,
  with `remedies.py`.
- `traffic.py` counts the hook's copies by call site.

`text.py`, `html.py`, `timeline.py` and `transfers.py` render the data, with the wording in
`summary.py`. `growth.py` compares two reports, and `leftovers.py` writes `reclaim`'s advice.
"""
