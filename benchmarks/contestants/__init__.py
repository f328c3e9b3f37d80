"""The scripts that run each system under test for the harness. Every measurement checks the result that it computed."""
