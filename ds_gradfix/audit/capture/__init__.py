"""Records what happens during an audited step, for the checks to judge."""
