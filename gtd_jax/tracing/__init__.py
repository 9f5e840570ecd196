"""Working with JAX's tracing: types, flags, dtypes, jaxprs and derivatives."""
