"""One module for each command. They import the library inside `main`, so that `--help` is fast."""
