"""GRAD2, and the Jacobian-vector product that it needs."""
