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
            cxx_std=17,
            extra_compile_args=[
                "-O3",
                # A contracted multiply and add would change the values of stock lilcom chunks.
                "-ffp-contract=off",
                # This comes before every -I, and Python has a codecs.h too.
                "-iquotefeatstore/native",
            ],
            # Without a compiler, the lilcom package does the kernel's work.
            optional=True,
        )
    ]
)
