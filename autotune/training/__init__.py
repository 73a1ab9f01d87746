"""What runs inside one rank."""
