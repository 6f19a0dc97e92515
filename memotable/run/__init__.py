"""The `memotable` command, and the processes of one `memotable run`."""
