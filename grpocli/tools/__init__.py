"""Tools and Gym-style environments: what the model may call, how it writes a call, and what comes back."""
