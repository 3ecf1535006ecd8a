"""Locking what each source package is built with: its compilers and its build requirements."""
