"""The only code that reads the machine, the environment and the Hub."""
