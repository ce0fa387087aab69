"""What every certificate of a plant is made of: assumptions, channels, sectors and the claim."""
