"""What every optimizer does: it reads its groups, checks its tensors, and runs its rule's passes."""
