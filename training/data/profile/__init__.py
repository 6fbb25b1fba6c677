"""`txnflow init`: what a table's columns hold, the roles they suggest, and the config that says so."""
