"""The passes that learn a design's levels, transforms and centres from the rows."""
