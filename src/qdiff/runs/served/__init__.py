"""The receipts in the responses of `qdiff serve`, and what those responses show."""
