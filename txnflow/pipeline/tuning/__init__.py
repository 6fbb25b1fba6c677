"""`txnflow tune`: a search for better settings on validation, whose trials run as a study's do."""
