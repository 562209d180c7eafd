"""What every layer uses: errors, keywords, display, levels and the numeric settings."""
