"""The parts of `leanstep run`.

`supervisor` runs the command with `startup/sitecustomize.py` on its path. In each Python process, that file
waits for bitsandbytes or transformers' Trainer to be imported, and then calls `bnb_hook` or `trainer_hook`.
"""
