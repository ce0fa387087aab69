"""Learn a model's tables and networks from logs, before its noise levels are tuned."""
