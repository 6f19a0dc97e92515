"""`memotable run` puts this folder on PYTHONPATH, so every Python of the run starts with this file.

That may be any version, with no memotable, so this file keeps to syntax that Python 2 can read.
"""

import os
import sys

if sys.hexversion >= 0x03070000:
    __import__("_memotable_pythonpath").hide_folder()
    __import__("_memotable_startup").start(
        __import__("_memotable_imports").OurImports, __import__("_memotable_interposer").start
    )

# Step aside for the sitecustomize that this one hides. If there is none, `site` expects the error.
_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_this_module = sys.modules.pop(__name__)
__import__(__name__)
