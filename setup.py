"""Ships the start-up hook. Everything else is in pyproject.toml."""

import os

from setuptools import setup
from setuptools.command.build_py import build_py

HOOK = "ds_gradfix_startup.pth"


class BuildWithStartupHook(build_py):
    """Puts the .pth file at the top of site-packages, which `data_files` cannot do in an editable install."""

    def run(self):
        super().run()
        target = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(target)
        self.copy_file(HOOK, os.path.join(target, HOOK))


setup(cmdclass={"build_py": BuildWithStartupHook})
