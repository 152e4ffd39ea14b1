"""One module for each operator. The catalog finds every `Operator` that a module defines."""
