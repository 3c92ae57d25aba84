"""Readers for compiled libraries: ELF, instruction sets, CUDA fatbins and linkage."""
