"""Delimited text and spreadsheets: bytes to lines, lines to cells, cells to typed columns."""
