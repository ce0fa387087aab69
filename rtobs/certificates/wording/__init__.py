"""The sentences of every certificate. Each module words the figures of one kind of proof."""
