"""Memory, source printing and launching for each kind of device. Unstable: it may change in any release."""
