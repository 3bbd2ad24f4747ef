"""Builds the kernel. Everything else is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "featstore.codecs._kernel",
            sorted(glob("featstore/codecs/native/*.cpp")),
            depends=sorted(glob("featstore/codecs/native/*.h")),
            cxx_std=17,
            # A contracted multiply and add would change the values of stock lilcom chunks.
            extra_compile_args=["-O3", "-ffp-contract=off"],
            # Without a compiler, the lilcom package does the kernel's work.
            optional=True,
        )
    ]
)
