"""What every part needs: argument checks, optional imports and safe file writes."""
