"""`python -m txnflow`, the form that torchrun needs."""

from txnflow.cli.main import main

if __name__ == "__main__":
    main()
