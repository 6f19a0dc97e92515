"""The copy engine: a C extension that stages, converts and hashes host memory on native threads.

It also has the interposer (`interposer.c`), the list of idle blocks (`idle.c`) and the tokens of
arrays (`handler.c`). It uses Python's stable ABI, and needs no CUDA header.
"""
