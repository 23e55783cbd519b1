"""The primitive ops, the dtypes and each op's shape rule. Unstable: it may change in any release."""
