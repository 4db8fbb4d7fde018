"""What is made from committed rows: the summary, card, report and responses, and their upload."""
