"""The drivers of the papers' tables. They train and score; the models live elsewhere."""
