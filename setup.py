"""Builds the kernel. Everything else is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "featstore.native._kernel",
            sorted(glob("featstore/native/**/*.cpp", recursive=True)),
            depends=sorted(glob("featstore/native/**/*.h", recursive=True)),
            include_dirs=["featstore/native"],
            cxx_std=17,
            # A contracted multiply and add would change the values of stock lilcom chunks.
            extra_compile_args=["-O3", "-ffp-contract=off"],
            # Without a compiler, the lilcom package does the kernel's work.
            optional=True,
        )
    ]
)
