"""The coordinator's clients. `requests` says what to ask and `connection` gets it answered; the agents only wait."""
