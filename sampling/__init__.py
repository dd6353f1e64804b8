"""From logits to tokens: sampling parameters, the batch and tables that they are applied with, and the pipeline."""
