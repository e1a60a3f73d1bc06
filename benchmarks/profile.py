"""The targets of `kg.profile`, beside Nsight Compute. Run it on a GPU. They are in profile_targets.py.

This file hides the standard library's `profile` from every script in this folder, and torch imports that.
"""

import runpy
import sysconfig

if __name__ == "__main__":
    runpy.run_module("profile_targets", run_name="__main__", alter_sys=True)
else:
    globals().update(runpy.run_path(f"{sysconfig.get_path('stdlib')}/profile.py", run_name=__name__))
