"""`map_chunks`, which overlaps the uploads, work and downloads of an array's chunks."""
