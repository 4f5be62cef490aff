"""What runs inside the sandbox. The trainer never imports these modules."""
