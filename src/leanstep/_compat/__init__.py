"""Everything private that we rely on in torch and CPython. tests/test_compat.py has a test for each."""
