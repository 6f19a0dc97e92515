"""`map_chunks`, which overlaps the uploads, work and downloads of an array's chunks.

Start with `_Pipeline.run` in `pipeline.py`. Chunks take turns on the streams of `slots.py`.
"""
