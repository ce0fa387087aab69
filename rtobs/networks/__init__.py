"""The one residual network that observers, controllers and learned weights share."""
