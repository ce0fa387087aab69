"""Learn a function on the target, and control what is learned: freeze, reset, save, restore."""
