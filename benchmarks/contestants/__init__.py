"""One module for each system under test. Every measure checks what it computed."""
