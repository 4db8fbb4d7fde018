"""What the runner asks of whatever computes its requests, and the messages between them."""
