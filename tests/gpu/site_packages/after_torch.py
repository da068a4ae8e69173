"""Call functions once torch has been imported, without importing it in every process."""

import sys
from importlib.machinery import PathFinder

_callbacks = []


def after_torch(callback):
    _callbacks.append(callback)


class _Finder:
    """An import hook that finds torch as Python would, and adds the callbacks to its loader."""

    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_call_back(module):
                execute(module)
                for callback in _callbacks:
                    callback()

            spec.loader.exec_module = execute_and_call_back
        return spec


sys.meta_path.insert(0, _Finder())
