"""leanstep in other libraries' trainers. The public modules are `transformers` and `axolotl`."""
