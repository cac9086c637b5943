"""Every op in plain torch: the definition that the fast back ends are tested against."""
