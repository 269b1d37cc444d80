"""What a call asks for: shapes, operands, settings and their checks."""
