"""Private. One file an operator: its public function, schema and checks."""
